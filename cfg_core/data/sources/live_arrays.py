"""The reader of arrays and tensors in the caller's memory."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.config import DataConfig
from cfg_core.data.sources.arrays import ArraySource
from cfg_core.errors import InputError

_NUMPY_FLOAT_DTYPES = (torch.float16, torch.float32, torch.float64)


def convert_to_array(value: Any) -> np.ndarray:
    """Return a tensor, an array or a sequence as a NumPy array, which shares the memory of a CPU tensor or an array.

    A float dtype that NumPy lacks becomes float32, and an object array becomes an array of its elements' type.
    """
    if isinstance(value, Tensor):
        has_numpy_dtype = not value.is_floating_point() or value.dtype in _NUMPY_FLOAT_DTYPES
        return (value if has_numpy_dtype else value.detach().float()).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return np.stack([convert_to_array(entry) for entry in value])
    array = np.asarray(value)
    return np.array(array.tolist()) if array.dtype.hasobject else array


class LiveArraySource(ArraySource):
    """A mapping of arrays, which is read as an .npz file with the same names would be.

    Args:
        arrays: Arrays, tensors or sequences, by name.
        config: The decoding options. Its `source` is the name of the data in messages.
    """

    def __init__(self, arrays: Mapping[str, Any], config: DataConfig) -> None:
        super().__init__(Path(config.source), config)
        self._arrays = {str(name): array for name, array in arrays.items()}

    @cached_property
    def _archive_members(self) -> dict[str, str]:
        """The names of the arrays, which are not members of a file."""
        return dict.fromkeys(self._arrays, "")

    def _map_array(self, name: str) -> np.ndarray:
        """Return a read-only view of the array `name`. Raise InputError if its entries differ in shape or type."""
        try:
            array = convert_to_array(self._arrays[name]).view()
        except (TypeError, ValueError) as error:
            raise self._create_array_error(name, str(error)) from None
        if array.dtype.hasobject:
            raise self._create_array_error(name, "it contains other Python objects, such as None")
        array.flags.writeable = False
        return array

    def _create_array_error(self, name: str, reason: str) -> InputError:
        """Return the error for the value `name`, which cannot be converted to an array."""
        return InputError(
            f"data.source: {name} in {self.path} is not an array of numbers or strings ({reason}). "
            "Give it one entry of the same shape for each sample."
        )
