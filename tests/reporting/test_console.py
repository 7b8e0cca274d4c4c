"""Tests of console output."""

import re

import pytest

from cfg_core.reporting.console import format_text_table, print_conclusion, print_message
from tests.analysis.factories import build_parabola_cells, compute_fid_verdict


@pytest.mark.parametrize("text", ["two\nlines", "👩\u200d🎨", "گل\u200cها", "赤い\u3000靴", "9.41\u202fAM", "[b]x[/b]"])
def test_printable_text_is_unchanged(text, capsys):
    print_message(text)
    assert capsys.readouterr().out == f"{text}\n"


@pytest.mark.parametrize("character", "\x00\x08\r\x1b\x7f\x9b\u202e\u2067\udcff")
def test_control_characters_are_replaced(character, capsys):
    print_message(f"a{character}b")
    assert capsys.readouterr().out == "a�b\n"


def test_table_columns_align_with_wide_characters_and_wrapped_titles():
    lines = format_text_table(["Name", "FID at w"], [["赤い靴", "1.50"], ["a\nb", "12.5"]])
    assert lines == ["        FID", "Name    at w", "------  ----", "赤い靴  1.50", "a b     12.5"]


def test_conclusion_has_first_rows_of_ranking_and_three_verdict_lines(capsys):
    verdict = compute_fid_verdict(build_parabola_cells({index / 100: index for index in range(1, 16)}), 0.85)
    print_conclusion(verdict, problems=[], references={})

    _, table, verdict_text = capsys.readouterr().out.strip().split("\n\n")
    *row_lines, remainder = table.splitlines()[-13:]
    for line, row in zip(row_lines, verdict.to_json()["ranking"], strict=False):
        name, optimum, _, outcome, *values = re.split(" {2,}", line)
        expected_values = [row["merit"], row["w"], row["fid"], row["accuracy"]]
        assert (name, outcome) == (row["setting"], row["outcome"])
        assert [float(text) for text in (optimum, *values)] == pytest.approx(expected_values, rel=5e-3)
    assert "3 more" in remainder
    for printed_line, line in zip(verdict_text.splitlines(), verdict.lines, strict=True):
        assert printed_line.endswith(line)
