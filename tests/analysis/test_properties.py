"""Invariants of every verdict, tested on seeded random studies with extreme scores and noise."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.variant_result import Outcome
from cfg_core.reporting.summaries import render_latex, render_markdown
from tests.analysis.factories import compute_fid_verdict, get_outcomes

OBJECTIVES = (
    ConstrainedObjective(),
    ConstrainedObjective(limit=0.9),
    ConstrainedObjective(limit=0.999),
    ConstrainedObjective("success", maximises=True, limit=0.8),
    ConstrainedObjective("kid", limit=0.9),
)
SCORE_RANGES = {"fid": (0, np.inf), "accuracy": (0, 1), "success": (0, 1), "kid": (-np.inf, np.inf)}
INTERVAL_PATTERN = re.compile(r"\((-?[\d.e+-]+)[%×]? to (-?[\d.e+-]+)[%×]?\)")


def list_study_indices(study_count, quick_count):
    """Return the parameters 0 to `study_count` − 1, of which all but the first `quick_count` are marked slow."""
    slow_indices = [pytest.param(index, marks=pytest.mark.slow) for index in range(quick_count, study_count)]
    return [*range(quick_count), *slow_indices]


def draw_cells(study_index):
    generator = np.random.default_rng(study_index)
    seed_count = generator.choice([1, 2, 3, 5])
    w = np.array([1, 1.5, 2, 3])
    tables = []
    for variant_index in range(generator.integers(2, 5)):
        fid_factor = generator.choice([1e-4, 1, 1.02, 1.3, 3, 300], p=[0.1, 0.3, 0.3, 0.1, 0.1, 0.1])
        deviation = generator.choice([0.01, 0.1, 0.8])
        copied = generator.choice([0.01, 0.6], p=[0.9, 0.1])
        for seed in range(seed_count):
            noise = deviation * generator.normal(size=3)
            scores = {
                "fid": fid_factor * (2 + (w - 1.6) ** 2) * np.exp(noise[0]),
                "accuracy": special.expit(2 * w - 1 + noise[1]).round(2),
                "success": special.expit(6 - fid_factor * w + 3 * noise[2]).round(3),
            }
            tables.append(pd.DataFrame(scores).assign(p=variant_index / 10 + 0.1, seed=seed, w=w, copied=copied))
    cells = pd.concat(tables, ignore_index=True).assign(count=100, features="raw", purpose="result")
    return cells.assign(kid=cells.fid - 2.5)


@pytest.fixture(scope="module", params=list_study_indices(40, quick_count=15))
def analysis(request):
    return Analysis("study", draw_cells(request.param), OBJECTIVES[request.param % len(OBJECTIVES)])


def test_intervals_lie_inside_score_range(analysis):
    points = analysis.ranking_inputs.mean_scores
    for name in analysis.ranking_inputs.reported_scores:
        value, low, high = points[[name, f"{name}_low", f"{name}_high"]].dropna().to_numpy().T
        minimum, maximum = SCORE_RANGES[name]
        assert ((low <= value) & (value <= high) & (low < high)).all()
        assert ((low > minimum) | (value == minimum)).all()
        assert ((high < maximum) | (value == maximum)).all()

    for low_text, high_text in INTERVAL_PATTERN.findall(render_markdown(analysis, analysis.verdict)):
        assert low_text != high_text


def test_summary_text_is_consistent_with_json_record(analysis):
    verdict = analysis.verdict
    record = json.loads(json.dumps(verdict.to_json(), allow_nan=False))
    outcomes = get_outcomes(verdict).values()
    tie_bounds = [result.gap + result.margin for result in verdict.variant_results if result.outcome is Outcome.TIE]
    is_within_tolerance = all(bound <= verdict.best.scale.relative_to_gap(0.1) for bound in tie_bounds)
    is_recommended = bool(record["best"] and record["best"]["meets_constraint"])

    assert record["summary"].startswith("Use ") == is_recommended
    for text in (render_markdown(analysis, verdict), render_latex(analysis, verdict)):
        assert ("winner" in text) == is_recommended
        assert ("take any" in text) == (bool(tie_bounds) and is_within_tolerance)
        assert ("it beats" in text) == (Outcome.BEHIND in outcomes)
        assert ("ties with" in text) == bool(tie_bounds)
        assert ("ruled out unless" in text) == (Outcome.COPYING in outcomes)
        assert ("more seed" in text and "perhaps" not in text) == bool(record["seeds_needed"])
        advice_phrases = ("take any", "would decide", "leave this undecided", "are needed")
        assert sum(phrase in text for phrase in advice_phrases) <= 1


@pytest.mark.parametrize("study_index", list_study_indices(20, quick_count=4))
def test_higher_fid_never_improves_outcome(study_index):
    cells = draw_cells(study_index)
    severities = []
    for factor in (1, 1.1, 1.5, 2.5, 10, 1e3, 1e6):
        degraded_cells = cells.assign(fid=cells.fid * np.where(cells.p == 0.1, factor, 1), copied=0.01)
        outcome = get_outcomes(compute_fid_verdict(degraded_cells, min_accuracy=0.9))["p=0.1"]
        severities.append((outcome.is_ruled_out, outcome is not Outcome.BEST))
    assert severities == sorted(severities)
