"""Parsing of quoted cells and malformed rows in CSV files."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfg_core.errors import InputError
from cfg_core.utils.tables import read_csv, read_table


def read_metadata(rows, header="File name,label,caption"):
    Path("metadata.csv").write_text(f"{header}\n{rows}")
    return read_csv(Path("metadata.csv"), ["file_name"])


def test_caption_may_contain_commas_quotes_and_line_breaks():
    table = read_metadata('a.png,cat,"asleep,\nsmall, grey, round"\nb.png,dog,a 5" **bone**\nc.png,dog,"wet" \n')
    assert table.caption.to_dict() == {2: "asleep,\nsmall, grey, round", 4: 'a 5" **bone**', 5: "wet"}


@pytest.mark.parametrize(
    ("row", "expected_pattern"),
    [
        ('b.png,dog,"a dog', ".*quote"),
        ("b.png,a dog", "2 cell.* 3 "),
        ("b.png,dog,big, wet", "4 cell.* 3 "),
    ],
)
@pytest.mark.parametrize("next_row", ["c.png,cat,a cat\n", 'c.png,cat,"a cat"\n'])
def test_malformed_row_error_names_line(row, expected_pattern, next_row):
    with pytest.raises(InputError, match=f"line 3: {expected_pattern}"):
        read_metadata(f"a.png,cat,a cat\n{row}\n{next_row}")


def test_missing_column_error_lists_headers():
    with pytest.raises(InputError, match=r"file_name.*Path, Label"):
        read_metadata("a.png;cat\n", header="Path;Label")


@given(
    rows=st.lists(st.lists(st.text('xé1 ,;"\u00a0', max_size=3), min_size=2, max_size=2), max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_written_cells_round_trip_with_line_numbers(rows, separator, quoting):
    rows = [["0", "0"], *rows]
    with Path("table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([["a", "b"], *rows])

    table = read_table(Path("table.csv"), lambda cell: cell in ("a", "b"))

    stripped_rows = {number: [first.strip(), second.strip()] for number, (first, second) in enumerate(rows, 2)}
    expected = {number: cells for number, cells in stripped_rows.items() if any(cells)}
    assert dict(zip(table.index, table.to_numpy().tolist(), strict=True)) == expected


@pytest.mark.parametrize("repeated_header", ["File name,label,caption", "FILE-NAME,Label,caption"])
def test_repeated_header_is_dropped_and_similar_row_is_retained(repeated_header):
    table = read_metadata(f"a.png,cat,'=1\n{repeated_header}\nfile.png,label,caption\n")
    assert table.caption.to_dict() == {2: "=1", 4: "caption"}
