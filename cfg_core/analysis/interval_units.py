"""Conversion of a guidance interval from noise levels to the units of other libraries."""

from collections.abc import Sequence

import numpy as np

from cfg_core.analysis.analysis import Analysis
from cfg_core.models.external.discrete import DDPM
from cfg_core.storage.store import Record

UNIT_DESCRIPTIONS = {
    "sigma": "Noise level σ, as in EDM, k-diffusion and this study",
    "time": "Time on the linear path, from 0 at noise, as in SiT and flow_matching",
    "noise_share": "The sigma of SD3 and FLUX, from 1 at noise",
    "ddpm_linear": "Timestep of 1,000, with the betas of DDPM, ADM and DiT",
    "ddpm_scaled_linear": "Timestep of 1,000, with the betas of Stable Diffusion 1, 2 and XL",
    "steps": "The first and the last guided step of this study's solver, counted from 0",
}


def convert_interval_units(interval: Sequence[float], guided_steps: Sequence[bool] | None) -> Record:
    """Express a guidance interval in each unit of `UNIT_DESCRIPTIONS`.

    A noise level σ corresponds to the time 1 / (1 + σ) and the noise fraction σ / (1 + σ). Its DDPM timestep is the t
    whose σ_t = √(1 / ᾱ_t − 1) is nearest.

    Args:
        interval: The lower and the upper noise level σ.
        guided_steps: Whether each solver step is guided, or None if that is unknown.

    Returns:
        An ascending pair for each unit. "steps" is omitted if no step is known to be guided.
    """
    sigmas = np.array(interval, float)
    intervals: Record = {
        "sigma": _round_and_sort(sigmas),
        "time": _round_and_sort(1 / (1 + sigmas)),
        "noise_share": _round_and_sort(sigmas / (1 + sigmas)),
    }
    for schedule_name in ("ddpm_linear", "ddpm_scaled_linear"):
        intervals[schedule_name] = _find_nearest_timesteps(schedule_name, sigmas)

    step_indices = np.flatnonzero(guided_steps or ())
    if len(step_indices):
        intervals["steps"] = [int(step_indices[0]), int(step_indices[-1])]
    return intervals


def get_winner_interval(analysis: Analysis) -> Record | None:
    """Return the best variant's guidance interval in every unit, or None if `analysis` has no such interval."""
    if not (analysis.studies and analysis.verdict):
        return None

    cell = analysis.verdict.best.cells.iloc[0]
    curve = analysis.get_study(cell).manifest.curves[cell.curve]
    guidance = curve.sampler.get("guidance")
    interval = guidance.get("interval") if isinstance(guidance, dict) else None
    return convert_interval_units(interval, curve.guided_steps) if interval else None


def _round_and_sort(values: np.ndarray) -> list[float]:
    """Return `values` rounded to three significant digits, in ascending order."""
    return sorted(float(f"{value:.3g}") for value in values)


def _find_nearest_timesteps(schedule_name: str, sigmas: np.ndarray) -> list[int]:
    """Return, for each of `sigmas`, the timestep of the DDPM schedule whose noise level is nearest."""
    alphas_cumprod = np.array(DDPM(name=schedule_name).to_discrete(False).alphas_cumprod)
    timestep_sigmas = np.sqrt(1 / alphas_cumprod - 1)
    return [int(np.abs(timestep_sigmas - sigma).argmin()) for sigma in sigmas]
