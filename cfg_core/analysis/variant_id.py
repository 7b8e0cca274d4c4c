"""The identity of a variant, which is the same in a plan, a manifest and a ranking."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import pandas as pd

from cfg_core.analysis.curves import get_variant_columns


@dataclass(frozen=True)
class VariantId:
    """Identifies a ranked configuration by its values in the variant columns of the results.

    Attributes:
        values: The name and the value of each column that applies to the variant.
    """

    values: frozenset[tuple[str, float | str]]

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> Self:
        """Build the identity from a planned variant's columns, `CurveEntry.settings` or a row of a results table.

        A table adds missing values for the columns of other variants, and may convert integers to floats. Neither
        changes the identity, nor do columns such as `w`, `seed` and the scores.
        """
        values: dict[str, float | str] = {}
        for name in get_variant_columns(columns):
            value = columns[name]
            if pd.isna(value):
                continue
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            values[name] = float(value) if is_number else str(value)
        return cls(frozenset(values.items()))
