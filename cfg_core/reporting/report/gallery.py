"""The report's sample gallery: samples from the same noise at each w, and real data for comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TypedDict

import numpy as np
import pandas as pd
from torch.nn import functional

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.formatting import format_score, format_score_with_interval
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.ranking_rows import RankingRow
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.variant_result import VariantResult
from cfg_core.analysis.verdict import Verdict
from cfg_core.evaluation.scorer import PREVIEW_IMAGE_COUNT
from cfg_core.reporting.sample_images import PREVIEW_COLUMN_COUNT, get_preview_order, render_preview, to_data_uri
from cfg_core.utils.formatting import format_config_value

_MAX_VARIANT_COUNT = 12
_MAX_WEIGHT_COUNT = 16
_MAX_HEADER_WEIGHT_COUNT = 6


class Frame(TypedDict):
    """The samples of one variant at one w. It is embedded in the page as JSON, for report.js.

    Attributes:
        w: The formatted guidance weight.
        best: Whether this w is the nearest to the variant's recommended w.
        leads: Whether the page header includes this frame, if the variant is the best.
        caption: The w, seed and scores of the cell.
        picture: The data URI of the preview.
        row: The data URI of the preview's first row. It is None for vectors, and for all but the best variant.
    """

    w: str
    best: bool
    leads: bool
    caption: str
    picture: str
    row: str | None


class VariantFrames(TypedDict):
    """A variant's name, and its frames by increasing w."""

    name: str
    frames: list[Frame]


@dataclass(frozen=True)
class ConditionPreview:
    """One of `data.conditions`, for the samples of a preview and in the order of its tiles.

    Attributes:
        name: The name of the condition.
        kind: Whether it is a class, a caption, a vector or an image.
        texts: The value for each tile. It is empty for an image.
        picture: The data URI of the grid of condition images, or None for another kind.
        row: The data URI of the first row of that grid, or None for another kind.
    """

    name: str
    kind: str
    texts: Sequence[str] = ()
    picture: str | None = None
    row: str | None = None


@dataclass(frozen=True)
class Gallery:
    """The data that the template samples.html renders.

    Attributes:
        variants: The top-ranked variants, in rank order.
        recommended_frame: The best variant at the verdict's w, which is its confirmation if it has one.
        real_image: The data URI of the preview of real data, or None if the study has no real samples.
        real_row_image: The data URI of the first row of that preview, or None if there is no such row.
        is_images: Whether the samples are images.
        is_grid: Whether a preview is a grid of samples, as opposed to a scatter plot.
        shares_noise: Whether all frames were sampled from the same noise.
        prompts: The study's prompts, if any.
        tile_classes: The class of each tile of a grid, row by row. It is empty if the tiles have no known class.
        conditions: Each of `data.conditions`. It is empty for a single class, caption or vector, and for scatter plots.
    """

    variants: list[VariantFrames]
    recommended_frame: Frame
    real_image: str | None
    real_row_image: str | None
    is_images: bool
    is_grid: bool
    shares_noise: bool
    prompts: list[str]
    tile_classes: list[str]
    conditions: list[ConditionPreview]

    @property
    def column_classes(self) -> list[str]:
        """The class of each tile of the first row."""
        return self.tile_classes[:PREVIEW_COLUMN_COUNT]

    @property
    def has_class_columns(self) -> bool:
        """Whether the tiles have classes, and every row has those of the first."""
        pairs = zip(self.tile_classes, cycle(self.column_classes))
        return bool(self.tile_classes) and all(tile_class == column_class for tile_class, column_class in pairs)


def build_gallery(analysis: Analysis, verdict: Verdict) -> Gallery | None:
    """Render the stored previews of the top-ranked variants and of the real data.

    Returns:
        The gallery, or None if `analysis` is of a table, or if the file with the evaluator's scores on real data
        (`Manifest.baseline`) is not stored.
    """
    study = analysis.first_study
    if study is None or study.manifest.baseline not in study.records:
        return None

    real_samples = study.real_preview
    real_image = None
    real_row_image = None
    if real_samples is not None:
        labels = study.build_preview_labels(len(real_samples))
        real_image = to_data_uri(render_preview(real_samples, labels, real_samples))
        real_row_image = _render_first_row(real_samples, labels)

    variants = [
        VariantFrames(name=row.result.variant_name, frames=_build_frames(analysis, verdict, row, real_samples))
        for row in verdict.ranking_rows[:_MAX_VARIANT_COUNT]
    ]
    recommended_frame = next(frame for frame in variants[0]["frames"] if frame["best"])
    if verdict.is_confirmed:
        cells = _select_first_seed_cells(verdict.ranking_inputs, verdict.best, "confirmation")
        cell = cells[cells.w == verdict.best_recommendation.point.w].iloc[0]
        recommended_frame = _build_frame(analysis, verdict, cell, real_samples)

    manifest = study.manifest
    return Gallery(
        variants=variants,
        recommended_frame=recommended_frame,
        real_image=real_image,
        real_row_image=real_row_image,
        is_images=manifest.data.is_images,
        is_grid=len(manifest.data.shape) > 1,
        shares_noise=not manifest.study.model.samples,
        prompts=list(manifest.prompts),
        tile_classes=_list_tile_classes(study) if _has_aligned_previews(analysis) else [],
        conditions=_build_condition_previews(study),
    )


def _build_condition_previews(study: StudyResults) -> list[ConditionPreview]:
    """Render the stored conditions of the previews' samples, which are the same in every cell."""
    data = study.manifest.data
    if not data.conditions or len(data.shape) == 1:
        return []

    tensors = study.store.read_tensors(study.manifest.baseline)
    labels = study.build_preview_labels(len(tensors["preview"]))
    previews = []
    for condition in data.conditions:
        if condition.kind != "image":
            texts = study.baseline["conditions"][condition.name]
            ordered_texts = [texts[index] for index in get_preview_order(labels)]
            previews.append(ConditionPreview(condition.name, condition.kind, ordered_texts))
            continue

        images = tensors[f"preview.{condition.name}"]
        if data.is_images:  # Tiles of the samples' size align with the samples.
            images = functional.interpolate(images, tensors["preview"].shape[2:], mode="nearest-exact")
        picture = to_data_uri(render_preview(images.numpy(), labels, None))
        row = _render_first_row(images.numpy(), labels)
        previews.append(ConditionPreview(condition.name, condition.kind, picture=picture, row=row))
    return previews


def _render_first_row(samples: np.ndarray, labels: np.ndarray) -> str | None:
    """Return the data URI of the first row of the preview of `samples`, or None if they are vectors."""
    if samples.ndim <= 2:
        return None
    return to_data_uri(render_preview(samples[:PREVIEW_COLUMN_COUNT], labels[:PREVIEW_COLUMN_COUNT], samples))


def _format_scores(inputs: RankingInputs, cell: pd.Series) -> str:
    """Format the reported scores that `cell` has, separated by commas. FID and accuracy omit their intervals."""
    formatted_scores = []
    for name in inputs.reported_scores:
        if pd.isna(cell[name]):
            continue
        if name in ("fid", "accuracy"):
            value = format_score(name, cell[name])
        else:
            value = format_score_with_interval(cell, name)
        formatted_scores.append(f"{inputs.get_display_name(name)} {value}")
    return ", ".join(formatted_scores)


def _select_first_seed_cells(inputs: RankingInputs, result: VariantResult, purpose: str) -> pd.DataFrame:
    """Return the scored cell with `purpose` and the most samples at each w, for the first seed of `result`, by w."""
    cells = inputs.select_cells(purpose)
    cells = cells[(cells.setting == result.variant_name) & (cells.features == inputs.feature_spaces[0])]
    cells = cells[cells.fid.notna() & (cells.seed == result.cells.seed.iloc[0])]
    return cells.sort_values(["w", "count"]).drop_duplicates("w", keep="last")


def get_evenly_spaced_indices(length: int, max_count: int) -> set[int]:
    """Return at most `max_count` evenly spaced indices in `range(length)`, including the first and the last."""
    return set(np.linspace(0, length - 1, max_count).round().astype(int).tolist())


def _build_frames(
    analysis: Analysis, verdict: Verdict, row: RankingRow, real_samples: np.ndarray | None
) -> list[Frame]:
    """Build the gallery frames of the first seed of the variant in `row`, by increasing w.

    They cover up to `_MAX_WEIGHT_COUNT` evenly spaced cells, and the cell nearest to the w of `row`.
    `real_samples`, if not None, sets the scale of the previews.
    """
    cells = _select_first_seed_cells(verdict.ranking_inputs, row.result, "result")
    nearest_index = int(np.abs(cells.w - row.point["w"]).argmin())
    cell_indices = sorted({nearest_index} | get_evenly_spaced_indices(len(cells), _MAX_WEIGHT_COUNT))
    header_frame_indices = get_evenly_spaced_indices(len(cell_indices), _MAX_HEADER_WEIGHT_COUNT)

    frames = []
    for frame_index, cell_index in enumerate(cell_indices):
        frame = _build_frame(analysis, verdict, cells.iloc[cell_index], real_samples)
        frame["best"] = cell_index == nearest_index
        frame["leads"] = frame["best"] or frame_index in header_frame_indices
        frames.append(frame)
    return frames


def _build_frame(analysis: Analysis, verdict: Verdict, cell: pd.Series, real_samples: np.ndarray | None) -> Frame:
    """Render the preview of `cell`, as a frame whose flags are those of a recommended w."""
    study = analysis.get_study(cell)
    samples = study.load_preview(cell["cell"])
    labels = study.build_preview_labels(len(samples))
    w = format_config_value(cell.w)
    return Frame(
        w=w,
        best=True,
        leads=True,
        caption=f"w={w}, seed {cell.seed} alone: {_format_scores(verdict.ranking_inputs, cell)}",
        picture=to_data_uri(render_preview(samples, labels, real_samples)),
        row=_render_first_row(samples, labels) if cell.setting == verdict.best.variant_name else None,
    )


def _has_aligned_previews(analysis: Analysis) -> bool:
    """Return whether every preview has the same classes in the same order. One of finished samples may not."""
    for study in analysis.studies.values():
        is_aligned = (study.records[file_name].get("aligned_preview") for file_name in study.cells.cell)
        if study.manifest.study.model.samples and not all(is_aligned):
            return False
    return True


def _list_tile_classes(study: StudyResults) -> list[str]:
    """Return the class name of each tile of a preview's grid, or an empty list if they are unknown."""
    manifest = study.manifest
    data = manifest.data
    if manifest.prompts or data.condition_names or data.conditions or len(data.shape) == 1:
        return []

    tile_count = min(PREVIEW_IMAGE_COUNT, manifest.study.sample.count)
    if data.classes:
        labels = study.build_labels(tile_count)
        return [data.classes[label] for label in labels[get_preview_order(labels)]]
    if not study.external_models or manifest.study.model.samples:
        return []

    model = study.external_models[0]
    return [model.classes[label] for label in model.build_labels(tile_count)]
