"""Construction of a joint search's candidates: at new points, or from the manifest of a run that finished it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.sampler_space import SearchPoint
from cfg_core.errors import InputError
from cfg_core.flow.noise import derive_seed
from cfg_core.search.joint_search import Candidate, JointSearch
from cfg_core.search.plan import Plan
from cfg_core.search.strategies.grid import build_variant
from cfg_core.search.variant import Variant
from cfg_core.storage.manifest import Manifest, SearchEntry

_MIN_SAMPLE_COUNT = 64
_SAMPLE_COUNT_DIVISOR = 8


def get_search_seed(search: JointSearch) -> int:
    """Return the seed of the candidates' noise and of the search's random points, derived from its first model's."""
    return derive_seed("search", search.models[0].seed)


def get_initial_sample_count(plan: Plan) -> int:
    """Return a new candidate's samples at each w: 1/8 of the full count, at least 64, and at most the full count."""
    full_count = plan.evaluation_spec.count
    return min(full_count, max(_MIN_SAMPLE_COUNT, full_count // _SAMPLE_COUNT_DIVISOR))


def build_point_variant(plan: Plan, search: JointSearch, point: SearchPoint) -> Variant:
    """Build the variant whose sampler has the values of `point` in place of the ranges of `search`."""
    search_space = search.search_space.bind_point(point)
    return build_variant(plan, search.trial_key, search.models, search.columns, search_space)


def build_candidate(
    plan: Plan,
    search: JointSearch,
    point: SearchPoint,
    weights: Iterable[float],
    sample_count: int,
    predecessor: Candidate | None = None,
) -> Candidate:
    """Build the candidate that evaluates `point` on the first seed's model, at each valid one of `weights`.

    Each task has `sample_count` samples, and reuses those that `predecessor` has at the same weight.

    Raises:
        InputError: If no sampler can be built at `point`.
    """
    variant = build_point_variant(plan, search, point)
    prefix_tasks = {task.w: task for task in predecessor.tasks} if predecessor else {}
    tasks = [
        plan.build_task(
            variant.models[0],
            variant.sampler,
            w,
            count=sample_count,
            is_low_fidelity=plan.can_use_low_fidelity,
            stores_features=True,
            noise_seed=get_search_seed(search),
            prefix_task=prefix_tasks.get(w),
        )
        for w in weights
        if not variant.get_rejection_reason(w)
    ]
    return Candidate(point, tuple(tasks), predecessor)


def iter_new_candidates(
    plan: Plan, search: JointSearch, unit_points: Iterable[np.ndarray], batch: Sequence[Candidate] = ()
) -> Iterator[Candidate]:
    """Yield a candidate at each valid point of `unit_points`, unless `search` or `batch` has an equivalent one.

    `unit_points` are coordinates in [0, 1] along each range. A point is valid if its sampler can be built and accepts
    one of the search's weights. The tasks have the initial sample count.
    """
    equivalence_keys = set(map(_get_equivalence_key, (*search.candidates, *batch)))
    for point in map(search.from_unit_point, unit_points):
        try:
            candidate = build_candidate(plan, search, point, search.weights, get_initial_sample_count(plan))
        except InputError:  # For example, the lower end of a guidance interval exceeds its upper end.
            continue
        if not candidate.tasks:
            continue

        equivalence_key = _get_equivalence_key(candidate)
        if equivalence_key not in equivalence_keys:
            equivalence_keys.add(equivalence_key)
            yield candidate


def find_finished_search(plan: Plan, search: JointSearch) -> tuple[SearchEntry, list[Candidate]] | None:
    """Return the manifest entry and the candidates of an earlier run that finished `search`, or None if none did.

    That run must have had the same objective and `sample.budget` and no failed search, and each of its evaluations must
    have the key that `plan` gives it.
    """
    for manifest in plan.previous_manifests:
        has_same_budget = manifest.study.sample.budget == plan.config.sample.budget
        if search.file not in manifest.keeps or manifest.problems or not has_same_budget:
            continue
        if _get_stored_objective(plan, manifest) != plan.constrained_objective:
            continue
        for entry in manifest.searches:
            candidates = _rebuild_candidates(plan, search, entry)
            if candidates:
                return entry, candidates
    return None


def _get_stored_objective(plan: Plan, manifest: Manifest) -> ConstrainedObjective:
    """Return the objective of `manifest`, with the default limits that follow from the baseline of `plan`."""
    return StudyResults(plan.store, manifest, {manifest.baseline: plan.baseline}).objective


def _rebuild_candidates(plan: Plan, search: JointSearch, entry: SearchEntry) -> list[Candidate]:
    """Return the candidates that `entry` lists, or [] if it has no winner or describes a search other than `search`."""
    if not entry.winner or entry.ranges != {name: search_range.bounds for name, search_range in search.ranges.items()}:
        return []

    candidates: list[Candidate] = []
    groups = groupby(entry.probes, lambda item: (search.normalize_point(item.point), item.count))
    for (point, sample_count), group in groups:
        evaluations = list(group)
        weights = [evaluation.point["w"] for evaluation in evaluations]
        predecessor = next((candidate for candidate in reversed(candidates) if candidate.point == point), None)
        try:
            candidate = build_candidate(plan, search, point, weights, sample_count, predecessor)
        except InputError:
            return []
        if [task.key for task in candidate.tasks] != [evaluation.file for evaluation in evaluations]:
            return []
        candidates.append(candidate)
    return candidates


def _get_equivalence_key(candidate: Candidate) -> Hashable:
    """Return a key that is equal for candidates with equal samples, such as intervals that cover the same steps."""
    guided_steps = candidate.tasks[-1].guided_steps
    if not guided_steps:
        return tuple(candidate.point.values())
    other_values = [value for name, value in candidate.point.items() if ".interval." not in name]
    return (*guided_steps, *other_values)
