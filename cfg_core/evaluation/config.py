"""The `score` section of a study's config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cfg_core.evaluation.features import AnyFeatureSpace
from cfg_core.evaluation.pairwise import DEFAULT_NEIGHBOUR_COUNT
from cfg_core.user_code import is_code_reference
from cfg_core.utils.base_config import BaseConfig, Number, OneOrMany, PositiveCount, Probability

DEFAULT_TOLERANCE = 0.1
LINEAR_PROBE = "probe"  # The value of `score.judge` that selects a linear probe on the first feature space.
_OBJECTIVE_KEYS = ("minimise", "maximise")
_CONSTRAINT_KEYS = ("min_accuracy", "at_least", "at_most")

# Every release has written all of these keys to the `score` section of study.yaml and of the manifest.
_STORED_KEYS = "features min_accuracy extrapolate judge judge_steps confirm"


def resolve_null_constraint(score: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite an explicit null constraint as `min_accuracy: 0`, which is the stored form of "no constraint".

    Args:
        score: A `score` section, or overrides of one.

    Returns:
        A copy. It is unchanged if another key gives a constraint, or if `score` lists every key as study.yaml does,
        since there null means that the key was not set.
    """
    constraints = [score[key] for key in _CONSTRAINT_KEYS if key in score]
    is_null = bool(constraints) and all(constraint is None for constraint in constraints)
    is_stored = all(key in score for key in _STORED_KEYS.split())
    if is_null and not is_stored:
        return {**score, "min_accuracy": 0}
    return dict(score)


def remove_overridden_keys(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the `score` section `base`, omitting its objective keys if `overrides` sets one; likewise for constraints.

    Several keys can give an objective or a constraint, so merging the sections key by key would keep both.
    """
    overridden_keys: list[str] = []
    for keys in (_OBJECTIVE_KEYS, _CONSTRAINT_KEYS):
        if any(overrides.get(key) is not None for key in keys):
            overridden_keys += keys
    return {key: value for key, value in base.items() if key not in overridden_keys}


class ObjectiveConfig(BaseConfig):
    """The keys of the `score` section that give the objective and the constraints."""

    minimise: str | None = Field(
        None, min_length=1, description="The metric to minimise. The default objective is to minimise `fid`."
    )
    maximise: str | None = Field(
        None, min_length=1, description="The metric to maximise, in place of `score.minimise`."
    )
    min_accuracy: Probability | None = Field(
        None, description="Short for `score.at_least.accuracy`. 0 means no constraint."
    )
    at_least: dict[str, Number] | None = Field(
        None,
        description="Lower bounds on any metrics, as in `{alignment: 28, recall: 0.5}`. `null` removes all "
        "constraints.",
    )
    at_most: dict[str, Number] | None = Field(
        None,
        description="Upper bounds on any metrics, as in `score.at_most.passes=40`. `null` removes all constraints.",
    )
    allow_copying: bool | None = Field(
        None, description="Whether a setting that copies its training data may be recommended. By default, it may not."
    )

    @model_validator(mode="before")
    @classmethod
    def _resolve_null_constraint(cls, values: Any) -> Any:
        """Rewrite an explicit null constraint in the unparsed `values` as `min_accuracy: 0`, which means none."""
        return resolve_null_constraint(values) if isinstance(values, Mapping) else values

    @field_validator("at_least", "at_most", mode="before")
    @classmethod
    def _validate_bounds_mapping(cls, bounds: Any) -> Any:
        """Return `bounds`, or raise ValueError unless it is None or a non-empty mapping."""
        if bounds is not None and not (isinstance(bounds, Mapping) and bounds):
            raise ValueError(f"give each score with its bound, as in {{alignment: 28}}, or null, not {bounds!r}")
        return bounds

    @field_validator("at_least", "at_most")
    @classmethod
    def _validate_accuracy_bound(cls, bounds: dict[str, float] | None) -> dict[str, float] | None:
        """Return `bounds`, or raise ValueError if it has a limit on accuracy outside [0, 1]."""
        for name, limit in (bounds or {}).items():
            if name.partition(".")[0] == "accuracy" and not 0 <= limit <= 1:
                raise ValueError(f"an accuracy is a fraction, so give a value from 0 to 1, not {limit:g}")
        return bounds

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        """Raise ValueError if both objective keys are set, or if the limits on one score conflict."""
        if self.minimise and self.maximise:
            raise ValueError("minimise and maximise each give the objective, and a study has one. Set only one.")
        if self.min_accuracy is not None and "accuracy" in (self.at_least or {}):
            raise ValueError("min_accuracy and at_least.accuracy give the same constraint. Set only one.")
        for name, upper_bound in (self.at_most or {}).items():
            if self.lower_bounds.get(name, upper_bound) > upper_bound:
                raise ValueError(
                    f"{name} cannot be at least {self.lower_bounds[name]:g} and at most {upper_bound:g}. "
                    "Correct at_least or at_most."
                )
        return self

    @property
    def lower_bounds(self) -> dict[str, float]:
        """The entries of `at_least`, after that of `min_accuracy` if it is set."""
        accuracy_bound = {} if self.min_accuracy is None else {"accuracy": self.min_accuracy}
        return accuracy_bound | (self.at_least or {})

    def merge_over(self, base: Mapping[str, Any]) -> "ObjectiveConfig":
        """Return a new config with the values of this one, and those of the `score` section `base` where it has none.

        An objective in this config replaces that of `base`, and any constraint replaces all those of `base`.
        """
        overrides = self.model_dump(exclude_none=True)
        merged = remove_overridden_keys(base, overrides) | overrides
        set_keys = [key for key in ObjectiveConfig.model_fields if merged.get(key) is not None]
        return ObjectiveConfig.from_mapping({key: merged[key] for key in set_keys})


class ScoreConfig(ObjectiveConfig):
    """The `score` section."""

    features: OneOrMany[AnyFeatureSpace] | None = Field(
        None,
        description="The feature spaces in which samples are compared with real data. The first decides the "
        "verdict. The default depends on the data.",
    )
    tolerance: Annotated[Number, Field(ge=0)] = Field(
        DEFAULT_TOLERANCE, description="The relative difference in the objective that is too small to matter."
    )
    extrapolate: bool = Field(
        False, description="Whether to add `fid_infinity`, the FID extrapolated to an infinite sample count."
    )
    judge: str | None = Field(
        None,
        description="`probe` for a linear probe on the first feature space, or a factory for your own judge. The "
        "default is a probe for photographs, and otherwise a small network.",
    )
    judge_steps: PositiveCount = Field(1500, description="The training steps of the small judge.")
    confirm: bool = Field(
        True,
        description="Whether to sample the best setting again: on fresh noise at the recommended w, and with twice "
        "the solver steps.",
    )
    reference: str | None = Field(
        None, description="An `.npz` file with `mu` and `sigma`, which replace the real data's statistics in FID."
    )
    alignment: str | Literal[False] | None = Field(
        None,
        description="The CLIP or SigLIP model that measures prompt alignment, or `false` for none. The default is "
        "`google/siglip-base-patch16-224` for an existing model with prompts.",
    )
    neighbours: Annotated[PositiveCount, Field(le=100)] = Field(
        DEFAULT_NEIGHBOUR_COUNT, description="The number of neighbours k in precision, recall, density and coverage."
    )
    metrics: OneOrMany[str] | None = Field(None, description="References to your own metrics.")
    real_count: Annotated[PositiveCount, Field(ge=2)] | None = Field(
        None,
        description="The number of training samples in the reference. The default is all of them. For photographs, "
        "it is 3,000 or `sample.count`, whichever is larger.",
    )

    format_1_fields = _STORED_KEYS

    @field_validator("judge")
    @classmethod
    def _validate_evaluator_reference(cls, reference: str | None) -> str | None:
        """Return `reference`, or raise ValueError unless it is None, "probe" or of the form module:function."""
        if reference is not None and reference != LINEAR_PROBE and not is_code_reference(reference):
            raise ValueError(f"give {LINEAR_PROBE}, package.module:function or file.py:function, not {reference!r}")
        return reference

    @field_validator("metrics")
    @classmethod
    def _validate_metric_references(cls, references: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Return `references`, or raise ValueError unless each is package.module:function or file.py:function."""
        for reference in references or ():
            if not is_code_reference(reference):
                raise ValueError(f"give each as package.module:function or file.py:function, not {reference!r}")
        return references
