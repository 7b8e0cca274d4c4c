"""Tests of the detection of summary rows in small results tables."""

from pathlib import Path

import pytest

from cfg_core.analysis.tables.reading import read_results_table


def read_table_text(text):
    """Write `text` to a file, and return the parsed table."""
    Path("scores.csv").write_text(text)
    table, _, _ = read_results_table(Path("scores.csv"))
    return table


@pytest.mark.parametrize("label", ["best", "max", "mean"])
def test_single_row_variant_named_like_statistic_is_not_dropped(label):
    table = read_table_text(f"model,w,fid\nlast,2,3.5\nema,2,3.3\n{label},2,3.1\nAverage,2,3.3\n")
    assert table["column.model"].tolist() == ["last", "ema", label]


@pytest.mark.parametrize("label", ["All", "**Average**", "Mean ± std", "Average FID", "Total runs: 2"])
def test_summary_row_without_weight_is_dropped(label):
    table = read_table_text(f"w,fid\n1,3.5\n2,3.3\n{label},3.4\n")
    assert table.fid.tolist() == [3.5, 3.3]
