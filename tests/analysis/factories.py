"""Synthetic tables of cells, and shortcuts that rank them."""

import numpy as np
import pandas as pd

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.verdict import compute_verdict
from tests.support import REFERENCE_DIRECTORY

WEIGHTS = [1, 1.5, 2, 2.5, 3]
FEATURE_SPACE = "classifier"


def build_parabola_cells(fid_offsets, seed_count=3, best_w=2.0, weights=WEIGHTS, **columns):
    """Build cells with FID = offset + 4 (w − best_w)² + seed + noise, and accuracy = 0.8 + w / 20.

    `fid_offsets` maps each p to its offset. `columns` are added with `DataFrame.assign`.
    """
    generator = np.random.default_rng(0)
    rows = []
    for p, offset in fid_offsets.items():
        for seed in range(seed_count):
            for w in weights:
                fid = offset + 4 * (w - best_w) ** 2 + seed + generator.normal(0, 0.05)
                rows.append({"p": p, "schedule": "linear", "seed": seed, "w": w, "accuracy": 0.8 + w / 20, "fid": fid})
    return pd.DataFrame(rows).assign(**{"features": FEATURE_SPACE, "purpose": "result"} | columns)


def build_single_weight_cells(fids_by_p):
    """Build cells at w = 2 from each p's FIDs, which are in the order of the seeds."""
    rows = []
    for p, fids in fids_by_p.items():
        rows += [(p, seed, fid) for seed, fid in enumerate(fids)]
    return pd.DataFrame(rows, columns=["p", "seed", "fid"]).assign(w=2, features=FEATURE_SPACE, purpose="result")


def build_curve_cells(points_by_p):
    """Build cells for three seeds from each p's (w, FID, accuracy) points. The seeds' FIDs differ by up to 2%."""
    rows = []
    for p, points in points_by_p.items():
        for seed in range(3):
            rows += [(p, seed, w, fid * (1 + 0.02 * np.sin(seed + 9 * p)), accuracy) for w, fid, accuracy in points]
    cells = pd.DataFrame(rows, columns=["p", "seed", "w", "fid", "accuracy"])
    return cells.assign(features=FEATURE_SPACE, purpose="result")


def load_twelve_seed_cells():
    """Load the cells of a real Fashion-MNIST study with twelve seeds."""
    cells = pd.read_csv(REFERENCE_DIRECTORY / "fashion_small_12_seeds.csv")
    return cells.assign(features=FEATURE_SPACE, purpose="result")


def concatenate_cells(*tables):
    return pd.concat(tables, ignore_index=True)


def build_fid_inputs(cells, min_accuracy=None, **options):
    """Build inputs that minimize FID subject to `min_accuracy`. `options` are fields of `RankingInputs`."""
    return RankingInputs(cells, ConstrainedObjective(limit=min_accuracy), **options)


def compute_fid_verdict(cells, min_accuracy=None, **options):
    return compute_verdict(build_fid_inputs(cells, min_accuracy, **options))


def get_outcomes(verdict):
    return {result.variant_name: result.outcome for result in verdict.variant_results}


def get_check_ids(verdict):
    return [check["check"] for check in verdict.diagnostic_warnings]
