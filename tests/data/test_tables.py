"""Loading of tabular data from CSV, TSV and Parquet files."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_wine

from cfg_core.errors import InputError
from tests.data.samples import get_all_labelled_samples, load_source, load_with_messages, to_labelled_samples

WINE = load_wine(as_frame=True).frame
SHUFFLED = WINE.sample(frac=1, random_state=0)


def write_csv(frame=WINE, name="wine.csv", **options):
    frame.to_csv(name, **{"index": False} | options)
    return name


def write_parquet_table(frame):
    frame.to_parquet("wine.parquet")
    return "wine.parquet"


def write_csv_with_cell(column, value):
    """Write the wine table with `value` in `column` on line 7."""
    frame = WINE.astype({column: object})
    frame.loc[5, column] = value
    return write_csv(frame)


def test_table_loads_values_labels_and_column_names():
    dataset = load_source(write_csv())
    assert (dataset.info.columns, dataset.info.label_column) == (tuple(WINE.columns[:-1]), "target")
    expected = to_labelled_samples(WINE.iloc[:, :-1].to_numpy(np.float32), WINE.target)
    assert get_all_labelled_samples(dataset) == expected


@pytest.mark.parametrize(
    ("write_source", "expected_message"),
    [
        (lambda: write_csv(index=True), "column unnamed_1"),
        (lambda: write_csv(SHUFFLED, index=True), "column unnamed_1"),
        (lambda: write_csv(sep=";", decimal=","), ""),
        (lambda: write_csv(float_format="{:,}".format), ""),
        (lambda: write_csv(sep=";", float_format=lambda x: f"{x:,}".translate(str.maketrans(",.", ".,"))), ""),
        (lambda: write_csv(name="wine.tsv", sep="\t"), ""),
        (lambda: write_csv(WINE.assign(**{"Bottle ID": np.arange(178) * 7})), "column Bottle ID"),
        (lambda: write_csv(SHUFFLED.assign(bottle=SHUFFLED.index + 500)), "column bottle, which numbers the rows"),
        (lambda: write_csv(WINE.assign(note="dry, red", day="2024-01-05", empty="")), "column day"),
        (lambda: write_parquet_table(SHUFFLED), ""),
        (lambda: write_parquet_table(WINE.astype({"target": "category"})), ""),
    ],
)
def test_formatting_does_not_change_key_and_skipped_columns_are_reported(write_source, expected_message):
    dataset, notes = load_with_messages(write_source())
    assert dataset.info.key == load_source(write_csv(name="clean.csv")).info.key
    assert expected_message in notes


def test_split_column_and_split_files_give_same_key():
    Path("set").mkdir()
    SHUFFLED[:150].to_parquet("set/train.parquet")
    SHUFFLED[150:].to_parquet("set/test.parquet")
    info = load_source(write_csv(SHUFFLED.assign(is_test=np.arange(178) >= 150))).info
    assert (sum(info.held_out_counts), info.shape, info.key) == (28, (13,), load_source("set").info.key)


def test_condition_and_label_columns_are_not_features():
    dataset, messages = load_with_messages(write_csv(), condition_columns=["Alcohol", "hue"])
    assert (dataset.info.shape, dataset.info.classes) == ((11,), ())
    assert dataset.info.condition_centre == pytest.approx([13, 0.96], 0.02)
    assert "the column target, since" in messages


@pytest.mark.parametrize(
    ("write_source", "expected_pattern"),
    [
        (lambda: write_csv_with_cell("ash", None), "line 7: ash is missing"),
        (lambda: write_csv_with_cell("ash", "NA"), "line 7: ash is missing"),
        (lambda: write_csv_with_cell("ash", "<0.1"), "line 7: ash is '<0.1'"),
        (lambda: write_csv_with_cell("ash", "inf"), "line 7: ash is 'inf'"),
        (lambda: write_csv_with_cell("proline", "1,450"), "line 7: .*'1,450'.*comma"),
        (lambda: write_csv_with_cell("target", None), "line 7: target is missing"),
        (lambda: write_csv_with_cell("target", "Total"), "line 7: .* 'Total'.*summary"),
        (lambda: write_csv(WINE.assign(price="$4.50")), r"line 2: price is '\$4.50'"),
        (lambda: write_csv(WINE.assign(target=WINE.hue)), "set data.condition_columns=target"),
        (lambda: write_csv(WINE.assign(target=WINE.proline)), "121 .*data.label_column=target"),
        (lambda: write_csv(WINE.assign(label=WINE.target)), "data.label_column: .*target and label"),
        (lambda: write_csv(WINE.rename(columns={"target": "grape"})), "alcohol, .* data.label_column"),
        (lambda: write_csv(WINE[["target"]].assign(name="a")), "has 0 .*8,192"),
    ],
)
def test_invalid_table_raises(write_source, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        load_source(write_source())


def test_skip_bad_drops_incomplete_rows():
    dataset, messages = load_with_messages(write_csv_with_cell("ash", None), skip_bad=True)
    assert dataset.info.key == load_source(write_csv(WINE.drop(5), "clean.csv")).info.key
    assert "line 7: ash is missing" in messages


def test_non_numeric_condition_error_names_line():
    with pytest.raises(InputError, match=r"data.condition_columns: .* line 2: grape is 'red'"):
        load_source(write_csv(WINE.assign(grape="red")), condition_columns="grape")
