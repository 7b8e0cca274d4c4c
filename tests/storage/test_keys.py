"""Stability of cache keys. A changed key makes the stored results unreachable."""

import json
from unittest.mock import patch

import pytest

from cfg_core.execution.runtime_config import compute_config_digest
from cfg_core.flow.guidance import AdaptiveProjectedGuidance
from cfg_core.models.specs import FlowSpec
from cfg_core.study.manifest_builder import build_manifest
from cfg_core.utils.hashing import compute_hash
from tests.support import REFERENCE_DIRECTORY, build_test_plan, get_first_training_spec

OVERRIDES_BY_STUDY = {
    "the defaults": [],
    "every method": [
        "sweep.p=0.1",
        "sweep.seeds=1",
        "sweep.schedule=[polynomial,linear_vp]",
        "sample.guidance=[vanilla,cfg,classifier,autoguidance,cfg_zero_star,apg]",
        "sample.solver=[euler,sde]",
    ],
    "options": [
        "sweep.seeds=[4]",
        "sweep.schedule={name: polynomial, n: 3}",
        "sample.guidance={name: apg, eta: 0.5, interval: [0.3, 5]}",
        "sample.grid=cosine",
        "train.ema=0.9",
        "data.flips=true",
        "score.features=[raw,classifier]",
    ],
    "searches": [
        "sweep.p={range: [0.1, 0.5]}",
        "sweep.trials=4",
        "sweep.early_stop=true",
        "sample.solver=dopri5",
        "sample.w={search: [1, 5]}",
    ],
}


def compute_keys(*overrides):
    """Return the keys of the digits study with `overrides`, in the form of tests/reference/keys.json."""
    with (
        # The first release chose the initial points after planning.
        patch("cfg_core.study.planning.get_initial_points", return_value=[]),
        # Corrections change keys deliberately. test_corrections.py covers them.
        patch("cfg_core.evaluation.spec.EvaluationSpec.get_revision_tags", return_value=[]),
    ):
        plan = build_test_plan("digits", *overrides)
        manifest = build_manifest(plan).model_copy(update={"floors": {}})

    result_files = sorted(manifest.list_result_files())
    return {
        "files": compute_hash(result_files, plan.evaluation_spec.judge.file, get_first_training_spec(plan).file),
        "search": compute_hash(plan.sweep_state.file, plan.sweep_state.evaluation_digest),
        "history": manifest.history.removeprefix("history/"),
        "placement": compute_config_digest(plan.config),
    }


@pytest.mark.parametrize("name", OVERRIDES_BY_STUDY)
def test_keys_match_first_release_of_format_1(name):
    expected = json.loads((REFERENCE_DIRECTORY / "keys.json").read_text())[name]
    assert compute_keys(*OVERRIDES_BY_STUDY[name]) == expected


def test_added_spec_field_changes_key_only_if_not_default():
    class ExtendedSpec(FlowSpec):
        optimiser: str = "adamw"

    spec = get_first_training_spec(build_test_plan("digits"))
    extended_spec = ExtendedSpec(**{name: getattr(spec, name) for name in FlowSpec.model_fields})

    assert extended_spec.key == spec.key
    assert extended_spec.replace_fields(optimiser="muon").key != spec.key


def test_added_guidance_field_changes_key_only_if_not_default():
    class ExtendedGuidance(AdaptiveProjectedGuidance):
        power: float = 1.0

    original_values = AdaptiveProjectedGuidance(name="apg").get_key_values()

    assert ExtendedGuidance(name="apg").get_key_values() == original_values
    assert ExtendedGuidance(name="apg", power=2).get_key_values() != original_values
