"""Markdown and LaTeX summaries of the verdict, the ranking and their caveats."""

import re

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.verdict import Verdict
from cfg_core.reporting.caveats import (
    collect_notices,
    describe_ranking_caption,
    label_explanations,
    label_verdict_lines,
    list_ranking_notes,
)
from cfg_core.reporting.latex import escape_latex, render_tables
from cfg_core.reporting.ranking_table import build_ranking_table


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with a backslash before each character that Markdown could interpret."""
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", " ".join(text.split()))


def format_markdown_row(cells: list[str]) -> str:
    """Escape `cells`, and join them into one row of a Markdown table."""
    return f"| {' | '.join(map(escape_markdown, cells))} |"


def render_markdown_table(verdict: Verdict) -> str:
    """Return the ranking of `verdict` as a Markdown table."""
    header, rows = build_ranking_table(verdict)
    return "\n".join(map(format_markdown_row, [header, ["---"] * len(header), *rows]))


def _render_markdown_list(items: list[str]) -> str:
    """Escape `items`, and join them into a bulleted list."""
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def _render_markdown_ranking(verdict: Verdict) -> list[str]:
    """Return the paragraphs of one ranking: the verdict's lines, the table and its footnotes."""
    paragraphs = [f"**{escape_markdown(verdict.lines.recommendation)}**"]
    paragraphs += [f"**{label}:** {escape_markdown(text)}" for label, text in label_verdict_lines(verdict).items()]
    notes = [*label_explanations(verdict).values(), *list_ranking_notes(verdict)]
    return [*paragraphs, render_markdown_table(verdict), _render_markdown_list(notes)]


def render_markdown(analysis: Analysis, verdict: Verdict) -> str:
    """Return the text of `summary.md`: the verdict, ranking table and footnotes of each budget, and all notices."""
    paragraphs = [f"# {escape_markdown(analysis.name)}", *_render_markdown_ranking(verdict)]
    for budget_verdict in verdict.lower_budget_verdicts:
        paragraphs += [f"## At {budget_verdict.pass_budget} passes", *_render_markdown_ranking(budget_verdict)]

    for title, messages in collect_notices(analysis).items():
        paragraphs += [f"## {title}", _render_markdown_list(messages)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def render_latex(analysis: Analysis, verdict: Verdict) -> str:
    """Return the text of `summary.tex`: a table with a short caption for the ranking of each budget.

    The verdict, the footnotes and the notices follow as comments, which are escaped so that a paper can quote them.
    """
    lines = []
    for budget_verdict in verdict.budget_verdicts:
        title = analysis.name
        if verdict.lower_budget_verdicts:
            title += f", at {budget_verdict.pass_budget} passes"
        caption = f"{title}. {describe_ranking_caption(budget_verdict)}"
        lines += render_tables(caption, f"{title}, continued.", *build_ranking_table(budget_verdict))
        notes = [*budget_verdict.lines, *label_explanations(budget_verdict).values()]
        lines += _render_latex_comments([*notes, *list_ranking_notes(budget_verdict)])

    for title, messages in collect_notices(analysis).items():
        lines += _render_latex_comments([f"{title}:", *messages])
    return "\n".join(lines) + "\n"


def _render_latex_comments(texts: list[str]) -> list[str]:
    """Return a comment line for each non-empty one of `texts`."""
    return [f"% {escape_latex(text)}" for text in texts if text]


SUMMARY_RENDERERS = {"summary.md": render_markdown, "summary.tex": render_latex}
