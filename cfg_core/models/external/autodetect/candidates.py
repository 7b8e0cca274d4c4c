"""Enumerating the candidate conventions of a callable, and selecting the one with the lowest denoising error."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, get_args

from torch import Tensor

from cfg_core.flow.loss import Prediction
from cfg_core.models.codecs import Units
from cfg_core.models.external.autodetect.denoising import DenoisingTest, is_significantly_lower
from cfg_core.models.external.conventions import Conventions
from cfg_core.models.external.discrete import DDPM, DDPM_SCHEDULES, parse_pretrained_schedule
from cfg_core.models.external.edm import EDM
from cfg_core.registry import SCHEDULES

_RELATIVE_SIGMA_RANGE = (0.3, 6.0)
# A candidate's errors are multiplied by these factors, so that it is selected only if it is clearly better.
_CONTRADICTION_PENALTY = 1.05
_PENALTY_PER_DEVIATION = 1.03
# A candidate is informative only if its error is below this fraction of the baseline's.
_MAX_BASELINE_ERROR_FRACTION = 0.95
# A candidate is pruned without a significance test if its error exceeds the best error by this factor.
_PRUNING_ERROR_RATIO = 2.0


class BestCandidate(NamedTuple):
    """The result of `select_best_candidate`.

    Attributes:
        conventions: The selected conventions.
        labels: The label that the model received for each real sample, (SAMPLE_COUNT,).
        beats_baseline: Whether the error is significantly below the baseline's. If not, the model is too weak for
            the selection to be meaningful.
    """

    conventions: Conventions
    labels: Tensor
    beats_baseline: bool


def find_contradicted_fields(candidate: Conventions, declared: Mapping[str, Any]) -> list[str]:
    """Return the names of the fields in `declared`, given as config values, that differ in `candidate`.

    `velocity_to` is ignored unless `candidate` predicts a velocity.
    """
    values = candidate.to_dict()
    if candidate.predicts != "velocity":
        values["velocity_to"] = None  # The direction applies only to a velocity.
    return [name for name, value in declared.items() if values[name] not in (value, None)]


def has_required_fields(declared: Mapping[str, Any]) -> bool:
    """Return True if `declared` has both `predicts` and `schedule`, the conventions that have no default."""
    return {"predicts", "schedule"} <= declared.keys()


def _iter_candidates(declared: Mapping[str, Any], units_options: Sequence[Units]) -> Iterator[Conventions]:
    """Yield combinations of schedule, time range, units, prediction and velocity direction, with duplicates.

    They cover the `declared` values, the common values and `units_options`. Candidates that differ only in how the
    output is interpreted are adjacent, so that they can share a forward pass.
    """
    schedules = [*filter(None, [declared.get("schedule")]), *SCHEDULES, *DDPM_SCHEDULES, "edm"]
    all_units = [declared.get("units"), *units_options]
    for schedule in map(parse_pretrained_schedule, schedules):
        if isinstance(schedule, EDM):  # Its time argument is σ, and it has no velocity parameterization.
            for units, predicts in product(all_units, ("clean", "noise")):
                yield Conventions.from_values(schedule, predicts, units=units)
            continue

        if isinstance(schedule, DDPM):
            time_ranges = [(schedule.last_timestep, 0), (0, schedule.last_timestep), (1, 0)]
        else:
            time_ranges = [(0, 1), (1, 0)]
            if schedule.name in ("linear", "cosine"):
                time_ranges += [(1000, 0), (0, 1000)]
        combinations = product([declared.get("time"), *time_ranges], all_units, get_args(Prediction), ("data", "noise"))
        for time, units, predicts, velocity_to in combinations:
            yield Conventions.from_values(schedule, predicts, time=time, units=units, velocity_to=velocity_to)


def compute_candidate_penalties(
    declared: Mapping[str, Any], units_options: Sequence[Units]
) -> dict[Conventions, float]:
    """Return every candidate, with the factor that its errors are multiplied by.

    Args:
        declared: The config values of the fields of `Conventions` that the user set.
        units_options: The data scalings to try, in addition to a declared one.

    Returns:
        The factor of each candidate. It is 1 if the candidate matches `declared` and has defaults in its other fields.
    """
    penalties = {}
    for candidate in dict.fromkeys(_iter_candidates(declared, units_options)):
        contradicted_fields = find_contradicted_fields(candidate, declared)
        deviating_fields = {*contradicted_fields, *(candidate.get_non_default_fields().keys() - declared.keys())}
        contradiction_penalty = _CONTRADICTION_PENALTY if contradicted_fields else 1
        penalties[candidate] = contradiction_penalty * _PENALTY_PER_DEVIATION ** len(deviating_fields)
    return penalties


def select_best_candidate(test: DenoisingTest, penalties: Mapping[Conventions, float], labels: Tensor) -> BestCandidate:
    """Select conventions by racing: double the sample count, and prune candidates that are worse than the best.

    Among the candidates that remain, the one with the lowest penalty is selected, and then the lowest error.

    Args:
        test: The model and the real samples.
        penalties: The result of `compute_candidate_penalties`.
        labels: The model's label for each real sample, (SAMPLE_COUNT,).
    """
    remaining = list(penalties)
    for sample_count in test.sample_counts:
        errors = {
            candidate: test.compute_errors(candidate, labels[:sample_count], _RELATIVE_SIGMA_RANGE)
            for candidate in remaining
        }
        penalized_errors = {candidate: errors[candidate] * penalties[candidate] for candidate in remaining}
        best = min(remaining, key=lambda candidate: float(penalized_errors[candidate].mean()))
        remaining = [
            candidate for candidate in remaining if _is_competitive(penalized_errors[candidate], penalized_errors[best])
        ]

        baseline_errors = test.compute_baseline_errors(best.units, sample_count, _RELATIVE_SIGMA_RANGE)
        threshold = _MAX_BASELINE_ERROR_FRACTION * baseline_errors
        beats_baseline = is_significantly_lower(errors[best], threshold)
        if is_significantly_lower(threshold, errors[best]) or (beats_baseline and len(remaining) == 1):
            break

    simplest = min(remaining, key=lambda candidate: (penalties[candidate], float(errors[candidate].mean())))
    return BestCandidate(simplest, labels, beats_baseline)


def _is_competitive(errors: Tensor, best_errors: Tensor) -> bool:
    """Return True unless the paired `errors` exceed `best_errors` significantly or by `_PRUNING_ERROR_RATIO`."""
    is_within_ratio = bool(errors.mean() <= _PRUNING_ERROR_RATIO * best_errors.mean())
    return is_within_ratio and not is_significantly_lower(best_errors, errors)


def has_lower_error(test: DenoisingTest, first: BestCandidate, second: BestCandidate) -> bool:
    """Return True if `first` has a significantly lower denoising error than `second`, each with its labels."""

    def compute_error_pair(sample_count: int) -> tuple[Tensor, Tensor]:
        """Return the errors of `first` and of `second` on the first `sample_count` real samples."""
        return (
            test.compute_errors(first.conventions, first.labels[:sample_count], _RELATIVE_SIGMA_RANGE),
            test.compute_errors(second.conventions, second.labels[:sample_count], _RELATIVE_SIGMA_RANGE),
        )

    return bool(test.compare_sequentially(compute_error_pair))
