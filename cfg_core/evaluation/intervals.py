"""95% confidence intervals, and Hsu's multiple comparisons with the best."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from cfg_core.evaluation.frechet import FrechetEstimate

Z_95 = 1.959963984540054  # The 97.5% quantile of the standard normal distribution.
# FID's interval is first order in the samples. With fewer samples per feature than this, its coverage is too low.
MIN_SAMPLES_PER_FEATURE = 4
_MIN_VALUES_FOR_RANGE = 20  # The extremes of fewer values are too narrow a range for a 95% interval of their mean.
_RANK_TOLERANCE = 1e-9

Range = tuple[float, float]
_CANDIDATE_RANGES: tuple[Range, ...] = ((0, 1), (0, 100), (0, math.inf), (-math.inf, 0), (-1, 1))


def compute_standard_error(influence: np.ndarray, labels: np.ndarray) -> float:
    """Compute the standard error of a statistic from its per-sample influences.

    Class counts are fixed, so only the variance within classes contributes.

    Args:
        influence: Each sample's influence (N,). For the difference of two cells with the same noise, pass the
            difference of their influences.
        labels: Each sample's class (N,).

    Returns:
        The standard error, or NaN if no class has two samples.
    """
    classes, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(labels) <= len(classes):
        return math.nan
    class_means = np.bincount(class_indices, influence) / class_counts
    residuals = influence - class_means[class_indices]
    return math.sqrt(np.square(residuals).sum() / (len(labels) - len(classes)) / len(labels))


def compute_fid_interval(estimate: FrechetEstimate, labels: np.ndarray, feature_count: int) -> Range:
    """Compute the 95% interval of the expected FID at this sample count.

    FID's standard deviation grows with its square root, so the interval is symmetric in the root. Below half the root,
    the lower end continues as a hyperbola with the same slope, so it approaches 0 and is never clipped.

    Args:
        estimate: The distance and the samples' influences.
        labels: Each sample's class (N,).
        feature_count: The dimension of the feature space.

    Returns:
        The ends. Both are NaN if there are too few samples.
    """
    variance = compute_standard_error(estimate.influence.cpu().numpy(), labels) ** 2
    if len(labels) < MIN_SAMPLES_PER_FEATURE * feature_count or math.isnan(variance):
        return math.nan, math.nan

    # Leave-one-out influences count the second-order variance twice, so it is subtracted once.
    deviation = math.sqrt(max(variance - estimate.second_order, variance / 2))
    root = math.sqrt(estimate.distance)
    # The lower bound on the denominator keeps the half-width finite as FID approaches 0.
    half_width = Z_95 * deviation / (2 * max(root, math.sqrt(deviation) / 4)) if deviation else 0.0
    low_root = root - half_width if half_width <= root / 2 else root**2 / (4 * half_width)
    return low_root**2, (root + half_width) ** 2


def compute_wilson_interval(proportion: float, count: int) -> Range:
    """Compute Wilson's 95% interval of a `proportion` of `count` trials.

    Its ends solve (μ − proportion)² = z² μ (1 − μ) / count. SciPy's version rejects the fractional number of successes
    of a mean over seeds, and importing scipy.stats would take each worker most of a second.
    """
    weight = Z_95**2 / count
    centre = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    low = centre - half_width if proportion > 0 else 0.0
    high = centre + half_width if proportion < 1 else 1.0
    return low, high


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Compute the 97.5% quantile of Student's t distribution with `degrees_of_freedom`."""
    return float(special.stdtrit(degrees_of_freedom, 0.975))


@cache
def compute_dunnett_quantile(comparison_count: int, degrees_of_freedom: int) -> float:
    """Compute the one-sided 95% quantile of the maximum of `comparison_count` t statistics that share a control."""
    normal_nodes, normal_weights = special.roots_hermitenorm(64)
    levels, level_weights = special.roots_sh_legendre(256)
    deviations = np.sqrt(special.chdtri(degrees_of_freedom, levels) / degrees_of_freedom)

    def compute_excess_coverage(quantile: float) -> float:
        """Return the probability that every t statistic is below `quantile`, minus 0.95."""
        probabilities = special.ndtr(normal_nodes[:, None] + math.sqrt(2) * quantile * deviations) ** comparison_count
        return normal_weights @ probabilities @ level_weights / normal_weights.sum() - 0.95

    # The root lies between Student's quantile and Bonferroni's.
    low, high = special.stdtrit(degrees_of_freedom, [0.95, 1 - 0.05 / comparison_count])
    return float(optimize.brentq(compute_excess_coverage, 0.9 * low, 1.1 * high, xtol=1e-10))


def compute_hsu_quantile(comparison_count: int, degrees_of_freedom: int, analysis_count: int = 1) -> float:
    """Compute how many standard errors a variant may lie behind the best by chance, in Hsu's test.

    This is Dunnett's quantile, widened as much as Student's is by dividing each comparison's error rate among the
    interim analyses.

    Args:
        comparison_count: The number of variants that are compared with the best.
        degrees_of_freedom: Those of the residual standard deviation.
        analysis_count: The number of interim analyses.
    """
    error_rate = 0.05 / comparison_count
    corrected, uncorrected = special.stdtrit(degrees_of_freedom, [1 - error_rate / analysis_count, 1 - error_rate])
    return compute_dunnett_quantile(comparison_count, degrees_of_freedom) * float(corrected / uncorrected)


class VariantFit(NamedTuple):
    """A least-squares fit of the scores of V variants.

    Attributes:
        means: Each variant's mean (V,), adjusted as if it had every seed.
        variances: The variance of each pair's difference (V, V), in units of one score's variance.
        deviation: The residual standard deviation of one score.
        degrees_of_freedom: The residual degrees of freedom.
    """

    means: np.ndarray
    variances: np.ndarray
    deviation: float
    degrees_of_freedom: int


def fit_variant_means(scores: np.ndarray) -> VariantFit:
    """Fit score = variant effect + seed effect by least squares.

    Seed effects are included only if shared seeds connect all variants. The variant effects are eliminated from the
    normal equations (the intra-block analysis of Yates 1940), so the linear system has one row for each seed.

    Args:
        scores: An array (variants, seeds), in which NaN marks a missing score.
    """
    is_present = ~np.isnan(scores)
    seed_counts = is_present.sum(1)
    inverse_counts = np.divide(1, seed_counts, out=np.zeros(len(scores)), where=seed_counts > 0)
    seed_weights = is_present * inverse_counts[:, None]
    raw_means = np.nanmean(scores, 1)

    information = np.diag(is_present.sum(0)) - is_present.T @ seed_weights
    inverse, rank = linalg.pinvh(information, atol=_RANK_TOLERANCE, return_rank=True)
    is_connected = seed_counts.all() and rank == is_present.any(0).sum() - 1
    if not is_connected:
        inverse = np.zeros_like(inverse)
        rank = 0
    seed_effects = inverse @ np.nansum(scores - raw_means[:, None], 0)  # They sum to 0.
    means = raw_means if is_present.all() else raw_means - seed_weights @ seed_effects

    degrees_of_freedom = int(seed_counts.sum() - np.count_nonzero(seed_counts) - rank)
    deviation = math.nan
    if degrees_of_freedom:
        residuals = scores - means[:, None] - seed_effects
        deviation = float(np.linalg.norm(residuals[is_present]) / math.sqrt(degrees_of_freedom))

    covariances = np.diag(inverse_counts) + seed_weights @ inverse @ seed_weights.T
    variances = covariances.diagonal()
    return VariantFit(
        means=means,
        variances=(variances[:, None] + variances - 2 * covariances).clip(0),
        deviation=deviation,
        degrees_of_freedom=degrees_of_freedom,
    )


def compute_hsu_margins(fit: VariantFit, min_deviation: float = 0, analysis_count: int = 1) -> np.ndarray:
    """Compute the margins of Hsu's multiple comparisons with the best.

    Args:
        fit: The fit of V variants.
        min_deviation: A lower bound on the standard deviation of one score.
        analysis_count: The number of interim analyses.

    Returns:
        How far each variant may lie behind each other one by chance (V, V). All NaN without replicates.
    """
    if not fit.degrees_of_freedom:
        return np.full_like(fit.variances, math.nan)
    quantile = compute_hsu_quantile(max(1, len(fit.means) - 1), fit.degrees_of_freedom, analysis_count)
    return quantile * max(fit.deviation, min_deviation) * np.sqrt(fit.variances)


def infer_range(values: np.ndarray) -> Range:
    """Return the first of [0, 1], [0, 100], [0, ∞), (−∞, 0], [−1, 1] and (−∞, ∞) that holds all non-NaN `values`."""
    for low, high in _CANDIDATE_RANGES:
        if not ((values < low) | (values > high)).any():
            return low, high
    return -math.inf, math.inf


def compute_score_interval(mean: float, half_width: float, value_range: Range) -> Range:
    """Convert the symmetric interval `mean` ± `half_width` to one that lies inside `value_range`.

    It generalises Wilson's score interval (1927). For a range [a, b], the variance at a true mean μ is taken to be
    proportional to V(μ) = (μ − a)(b − μ), without the factor of an infinite end. The interval's ends solve
    (μ − mean)² = half_width² V(μ) / V(mean). Far from a and b, it is the symmetric interval.

    Returns:
        The ends. Both are NaN if `mean` is not strictly inside the range.
    """
    distance_below = mean - value_range[0]
    distance_above = value_range[1] - mean
    if not (distance_below > 0 and distance_above > 0):
        return math.nan, math.nan

    # With μ = mean + half_width · x, the equation is x² = (1 + u x)(1 − v x).
    u = half_width / distance_below
    v = half_width / distance_above
    centre = (u - v) / 2
    radius = math.sqrt(1 + (u + v) ** 2 / 4)
    far_root = centre + math.copysign(radius, centre)
    low, high = sorted([far_root / (1 + u * v), -1 / far_root])
    return max(value_range[0], mean + half_width * low), min(value_range[1], mean + half_width * high)


def compute_mean_interval(values: np.ndarray) -> Range:
    """Compute the 95% interval of the mean of per-sample `values` (N,), inside the range that they can have.

    Values of 0 and 1 get Wilson's interval. Any others get Student's. If that reaches halfway to an end of their
    range, `compute_score_interval` converts it to lie inside. The range is that between their extremes, or their
    inferred range if they are few and all distinct.

    Returns:
        The ends. Both are NaN if the values are all equal and not 0 or 1, since nothing then measures their spread.
    """
    mean = float(values.mean())
    distinct_values = np.unique(values)
    if np.isin(distinct_values, (0, 1)).all():
        return compute_wilson_interval(mean, len(values))
    if len(distinct_values) == 1:
        return math.nan, math.nan

    half_width = compute_t_quantile(len(values) - 1) * float(values.std(ddof=1)) / math.sqrt(len(values))
    low, high = float(distinct_values[0]), float(distinct_values[-1])
    if len(distinct_values) == len(values) < _MIN_VALUES_FOR_RANGE:
        low, high = infer_range(values)
    if 2 * half_width < min(mean - low, high - mean):
        return mean - half_width, mean + half_width
    return compute_score_interval(mean, half_width, (low, high))
