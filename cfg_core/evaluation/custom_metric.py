"""Custom metrics: user functions that return one value for each sample, whose mean becomes a column."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.dataset import Dataset, Split
from cfg_core.errors import InputError
from cfg_core.registry import METRICS
from cfg_core.user_code import UserCode, wrap_user_errors
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.hashing import compute_hash

_CONFIG_KEY = "score.metrics"
_ARGUMENT_NAMES = ("samples", "conditions", "classes")
# These are the columns of results.csv and of the ranking that are not metrics.
_RESERVED_COLUMNS = """
    study model p schedule seed seeds guidance solver steps grid w count features dimensions scoring status checkpoint
    cell purpose curve setting min_accuracy goal merit margin behind outcome ema shift dtype
"""

# The requested conditions of N samples: class indices (N,), vector conditions (N, K) in their own units, or prompts.
# For `data.conditions`, a dictionary of those and of uint8 images, by name.
Conditions = Tensor | list[str] | dict[str, Tensor | list[str]]


def get_real_conditions(dataset: Dataset, split: Split, indices: np.ndarray) -> Conditions:
    """Return the conditions of the rows `indices` of `split`, which is a split of `dataset`.

    They are the first that the data has of `data.conditions`, vector conditions (N, K), captions and class labels (N,).
    """
    if dataset.info.conditions:
        return dataset.get_raw_conditions(split, indices)
    if dataset.info.condition_names:
        return dataset.get_condition_values(split, indices)
    if dataset.info.embedding:
        return [dataset.captions[caption_index] for caption_index in split.caption_indices[indices]]
    return torch.from_numpy(split.labels[indices])


def _is_reserved(name: str) -> bool:
    """Return whether `name` is a registered metric or a built-in column, or ends in `_low` or `_high`."""
    return name in METRICS or name in _RESERVED_COLUMNS.split() or name.endswith(("_low", "_high"))


class CustomMetric(BaseConfig):
    """A function of `score.metrics`.

    Attributes:
        code: The function's location and source digest.
    """

    code: UserCode

    @property
    def key(self) -> str:
        """A digest of the function and its dependencies."""
        return compute_hash(self.code.extend_key(self.code.key), {})

    @property
    def name(self) -> str:
        """The function's name, which is also its column's."""
        return self.code.function

    @classmethod
    def from_references(cls, references: Sequence[str]) -> list[Self]:
        """Resolve `references` of the form package.module:function or file.py:function.

        Raises:
            InputError: If a function is missing, has an unknown argument, or has a reserved or repeated name.
        """
        metrics = []
        for reference in references:
            code = UserCode.from_reference(reference, _CONFIG_KEY)
            if _is_reserved(code.function):
                raise InputError(
                    f"{_CONFIG_KEY}: the name {code.function} is reserved for a built-in column. Rename the function."
                )
            code.validate_signature(_CONFIG_KEY, _ARGUMENT_NAMES)
            metrics.append(cls(code=code))

        for name, count in Counter(metric.name for metric in metrics).items():
            if count > 1:
                raise InputError(f"{_CONFIG_KEY}: {count} functions are named {name}. Give each a different name.")
        return metrics

    def __call__(self, samples: Tensor, conditions: Conditions, classes: Sequence[str]) -> Tensor:
        """Call the function on copies of its arguments, so that it cannot change the inputs of later metrics.

        Args:
            samples: Samples (N, ...), as a user would save them.
            conditions: Their requested conditions.
            classes: The class names.

        Returns:
            A float64 tensor (N,) on the CPU.

        Raises:
            InputError: If the function fails, or does not return one finite value for each sample.
        """
        conditions = deepcopy(conditions)
        with wrap_user_errors(f"{_CONFIG_KEY}: {self.name}"), torch.no_grad():
            result = self.code.call_function(samples=samples.clone(), conditions=conditions, classes=list(classes))
            if isinstance(result, Tensor):
                values = result.detach().cpu().double()
            else:
                values = torch.tensor(np.array(result, float))

        sample_count = len(samples)
        if values.shape not in ((sample_count,), (sample_count, 1)):
            description = f"shape {tuple(values.shape)}" if values.ndim else repr(result)
            raise InputError(
                f"{_CONFIG_KEY}: {self.name} gave {description} for {sample_count} samples. "
                "It must return one value for each sample."
            )
        non_finite_count = int((~values.isfinite()).sum())
        if non_finite_count:
            raise InputError(
                f"{_CONFIG_KEY}: {self.name} gave NaN or infinity for {non_finite_count} of {sample_count} "
                "samples. It must return finite values."
            )
        return values.flatten()
