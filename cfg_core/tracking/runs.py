"""Conversion of a study's results to MLflow runs: one for the study, one for each model and one for each cell."""

import io
import math
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from PIL import Image

from cfg_core.analysis.curves import (
    SAMPLING_COLUMNS,
    format_variant_name,
    get_interval_columns,
    get_scores_with_intervals,
    is_sampling_column,
)
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.verdict import Verdict
from cfg_core.config.schema import EXECUTION_FIELDS
from cfg_core.reporting.ranking_table import format_optimum
from cfg_core.reporting.sample_images import add_caption, encode_png, render_preview, upscale_image
from cfg_core.storage.manifest import CellEntry, Manifest
from cfg_core.tracking.descriptions import WINNER_MARK, build_description_tag
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.hashing import compute_hash

STEPS_PER_W = 1000  # A curve is logged at step = STEPS_PER_W * w, because MLflow's steps are integers.
# MLflow groups the charts of metrics with the same prefix into a section.
CURVE_PREFIX = "by_w/"
_INTERVAL_PREFIX = "intervals_by_w/"
RANK_METRIC = "rank"
_RUN_NAME_TAG = "mlflow.runName"

MAX_RUN_NAME_LENGTH = 250  # MLflow rejects longer names.
_IMAGE_WIDTH_PIXELS = 480
_MAX_QUALIFIER_LENGTH = 100
_MLFLOW_STATUSES = {"ok": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_BEST_VARIANT_KEYS = ("p", "schedule", "guidance", "w", "fid", "accuracy")
# As in cache keys, these enter a run's identity only if the study sets them to another value.
_DEFAULT_SAMPLING_ITEMS = (("shift", [1.0]), ("ema", [None]), ("passes", None))


class LazyImage(NamedTuple):
    """An image that is rendered only if it must be uploaded.

    Attributes:
        key: The name of its image series in MLflow.
        render: Returns the image.
    """

    key: str
    render: Callable[[], Image.Image]


Metrics = dict[tuple[str, int], float]  # Values by metric name and step.
Images = dict[tuple[str, int], LazyImage]  # Each image is logged with the metric point of this name and step.
_ModelId = str | int  # The checkpoint of a trained model, or the index of an external model.


@dataclass
class RunSpec:
    """The content that one MLflow run should have.

    Attributes:
        kind: "study", "cell", or the role of a model.
        name: The display name.
        identity: A JSON-serializable value. With `kind` and `params`, it determines which logged run this is.
        params: The parameters. They are converted to strings, and None values are dropped.
        metrics: The metric points. Non-finite values are dropped.
        tags: The tags. They are converted like `params`.
        status: MLflow's run status.
        build_artifacts: Returns the content of each artifact by name. It is called only if the run must be logged.
        images: The sample images.
        duration_seconds: The time that the training or the evaluation took.
    """

    kind: str
    name: str
    identity: object
    params: Mapping[str, Any]
    metrics: Metrics = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    status: str = "FINISHED"
    build_artifacts: Callable[[], dict[str, bytes]] = dict
    images: Images = field(default_factory=dict)
    duration_seconds: float = 0

    def __post_init__(self) -> None:
        """Convert `params` and `tags` to strings, and drop their None values and all non-finite metrics."""
        self.params = {key: format_config_value(value) for key, value in self.params.items() if value is not None}
        self.tags = {key: format_config_value(value) for key, value in self.tags.items() if value is not None}
        self.metrics = {key: value for key, value in self.metrics.items() if math.isfinite(value)}

    @property
    def duration_ms(self) -> int:
        """The duration in milliseconds, which is MLflow's unit."""
        return round(1000 * self.duration_seconds)

    @cached_property
    def key(self) -> str:
        """A hash that identifies the run across invocations."""
        return compute_hash(self.kind, self.identity, self.params)

    @cached_property
    def state(self) -> str:
        """A hash of `metrics`, `tags` and `status`. A logged run with another state must be updated."""
        return compute_hash(sorted(self.metrics.items()), self.tags, self.status)


def build_image_files(key: str, step: int, image: Image.Image) -> dict[str, bytes]:
    """Return the artifacts that `MlflowClient.log_image` would write for `image`, by name.

    That method is not used because it needs three requests for each image, and fails to follow a moved database.
    """
    stem = f"images/{key.replace('/', '~')}+step+{step}+timestamp+0+{uuid.UUID(int=0)}"
    compressed = io.BytesIO()
    image.save(compressed, "WEBP", lossless=True, method=0, quality=0)
    return {f"{stem}.png": encode_png(image), f"{stem}+compressed.webp": compressed.getvalue()}


def iter_cell_runs(results: StudyResults) -> Iterator[RunSpec]:
    """Yield a run for each result cell whose files are all stored."""
    for cell in _iter_scored_cells(results):
        yield _build_cell_run(results, cell)


def iter_model_runs(results: StudyResults, verdict: Verdict | None = None) -> Iterator[RunSpec]:
    """Yield a run for each external model, and for each trained network that has finished, failed or been stopped.

    A run has the training losses, if any, and the model's scores and sample images over w, at step `STEPS_PER_W` * w.
    The scores of the first sampler in the first feature space are named `by_w/SCORE`. The others append their sampler
    or feature space.

    Args:
        results: The stored results.
        verdict: If given, each model's run also has its scores at its best w and its rank, and the names of the
            winner's runs start with `WINNER_MARK`.
    """
    manifest = results.manifest
    metrics, images = _collect_curves(results)
    if verdict:
        for model_id, best_metrics in _compute_metrics_at_best_w(results, verdict).items():
            metrics[model_id] = best_metrics | metrics[model_id]
    evaluation_identity = _build_evaluation_identity(manifest)

    def build_winner_tags(model_id: _ModelId, name: str) -> dict[str, str]:
        """Return the tags that mark the run `name` as one of the winner's, or remove that mark."""
        if not verdict:
            return {}
        is_winner = verdict.has_winner and metrics[model_id].get((RANK_METRIC, 0)) == 1
        marked_name = f"{WINNER_MARK} {name}" if is_winner else name
        return {"winner": str(is_winner).lower(), _RUN_NAME_TAG: marked_name[:MAX_RUN_NAME_LENGTH]}

    for index, external_model in enumerate(results.external_models):
        name = external_model.name or "pretrained"
        yield RunSpec(
            kind="model",
            name=name,
            identity=[external_model.key, evaluation_identity],
            params={"pretrained": manifest.study.model.external_source, "model": external_model.name or None},
            metrics=metrics[index],
            tags=build_description_tag(results, "model") | build_winner_tags(index, name),
            images=images[index],
        )

    for model in manifest.models:
        status = results.get_model_status(model)
        if status not in _MLFLOW_STATUSES:
            continue
        record = results.records.get(model.file, {})
        losses = {("loss", step): loss for step, loss in record.get("losses", ())}
        tags = {"checkpoint": results.store.format_path(model.file), "outcome": status}
        role_suffix = "" if model.role == "model" else f" ({model.role})"
        name = format_variant_name(model.settings) + role_suffix
        yield RunSpec(
            kind=model.role,
            name=name,
            identity=[model.file, evaluation_identity],
            params=model.settings,
            metrics=losses | metrics[model.file],
            tags=tags | build_description_tag(results, model.role) | build_winner_tags(model.file, name),
            status=_MLFLOW_STATUSES[status],
            images=images[model.file],
            duration_seconds=record.get("seconds", 0),
        )


def build_study_run(results: StudyResults, verdict: Verdict | None, files: dict[str, str]) -> RunSpec:
    """Return the run of the whole study, with its config as parameters and `files` as artifacts.

    Its status is FAILED if `results` lists any problem.

    Args:
        results: The stored results.
        verdict: The verdict, if any. It is logged as tags, which a later invocation may change, unlike parameters.
        files: The text of each report file by name. It is read when the run is logged, so it may be updated until then.
    """
    tags: dict[str, Any] = {"out": str(results.store), "table": compute_hash(files.get("results.csv", ""))}
    tags |= build_description_tag(results, "study")
    if verdict:
        tags |= _build_verdict_tags(verdict)

    return RunSpec(
        kind="study",
        name=results.name,
        identity=results.manifest.data.key,
        params=_flatten_config(results.manifest),
        tags=tags,
        status="FAILED" if results.list_problems() else "FINISHED",
        build_artifacts=lambda: {name: text.encode() for name, text in files.items()},
    )


def _iter_scored_cells(results: StudyResults) -> Iterator[CellEntry]:
    """Yield each ranked cell (one model at one w) whose result file is stored for every feature space."""
    for cell in results.manifest.cells:
        if cell.purpose == "result" and all(name in results.records for name in cell.files.values()):
            yield cell


def _format_metric_name(name: str, *qualifiers: str) -> str:
    """Append each non-empty qualifier to `name` as a path component, using only characters that MLflow accepts."""
    components = [name]
    for qualifier in qualifiers:
        if qualifier:
            sanitized = re.sub(r"[^\w]+", "_", qualifier).strip("_")[:_MAX_QUALIFIER_LENGTH]
            components.append(sanitized or compute_hash(qualifier))
    return "/".join(components)


def format_curve_name(score_name: str, *qualifiers: str) -> str:
    """Return the MLflow metric name of a score over w: `by_w/SCORE/QUALIFIER...`.

    The bound of an interval has the prefix `intervals_by_w/` instead. `qualifiers` name a sampler or a feature space,
    and empty ones are omitted.
    """
    prefix = _INTERVAL_PREFIX if score_name.endswith(("_low", "_high")) else CURVE_PREFIX
    return _format_metric_name(prefix + score_name, *qualifiers)


def _format_cell_name(results: StudyResults, cell: CellEntry) -> str:
    """Return the display name of `cell`: its variant's values, w and seed.

    Of `SAMPLING_COLUMNS`, only "guidance" is included.
    """
    variant_values = results.manifest.curves[cell.curve].settings
    values = {key: value for key, value in variant_values.items() if key not in SAMPLING_COLUMNS[1:]}
    return format_variant_name(values | {"w": cell.w, "seed": cell.seed})


def _render_cell_image(results: StudyResults, cell: CellEntry) -> Image.Image:
    """Render the stored preview samples of `cell` as an enlarged image, captioned with the cell's name."""
    samples = results.load_preview(next(iter(cell.files.values())))
    image = render_preview(samples, results.build_preview_labels(len(samples)), results.real_preview)
    return add_caption(upscale_image(image, _IMAGE_WIDTH_PIXELS), _format_cell_name(results, cell))


def _build_cell_run(results: StudyResults, cell: CellEntry) -> RunSpec:
    """Build the run of one model at one w, with its scores in every feature space and an image of its samples.

    A score outside the first space is named SCORE/SPACE. A failed cell has the status FAILED, a "problem" tag and no
    image.
    """
    first_space, first_file = next(iter(cell.files.items()))
    metrics: Metrics = {("w", 0): cell.w}
    for space, file_name in cell.files.items():
        space_qualifier = "" if file_name == first_file else space
        for score_name, value in results.records[file_name]["scores"].items():
            metrics[_format_metric_name(score_name, space_qualifier), 0] = value

    variant_values = results.manifest.curves[cell.curve].settings
    run = RunSpec(
        kind="cell",
        name=_format_cell_name(results, cell),
        identity=cell.files,
        params=variant_values | {"seed": cell.seed, "w": cell.w, "count": cell.count, "features": first_space},
        metrics=metrics,
        tags=build_description_tag(results, "cell"),
        duration_seconds=sum(results.records[file_name].get("seconds", 0) for file_name in cell.files.values()),
    )

    if failure := results.records[first_file].get("failed"):
        run.status = "FAILED"
        run.tags = {**run.tags, "problem": failure}
    else:
        render_image = cache(partial(_render_cell_image, results, cell))
        run.images = {("w", 0): LazyImage("samples", render_image)}
        run.build_artifacts = lambda: {"samples.png": encode_png(render_image())}
    return run


def _get_model_id(results: StudyResults, cell: CellEntry) -> _ModelId:
    """Return the checkpoint name of the trained model that `cell` evaluates, or the index of its external model."""
    if cell.checkpoint:
        return cell.checkpoint
    # Repeated sets of pre-generated samples are consecutive external models, which differ in their seed.
    first_index = results.manifest.curves[cell.curve].model
    seeds = [model.seed for model in results.external_models]
    return seeds.index(cell.seed, first_index)


def _list_sampler_names(manifest: Manifest) -> list[str]:
    """Return a name for each curve in `manifest`, built from its sampling values except those that a search varied."""
    # A joint search finds different values for each trial, so the searched values are excluded from the name.
    fixed_values = {search.curve: search.settings for search in manifest.searches}
    names = []
    for index, curve in enumerate(manifest.curves):
        values = fixed_values.get(index, curve.settings)
        sampler_values = {
            key: value for key, value in values.items() if is_sampling_column(key) or key.startswith("options.")
        }
        names.append(format_variant_name(sampler_values))
    return names


def _collect_curves(results: StudyResults) -> tuple[dict[_ModelId, Metrics], dict[_ModelId, Images]]:
    """Return each model's scores and lazily rendered sample images over w, at step `STEPS_PER_W` * w.

    Both mappings are keyed by `_get_model_id`, and default to an empty dictionary for a model without scored cells.
    """
    sampler_names = _list_sampler_names(results.manifest)
    metrics: dict[_ModelId, Metrics] = defaultdict(dict)
    images: dict[_ModelId, Images] = defaultdict(dict)

    for cell in _iter_scored_cells(results):
        model_id = _get_model_id(results, cell)
        step = round(cell.w * STEPS_PER_W)
        sampler_name = sampler_names[cell.curve]
        sampler_qualifier = "" if sampler_name == sampler_names[0] else sampler_name
        metrics[model_id][f"{CURVE_PREFIX}w", step] = cell.w

        for space_index, (space, file_name) in enumerate(cell.files.items()):
            space_qualifier = "" if space_index == 0 else space
            scores = results.records[file_name]["scores"]
            interval_scores = get_scores_with_intervals(scores)
            score_names = ["fid", "accuracy", *results.objective.required_scores, *interval_scores]
            score_names.extend(get_interval_columns(interval_scores))
            for score_name in score_names:
                if score_name in scores:
                    curve_name = format_curve_name(score_name, sampler_qualifier, space_qualifier)
                    metrics[model_id][curve_name, step] = scores[score_name]

            if scores and space_index == 0:
                image_key = _format_metric_name("samples", sampler_qualifier)
                image = LazyImage(image_key, partial(_render_cell_image, results, cell))
                images[model_id][format_curve_name("fid", sampler_qualifier), step] = image
    return metrics, images


def _compute_metrics_at_best_w(results: StudyResults, verdict: Verdict) -> dict[_ModelId, Metrics]:
    """Return each model's rank, its optimal w, and its objective and constraint scores there, as points at step 0.

    The optimum is that of the model's single-seed curve, in the highest-ranked variant that uses the model.
    """
    objective = verdict.ranking_inputs.objective
    metrics: dict[_ModelId, Metrics] = {}

    # The variants are visited from worst to best, so that a better one overwrites a worse one.
    for rank, variant in reversed(list(enumerate(verdict.variant_results, 1))):
        curves = variant.curves
        cells_by_seed = variant.cells.drop_duplicates("seed").set_index("seed")
        optimal_indices = curves.find_optimal_indices(variant.min_gain)
        for seed_index, (seed, w_index) in enumerate(zip(variant.seeds, optimal_indices, strict=True)):
            scores = {
                RANK_METRIC: rank,
                "w": curves.w[w_index],
                objective.constraint_name: objective.to_gain(curves.gain[w_index, seed_index]),
                objective.score_name: objective.to_loss(curves.loss[w_index, seed_index]),
            }
            model_id = _get_model_id(results, results.find_cell_entry(cells_by_seed.loc[seed]))
            metrics[model_id] = {(name, 0): float(value) for name, value in scores.items()}
    return metrics


def _build_evaluation_identity(manifest: Manifest) -> list[object]:
    """Return the values that determine a model's curves. If one changes, the model gets a new run."""
    sampling_values = {
        key: value
        for key, value in manifest.study.to_dict()["sample"].items()
        if key in (*SAMPLING_COLUMNS, "passes") and (key, value) not in _DEFAULT_SAMPLING_ITEMS
    }
    weights = manifest.study.to_dict()["sample"]["w"]
    if isinstance(weights, dict) and "search" not in weights:
        sampling_values["w"] = list(weights.items())[1:]  # The weights of the later conditions select the curves.
    identity: list[object] = [manifest.baseline, list(manifest.references.items()), sampling_values, CURVE_PREFIX]
    # An edit to a custom metric changes the cells' keys, and the new values need a new run.
    if manifest.study.score.metrics and manifest.cells:
        identity.append(manifest.cells[0].files)
    return identity


def _flatten_config(manifest: Manifest) -> dict[str, Any]:
    """Return the values of the config's sections by dotted key, except those that only affect the execution."""
    params = {}
    for section, values in manifest.study.to_dict().items():
        if not isinstance(values, dict):
            continue
        for key, value in values.items():
            is_execution_field = section == "train" and key in EXECUTION_FIELDS
            if value != {} and not is_execution_field:
                params[f"{section}.{key}"] = value
    return params


def _build_verdict_tags(verdict: Verdict) -> dict[str, Any]:
    """Return the study run's tags: `best.*` for the best variant, "verdict", "objective", "constraint" and "ranking".

    If there is no recommendation, the `best.*` values are empty strings.
    """
    inputs = verdict.ranking_inputs
    condition_keys = [name for name in inputs.variant_columns if name.startswith(("p.", "w."))]
    score_keys = [*inputs.reported_scores, *get_interval_columns(inputs.reported_scores)]
    keys = [*_BEST_VARIANT_KEYS, *condition_keys, *score_keys]
    # Tags are never deleted, so without a recommendation the earlier values are overwritten with empty strings.
    best = verdict.to_json()["best"] or dict.fromkeys(keys, "")

    rows = [] if verdict.invalid_reason else verdict.ranking_rows
    ranking_lines = [
        f"{row.result.variant_name}: {format_optimum(row)}, {verdict.describe_outcome(row.result)}" for row in rows
    ]

    tags = {f"best.{key}": best[key] for key in keys}
    tags["verdict"] = verdict.summary
    tags["objective"] = verdict.objective_description
    tags["constraint"] = "none" if inputs.objective.effective_limit is None else verdict.constraint_description
    tags["ranking"] = "\n".join(ranking_lines)
    return tags
