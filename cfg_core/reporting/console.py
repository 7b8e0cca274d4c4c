"""Console output. User-supplied text is printed literally, and never interpreted as markup."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path

from rich.cells import cell_len

from cfg_core.analysis.verdict import Verdict
from cfg_core.reporting.caveats import describe_confirmation, describe_selection_rule, label_verdict_lines
from cfg_core.reporting.ranking_table import build_ranking_table
from cfg_core.utils.formatting import replace_unsafe_characters
from cfg_core.utils.progress import is_output_suppressed, pause_progress

_MAX_LISTED_COUNT = 12


def print_message(text: str = "") -> None:
    """Print and flush `text`, with each character that could control the terminal replaced by U+FFFD."""
    if not is_output_suppressed():
        with pause_progress():
            print(replace_unsafe_characters(text), flush=True)


def find_executable(name: str) -> str:
    """Return the shell word that runs the executable `name`.

    Returns:
        The quoted path in the current Python environment if `name` is installed there and is not on PATH. Otherwise
        `name`.
    """
    environment_path = Path(sys.executable).with_name(name)
    if shutil.which(name) or not environment_path.exists():
        return name
    return shlex.quote(str(environment_path))


def truncate_list(items: list[str]) -> list[str]:
    """Return at most the first `_MAX_LISTED_COUNT` of `items`, followed by "and N more" if any are omitted."""
    if len(items) <= _MAX_LISTED_COUNT:
        return items
    return [*items[:_MAX_LISTED_COUNT], f"and {len(items) - _MAX_LISTED_COUNT} more"]


def format_text_table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Return the lines of a table with left-aligned columns. A title wraps to the width of its column's texts."""
    columns = []
    for title, texts in zip(header, zip(*rows, strict=True), strict=True):
        single_line_texts = [" ".join(text.split()) for text in texts]
        width = max(map(cell_len, [*title.split(), *single_line_texts]))
        title_lines = textwrap.wrap(title, width, break_on_hyphens=False)
        columns.append([*title_lines, "-" * width, *single_line_texts])

    widths = [max(map(cell_len, column)) for column in columns]
    lines = []
    for cells in zip_longest(*map(reversed, columns), fillvalue=""):  # Titles are aligned at their last line.
        padded_cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join(padded_cells).rstrip())
    return lines[::-1]


def _print_verdict(verdict: Verdict) -> None:
    """Print the selection rule, the first rows of a ranking of several variants, and the lines of `verdict`."""
    if not verdict.invalid_reason:
        print_message(describe_selection_rule(verdict))
        print_message()
    if not verdict.invalid_reason and len(verdict.variant_results) > 1:
        header, rows = build_ranking_table(verdict, has_intervals=False)
        print_message("\n".join(format_text_table(header, rows[:_MAX_LISTED_COUNT])))
        if len(rows) > _MAX_LISTED_COUNT:
            print_message(f"and {len(rows) - _MAX_LISTED_COUNT} more, in the report")
        if verdict.is_confirmed:
            print_message(describe_confirmation(verdict))
        print_message()

    print_message(verdict.lines.recommendation)
    for label, text in label_verdict_lines(verdict, has_duration=True).items():
        print_message(f"{label}: {text}")
    print_message()


def print_conclusion(verdict: Verdict | None, problems: list[str], references: Mapping[str, str | None]) -> None:
    """Print a command's failures, then the verdict's warnings, ranking and lines, then `references`.

    Args:
        verdict: The verdict, or None if the run produced none.
        problems: A message for each failure. A long list is truncated.
        references: Paths, URLs and follow-up commands, by label. Empty values are omitted.
    """
    print_message()
    for problem in truncate_list(problems):
        print_message(f"Failed: {problem}")

    if verdict:
        for check in verdict.diagnostic_warnings:
            print_message(f"Check: {check['message']}")
        if problems or verdict.diagnostic_warnings:
            print_message()
        for budget_verdict in verdict.budget_verdicts:
            if verdict.lower_budget_verdicts:
                print_message(f"At {budget_verdict.pass_budget} passes:")
            _print_verdict(budget_verdict)

    for label, reference in references.items():
        if reference:
            print_message(f"{label + ':':8}{reference}")
