"""Reading of reference statistics: the arrays `mu` and `sigma` in an .npz file, as ADM and pytorch-fid write them."""

import zipfile

import numpy as np
import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.utils.hub import wrap_load_errors
from cfg_core.utils.paths import expand_user

_REQUIRED_ARRAYS = {"mu", "sigma"}
STATISTICS_ARRAYS = _REQUIRED_ARRAYS | {"mu_s", "sigma_s"}  # ADM's reference files have all four.


def _read_array_names(source: str) -> set[str]:
    """Return the names of the arrays in an .npz file, or an empty set if `source` is not one."""
    path = expand_user(source)
    if not path.is_file() or not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def has_statistics(source: str) -> bool:
    """Return True if `source` is the path of an .npz file with the arrays `mu` and `sigma`."""
    return _read_array_names(source) >= _REQUIRED_ARRAYS


def has_only_statistics(source: str) -> bool:
    """Return True if `source` is the path of an .npz file with reference statistics and no other arrays."""
    return _REQUIRED_ARRAYS <= _read_array_names(source) <= STATISTICS_ARRAYS


def read_statistics(source: str, config_key: str) -> tuple[Tensor, Tensor]:
    """Read the feature statistics in the .npz file at `source`.

    Returns:
        The mean, of shape (D,), and the covariance, of shape (D, D), as float64 tensors.

    Raises:
        InputError: If the arrays are missing, have other shapes or are not finite. The message names `config_key`.
    """
    if not has_statistics(source):
        raise InputError(
            f"{config_key}: {source} is not an .npz file with the arrays mu and sigma. "
            f"Set {config_key} to a file of reference statistics."
        )
    with wrap_load_errors(f"{config_key}: cannot read {source}"), np.load(expand_user(source)) as file:
        mean = torch.from_numpy(file["mu"].astype(np.float64))
        covariance = torch.from_numpy(file["sigma"].astype(np.float64))

    if mean.ndim != 1 or covariance.shape != (len(mean), len(mean)):
        raise InputError(
            f"{config_key}: in {source}, mu is {tuple(mean.shape)} and sigma {tuple(covariance.shape)}. "
            "Save them with the shapes (D,) and (D, D)."
        )
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        raise InputError(f"{config_key}: the statistics in {source} contain NaN or infinity. Compute them again.")
    return mean, covariance
