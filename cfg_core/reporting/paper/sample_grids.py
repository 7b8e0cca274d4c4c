"""The report's samples as static figures, whose labels are text and whose tiles are bitmaps."""

from collections.abc import Sequence

from cfg_core.reporting.paper.layout import (
    CHARACTER_WIDTH,
    FONT_FAMILY,
    LINE_HEIGHT,
    SMALL_FONT_SIZE,
    Properties,
    shorten_text,
    wrap_text,
)
from cfg_core.reporting.report.gallery import Gallery
from cfg_core.reporting.report.plotting import TEXT_COLOUR
from cfg_core.reporting.sample_images import PREVIEW_COLUMN_COUNT, from_data_uri, to_data_uri, upscale_image

_PADDING = 2
_MAX_ROW_LABEL_LENGTH = 10
_MAX_COLUMN_LABEL_LENGTH = 24
_SCATTER_COLUMN_COUNT = 2
# Viewers smooth a bitmap, so each is first enlarged without smoothing to this many pixels for each CSS pixel.
_BITMAP_SCALE = 6


class _Sheet:
    """A figure without axes that is filled from the top down. Its coordinates are CSS pixels from the top left.

    Attributes:
        width: The width of the figure.
        top: The y coordinate of the next row.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self.top: float = _PADDING
        self._images: list[Properties] = []
        self._annotations: list[Properties] = []

    def add_text(self, markup: str, x: float, y: float, **properties: object) -> None:
        """Add the escaped text `markup` at (`x`, `y`), with Plotly's annotation `properties`."""
        defaults = {"showarrow": False, "borderpad": 0, "align": "left", "xanchor": "left", "yanchor": "top"}
        self._annotations.append(defaults | {"text": markup, "x": x, "y": y} | properties)

    def add_image(self, data_uri: str, left: float, width: float) -> float:
        """Add an image at `top` without advancing it, and return the image's height."""
        image = from_data_uri(data_uri)
        height = width * image.height / image.width
        source = to_data_uri(upscale_image(image, round(_BITMAP_SCALE * width)))
        position = {"xref": "x", "yref": "y", "x": left, "y": self.top, "sizex": width, "sizey": height}
        self._images.append({"source": source, "sizing": "stretch"} | position)
        return height

    def append_paragraph(self, text: str) -> None:
        """Add the plain `text` as a row, wrapped to the sheet's width."""
        markup = wrap_text(text, self.width - 2 * _PADDING)
        self.add_text(markup, _PADDING, self.top)
        self.top += LINE_HEIGHT * (markup.count("<br>") + 1) + _PADDING

    def append_column_labels(self, texts: Sequence[str], left: float) -> None:
        """Add a row with a plain text for each column of a grid that starts at `left`. Long texts are vertical."""
        column_width = (self.width - _PADDING - left) / len(texts)
        text_width = CHARACTER_WIDTH * min(_MAX_COLUMN_LABEL_LENGTH, max(map(len, texts)))
        is_vertical = text_width > column_width
        self.top += text_width if is_vertical else LINE_HEIGHT
        for index, text in enumerate(texts):
            self.add_text(
                shorten_text(text, _MAX_COLUMN_LABEL_LENGTH),
                left + (index + 0.5) * column_width,
                self.top,
                xanchor="center",
                yanchor="bottom",
                textangle=-90 if is_vertical else 0,
            )
        self.top += _PADDING

    def append_image(self, data_uri: str, left: float = _PADDING, label: str = "") -> None:
        """Add an image from `left` to the right edge as a row, with the escaped text `label` before it."""
        height = self.add_image(data_uri, left, self.width - _PADDING - left)
        if label:
            self.add_text(label, left - _PADDING, self.top + height / 2, xanchor="right", yanchor="middle")
        self.top += height + _PADDING

    def to_figure(self) -> Properties:
        """Return the sheet as Plotly's JSON."""
        height = round(self.top + _PADDING)
        layout = {
            "width": self.width,
            "height": height,
            "margin": dict.fromkeys("lrtb", 0),
            "paper_bgcolor": "white",
            "plot_bgcolor": "white",
            "font": {"family": FONT_FAMILY, "size": SMALL_FONT_SIZE, "color": TEXT_COLOUR},
            "xaxis": {"visible": False, "range": [0, self.width]},
            "yaxis": {"visible": False, "range": [height, 0]},
            "images": self._images,
            "annotations": self._annotations,
        }
        return {"data": [], "layout": layout}


def build_sample_figures(gallery: Gallery, width: int, marks_recommended_w: bool) -> dict[str, Properties]:
    """Build the figures of the samples in `gallery`, by name.

    Args:
        gallery: The report's previews.
        width: The width of each figure in CSS pixels.
        marks_recommended_w: Whether the w that is nearest to the recommended one is bold in "samples-by-w".

    Returns:
        The first variant's samples at several w, the previews of the first two variants, each at or near
        its recommended w, and the previews of the real data and of each image condition.
    """
    build_overview = _build_row_sheet if gallery.is_grid else _build_scatter_sheet
    sheets = {"samples-by-w": build_overview(gallery, width, marks_recommended_w)}

    previews = {}
    frames = {"samples-first": gallery.recommended_frame}
    if len(gallery.variants) > 1:
        frames["samples-second"] = next(frame for frame in gallery.variants[1]["frames"] if frame["best"])
    for (name, frame), variant in zip(frames.items(), gallery.variants, strict=False):
        previews[name] = (f"{variant['name']}, w={frame['w']}", frame["picture"])
    if gallery.real_image:
        previews["samples-real"] = ("Real data", gallery.real_image)
    for index, condition in enumerate(gallery.conditions):
        if condition.picture:
            previews[f"samples-condition-{index}"] = (f"The condition {condition.name}", condition.picture)

    for name, (title, data_uri) in previews.items():
        sheets[name] = _Sheet(width)
        sheets[name].append_paragraph(title)
        if gallery.is_grid and gallery.has_class_columns:
            sheets[name].append_column_labels(gallery.column_classes, _PADDING)
        sheets[name].append_image(data_uri)
    return {name: sheet.to_figure() for name, sheet in sheets.items()}


def _label_frames(gallery: Gallery, marks_recommended_w: bool) -> dict[str, str]:
    """Return the first row, or else the whole preview, of the first variant's main frames, by their escaped label."""
    images = {}
    for frame in gallery.variants[0]["frames"]:
        if frame["leads"]:
            label = f"w={frame['w']}"
            images[f"<b>{label}</b>" if frame["best"] and marks_recommended_w else label] = (
                frame["row"] or frame["picture"]
            )
    real_image = gallery.real_row_image or gallery.real_image
    if real_image and not gallery.prompts:
        images["real"] = real_image
    return images


def _build_row_sheet(gallery: Gallery, width: int, marks_recommended_w: bool) -> _Sheet:
    """Build a grid with a row for each w, below the class, prompt or conditions of each column."""
    sheet = _Sheet(width)
    labels = [f"w={frame['w']}" for frame in gallery.variants[0]["frames"]]
    labels += [condition.name[:_MAX_ROW_LABEL_LENGTH] for condition in gallery.conditions]
    left = CHARACTER_WIDTH * (max(map(len, labels)) + 2)

    prompts = gallery.prompts[:PREVIEW_COLUMN_COUNT]
    column_labels = gallery.column_classes or [str(index + 1) for index in range(len(prompts))]
    if column_labels:
        sheet.append_column_labels(column_labels, left)
    for condition in gallery.conditions:
        label = shorten_text(condition.name, _MAX_ROW_LABEL_LENGTH)
        if condition.row:
            sheet.append_image(condition.row, left, label)
        else:
            sheet.append_column_labels(condition.texts[:PREVIEW_COLUMN_COUNT], left)
            sheet.add_text(label, left - _PADDING, sheet.top - _PADDING, xanchor="right", yanchor="bottom")

    for label, data_uri in _label_frames(gallery, marks_recommended_w).items():
        sheet.append_image(data_uri, left, label)
    for index, prompt in enumerate(prompts):
        sheet.append_paragraph(f"{index + 1}: {prompt}")
    return sheet


def _build_scatter_sheet(gallery: Gallery, width: int, marks_recommended_w: bool) -> _Sheet:
    """Build a grid with a scatter plot for each w."""
    sheet = _Sheet(width)
    panel_width = (width - _PADDING) / _SCATTER_COLUMN_COUNT
    panels = list(_label_frames(gallery, marks_recommended_w).items())
    for start in range(0, len(panels), _SCATTER_COLUMN_COUNT):
        sheet.top += LINE_HEIGHT + _PADDING
        for index, (label, data_uri) in enumerate(panels[start : start + _SCATTER_COLUMN_COUNT]):
            left = _PADDING + index * panel_width
            sheet.add_text(label, left, sheet.top, yanchor="bottom")
            height = sheet.add_image(data_uri, left, panel_width - _PADDING)
        sheet.top += height
    return sheet
