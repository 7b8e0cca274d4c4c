"""Escaping of text for LaTeX, and tables that fit the line width. Neither needs a package or a Unicode engine."""

import math
import re
import string
import unicodedata
from itertools import groupby

# This prints a code point for a character that pdfLaTeX has no glyph for. A user may define it to print its #2.
_UNICODE_FALLBACK_DEFINITION = r"\providecommand{\cfgchar}[2]{{\tiny[U+#1]}\allowbreak}"

# Widths are in digits of the table's font. The page is that of the class "article", which is narrower than most.
_LINE_WIDTH = 86
_LINES_PER_PAGE = 48
_MAX_NAME_WIDTH = 40  # A name wraps beyond this, and earlier if the other columns need the width.
_NAME_BREAK = re.compile(r"(?<=[^\s=/_.]{3}[=/_.])(?=\S{3})")
_COLUMN_PADDING = 1.7
_INTERVAL_FONT_RATIO = 0.86  # The width of a character of an interval, relative to one of a value.
_DEFAULT_CHARACTER_WIDTH = 1.06
_CHARACTER_WIDTHS = dict.fromkeys(" .,()ijlft", 0.65) | dict.fromkeys(string.ascii_uppercase + "%=-×mw", 1.56)
_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega epsilon phi Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SYMBOL_NAMES = "times le ge pm approx ne infty cdot rightarrow leftarrow nabla partial ell"
_MATH_COMMANDS = {
    **dict(zip("αβγδεζηθικλμνξπρςστυφχψωϵϕΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_NAMES.split(), strict=True)),
    **dict(zip("×≤≥±≈≠∞·→←∇∂ℓ", _SYMBOL_NAMES.split(), strict=True)),
}
_TEXT_COMMANDS = {
    **dict(zip("ßæÆœŒøØłŁı", ("ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L", "i"), strict=True)),
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
    "…": "dots",
}
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    **{character: f"$\\{name}$" for character, name in _MATH_COMMANDS.items()},
    **{character: f"\\{name}{{}}" for character, name in _TEXT_COMMANDS.items()},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # TeX uses Latin glyphs for these Greek letters.
    **dict(zip("“”‘’–—−²³°", ("``", "''", "`", "'", "--", "---", "$-$", "$^2$", "$^3$", r"$^\circ$"), strict=True)),
    '"': r"\texttt{\char34}",
}
# The accent command of each combining mark. The default font encoding has no ogonek, so it is drawn as a cedilla.
_ACCENT_COMMANDS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0326\u0327\u0328",
        "`'^~=u.\"rHvdccc",
        strict=True,
    )
)


def escape_latex(text: str) -> str:
    """Return `text` on one line, in a form that pdfLaTeX compiles whatever its characters are.

    Special characters, accented Latin letters, Greek letters and common symbols become commands. Any other character
    becomes `\\cfgchar{CODE POINT}{CHARACTER}`, which `_UNICODE_FALLBACK_DEFINITION` defines.
    """
    normalized_text = unicodedata.normalize("NFC", " ".join(text.split()))
    parts = []
    for is_hyphen, characters in groupby(normalized_text, key="-".__eq__):
        separator = "{}" if is_hyphen else ""  # TeX would join consecutive hyphens into a dash.
        parts.append(separator.join(map(_escape_character, characters)))
    return "".join(parts)


def _escape_character(character: str) -> str:
    """Return the LaTeX source of one character."""
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isascii() and character.isprintable():
        return character

    base, *marks = list(unicodedata.normalize("NFKD", character))
    is_supported_base = base in _ESCAPES or (base.isascii() and base.isalnum())
    if is_supported_base and all(mark in _ACCENT_COMMANDS for mark in marks):
        source = _ESCAPES.get(base, base)
        for mark in marks:
            source = f"\\{_ACCENT_COMMANDS[mark]}{{{source}}}"
        return source
    return f"\\cfgchar{{{ord(character):04X}}}{{{character if character.isprintable() else ''}}}"


def render_tables(caption: str, continued_caption: str, header: list[str], rows: list[list[str]]) -> list[str]:
    """Return the lines of as many `table*` environments as `rows` need, since a float cannot span pages.

    Columns that do not fit the line continue in another `tabular` of the same float, which repeats the names.

    Args:
        caption: The caption of the first float.
        continued_caption: The caption of each later float.
        header: The column titles.
        rows: The texts of each row. The first is a name. In any other, a part in parentheses, such as an interval,
            is set in a smaller font below the rest.
    """
    names, *value_columns = zip(*rows, strict=True)
    widths: list[float] = [0, *map(_estimate_column_width, header[1:], value_columns)]
    name_parts = _NAME_BREAK.sub(" ", " ".join([header[0], *names])).split()
    min_name_width = min(max(map(_estimate_text_width, name_parts)), _MAX_NAME_WIDTH) + _COLUMN_PADDING
    index_groups = _group_column_indices(widths, min_name_width)
    max_name_width = max(map(_estimate_text_width, [header[0], *names]))
    max_value_width = max(_sum_widths(widths, indices) for indices in index_groups)
    name_width = min(max_name_width, _MAX_NAME_WIDTH) + _COLUMN_PADDING
    widths[0] = max(min_name_width, min(name_width, _LINE_WIDTH - max_value_width))

    lines_per_row = 1 + math.ceil(max_name_width / widths[0])
    max_row_count = max(1, _LINES_PER_PAGE // (lines_per_row * len(index_groups)) - 2)  # A header is as high as 2 rows.
    lines = []
    for start in range(0, len(rows), max_row_count):
        lines += [r"\begin{table*}", _UNICODE_FALLBACK_DEFINITION]
        lines.append(rf"\caption{{{escape_latex(continued_caption if start else caption)}}}")
        lines.append(r"\centering\scriptsize\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.2}")
        for indices in index_groups:
            lines += _render_tabular([header, *rows[start : start + max_row_count]], indices, widths)
        lines.append(r"\end{table*}")
    return lines


def _sum_widths(widths: list[float], indices: list[int]) -> float:
    """Return the total of the `widths` at `indices`."""
    return sum(widths[index] for index in indices)


def _estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in Computer Modern, in digits."""
    return sum(_CHARACTER_WIDTHS.get(character, _DEFAULT_CHARACTER_WIDTH) for character in text)


def _estimate_column_width(title: str, texts: tuple[str, ...]) -> float:
    """Estimate the width in digits that the longest word or interval of a column of values needs."""
    values, intervals = zip(*map(_split_value, texts), strict=True)
    words = re.split(r"\s|(?<=\w{3}[=/_])|(?<=[A-Z])-", " ".join([title, *values]))
    interval_width = _INTERVAL_FONT_RATIO * max(map(_estimate_text_width, intervals))
    return max(*map(_estimate_text_width, words), interval_width) + _COLUMN_PADDING


def _group_column_indices(widths: list[float], name_width: float) -> list[list[int]]:
    """Split the columns into groups that fit the line. Each starts with column 0, which has `name_width`."""
    groups = [[0]]
    for index in range(1, len(widths)):
        group_width = name_width + _sum_widths(widths, [*groups[-1], index])
        if group_width > _LINE_WIDTH:
            groups.append([0])
        groups[-1].append(index)
    return groups


def _render_tabular(rows: list[list[str]], indices: list[int], widths: list[float]) -> list[str]:
    """Return the lines of a `tabular` with the columns `indices` of `rows`, the first of which is the header."""
    fractions = [math.floor(1000 * widths[index] / _LINE_WIDTH) / 1000 for index in indices]
    column_spec = "".join(rf"p{{\dimexpr {fraction}\linewidth-2\tabcolsep\relax}}" for fraction in fractions)
    header, *value_rows = rows

    lines = [r"\par\medskip", rf"\begin{{tabular}}{{{column_spec}}}", r"\hline"]
    lines += [_format_row([_format_name(header[index]) for index in indices]), r"\hline"]
    for row in value_rows:
        lines.append(_format_row([_format_name(row[0]), *(_format_value(row[index]) for index in indices[1:])]))
    return [*lines, r"\hline", r"\end{tabular}"]


def _format_name(text: str) -> str:
    """Escape `text`, and allow a line break after each separator that follows many characters without a space."""
    return r"\allowbreak{}".join(map(escape_latex, _NAME_BREAK.split(text)))


def _split_value(text: str) -> tuple[str, str]:
    """Split "4.10 (3.90 to 4.30)" into "4.10" and "(3.90, 4.30)". The second is empty if `text` has no parentheses."""
    value, parenthesis, remainder = text.partition(" (")
    return value, parenthesis.strip() + remainder.replace(" to ", ", ")


def _format_value(text: str) -> str:
    """Escape `text` with minus signs, and set its part in parentheses on a second line."""
    value, interval = _split_value(re.sub(r"(?<!e)-(?=\d)", "\N{MINUS SIGN}", text))
    if not interval:
        return escape_latex(value)
    return rf"{escape_latex(value)}\newline{{\tiny {escape_latex(interval)}}}"


def _format_row(cells: list[str]) -> str:
    """Left-align the escaped `cells`, and join them into one terminated row."""
    return " & ".join(rf"\raggedright {cell}" for cell in cells) + r" \tabularnewline"
