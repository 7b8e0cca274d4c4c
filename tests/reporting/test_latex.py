"""Tests of summary.tex, which pdflatex compiles in a document without packages."""

import re
import subprocess
import unicodedata
from pathlib import Path

import pytest

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.reporting.latex import escape_latex
from cfg_core.reporting.ranking_table import build_ranking_table
from cfg_core.reporting.summaries import render_latex
from tests.analysis.factories import build_parabola_cells, load_twelve_seed_cells
from tests.support import require_executable

NAMES = [
    "café Müller Šťastný Łódź Việt",
    "cafe\u0301 ß ø Gęś",
    "σ=0.5 αβγ ΔΩ ά µ² ≤ ×",
    "模型 한국어 модель",
    "🎨 👩\u200d🎨 \x07\x7f \u0301",
    r"& % $ # _ { } ~ ^ \input{x}",
    '[1] *a* <b> | " !` -- ^^41',
]


def build_analysis(names, title="study", **columns):
    cells = build_parabola_cells({index: 5 + index for index in range(len(names))}, passes=40, **columns)
    cells = cells.assign(model=[names[index] for index in cells.p]).drop(columns="p")
    return Analysis(title, cells, ConstrainedObjective(limit=0.85))


def compile_summary(analysis, preamble=""):
    """Compile the summary twice, since the second run reads the caption back. Return the PDF's text and the log."""
    Path("summary.tex").write_text(render_latex(analysis, analysis.verdict))
    body = r"\begin{document}\listoftables\input{summary}\end{document}"
    Path("paper.tex").write_text(r"\documentclass{article}" + preamble + body)
    command = [require_executable("pdflatex"), "-halt-on-error", "-no-shell-escape", "paper.tex"]
    for _ in range(2):
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        log = process.stdout.decode(errors="replace")
        assert process.returncode == 0, log
    text = subprocess.check_output([require_executable("pdftotext"), "-layout", "paper.pdf", "-"], text=True)
    return unicodedata.normalize("NFC", text), log


@pytest.mark.slow
def test_non_ascii_and_special_characters_compile():
    text, log = compile_summary(build_analysis(NAMES, title=" ".join(NAMES)))
    for expected in ("café", "Müller", "αβγ", "U+6A21", "U+1F3A8", "input{x}"):
        assert expected in text
    assert "Missing character" not in log


@pytest.mark.slow
def test_user_can_define_how_other_characters_are_typeset():
    text, _ = compile_summary(build_analysis(["模", "b"]), preamble=r"\newcommand{\cfgchar}[2]{glyph#1}")
    assert "glyph6A21" in text


@pytest.mark.slow
def test_large_ranking_has_every_value_and_fits_pages():
    columns = {}
    for name in ("reward", "variety", "accuracy.bold", "reconstruction_error"):
        columns |= {name: 0.5, f"{name}_low": 0.4, f"{name}_high": 0.6}
    analysis = build_analysis([f"unet_with_attention_{index}" for index in range(25)], **columns)

    text, log = compile_summary(analysis)

    header, rows = build_ranking_table(analysis.verdict, has_intervals=False)
    assert len(header) == 12
    for _, *values in rows:
        assert set(" ".join(values).split()) <= set(text.split())
    assert not re.search("Overfull|too large", log), log


def test_ranking_of_real_study_fits_one_tabular():
    cells = load_twelve_seed_cells().query("seed < 2").assign(passes=40)
    analysis = Analysis("study", cells, ConstrainedObjective(limit=0.95))

    assert render_latex(analysis, analysis.verdict).count(r"\begin{tabular}") == 1


def test_caption_is_short_and_verdict_is_in_comments():
    analysis = build_analysis(["a", "b"])
    lines = render_latex(analysis, analysis.verdict).splitlines()
    (caption,) = (line for line in lines if line.startswith(r"\caption"))
    assert "0.850" in caption
    assert len(caption.split()) < 40
    assert all(f"% {escape_latex(line)}" in lines for line in analysis.verdict.lines)


def test_every_character_is_escaped_to_ascii_outside_fallback():
    escaped_text = escape_latex("".join(map(chr, range(0x3000))))
    assert re.sub(r"\\cfgchar\{\w+\}\{.?\}", "", escaped_text).isascii()
