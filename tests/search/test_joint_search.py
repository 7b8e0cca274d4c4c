"""Tests of the joint search over sampler options and the guidance weight, and of `sample.budget`."""

import json
import math
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cfg_core
from cfg_core.analysis.interval_units import convert_interval_units
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.config.loading import parse_overrides
from cfg_core.config.ranges import OptionRange, SearchRange
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from cfg_core.execution.tasks.cells.flow import FlowEvaluationTask
from cfg_core.flow.branches import Branches
from cfg_core.flow.noise import derive_seed
from cfg_core.search.candidate_scorer import CandidateScorer
from cfg_core.search.joint_search import Candidate
from cfg_core.search.strategies.joint_candidates import find_finished_search
from cfg_core.search.unit_points import Observations, build_initial_points, iter_suggested_points
from cfg_core.storage.store import Store
from cfg_core.study.strategy_loop import replay_plan
from tests.support import (
    TINY_SETTINGS,
    assert_report_fits,
    build_task_context,
    build_test_plan,
    get_stored_mtimes,
    open_report_in_browser,
    read_directory_contents,
    read_results,
    read_verdict,
    write_blobs,
)

SINGLE_MODEL_SETTINGS = [*TINY_SETTINGS, "out=out", "sweep.seeds=1"]
SEARCH_SETTINGS = [*SINGLE_MODEL_SETTINGS, "sample.count=256", "sample.steps=6", "sample.w={search: [1, 4]}"]
INTERVAL_SEARCH_SETTINGS = [
    *SEARCH_SETTINGS,
    "sample.guidance={name: cfg, interval: [{search: [0.05, 1]}, {search: [0.5, 20]}]}",
]
RESCALE_SEARCH = "sample.guidance={name: cfg, rescale: {search: [0, 1]}}"
# At w = 4, this sampler matches `write_blobs` if scale = 2 and offset = 3.
SAMPLER_SOURCE = """
import torch

CENTRES, SPREADS = torch.tensor([[100.0, 0], [104, 0], [102, 40]]), torch.tensor([0.6, 6])

def make():
    def sample(conditions, seeds, w, scale, offset):
        noise = torch.stack([torch.randn(2, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        assert isinstance(offset, int)
        return CENTRES[conditions] + SPREADS * noise * scale / w**0.5 + (offset - 3)
    return sample
"""


@contextmanager
def record_batch_sizes():
    """Yield a list that receives the batch size of every network call. Their sum is the number of forward passes."""
    batch_sizes = []
    compute_velocity = Branches._compute_velocity

    def compute_and_record(*arguments):
        batch_sizes.append(len(arguments[2]))
        return compute_velocity(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Branches, "_compute_velocity", compute_and_record)
        yield batch_sizes


@pytest.fixture(scope="module")
def interval_search(tmp_path_factory):
    """The output `directory` of a search over the guidance interval, and its measured `forward_pass_count`."""
    directory = tmp_path_factory.mktemp("interval_search")
    with record_batch_sizes() as batch_sizes:
        cfg_core.run("digits", parse_overrides([*INTERVAL_SEARCH_SETTINGS, f"out={directory}", "tracking=false"]))
    return SimpleNamespace(directory=directory, forward_pass_count=sum(batch_sizes))


def read_search_table(output_directory="out"):
    return pd.read_csv(Path(output_directory, "search.csv"), float_precision="round_trip")


def load_replayed_plan(output_directory="out"):
    plan = build_test_plan(output_directory)
    replay_plan(plan)
    return plan


def parse_required_budget(error_message):
    return int(re.search(r"sample\.budget to at least (\d+)", error_message)[1])


@given(st.floats(-50, 50), st.floats(0.01, 100), st.floats(0, 1))
def test_range_values_are_in_bounds_and_round_trip(low, width, fraction):
    low = round(low, 2)
    search_range = SearchRange(search=(low, round(low + width, 2) + 0.01))
    value = search_range.get_value(fraction)
    assert search_range.search[0] <= value <= search_range.search[1]
    assert search_range.get_fraction(value) == pytest.approx(fraction, abs=0.02)
    assert search_range.get_value(search_range.get_fraction(value)) == value
    assert isinstance(OptionRange(search=(1, 9), whole=True).get_value(fraction), int)


def test_candidates_are_ranked_at_their_constrained_optima():
    # FID is a parabola in log w, with these vertices. The constraint is log w ≥ 1, so it holds for w ≥ e.
    vertices = {"low": (0.5, 1.0), "high": (1.2, 1.1), "infeasible": (0.9, 0.5), "diverged": None}
    confidence_interval = {}

    def get_scores(task):
        name, w = task.key
        if name == "diverged":
            return {}
        optimal_log_w, min_fid = vertices[name]
        reach = np.log(w) / 2 if name == "infeasible" else np.log(w)
        return {"fid": min_fid + (np.log(w) - optimal_log_w) ** 2, "reach": reach} | confidence_interval

    candidates = []
    all_tasks = []
    for name in vertices:
        tasks = [SimpleNamespace(key=(name, w), w=w) for w in (1, 1.6, 2.5, 5)]
        candidates.append(Candidate({}, tasks))
        all_tasks += tasks
    objective = ConstrainedObjective(constraint_name="reach", limit=1)
    plan = SimpleNamespace(constrained_objective=objective, get_scores=get_scores)
    scorer = CandidateScorer(plan, SimpleNamespace(tasks=all_tasks))

    assert scorer.score_candidate(candidates[0])[:2] == pytest.approx((np.e, np.log(1.25)), rel=0.01)
    assert scorer.score_candidate(candidates[1])[:2] == pytest.approx((np.exp(1.2), np.log(1.1)), rel=0.01)
    assert scorer.rank_candidates(candidates) == [1, 0, 2]

    # The third candidate violates the constraint by 0.195, which is less than this standard error of 0.204.
    confidence_interval.update(reach_low=0, reach_high=0.8)
    assert scorer.rank_candidates(candidates) == [2, 1, 0]


def test_finalist_is_scored_on_initial_curve_shifted_to_its_full_size_scores():
    # Few samples add 2 to the FID and 0.5 to the logit of the accuracy, whose true value is 0.9 at w = 3.
    def get_scores(task):
        is_biased = task.count < 10**8
        odds = task.w**2 * np.exp(0.5 * is_biased)
        return {"fid": 1 + np.log(task.w) ** 2 + 2 * is_biased, "accuracy": odds / (1 + odds)}

    def build_tasks(weights, count):
        return [SimpleNamespace(w=w, count=count) for w in weights]

    candidate = Candidate({}, build_tasks((1, 1.6, 2.5, 5), 100))
    plan = SimpleNamespace(
        constrained_objective=ConstrainedObjective(limit=0.9),
        get_scores=get_scores,
        evaluation_spec=SimpleNamespace(count=10**8),
    )
    scorer = CandidateScorer(plan, SimpleNamespace(tasks=candidate.tasks))
    weights = scorer.select_finalist_weights(candidate)
    assert weights == pytest.approx([1, 3 * np.exp(-0.25)], rel=0.005)

    finalist = Candidate({}, build_tasks(weights, 10**8), candidate)
    assert scorer.score_candidate(finalist)[:2] == pytest.approx((3, np.log(1 + np.log(3) ** 2)), rel=0.01)

    # With 1,000 samples, the limit is tightened to 0.9156, whose odds are 3.294².
    plan.evaluation_spec.count = 1000
    assert scorer.score_candidate(finalist).w == pytest.approx(3.294, rel=0.01)


@pytest.mark.parametrize(("dimension_count", "corner_count"), [(1, 2), (2, 4), (4, 16), (5, 0)])
def test_initial_points_start_with_corners_unless_they_are_too_many(dimension_count, corner_count):
    points = build_initial_points(dimension_count, 6 * dimension_count, seed=0)
    assert np.isin(points, (0, 1)).all(1).sum() == len(np.unique(points[:corner_count], axis=0)) == corner_count
    assert (points[corner_count] == 0.5).all()


def test_suggestion_is_near_constrained_optimum():
    points = np.linspace(0, 1, 7)[:, None]
    observations = Observations(points, losses=points[:, 0], slacks=points[:, 0] - 0.58)
    assert next(iter_suggested_points(observations, seed=0)) == pytest.approx([0.58], abs=0.05)


@pytest.mark.slow
def test_finished_search_is_restored_only_for_same_objective_and_budget(interval_search):
    shutil.copytree(interval_search.directory, "out")

    def is_restored(*overrides):
        plan = build_test_plan("out", *overrides)
        plan.scheduler.load_records([ValidateEvaluator(plan.evaluation_spec)])
        return find_finished_search(plan, plan.searches[0]) is not None

    assert is_restored()
    assert not is_restored("score.min_accuracy=0.123")
    assert not is_restored("sample.budget=10000000")
    assert not is_restored("sample.count=300")


@pytest.mark.slow
def test_search_finds_known_optimum_of_external_sampler_options(cli):
    Path("sampler.py").write_text(SAMPLER_SOURCE)
    cli(
        "evaluate",
        f"data.source={write_blobs()}",
        "model.sampler=sampler.py:make",
        "sample.options={scale: {search: [0.2, 6]}, offset: {search: [-8, 8], whole: true}}",
        "sample.w=4",
        "out=out",
        "score.min_accuracy=0.5",
        "score.judge_steps=100",
    )

    verdict = read_verdict("out")
    assert verdict["best"]["options.offset"] == 3
    assert verdict["best"]["options.scale"] == pytest.approx(2, rel=0.2)
    assert f"scale={verdict['best']['options.scale']}, offset=3” with w=4" in verdict["summary"]


@pytest.mark.slow
def test_search_generates_samples_once_and_evaluates_winner_on_new_noise(interval_search):
    plan = load_replayed_plan(shutil.copytree(interval_search.directory, "out"))
    (search,) = plan.searches
    assert interval_search.forward_pass_count == plan.proposals.count_forward_passes()

    initial_candidates = [candidate for candidate in search.candidates if candidate.sample_count == 64]
    guided_step_masks = {tuple(candidate.tasks[-1].guided_steps) for candidate in initial_candidates}
    assert 6 < len(initial_candidates) == len(guided_step_masks) <= 12

    finalist_count = math.ceil(len(initial_candidates) / 2)
    table = read_search_table()
    assert table["count"].value_counts().to_dict() == {64: 4 * len(initial_candidates), 256: 2 * finalist_count}
    assert (table["guidance.interval.low"] < table["guidance.interval.high"]).all()
    assert {task.noise_seed for task in search.tasks} == {derive_seed("search", 0)}
    assert derive_seed("search", 0) not in {evaluation.task.noise_seed for evaluation in plan.evaluations}

    promoted_task = search.winner.tasks[0]
    assert (promoted_task.new_row_count, promoted_task.prefix_task.new_row_count) == (192, 64)
    direct_task = plan.build_task(
        promoted_task.model,
        promoted_task.sampler,
        promoted_task.w,
        noise_seed=promoted_task.noise_seed,
        is_low_fidelity=True,
    )
    direct_task.run(build_task_context(plan))
    assert plan.store.read_record(direct_task.key)["scores"] == pytest.approx(plan.get_scores(promoted_task), rel=1e-4)


@pytest.mark.slow
def test_search_winner_appears_in_verdict_samples_and_report(cli, interval_search):
    (search,) = load_replayed_plan(shutil.copytree(interval_search.directory, "out")).searches
    verdict = read_verdict("out")
    best = verdict["best"]
    assert best["interval"]["sigma"] == [search.winner.point[f"guidance.interval.{end}"] for end in ("low", "high")]
    assert best["guidance"] in verdict["summary"]
    assert best["guidance"] in cli("sample", "out")

    with open_report_in_browser("out/report.html") as (page, browser_errors):
        assert page.locator("#search .contourlayer .contour").count() >= 1
        assert "Stable Diffusion" in page.inner_text("#interval")
    assert not browser_errors
    assert_report_fits("out/report.html")


@pytest.mark.slow
def test_search_is_reproducible_after_interruption_and_loss_of_decisions(cli, monkeypatch, interval_search):
    countdown = iter(range(17))
    generate_samples = FlowEvaluationTask.generate_samples

    def generate_or_interrupt(*arguments):
        if next(countdown, None) is None:
            raise KeyboardInterrupt
        return generate_samples(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FlowEvaluationTask, "generate_samples", generate_or_interrupt)
        cli("sweep", *INTERVAL_SEARCH_SETTINGS, status=130)
    file_names = set(read_directory_contents("out"))
    cli("prune", "out", "--delete")
    assert file_names <= set(read_directory_contents("out"))

    cli("sweep", *INTERVAL_SEARCH_SETTINGS)
    assert read_search_table().equals(read_search_table(interval_search.directory))
    assert read_results("out").equals(read_results(interval_search.directory))

    cell_mtimes = get_stored_mtimes("out", "cells")
    cli("prune", "out", "--delete")
    with monkeypatch.context() as patch:
        patch.setattr("cfg_core.search.strategies.joint.CandidateScorer", None)  # Stored decisions need no scoring.
        Path("out/manifest.json").unlink()
        cli("sweep", *INTERVAL_SEARCH_SETTINGS)
    shutil.rmtree("out/searches")
    Path("out/manifest.json").unlink()
    cli("sweep", *INTERVAL_SEARCH_SETTINGS)
    assert get_stored_mtimes("out", "cells") == cell_mtimes


@pytest.mark.slow
def test_search_respects_budget_and_continues_with_larger_budget(cli):
    settings = [*SEARCH_SETTINGS, RESCALE_SEARCH]
    min_budget = parse_required_budget(cli("sweep", *settings, "sample.budget=1000", status=2))
    assert not Path("out").exists()

    previous_rows = pd.DataFrame()
    for budget in (min_budget, 3 * min_budget, 4 * min_budget):
        with record_batch_sizes() as batch_sizes:
            cli("sweep", *settings, f"sample.budget={budget}")
        allocated_count = load_replayed_plan().proposals.count_forward_passes()
        assert sum(batch_sizes) <= allocated_count <= budget

        rows = read_search_table().query("count == 64")
        assert len(rows) > len(previous_rows)
        assert previous_rows.empty or rows[: len(previous_rows)].equals(previous_rows)
        previous_rows = rows

    assert sum(batch_sizes) < 0.7 * allocated_count
    assert allocated_count > 0.8 * budget


def test_winner_equal_to_existing_variant_is_not_duplicated(cli, monkeypatch):
    monkeypatch.setattr(SearchRange, "get_value", lambda search_range, fraction: 0.0)
    monkeypatch.setattr("cfg_core.search.unit_points._HALTON_POINT_COUNT", 10)  # All points are equivalent.
    methods = "sample.guidance=[cfg, {name: cfg, rescale: {search: [0, 1]}}]"
    cli("sweep", *SINGLE_MODEL_SETTINGS, "sample.w={search: [1, 4]}", methods)

    results = read_results("out")
    assert set(results.guidance) == {"cfg"}
    assert results.w.is_unique
    assert len(read_search_table()) == 4


def test_budget_limits_grid_study(cli):
    # 60 samples × 2 steps × 2 stages × 4 branches: one at w = 0, one at w = 1 and two at w = 2.
    assert re.search(r"Passes +960 ", cli("plan", *SINGLE_MODEL_SETTINGS))
    assert parse_required_budget(cli("sweep", *SINGLE_MODEL_SETTINGS, "sample.budget=959", status=2)) == 960

    with record_batch_sizes() as batch_sizes:
        cli("sweep", *SINGLE_MODEL_SETTINGS, "sample.budget=960")
    assert sum(batch_sizes) == 960
    assert read_verdict("out")["confirmed"] is False


@pytest.mark.slow
def test_shift_ema_length_and_custom_option_are_searched_per_trial(cli):
    Path("rule.py").write_text(
        "def scaled(conditional, unconditional, w, gain):\n    return gain * unconditional.lerp(conditional, w)"
    )
    cli(
        "sweep",
        *TINY_SETTINGS,
        "out=out",
        "sweep.p=[0.1,0.3]",
        "sample.shift={search: [0.3, 3]}",
        "sample.ema={search: [0.01, 0.25]}",
        "sample.guidance={name: rule.py:scaled, gain: {search: [0.5, 1.5]}, label: custom}",
        "sample.w=2",
        "sample.budget=50000",
        "score.features=raw",
    )

    results = read_results("out")
    assert (len(results), set(results.seed), set(results.w)) == (4, {0, 1}, {2})
    manifest = json.loads(Path("out/manifest.json").read_text())
    for search, (_, row) in zip(manifest["searches"], results[results.seed == 0].iterrows(), strict=True):
        gain, shift, ema_length = search["winner"].values()
        assert (row.guidance, row["shift"], row.ema) == (f"custom(gain={gain:g})", shift, ema_length)
        assert Store("out").read_record(row.checkpoint)["recipe"]["ema_length"] == ema_length
    # The evaluator has one file and each of the four models has three. Candidates have none.
    assert len(get_stored_mtimes("out", "checkpoints")) == 1 + 3 * 4


@pytest.mark.parametrize(
    ("setting", "expected_terms"),
    [
        ("sample.guidance={name: cfg, rescale: {search: [0, 2]}}", ["rescale", "less than or equal to 1"]),
        ("sample.guidance={name: cfg, rescale: {search: [1, 0]}}", ["sample.guidance", "[1, 0]"]),
        (
            "sample.guidance={name: cfg, interval: {search: [0, 2]}}",
            ["sample.guidance", "interval", "[{search: [0, 1]}, {search: [2, 20]}]"],
        ),
        ("sample.guidance={name: cfg, eta: {search: [0, 1]}}", ["'eta'"]),
        ("sample.guidance={name: autoguidance, weak_steps: {search: [0.1, 0.5]}}", ["weak_steps"]),
        ("sample.shift={search: [0, 3]}", ["sample.shift", "greater than 0"]),
    ],
)
def test_invalid_range_is_rejected(cli, setting, expected_terms):
    output = cli("sweep", *TINY_SETTINGS, setting, status=2)
    for term in expected_terms:
        assert term in output


def test_interval_unit_conversion_matches_diffusers():
    from diffusers import EulerDiscreteScheduler

    scheduler = EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    sigmas = scheduler.sigmas.flip(0)[1:]
    units = convert_interval_units([float(sigmas[120]), float(sigmas[800])], [False, True, True, False])
    assert units["ddpm_scaled_linear"] == [120, 800]
    assert units["steps"] == [1, 2]

    units = convert_interval_units([0.25, 3], None)
    assert units["time"] == [0.25, 0.8]
    assert units["noise_share"] == [0.2, 0.75]
    assert "steps" not in units
