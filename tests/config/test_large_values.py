"""Tests of Python objects as config values, and of the length of error messages."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from cfg_core.config.loading import load_study
from cfg_core.errors import InputError, WorkError
from cfg_core.utils.paths import redact_credentials

UNSUPPORTED_OBJECTS = {
    "ndarray": np.zeros((2000, 64)),
    "Tensor": torch.zeros(1).expand(10**6, 10**6),  # Converting it to lists would exhaust the memory.
    "DataFrame": pd.DataFrame(np.zeros((100, 5))),
    "Sequential": torch.nn.Sequential(*[torch.nn.ReLU()] * 500),
}


@pytest.mark.parametrize("type_name", UNSUPPORTED_OBJECTS)
@pytest.mark.parametrize("key", ["data.source", "model.pretrained", "sweep.p", "sample.options.table"])
def test_error_for_object_value_names_key_and_type(key, type_name):
    with pytest.raises(InputError, match=f"{key}: .*{type_name}") as error:
        load_study(None, {key: UNSUPPORTED_OBJECTS[type_name]})
    assert len(str(error.value)) < 300


@pytest.mark.parametrize("type_name", UNSUPPORTED_OBJECTS)
def test_object_as_study_or_overrides_is_rejected(type_name):
    with pytest.raises(InputError, match=f"study .*{type_name}"):
        load_study(UNSUPPORTED_OBJECTS[type_name])
    with pytest.raises(InputError, match=f"overrides .*{type_name}"):
        load_study(None, UNSUPPORTED_OBJECTS[type_name])


@pytest.mark.parametrize("value", [np.random.default_rng(0).normal(size=(200, 64)), range(2, 10**12), "x " * 10**5])
@pytest.mark.parametrize("key", ["train.steps", "sweep.p", "score.at_least", "sample.solver", "model"])
def test_error_for_large_value_is_short(key, value):
    with pytest.raises(InputError, match=key) as error:
        load_study(None, {key: value})
    assert len(str(error.value)) < 2000


def test_small_arrays_are_valid_values():
    config = load_study(
        None, {"sample.w": np.linspace(1, 2, 3), "sweep.p": torch.tensor([0.5]), "train.steps": np.int64(9)}
    )
    assert (config.sample.w, config.sweep.p, config.train.steps) == ((1, 1.5, 2), (0.5,), 9)


@pytest.mark.parametrize("error_type", [InputError, WorkError])
@pytest.mark.parametrize("separator", [" ", "\n"])
def test_truncated_message_preserves_key_and_remedy(error_type, separator):
    error = pickle.loads(pickle.dumps(error_type(f"key: {f'0.5,{separator}' * 10**5}; remedy")))
    assert len(str(error)) <= 4000
    assert str(error).startswith("key: ")
    assert str(error).endswith("; remedy")


def test_truncation_never_exposes_credentials():
    for padding in range(40):
        message = " " * padding + "s3://me:hunter2@bucket/study " * 200 + " " * padding
        assert "ter2" not in redact_credentials(str(InputError(message)))
