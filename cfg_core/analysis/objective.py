"""The constrained objective of a study: optimize one score, subject to limits on others."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from cfg_core.errors import InputError
from cfg_core.evaluation.config import ObjectiveConfig

# The default limit is the evaluator's score on real data, clamped to these bounds. Without them, one bad sample in a
# thousand would violate the limit of a nearly perfect evaluator.
_MAX_DEFAULT_ACCURACY = 0.99
_MIN_DEFAULT_CONDITION_ERROR = 0.1
# These distances to the real data do not measure the condition, so minimising one implies a default constraint.
_DISTANCE_METRICS = ("fid", "fid_infinity", "fid_at_floor_count", "kid")


class Constraint(NamedTuple):
    """An upper (`at_most`) or a lower bound on one score."""

    name: str
    at_most: bool
    limit: float


def _build_default_constraints(baseline: Mapping[str, Any]) -> list[Constraint]:
    """Return a constraint for each condition's score in `baseline`, the scores of held-out real data."""
    constraints = []
    for name, value in baseline.items():
        is_interval_end = name.endswith(("_low", "_high")) and name.rpartition("_")[0] in baseline
        if value is None or is_interval_end:
            continue
        match name.partition(".")[0]:
            case "accuracy":
                constraints.append(Constraint(name, False, min(value, _MAX_DEFAULT_ACCURACY)))
            case "condition_error":
                constraints.append(Constraint(name, True, max(value, _MIN_DEFAULT_CONDITION_ERROR)))
            case "reconstruction_error":
                constraints.append(Constraint(name, True, value))
    return constraints


def _get_constraint_order(constraint: Constraint) -> tuple[bool, bool, str, bool]:
    """Return a sort key that puts a minimum accuracy first, and makes the order in the config irrelevant."""
    is_min_accuracy = constraint.name == "accuracy" and not constraint.at_most
    return not is_min_accuracy, constraint.name != "condition_error", constraint.name, constraint.at_most


@dataclass(frozen=True)
class ConstrainedObjective:
    """The score to optimize, and the constraints that a solution must satisfy.

    The analysis converts every objective to the form "minimize loss subject to gain >= min_gain". The loss is the
    objective score, negated if it is maximized. The gain is the constrained score, negated if its limit is an upper
    bound. That is the first constraint, against whose score the objective is plotted. `split_constraints` gives the
    same form for each of the others.

    Attributes:
        score_name: The score to optimize.
        maximises: Whether higher values of that score are better.
        constraint_name: The constrained score.
        at_most: Whether `limit` is an upper bound instead of a lower bound.
        limit: The bound, in the units of the constrained score, or None for no constraint.
        allows_copying: Whether a variant that copies its training data may win.
        later_constraints: The constraints after the first. It is empty if the first has no effective limit.
        has_default_limits: Whether the limits are derived from the scores of held-out real data.
    """

    score_name: str = "fid"
    maximises: bool = False
    constraint_name: str = "accuracy"
    at_most: bool = False
    limit: float | None = None
    allows_copying: bool = False
    later_constraints: tuple[Constraint, ...] = ()
    has_default_limits: bool = field(default=False, compare=False)

    @classmethod
    def from_config(cls, config: ObjectiveConfig, baseline: Mapping[str, Any]) -> Self:
        """Build the objective that a `score` section describes.

        If `config` minimises a distance to the real data and has no constraint, samples must match each condition as
        well as real data does: each limit is the score in `baseline`, but no stricter than an accuracy of 0.99 or a
        condition error of 0.1. Any other objective has only the constraints in `config`.

        Args:
            config: The `score` section.
            baseline: The conditions' scores on held-out real data, such as `accuracy`. It may be empty.
        """
        score_name = config.maximise or config.minimise or "fid"
        objective = cls(score_name, maximises=bool(config.maximise), allows_copying=bool(config.allow_copying))

        constraints = [Constraint(name, False, limit) for name, limit in config.lower_bounds.items()]
        constraints += [Constraint(name, True, limit) for name, limit in (config.at_most or {}).items()]
        if not constraints and not objective.maximises and score_name in _DISTANCE_METRICS:
            constraints = _build_default_constraints(baseline)
            objective = replace(objective, has_default_limits=bool(constraints))
        return objective.replace_constraints(constraints)

    def replace_constraints(self, constraints: Collection[Constraint]) -> Self:
        """Return a copy with `constraints` in a fixed order, or this objective if there are none."""
        if not constraints:
            return self
        effective_constraints = [item for item in constraints if item != Constraint("accuracy", False, 0)]
        first, *others = sorted(effective_constraints or constraints, key=_get_constraint_order)
        return replace(
            self, constraint_name=first.name, at_most=first.at_most, limit=first.limit, later_constraints=tuple(others)
        )

    @property
    def constraints(self) -> list[Constraint]:
        """Every constraint that has an effective limit, in order."""
        if self.effective_limit is None:
            return []
        return [Constraint(self.constraint_name, self.at_most, self.effective_limit), *self.later_constraints]

    def split_constraints(self) -> list[Self]:
        """Return a copy for each constraint, with only that one. The first is included even if it has no limit."""
        later_objectives = [self.replace_constraints([constraint]) for constraint in self.later_constraints]
        return [replace(self, later_constraints=()), *later_objectives]

    def to_loss(self, values: Any) -> Any:
        """Convert objective scores (a number, an array or a table) to losses. The conversion is its own inverse."""
        return 0 - values if self.maximises else values  # Unlike -x, 0 - x never gives -0.0.

    def to_gain(self, values: Any) -> Any:
        """Convert constrained scores to gains, and None to None. The conversion is its own inverse."""
        return 0 - values if self.at_most and values is not None else values

    @property
    def excludes_copying(self) -> bool:
        """Whether a variant that copies its training data is ruled out. A limit on `copied` replaces that rule."""
        return not self.allows_copying and all(constraint.name != "copied" for constraint in self.constraints)

    @property
    def constrains_accuracy(self) -> bool:
        """Whether the constraint, with or without a limit, is a lower bound on accuracy."""
        return self.constraint_name == "accuracy" and not self.at_most

    @property
    def is_default(self) -> bool:
        """Whether FID is minimized and the only constrained score is accuracy, with any lower limit or with none."""
        minimises_fid = self.score_name == "fid" and not self.maximises
        return minimises_fid and self.constrains_accuracy and not self.later_constraints

    @property
    def min_accuracy(self) -> float | None:
        """The limit if it is a lower bound on accuracy, and otherwise None."""
        return self.limit if self.constrains_accuracy else None

    @property
    def effective_limit(self) -> float | None:
        """The limit, or None if there is none or it is a minimum accuracy of 0, which excludes nothing."""
        return None if self.min_accuracy == 0 else self.limit

    @property
    def ranking_limit(self) -> float:
        """The constraint's limit as a number. Without one, it is ∞ for an upper bound and 0 for a lower bound."""
        if self.effective_limit is not None:
            return self.effective_limit
        return math.inf if self.at_most else 0

    @property
    def required_scores(self) -> list[str]:
        """The names of the scores that every cell must have."""
        return list(dict.fromkeys([self.score_name, *(constraint.name for constraint in self.constraints)]))

    @property
    def objective_key(self) -> str:
        """The key of the `score` section that names the objective score."""
        return "maximise" if self.maximises else "minimise"

    @property
    def constraint_key(self) -> str:
        """The key of the `score` section that holds a constraint in this direction."""
        return "at_most" if self.at_most else "at_least"

    @property
    def constraint_config_key(self) -> str:
        """The dotted config key with which a user changes the limit."""
        return "score.min_accuracy" if self.constrains_accuracy else f"score.{self.constraint_key}"

    @property
    def limit_noun(self) -> str:
        """The noun in messages: "accuracy" for only a lower bound on accuracy, or else "constraint" or its plural."""
        if self.later_constraints:
            return "constraints"
        return "accuracy" if self.constrains_accuracy else "constraint"

    def get_config_key(self, score_name: str) -> str:
        """Return the dotted config key that selects `score_name`, which is one of `required_scores`."""
        keys = {objective.constraint_name: objective.constraint_config_key for objective in self.split_constraints()}
        return f"score.{self.objective_key}" if score_name == self.score_name else keys[score_name]

    def to_config(self) -> dict[str, Any]:
        """Return the `score` entries for the objective score and its limits. `allows_copying` is not included."""
        config: dict[str, Any] = {self.objective_key: self.score_name}
        for objective in self.split_constraints():
            if objective.limit is not None:
                config.setdefault(objective.constraint_key, {})[objective.constraint_name] = objective.limit
        return config

    def validate_scores_available(self, available_scores: Collection[str], subject: str) -> None:
        """Check that every required score is among `available_scores`.

        Args:
            available_scores: The names of the scores that the cells have.
            subject: The subject and verb of the error message, such as "the cells of digits have".

        Raises:
            InputError: If a required score is missing.
        """
        for name in self.required_scores:
            if name in available_scores:
                continue
            cause = "accuracy requires labels, so " if name == "accuracy" else ""
            raise InputError(
                f"{self.get_config_key(name)}: {cause}{subject} no score {name!r}. "
                f"Choose from {', '.join(available_scores)}."
            )
