"""A new metric needs one file and one registry line."""

import json
from pathlib import Path

import numpy as np
import pytest

from cfg_core.analysis.score_ranges import get_score_range
from cfg_core.analysis.study_results import StudyResults
from cfg_core.evaluation import metrics
from cfg_core.evaluation.metrics import base
from cfg_core.registry import METRICS
from cfg_core.storage.store import Store
from cfg_core.tracking.runs import STEPS_PER_W, iter_cell_runs, iter_model_runs
from tests.support import read_results, read_verdict, sample_normal

METRIC_MODULE = """
from cfg_core.evaluation.metrics.base import NON_NEGATIVE, Metric, MetricValue

class MeanGap(Metric):
    label = "gap of the means"
    description = "The distance between the mean features."
    direction = "minimise"
    value_range = NON_NEGATIVE

    def compute(self, inputs):
        return MetricValue(float((inputs.features.double().mean(0) - inputs.reference.mean).norm()))
"""


@pytest.fixture
def samples_by_weight():
    """Write a real set, and generated sets whose mean is closest to it at w=2."""
    real = sample_normal(200, 3).float().numpy()
    np.savez("real.npz", x_train=real, x_test=sample_normal(50, 3, seed=1).float().numpy())
    samples = {}
    for w, offset in {1: 1.0, 2: 0.25, 3: 2.0}.items():
        samples[w] = sample_normal(60, 3, seed=2).float().numpy() + offset
        np.savez(f"w{w}.npz", x=samples[w])
    return samples


def test_registered_metric_reaches_all_outputs_and_can_be_constraint(cli, monkeypatch, tmp_path, samples_by_weight):
    Path("mean_gap.py").write_text(METRIC_MODULE)
    monkeypatch.setattr(metrics, "__path__", [*metrics.__path__, str(tmp_path)])
    monkeypatch.setitem(METRICS._import_paths, "mean_gap", "evaluation.metrics.mean_gap:MeanGap")
    real_mean = np.load("real.npz")["x_train"].mean(0)
    expected = [np.linalg.norm(samples.mean(0) - real_mean) for samples in samples_by_weight.values()]

    overrides = ["score.features=raw", "score.minimise=mean_gap", "out=out"]
    cli("evaluate", "data.source=real.npz", "model.samples=w{w}.npz", *overrides)
    assert read_results("out").sort_values("w").mean_gap.tolist() == pytest.approx(expected, rel=1e-5)
    assert read_verdict("out")["best"]["w"] == 2
    report = Path("out/report.html").read_text()
    assert "Gap of the means" in report
    assert "The distance between the mean features. Lower is better." in report
    assert get_score_range("mean_gap", expected) == (0, np.inf)

    # The tracker logs these run specs unchanged. Reading them directly avoids the setup of an MLflow database.
    results = StudyResults.from_store(Store("out"))
    cell_values = {run.metrics["w", 0]: run.metrics["mean_gap", 0] for run in iter_cell_runs(results)}
    assert [cell_values[w] for w in samples_by_weight] == pytest.approx(expected, rel=1e-5)
    (model_run,) = iter_model_runs(results)
    curve_values = [model_run.metrics["by_w/mean_gap", STEPS_PER_W * w] for w in samples_by_weight]
    assert curve_values == pytest.approx(expected, rel=1e-5)

    scores = json.loads(cli("score", "real.npz", "w2.npz", "--json"))["raw"]
    assert scores["mean_gap"] == pytest.approx(expected[1], rel=1e-5)

    # FID is lowest at w=2, which this constraint excludes.
    assert expected[1] < 1 < expected[0]
    cli("report", "out", "score.minimise=fid", "score.at_least.mean_gap=1", "out=constrained")
    verdict = read_verdict("constrained")
    assert verdict["constraint"] == {"name": "mean_gap", "direction": "at_least", "limit": 1}
    assert verdict["best"]["w"] < 2
    assert verdict["best"]["mean_gap"] >= 1 - 1e-6


@pytest.mark.usefixtures("samples_by_weight")
def test_pairwise_metrics_share_one_pass_and_keep_their_order(cli, monkeypatch):
    calls = []
    compare_sets = base.compare_feature_sets_with_influence

    def record_call(*arguments):
        calls.append(arguments)
        return compare_sets(*arguments)

    monkeypatch.setattr(base, "compare_feature_sets_with_influence", record_call)
    scores = json.loads(cli("score", "real.npz", "w2.npz", "score.extrapolate=true", "--json"))["raw"]
    expected_order = "fid fid_low fid_high fid_infinity kid precision recall density coverage"
    assert list(scores)[3:-2] == expected_order.split()
    assert len(calls) == 1
