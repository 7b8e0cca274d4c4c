"""Custom metrics, in studies and in `cfg-core score`."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.storage.store import Store
from tests.support import TINY_SETTINGS, build_two_class_images, get_stored_mtimes, read_results

METRICS_MODULE = """
import numpy as np

SIGN = 1

def brightness(samples):
    return SIGN * samples.float().mean((1, 2, 3))

def class_value(conditions, classes):
    return [int(classes[label]) for label in conditions]

def mutate_samples(samples):
    return samples.zero_().sum((1, 2, 3))

def return_scalar(samples):
    return samples.float().mean()

def return_three_values(samples):
    return np.zeros(3)

def return_nan(samples):
    return brightness(samples) * np.nan

def take_unknown_argument(noise_level):
    return noise_level

def return_none(samples):
    pass

def recall(samples):
    return brightness(samples)

def fail_on_generated(samples):
    return brightness(samples) * (np.nan if len(samples) == 60 else 1)
"""
OVERRIDES = [*TINY_SETTINGS, "out=out", "score.confirm=false"]


@pytest.fixture(autouse=True)
def _metrics_module(tmp_path):
    (tmp_path / "metrics.py").write_text(METRICS_MODULE)


@pytest.mark.slow
def test_added_metric_scores_kept_samples_and_reruns_only_after_edit(cli, monkeypatch):
    cli("sweep", *OVERRIDES, "sample.keep=true")
    original_fids = read_results("out").fid.tolist()
    monkeypatch.setattr(FlowEvaluationTask, "generate_samples", None)
    references = "metrics.py:mutate_samples,metrics.py:brightness,metrics.py:class_value"
    output = cli("sweep", "out", f"score.metrics=[{references}]")
    table = read_results("out")
    assert any("100 held-out" in line and "brightness" in line for line in output.splitlines())
    assert table.fid.tolist() == original_fids
    assert table.class_value.tolist() == [4.5] * 6

    store = Store("out")
    expected = []
    for name in store.get_file_sizes("samples"):
        values = store.read_tensors(name)["samples"].double().mean((1, 2, 3)).numpy()
        low, high = stats.t.interval(0.95, len(values) - 1, values.mean(), stats.sem(values))
        expected.append((values.mean(), low, high))
    actual = table.sort_values("brightness")[["brightness", "brightness_low", "brightness_high"]]
    assert actual.to_numpy() == pytest.approx(np.array(sorted(expected)))

    cells = get_stored_mtimes("out", "cells")
    cli("sweep", "out")
    assert get_stored_mtimes("out", "cells") == cells
    Path("metrics.py").write_text(METRICS_MODULE.replace("SIGN = 1", "SIGN = -1"))
    cli("sweep", "out")
    assert read_results("out").brightness.tolist() == pytest.approx((-table.brightness).tolist())


@pytest.mark.parametrize(
    ("function_name", "expected_term"),
    [
        ("return_scalar", "tensor("),
        ("return_three_values", "(3,)"),
        ("return_none", "None"),
        ("return_nan", "100 of 100"),
        ("take_unknown_argument", "noise_level"),
        ("recall", "reserved"),
    ],
)
def test_invalid_metric_is_rejected_before_training(cli, function_name, expected_term):
    output = cli("sweep", *OVERRIDES, f"score.metrics=metrics.py:{function_name}", status=2)
    for term in ("score.metrics", function_name, expected_term):
        assert term in output
    assert not Path("out").exists()


@pytest.mark.slow
def test_metric_error_on_generated_samples_fails_cells(cli):
    output = cli("sweep", *OVERRIDES, "score.metrics=metrics.py:fail_on_generated", status=1)
    assert "fail_on_generated" in output
    assert "60 of 60" in output
    assert not get_stored_mtimes("out", "cells")


def test_score_command_and_study_compute_same_custom_metrics(cli):
    images, labels = build_two_class_images(200)
    samples = images[:50] // 2
    np.savez("real.npz", x=images, y=labels + 3)
    np.savez("cfg2.npz", x=samples, y=labels[:50] + 3)
    metrics = "score.metrics=[metrics.py:brightness,metrics.py:class_value]"
    overrides = [metrics, "score.features=raw", "score.judge_steps=30"]

    command_scores = json.loads(cli("score", "real.npz", "cfg2.npz", *overrides, "--json"))["raw"]
    cli("evaluate", "data.source=real.npz", "model.samples=cfg{w}.npz", "out=out", *overrides)
    for scores in (command_scores, read_results("out").iloc[0]):
        assert scores["brightness"] == pytest.approx(samples.mean())
        assert scores["class_value"] == pytest.approx(3.5)
