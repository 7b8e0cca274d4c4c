"""Tests of cfg-core checkpoints as `model.pretrained`."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.errors import InputError
from cfg_core.models.latents import load_latent_space
from tests.docs.pages import write_example_file
from tests.models.external.factories import load_real_digits
from tests.support import REFERENCE_DIRECTORY, TINY_SETTINGS, build_test_plan, read_results

EVALUATION_SETTINGS = [
    "sample.w=[1,2]",
    "sample.steps=2",
    "sample.count=60",
    "score.judge_steps=150",
    "score.min_accuracy=0.1",
]
TRAINING_SETTINGS = [*TINY_SETTINGS, "sweep.seeds=1", "train.steps=5", "out=trained"]
CODEC_SOURCE = """
class Codec:
    def encode(self, x): return x.reshape(-1, 4, 4, 4)
    def decode(self, latents): return latents.reshape(-1, 1, 8, 8)
"""
CPU = torch.device("cpu")


def find_checkpoint(directory, pattern="p0.1-*"):
    return min(Path(directory, "checkpoints").glob(pattern))


def draw_samples(model, labels):
    return model.decode(cfg_core.sample(model, labels, 2, steps=3))


def test_checkpoint_loads_with_recorded_schedule_and_p(finished_study):
    path = find_checkpoint(finished_study, "p0.5-cosine-*")
    (model,) = build_test_plan("data.source=digits", f"model.pretrained={path}").external_models
    assert (model.p, model.schedule_name) == (0.5, "cosine")
    assert torch.equal(draw_samples(model.load(CPU), range(10)), draw_samples(cfg_core.load(path), range(10)))


def test_glob_skips_evaluator_checkpoint(finished_study):
    models = build_test_plan("data.source=digits", f"model.pretrained={finished_study}/checkpoints/*").external_models
    assert {model.name for model in models} == {path.name for path in finished_study.glob("checkpoints/p*")}


@pytest.mark.slow
def test_checkpoint_list_is_ranked_and_winner_is_sampled(cli, finished_study):
    paths = [find_checkpoint(finished_study, pattern) for pattern in ("p0.1-linear-*", "p0.5-cosine-*")]
    cli("evaluate", "data.source=digits", f"model.pretrained=[{paths[0]},{paths[1]}]", *EVALUATION_SETTINGS, "out=out")
    assert set(read_results("out").schedule) == {"linear", "cosine"}
    cli("sample", "out", "--count", "1", "--out", "more.npz")
    assert np.load("more.npz")["x"].shape == (10, 1, 8, 8)


def test_classes_are_matched_by_name(finished_study):
    path = find_checkpoint(finished_study)
    images, labels = load_real_digits()

    np.savez("subset.npz", x=images[labels > 6], y=labels[labels > 6])
    (model,) = build_test_plan("data.source=subset.npz", f"model.pretrained={path}").external_models
    assert torch.equal(draw_samples(model.load(CPU), [0, 2]), draw_samples(cfg_core.load(path), [7, 9]))

    np.savez("other.npz", x=images, y=labels + 1)
    with pytest.raises(InputError, match=r"model\.pretrained: .*\n  10$"):
        build_test_plan("data.source=other.npz", f"model.pretrained={path}")


@pytest.mark.parametrize(
    ("file_pattern", "setting", "error_pattern"),
    [
        ("p0.1-linear-*", "data.size=4", r"data\.size"),
        ("p0.1-linear-*", "model.schedule=cosine", r"model\.schedule"),
        ("judge-*", "sample.w=1", r"model\.pretrained: .*no flow"),
    ],
)
def test_incompatible_checkpoint_is_rejected(finished_study, file_pattern, setting, error_pattern):
    path = find_checkpoint(finished_study, file_pattern)
    with pytest.raises(InputError, match=error_pattern) as error:
        build_test_plan("data.source=digits", f"model.pretrained={path}", setting)
    assert path.name in str(error.value)


def test_custom_network_and_codec_load_only_after_trust(cli, monkeypatch):
    write_example_file("docs/guides/extending.md", "my_net.py")
    Path("my_codec.py").write_text(CODEC_SOURCE)
    cli("train", *TRAINING_SETTINGS, "model.net=my_net.py:make", "model.codec=my_codec.py:Codec")
    path = find_checkpoint("trained")

    monkeypatch.setenv("CFG_CORE_CACHE", "empty-cache")
    load_latent_space.cache_clear()  # A new process starts with an empty cache.
    with pytest.raises(InputError, match="--trust-code"):
        build_test_plan("data.source=digits", f"model.pretrained={path}")

    cli("sample", path, "--trust-code", "--count", "1")
    (model,) = build_test_plan("data.source=digits", f"model.pretrained={path}").external_models
    assert model.input_shape == (4, 4, 4)
    assert torch.equal(draw_samples(model.load(CPU), [3]), draw_samples(cfg_core.load(path), [3]))


def test_format_1_checkpoint_loads():
    path = find_checkpoint(REFERENCE_DIRECTORY / "format-1", "p*")
    (model,) = build_test_plan("data.source=digits", f"model.pretrained={path}", "sample.w=1").external_models
    assert model.p == cfg_core.load(path).p


def test_damaged_checkpoint_is_reported_as_damaged(finished_study):
    content = find_checkpoint(finished_study).read_bytes()
    for damaged_content in (content[:-100] + bytes(100), content[:-100]):
        Path("damaged.safetensors").write_bytes(damaged_content)
        with pytest.raises(InputError, match=r"model\.pretrained: .*damaged\.safetensors is damaged"):
            build_test_plan("data.source=digits", "model.pretrained=damaged.safetensors")
