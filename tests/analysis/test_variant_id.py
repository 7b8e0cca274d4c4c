"""Tests of the identity of a variant."""

import pandas as pd

from cfg_core.analysis.variant_id import VariantId


def test_variant_id_survives_conversion_to_table():
    variants = [
        {"p": None, "guidance": "own", "steps": None, "options.scale": 1, "options.mode": True},
        {"p": None, "guidance": "own", "steps": None, "options.scale": 1, "options.mode": 1},
        {"p": None, "guidance": "own", "steps": None, "options.scale": 0.5, "options.mode": "fast"},
        {"p": 0.1, "guidance": "cfg", "steps": 10},
    ]
    table = pd.DataFrame(variants).astype({"steps": "Int64", "p": float}).assign(w=2.0, seed=0, fid=3.5)

    expected_ids = [VariantId.from_columns(columns) for columns in variants]
    assert [VariantId.from_columns(row) for row in table.to_dict("records")] == expected_ids
    assert len(set(expected_ids)) == len(variants)
