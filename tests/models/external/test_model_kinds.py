"""Tests that a new kind of model requires only one module, which is this one, and one registry entry."""

import sys
from typing import Literal

import pytest
import torch

import cfg_core
from cfg_core.analysis.study_results import StudyResults
from cfg_core.errors import InputError
from cfg_core.models.external.base import ExternalSampler, SamplerOutput
from cfg_core.registry import MODEL_KINDS
from cfg_core.storage.store import Store
from cfg_core.utils.hashing import compute_hash
from tests.support import build_test_plan, read_results, write_blobs

PREFIX = "gaussian-"
# The class distributions of `write_blobs`.
CLASS_MEANS = torch.tensor([[100.0, 0.0], [104.0, 0.0], [102.0, 40.0]])
CLASS_STD = torch.tensor([0.6, 6.0])


class GaussianModel(ExternalSampler):
    """`model.pretrained=gaussian-SCALE` samples each class with its standard deviation multiplied by SCALE / w."""

    kind: Literal["gaussian"] = "gaussian"
    scale: float

    @classmethod
    def matches_source(cls, source):
        return source.location.startswith(PREFIX)

    @classmethod
    def from_source(cls, source, context, fields):
        return cls(scale=float(source.location.removeprefix(PREFIX)), takes_prompts=False, **fields)

    @property
    def key(self):
        return compute_hash(self.kind, self.scale)

    def load(self, device):
        def draw_samples(labels, seeds, w):
            noise = torch.stack([torch.randn(2, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
            values = CLASS_MEANS[labels] + noise * CLASS_STD * self.scale / w
            return SamplerOutput(values, blocked=torch.zeros(len(seeds), dtype=torch.bool))

        return draw_samples


@pytest.fixture(autouse=True)
def registered_kind(monkeypatch):
    """Install this module in `cfg_core.models.external`, and add its registry entry."""
    monkeypatch.setitem(sys.modules, "cfg_core.models.external.gaussian", sys.modules[__name__])
    monkeypatch.setitem(MODEL_KINDS._import_paths, "gaussian", "models.external.gaussian:GaussianModel")


def test_registered_kind_is_evaluated_restored_and_sampled(cli):
    overrides = ["model.pretrained=gaussian-2", "sample.w=[1,2,4]", "sample.count=150", "score.features=raw"]

    cli("evaluate", f"data.source={write_blobs()}", *overrides, "score.judge_steps=100", "out=out")

    assert read_results("out").set_index("w").fid.idxmin() == 2
    (model,) = StudyResults.from_store(Store("out")).external_models
    assert (type(model), model.scale) == (GaussianModel, 2)
    assert cfg_core.open("out").sample([0, 2], w=1e6) == pytest.approx(CLASS_MEANS[[0, 2]], abs=1e-3)


def test_source_is_classified_once_per_plan(monkeypatch):
    sources = []

    def record_source(source):
        sources.append(source.location)
        return True

    monkeypatch.setattr(GaussianModel, "matches_source", record_source)

    plan = build_test_plan(f"data.source={write_blobs()}", "model.pretrained=[gaussian-1,gaussian-2]")

    assert sources == [model.name for model in plan.external_models] == ["gaussian-1", "gaussian-2"]


@pytest.mark.parametrize(("key", "value"), [("sample.steps", 3), ("model.dtype", "float16")])
def test_key_without_matching_capability_is_rejected(key, value):
    with pytest.raises(InputError, match=key):
        build_test_plan(f"data.source={write_blobs()}", "model.pretrained=gaussian-1", f"{key}={value}")
