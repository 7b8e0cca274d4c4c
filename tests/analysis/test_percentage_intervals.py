"""Tests of imported tables whose scores are percentages."""

import pandas as pd

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.variant_result import Outcome
from cfg_core.evaluation.config import ObjectiveConfig


def test_percentage_interval_stays_below_100(tmp_path):
    path = tmp_path / "scores.csv"
    pd.DataFrame({"seed": [0, 1, 2], "w": 2, "win_rate": [91.0, 99.5, 97.0]}).to_csv(path, index=False)

    point = Analysis.from_table(path, ObjectiveConfig(maximise="win_rate")).ranking_inputs.mean_scores.iloc[0]
    assert 0 < point.win_rate_low < point.win_rate < point.win_rate_high < 100


def test_precision_in_percent_is_ranked_as_proportion(tmp_path):
    path = tmp_path / "scores.csv"
    precisions = [81.2, 80.4, 82.1, 40.3, 41.5, 39.9]
    table = pd.DataFrame({"model": [*"aaabbb"], "seed": [0, 1, 2] * 2, "w": 2, "precision": precisions})
    table.to_csv(path, index=False)

    analysis = Analysis.from_table(path, ObjectiveConfig(maximise="precision"))
    assert [result.outcome for result in analysis.verdict.variant_results] == [Outcome.BEST, Outcome.BEHIND]
    assert analysis.ranking_inputs.mean_scores.precision_high.between(40, 100).all()
