"""The evaluation spec of a study: its evaluator, its feature spaces, and the store paths of its references."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from pydantic import Field

from cfg_core.data.config import DataConfig, ResizeMethod
from cfg_core.data.dataset import DataInfo, Dataset
from cfg_core.errors import InputError
from cfg_core.evaluation.config import LINEAR_PROBE, ScoreConfig
from cfg_core.evaluation.custom_metric import CustomMetric
from cfg_core.evaluation.evaluators.alignment import AlignmentModel
from cfg_core.evaluation.evaluators.condition_evaluator import AnyEvaluatorSpec, build_evaluator_spec
from cfg_core.evaluation.evaluators.linear_probe import PROBE_TRAIN_COUNT, PROBE_VALIDATION_COUNT, LinearProbe
from cfg_core.evaluation.features import AnyFeatureSpace, EvaluatorFeatures, PretrainedFeatures
from cfg_core.evaluation.pairwise import DEFAULT_NEIGHBOUR_COUNT
from cfg_core.evaluation.reference_statistics import STATISTICS_ONLY_NOTE, find_statistics_file
from cfg_core.models.codecs import Codec
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.file_digests import compute_files_digest
from cfg_core.utils.hashing import compute_hash


class FeatureSpaceSpec(BaseConfig):
    """A feature space of a study, with its weights and its reference resolved.

    Attributes:
        choice: The feature space and its options.
        label: Its name in the results.
        weights: A digest of its network's weights; empty if it has none.
        statistics: A file of mu and sigma that replaces the statistics of the data.
        statistics_key: A digest of that file.
    """

    choice: AnyFeatureSpace
    label: str
    weights: str
    statistics: str | None = None
    statistics_key: str | None = None

    @property
    def keeps_sample_size(self) -> bool:
        """Whether this is a pretrained space with a statistics file, whose images need not have had the data's size.

        FID then uses the features of the samples at their generated size, if the data also has real samples.
        """
        return bool(self.statistics) and isinstance(self.choice, PretrainedFeatures)

    @property
    def resized_label(self) -> str:
        """The key in `SampleFeatures.features` of the resized samples' features, which the pairwise metrics use.

        That entry exists only if `keeps_sample_size` is True, the data has real samples and resizing changes the shape.
        """
        return f"{self.label} (resized)"


class EvaluationSpec(BaseConfig):
    """All that determines the scores of a study's samples.

    Attributes:
        data: The description of the real data.
        flips: Whether training mirrors images.
        judge: The spec of the condition evaluator; None if the data has no classes or vector conditions.
        condition_judges: The evaluator of each class or vector in `data.conditions`, by name. `judge` is that of the
            first condition that is not an image.
        spaces: The feature spaces. The first one determines the ranking.
        count: The number of samples in a cell.
        extrapolate: Whether to compute `fid_infinity`.
        neighbours: The k of precision, recall, density and coverage.
        alignment: The model that compares images with their prompts.
        metrics: The custom metrics.
        real_count: The number of training samples in the reference; None for all.
        codec: The codec in whose latent space the models are trained.
        prompts: Sample i has prompt i modulo their number.
        has_labels: Whether samples have labels. Prompts from a file have none.
        resizes: Whether images are resized to the data's shape. Statistics alone give no shape.
        resize: The resize method.
    """

    data: DataInfo
    flips: bool
    judge: AnyEvaluatorSpec | None
    condition_judges: dict[str, AnyEvaluatorSpec] = Field(default_factory=dict)
    spaces: tuple[FeatureSpaceSpec, ...]
    count: int
    extrapolate: bool
    neighbours: int = DEFAULT_NEIGHBOUR_COUNT
    alignment: AlignmentModel | None = None
    metrics: tuple[CustomMetric, ...] = ()
    real_count: int | None = None
    codec: Codec | None = None
    prompts: tuple[str, ...] = ()
    has_labels: bool = True
    resizes: bool = True
    resize: ResizeMethod = "adm"

    @classmethod
    def from_config(
        cls,
        score_config: ScoreConfig,
        data_config: DataConfig,
        dataset: Dataset,
        count: int,
        prompts: Sequence[str],
        codec: Codec | None,
    ) -> Self:
        """Build the spec of a study. It loads each network, so that missing weights are reported before training.

        Args:
            score_config: The `score` section, with its defaults applied.
            data_config: The `data` section.
            dataset: The real data.
            count: The number of samples in a cell.
            prompts: The prompts of the samples, if any.
            codec: The codec in whose latent space the models are trained, if any.

        Raises:
            InputError: If weights cannot be loaded, or `score_config` does not suit the data.
        """
        data = dataset.info
        feature_spaces = score_config.features or ()
        weights_digests = [feature_space.validate_and_hash(data) for feature_space in feature_spaces]
        build_evaluator = partial(
            build_evaluator_spec,
            flips=data_config.flips,
            first_space=feature_spaces[0].pin_revision(),
            weights_digest=weights_digests[0],
        )
        evaluator = build_evaluator(score_config, dataset)
        spaces = _build_space_specs(score_config, data_config.source, data, weights_digests, evaluator)

        has_caption_condition = any(condition.kind == "caption" for condition in data.conditions)
        if score_config.alignment and not (prompts or has_caption_condition):
            raise InputError(
                f"score.alignment={score_config.alignment} needs prompts, and this study has no prompts to compare its "
                "samples with. Set data.prompts, or set score.alignment=false."
            )
        if score_config.min_accuracy and data_config.prompts:
            raise InputError(
                f"score.min_accuracy={score_config.min_accuracy} needs labels, and the prompts of data.prompts have "
                "none. Remove score.min_accuracy."
            )
        return cls(
            data=data,
            flips=data_config.flips,
            judge=evaluator,
            condition_judges=_build_condition_evaluators(score_config, data, evaluator, build_evaluator),
            spaces=spaces,
            count=count,
            extrapolate=score_config.extrapolate,
            neighbours=score_config.neighbours,
            alignment=AlignmentModel.from_source(score_config.alignment, data) if score_config.alignment else None,
            metrics=CustomMetric.from_references(score_config.metrics or ()),
            real_count=score_config.real_count and min(score_config.real_count, sum(data.counts)),
            codec=codec,
            prompts=prompts,
            has_labels=not data_config.prompts,
            resizes=data.is_images and (data.has_samples or bool(data_config.size)),
            resize=data_config.resize,
        )

    @property
    def first_condition_data(self) -> DataInfo:
        """The description of the data with only its first condition, whose scores have no suffix."""
        return self.data.conditions[0].data if self.data.conditions else self.data

    def get_prompts(self, rows: Iterable[int]) -> list[str]:
        """Return the prompts of a cell's `rows`, or an empty list if the study has no prompts."""
        if not self.prompts:
            return []
        return [self.prompts[row % len(self.prompts)] for row in rows]

    def get_revision_tags(self, is_low_fidelity: bool) -> list[str]:
        """Return ["revision 1"] if a cell's cache key must differ from that of revision 0, and otherwise [].

        Revision 0 computed some scores incorrectly (see storage/corrections.py). A cell that had none of those faults
        gets no tag, and so keeps its key.
        """
        uses_statistics = any(space.statistics for space in self.spaces)
        was_faulty = self.metrics or (self.data.has_samples and (uses_statistics or not is_low_fidelity))
        return ["revision 1"] if was_faulty else []

    @cached_property
    def prompts_key(self) -> str:
        """A digest of a cell's prompts."""
        return compute_hash(self.get_prompts(range(self.count)))

    @cached_property
    def baseline_file(self) -> str:
        """The store path of the evaluator's scores on held-out data."""
        evaluator_key = self.judge.key if self.judge else None
        condition_keys = [judge.key for judge in self.condition_judges.values()]
        digest = compute_hash(self.data.key, self.flips, evaluator_key, *condition_keys)
        return f"references/baseline-{digest}.safetensors"

    @cached_property
    def reference_files(self) -> dict[FeatureSpaceSpec, str]:
        """The store path of the real data's statistics and features in each space."""
        return {space: self._get_reference_file(space) for space in self.spaces}

    @cached_property
    def distances_file(self) -> str:
        """The store path of the real data's distances to the training set."""
        return f"references/distances-{compute_hash(self.data.key, self.flips)}.safetensors"

    @cached_property
    def floor_files(self) -> dict[FeatureSpaceSpec, str]:
        """The store path of the held-out data's scores in each space. Empty if there are only statistics."""
        if not self.data.has_samples:
            return {}
        return {
            space: f"references/floor-{compute_hash(reference_file, self.baseline_file, self.extrapolate)}.safetensors"
            for space, reference_file in self.reference_files.items()
        }

    @cached_property
    def codec_floor_files(self) -> dict[FeatureSpaceSpec, str]:
        """The store path of the held-out data's scores after a round trip through the codec, in each space."""
        if not self.codec:
            return {}
        return {
            space: f"references/codec-{compute_hash(floor_file, self.codec.key)}.safetensors"
            for space, floor_file in self.floor_files.items()
        }

    @property
    def files(self) -> tuple[str, ...]:
        """`baseline_file`, followed by the path in `reference_files` of each feature space."""
        return self.baseline_file, *self.reference_files.values()

    @property
    def notes(self) -> list[str]:
        """Sentences for the user on any statistics file, and any data subset that the probe or the reference uses."""
        notes = [
            f"In {space.label} features, the distance is to the statistics in {space.statistics}."
            for space in self.spaces
            if space.statistics
        ]
        train_count = sum(self.data.counts)
        if isinstance(self.judge, LinearProbe) and train_count > PROBE_TRAIN_COUNT:
            notes.append(
                f"The judge is a linear probe on the {self.spaces[0].label} features of about "
                f"{PROBE_TRAIN_COUNT:,} of the {train_count:,} training samples, "
                f"and is checked on up to {PROBE_VALIDATION_COUNT:,} held-out ones."
            )
        if self.real_count and self.real_count < train_count:
            notes.append(
                f"The reference is {self.real_count:,} of the {train_count:,} training samples; "
                "score.real_count changes that."
            )
        if not self.data.has_samples:
            notes.append(STATISTICS_ONLY_NOTE)
        return notes

    def _get_reference_file(self, space: FeatureSpaceSpec) -> str:
        """Return the store path of the real data's statistics and features in `space`, which includes their key."""
        key_parts: list[str | int | None] = [self.data.key, space.choice.name, space.weights, self.count]
        # These options enter the key only away from their defaults, so that the keys of format 1 stay valid.
        if space.statistics_key is not None or self.neighbours != DEFAULT_NEIGHBOUR_COUNT:
            key_parts += [space.statistics_key, self.neighbours]
        if self.real_count:
            key_parts.append(self.real_count)
        return f"references/{space.choice.name}-{compute_hash(*key_parts)}.safetensors"


def _build_condition_evaluators(
    score_config: ScoreConfig,
    data: DataInfo,
    main_evaluator: AnyEvaluatorSpec | None,
    build_evaluator: Callable[[ScoreConfig, Dataset], AnyEvaluatorSpec | None],
) -> dict[str, AnyEvaluatorSpec]:
    """Return the evaluator of each class or vector in `data.conditions`, by name.

    The first condition that is not an image has `main_evaluator`. A custom `score.judge` applies only to that one.
    """
    if score_config.judge != LINEAR_PROBE:
        score_config = score_config.model_copy(update={"judge": None})
    score_config = score_config.model_copy(update={"min_accuracy": None})

    evaluators = {}
    for index, condition in enumerate(condition for condition in data.conditions if condition.kind != "image"):
        evaluator = build_evaluator(score_config, Dataset(condition.data.key)) if index else main_evaluator
        if evaluator:
            evaluators[condition.name] = evaluator
    return evaluators


def _build_space_specs(
    score_config: ScoreConfig,
    source: str,
    data: DataInfo,
    weights_digests: Sequence[str],
    evaluator: AnyEvaluatorSpec | None,
) -> list[FeatureSpaceSpec]:
    """Build a spec for each of `score_config.features`, with its label, pinned revision and statistics file.

    `weights_digests` has one digest for each space; the evaluator's features take the key of `evaluator` instead.
    `source` is the real data's path. `score.reference` applies to the first space only.
    """
    feature_spaces = score_config.features or ()
    names = [feature_space.name for feature_space in feature_spaces]
    specs: list[FeatureSpaceSpec] = []
    for feature_space, weights_digest in zip(feature_spaces, weights_digests, strict=True):
        uses_evaluator = isinstance(feature_space, EvaluatorFeatures)
        statistics_file = find_statistics_file(feature_space, None if specs else score_config.reference, source, data)
        default_label = feature_space.name if names.count(feature_space.name) == 1 else str(feature_space)
        spec = FeatureSpaceSpec(
            choice=feature_space.pin_revision(),
            label=feature_space.label or default_label,
            weights=evaluator.key if evaluator and uses_evaluator else weights_digest,
            statistics=statistics_file,
            statistics_key=compute_files_digest([Path(statistics_file)]) if statistics_file else None,
        )
        specs.append(spec)
    return specs
