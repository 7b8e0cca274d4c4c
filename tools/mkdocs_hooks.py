"""MkDocs hooks that let the pages work both as plain Markdown in the repository and as a site without outside hosts."""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_REPOSITORY_ROOT = Path(__file__).parents[1]
_LINKED_PATTERNS = ("examples/*.*", "reports/example/*")
_REPOSITORY_LINK = re.compile(r"\]\(\.\./((?:\.\./)*(?:examples/|reports/|CHANGELOG\.md))")
# pymdownx.arithmatex writes inline formulas as <span>\(...\)</span>, and display formulas as <div>\[...\]</div>.
_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the examples and the changelog, which lie outside docs/, to the root of the site."""
    for pattern in _LINKED_PATTERNS:
        for path in _REPOSITORY_ROOT.glob(pattern):
            files.append(File.generated(config, path.relative_to(_REPOSITORY_ROOT).as_posix(), abs_src_path=str(path)))

    changelog = (_REPOSITORY_ROOT / "CHANGELOG.md").read_text("utf-8")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the links that leave docs/ at the files that `on_files` adds."""
    return _REPOSITORY_LINK.sub(r"](\1", markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Convert each LaTeX formula to MathML, which browsers render without a script."""
    return _FORMULA.sub(_convert_formula, content)


def _convert_formula(match: re.Match[str]) -> str:
    """Return the MathML for a match of `_FORMULA`, inside the element that held the LaTeX."""
    tag, latex = match.groups()
    # MathML, unlike LaTeX, leaves no space between a function's name and its argument.
    latex = re.sub(r"\\log (?=[\w\\])", r"\\log\\,", html.unescape(latex))
    mathml = convert(latex, display="block" if tag == "div" else "inline")
    return f'<{tag} class="arithmatex">{mathml}</{tag}>'
