"""Writing of every figure of a report to a directory, as PDF and PNG."""

import io
import os
from pathlib import Path

from PIL import Image

from cfg_core.analysis.analysis import Analysis
from cfg_core.errors import InputError
from cfg_core.reporting.paper.layout import Properties, convert_figure
from cfg_core.reporting.paper.sample_grids import build_sample_figures
from cfg_core.reporting.report.gallery import build_gallery
from cfg_core.reporting.report.page import build_report_figures
from cfg_core.storage.file_store import FileStore
from cfg_core.utils.extras import import_extra
from cfg_core.utils.paths import resolve_local_directory
from cfg_core.utils.progress import show_progress, track_progress

_MIN_WIDTH_INCHES = 2.5
_MAX_WIDTH_INCHES = 12
_CSS_PIXELS_PER_INCH = 96
_PNG_SCALE = 4


class FigureWriter:
    """Writes the figures of a report. Constructing it checks all that can be checked without the results.

    Args:
        directory: The local directory to write.
        width_inches: The width of each figure.
        force: Whether `directory` may have files, of which those with a figure's name are replaced.

    Raises:
        InputError: If an argument is invalid, or the extra `figures` or a browser is missing.
    """

    def __init__(self, directory: str | os.PathLike[str], width_inches: float, force: bool) -> None:
        if not _MIN_WIDTH_INCHES <= width_inches <= _MAX_WIDTH_INCHES:
            raise InputError(
                f"--figure-width: {width_inches} is out of range. "
                f"Give a width in inches from {_MIN_WIDTH_INCHES} to {_MAX_WIDTH_INCHES}."
            )
        self._width = round(width_inches * _CSS_PIXELS_PER_INCH)

        self.directory = resolve_local_directory(directory, "--figures")
        if not force and self.directory.exists() and any(self.directory.iterdir()):
            raise InputError(
                f"--figures: {directory} is not empty. Choose another directory, or pass --force (force=True in "
                "Python) to replace the files there that have a figure's name."
            )

        import_extra("kaleido", "figures")
        from cfg_core.reporting.paper.renderer import find_browser

        self._browser_path = find_browser()

    def write_figures(self, analysis: Analysis) -> list[Path]:
        """Write NAME.pdf and NAME.png for each figure of the report of `analysis`, and return their paths.

        Raises:
            InputError: If `analysis` has no verdict.
            WorkError: If the browser fails.
        """
        from cfg_core.reporting.paper.renderer import open_renderer

        figures = build_paper_figures(analysis, self._width)
        contents = {}
        with show_progress("drawing figures"), open_renderer(self._browser_path) as render_figure:
            for name, figure in track_progress(figures.items(), "drawing figures", len(figures)):
                contents[f"{name}.pdf"] = render_figure(figure, "pdf", 1)
                contents[f"{name}.png"] = _set_resolution(render_figure(figure, "png", _PNG_SCALE))

        store = FileStore(str(self.directory))
        for file_name, content in contents.items():
            store.write(file_name, content)
        return [self.directory / file_name for file_name in contents]


def build_paper_figures(analysis: Analysis, width: int) -> dict[str, Properties]:
    """Build the charts and the sample grids of the report of `analysis`, `width` CSS pixels wide, by name.

    Raises:
        InputError: If `analysis` has no verdict.
    """
    verdict = analysis.verdict
    if verdict is None:
        raise InputError(f"{analysis.name} has no figures, since no cell has a score. Run cfg-core sweep first.")

    figures = {name: convert_figure(figure, width) for name, figure in build_report_figures(analysis, verdict).items()}
    gallery = build_gallery(analysis, verdict)
    if gallery:
        figures |= build_sample_figures(gallery, width, marks_recommended_w=verdict.has_winner)
    return figures


def _set_resolution(png: bytes) -> bytes:
    """Return `png` as opaque RGB, with the resolution at which LaTeX and word processors give it the intended size."""
    buffer = io.BytesIO()
    resolution = _PNG_SCALE * _CSS_PIXELS_PER_INCH
    Image.open(io.BytesIO(png)).convert("RGB").save(buffer, "PNG", dpi=(resolution, resolution))
    return buffer.getvalue()
