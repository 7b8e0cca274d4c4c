"""The logarithmic or linear scale on which losses are averaged and compared."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.score_ranges import get_score_range
from cfg_core.evaluation.display_names import SIGNED_METRICS

_ZERO_TOLERANCE = 1e-9  # A loss below this fraction of the median magnitude is rounding error.
_LOG_EPSILON = 1e-15  # This fraction of the median magnitude keeps the logarithm of a zero loss finite.
_MAX_EXPONENT = 700  # exp overflows slightly above this value.
_MIN_RATIO = 1e-9  # The lower bound of a ratio of losses, which keeps its logarithm finite.


@dataclass(frozen=True)
class LossScale:
    """An increasing transform T of the loss, under which differences are tested.

    Losses that all have the sign s are compared by ratios: T(loss) = s log(s · loss). Losses that reach or cross zero
    are compared by differences: T(loss) = loss / unit. A gap is a difference of transformed losses.

    Attributes:
        sign: The common sign s of the losses, or 0 for the linear scale.
        unit: The median magnitude of the nonzero losses.
        min_loss: The lowest loss that the range of the objective score allows.
    """

    sign: int = 1
    unit: float = 1.0
    min_loss: float = -math.inf

    @classmethod
    def from_losses(cls, objective: ConstrainedObjective, losses: ArrayLike) -> Self:
        """Select the log scale if all `losses` of `objective` are nonzero with one sign, and else the linear scale.

        The scale is also linear for negative estimates of a distance, such as KID.
        """
        values = np.asarray(losses, float)
        magnitudes = np.abs(values[values != 0])
        unit = float(np.median(magnitudes)) if len(magnitudes) else 1.0

        if (values > _ZERO_TOLERANCE * unit).all():
            sign = 1
        elif (values < -_ZERO_TOLERANCE * unit).all():
            sign = -1
        else:
            sign = 0
        if objective.score_name in SIGNED_METRICS and objective.to_loss(sign) < 0:
            sign = 0  # Negative estimates of a distance have no meaningful ratio.

        low, high = get_score_range(objective.score_name, objective.to_loss(values))
        return cls(sign, unit, min_loss=objective.to_loss(high if objective.maximises else low))

    def transform(self, loss: Any) -> Any:
        """Compute T(`loss`) for a number or an array."""
        if not self.sign:
            return loss / self.unit
        return self.sign * np.log(self.sign * loss + _LOG_EPSILON * self.unit)

    def inverse_transform(self, transformed_loss: Any) -> Any:
        """Compute T⁻¹(`transformed_loss`) for a number or an array."""
        if not self.sign:
            return transformed_loss * self.unit
        return self.sign * np.exp(self.sign * transformed_loss)

    def compute_mean(self, losses: np.ndarray) -> float:
        """Compute T⁻¹(mean(T(`losses`))): the geometric mean on the log scale, and otherwise the arithmetic mean."""
        # The loss `sign` is the one that T maps to 0.
        return self.shift_loss(self.sign, float(self.transform(losses).mean()))

    def compute_gap(self, best_loss: float, competitor_loss: float) -> float:
        """Compute the gap T(`competitor_loss`) − T(`best_loss`)."""
        if not self.sign:
            return (competitor_loss - best_loss) / self.unit
        return self.sign * math.log(competitor_loss / best_loss)

    def shift_loss(self, loss: float, gap: float) -> float:
        """Compute T⁻¹(T(`loss`) + `gap`), the loss that is worse than `loss` by `gap`."""
        return loss * math.exp(self.sign * gap) if self.sign else loss + gap * self.unit

    def get_gap_unit(self, best_loss: float, competitor_loss: float) -> float:
        """Return the difference in loss per unit of the gap between two losses.

        On the log scale this is their logarithmic mean, (b − a) / log(b / a). Dividing the standard error of their
        difference by it gives an equivalent test of the gap, however close to 0 either loss is.
        """
        if not self.sign or math.isclose(best_loss, competitor_loss, rel_tol=1e-6):
            return self.get_reference_magnitude(best_loss)
        return (competitor_loss - best_loss) / self.compute_gap(best_loss, competitor_loss)

    def get_dip_bound(self, loss: np.ndarray) -> np.ndarray:
        """Return the lowest value that an interpolated curve may take next to a knot with this `loss`.

        The bound is better than `loss` by a factor of 2, or by half of `unit`, and is at least `min_loss`.
        """
        bound = loss / 2.0**self.sign if self.sign else loss - self.unit / 2
        return np.maximum(bound, self.min_loss)

    def get_reference_magnitude(self, loss: float) -> float:
        """Return the denominator of a relative difference from `loss`: |loss| on the log scale, or else `unit`."""
        return abs(loss) if self.sign else self.unit

    def is_worse(self, loss: float, reference_loss: float, tolerance: float) -> bool:
        """Return whether `loss` exceeds `reference_loss` by more than the relative `tolerance`."""
        return loss - reference_loss > tolerance * self.get_reference_magnitude(reference_loss)

    def gap_to_relative(self, gap: float) -> float:
        """Convert `gap` to a relative difference in loss: s (exp(s · gap) − 1), or `gap` on the linear scale."""
        if not self.sign:
            return gap
        return self.sign * math.expm1(min(self.sign * gap, _MAX_EXPONENT))

    def gap_to_reported(self, gap: float) -> float:
        """Convert `gap` to a relative difference on the log scale, and to a difference in loss on the linear scale."""
        return self.gap_to_relative(gap) if self.sign else gap * self.unit

    def relative_to_gap(self, relative_difference: float) -> float:
        """Convert a relative difference in loss, such as a tolerance, to a gap. It inverts `gap_to_relative`."""
        if not self.sign:
            return relative_difference
        return self.sign * math.log1p(max(self.sign * relative_difference, _MIN_RATIO - 1))
