"""Tests of how a config selects the default constraint, an explicit one, or none."""

from pathlib import Path

import pytest
import yaml

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.config.loading import load_study, parse_overrides
from cfg_core.evaluation.config import ObjectiveConfig
from tests.support import read_verdict

CLASSIFIER_BASELINE = {"accuracy": 0.9}
REGRESSOR_BASELINE = {"condition_error": 0.3}
CONSTRAINT_KEYS = ["at_most", "at_least", "min_accuracy"]


def write_study_file(values):
    Path("custom.yaml").write_text(yaml.safe_dump(values))
    return "custom.yaml"


def get_effective_limit(score_config, baseline=CLASSIFIER_BASELINE):
    return ConstrainedObjective.from_config(score_config, baseline).effective_limit


@pytest.mark.parametrize("baseline", [CLASSIFIER_BASELINE, REGRESSOR_BASELINE])
@pytest.mark.parametrize(
    ("values", "is_constrained"),
    [({}, True), ({"minimise": "kid"}, True), ({"maximise": "success"}, False), ({"minimise": "passes"}, False)],
)
def test_only_distance_objective_has_default_constraint(baseline, values, is_constrained):
    assert (get_effective_limit(ObjectiveConfig(**values), baseline) is not None) == is_constrained


@pytest.mark.parametrize(("regressor_error", "expected_limit"), [(0.02, 0.1), (0.3, 0.3)])
def test_default_condition_error_limit_is_clamped_regressor_error(regressor_error, expected_limit):
    objective = ConstrainedObjective.from_config(ObjectiveConfig(), {"condition_error": regressor_error})
    assert objective == ConstrainedObjective(constraint_name="condition_error", at_most=True, limit=expected_limit)


@pytest.mark.parametrize("key", CONSTRAINT_KEYS)
@pytest.mark.parametrize("source", ["digits", "fashion-small", "stored"])
def test_null_override_removes_constraint_and_survives_serialization(source, key):
    if source == "stored":
        source = write_study_file(load_study("digits", {"score.at_most": {"kid": 1}}).to_dict())
    config = load_study(source, parse_overrides([f"score.{key}=null"]))
    reloaded_config = load_study(write_study_file(config.to_dict()))

    for baseline in (CLASSIFIER_BASELINE, REGRESSOR_BASELINE):
        assert get_effective_limit(config.score, baseline) is None
        assert get_effective_limit(reloaded_config.score, baseline) is None


@pytest.mark.parametrize("key", CONSTRAINT_KEYS)
def test_null_in_study_file_removes_constraint(key):
    config = load_study(write_study_file({"score": {key: None}}))
    assert get_effective_limit(config.score) is None


@pytest.mark.parametrize("missing_keys", [(), ("at_most", "at_least", "minimise", "maximise", "allow_copying")])
def test_nulls_in_stored_config_keep_default_constraint(missing_keys):
    stored_values = load_study("digits").to_dict()
    stored_values["score"] = {key: value for key, value in stored_values["score"].items() if key not in missing_keys}

    config = load_study(write_study_file(stored_values), {"score.tolerance": 0.2})
    assert get_effective_limit(config.score) == 0.9
    assert get_effective_limit(ObjectiveConfig().merge_over(stored_values["score"])) == 0.9


def test_null_does_not_remove_limit_of_other_key():
    config = load_study("fashion-small", parse_overrides(["score.min_accuracy=null", "score.at_most.kid=2"]))
    objective = ConstrainedObjective.from_config(config.score, CLASSIFIER_BASELINE)
    assert objective == ConstrainedObjective(constraint_name="kid", at_most=True, limit=2)


def test_override_replaces_earlier_objective_or_constraint():
    earlier_values = {"minimise": "kid", "min_accuracy": 0.9, "judge_steps": 5}
    with_new_constraint = ObjectiveConfig(at_most={"error": 0}).merge_over(earlier_values)
    with_new_objective = ObjectiveConfig(maximise="recall").merge_over(earlier_values)
    assert with_new_constraint == ObjectiveConfig(minimise="kid", at_most={"error": 0})
    assert with_new_objective == ObjectiveConfig(maximise="recall", min_accuracy=0.9)


def test_report_override_removes_constraint_of_study(cli, finished_study):
    cli("report", finished_study, "score.at_most=null", "out=unconstrained")
    assert read_verdict(finished_study)["constraint"]["name"] == "accuracy"
    assert read_verdict("unconstrained")["constraint"] is None
