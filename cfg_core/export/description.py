"""What a study found about an exported model, and the contents of model.json."""

import re
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import pandas as pd

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.curves import get_interval_columns
from cfg_core.analysis.students import DistillationResults, find_student
from cfg_core.analysis.verdict import replace_nan_with_none
from cfg_core.data.dataset import ConditionInfo
from cfg_core.export.formats import ProgramFormat
from cfg_core.export.program import get_default_weights
from cfg_core.export.tracing import list_tensors
from cfg_core.export.verification import ReferenceBatch
from cfg_core.flow.sampling import Sampler
from cfg_core.inference import InferencePipeline
from cfg_core.storage.store import Record

# The directories of an absolute path. An option of a guidance rule, and so a variant's name, may contain one.
_PATH_DIRECTORIES_PATTERN = re.compile(r"(?<![^\s=(\[“'])/(?:[^/,()\[\]“”]*[^/,()\[\]“”\s]/)+")


def remove_directories(text: str) -> str:
    """Return `text` with each absolute path replaced by its last component."""
    return _PATH_DIRECTORIES_PATTERN.sub("", text)


@dataclass(frozen=True)
class StudyFindings:
    """The study's measurements of the exported model. No text contains a local path.

    Attributes:
        study_name: The name of the study.
        is_recommended: Whether the study recommends the model.
        w_range: The lowest and the highest w that the study measured.
        point: The recommended `w`, and the scores there with their intervals.
        score_titles: The display title of each measured score, by its name.
        paragraphs: The conclusion, and how the scores were measured.
        warnings: The messages of the verdict's diagnostic checks.
    """

    study_name: str
    is_recommended: bool
    w_range: tuple[float, float]
    point: pd.Series
    score_titles: dict[str, str]
    paragraphs: list[str]
    warnings: list[str]

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self:
        """Describe the best variant of `analysis`, which must have a verdict."""
        verdict = analysis.verdict
        assert verdict is not None
        inputs = verdict.ranking_inputs
        point = verdict.best_recommendation.point

        paragraphs = [verdict.lines.recommendation]
        if verdict.invalid_reason:
            paragraphs.append(verdict.invalid_reason)
        if point.seeds > 1:
            paragraphs.append(f"Each score is a mean over {point.seeds:g} seeds. This is the first seed's model.")
        score_names = [name for name in inputs.reported_scores if pd.notna(point[name])]
        return cls(
            study_name=analysis.name,
            is_recommended=verdict.has_winner,
            w_range=(float(verdict.best.knots.w[0]), float(verdict.best.knots.w[-1])),
            point=point,
            score_titles={name: inputs.get_display_title(name) for name in score_names},
            paragraphs=[remove_directories(paragraph) for paragraph in paragraphs],
            warnings=[remove_directories(check["message"]) for check in verdict.diagnostic_warnings],
        )

    @classmethod
    def from_student(cls, analysis: Analysis, steps: int) -> Self:
        """Describe the student of `steps` steps. Its warnings are those of its teacher.

        Raises:
            InputError: If there is no such student.
        """
        student = find_student(analysis, steps)
        distillation = DistillationResults.from_analysis(analysis)
        assert distillation is not None
        inputs = distillation.inputs
        point = distillation.get_mean_scores(student)

        conclusion = f"This is a distilled student, whose outcome against its teacher is “{student.outcome}”."
        gaps = distillation.format_gaps(student)
        if gaps:
            conclusion += (
                f" Its gap in {inputs.get_display_name(inputs.objective.score_name)} is {gaps[0]}, and at most "
                f"{gaps[1]} with 95% confidence. The tolerance is {100 * inputs.tolerance:.3g}%."
            )
        teacher = cls.from_analysis(analysis)
        return replace(
            teacher,
            is_recommended=teacher.is_recommended and student.is_non_inferior,
            w_range=(float(student.cells.w.min()), float(student.cells.w.max())),
            point=point,
            paragraphs=[
                conclusion,
                f"Each score is a mean over {len(student.repeats)} sets of samples from fresh noise.",
                f"The study's verdict on the teacher: {teacher.paragraphs[0]}",
            ],
        )

    def get_scores(self) -> dict[str, float]:
        """Return each score and the ends of its interval, under their names in verdict.json."""
        columns = [*self.score_titles, *get_interval_columns(self.score_titles)]
        return self.point.reindex(columns).astype(float).to_dict()


def get_public_encoder_name(text_encoder: str) -> str:
    """Return the hub name `text_encoder` unchanged, or the last component of a local directory."""
    path = Path(text_encoder)
    return path.name if path.is_absolute() else text_encoder


def _describe_condition(condition: ConditionInfo) -> Record:
    """Return the kind of `condition`, and the metadata that a caller needs to build its input."""
    data = condition.data
    record: Record = {"kind": condition.kind}
    if condition.kind == "class":
        record["classes"] = data.classes
    elif condition.kind == "caption":
        record["text_encoder"] = get_public_encoder_name(data.text_encoder or "")
    elif condition.kind == "vector":
        record["columns"] = data.condition_names
        record["ranges"] = data.condition_range
    return record


def _describe_tensor(tensor: Any) -> Record:
    """Return the dtype of the batch `tensor`, and the shape of one of its samples."""
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape[1:])}


def build_model_record(
    pipeline: InferencePipeline,
    reference: ReferenceBatch,
    findings: StudyFindings,
    program_format: ProgramFormat,
    forward_pass_count: int,
) -> Record:
    """Return the contents of model.json, whose keys docs/reference/output.md documents."""
    data = pipeline.data
    sampler = Sampler.from_mapping(pipeline.sampler)
    weights = get_default_weights(pipeline)

    conditions = {}
    for condition, values in zip(data.get_conditions(), list_tensors(reference.inputs.labels), strict=True):
        conditions[condition.name] = _describe_condition(condition) | _describe_tensor(values)
        if condition.name in weights:
            is_fixed = condition.name in reference.fixed_names
            conditions[condition.name] |= {"w": weights[condition.name], "w_is_fixed": is_fixed}

    has_fixed_w = next(iter(weights)) in reference.fixed_names
    record = {
        "format": program_format.name,
        "noise_shape": pipeline.model.shape,
        "classes": data.classes,
        "w": pipeline.w,
        "w_range": (pipeline.w, pipeline.w) if has_fixed_w else findings.w_range,
        "passes": forward_pass_count,
        "recommended": findings.is_recommended,
        "guidance": remove_directories(str(sampler.guidance)),
        "solver": str(sampler.solver),
        "steps": sampler.steps,
        "conditions": conditions,
        "samples": _describe_tensor(reference.samples) | {"columns": data.columns},
        "versions": {name: metadata.version(name) for name in ("cfg-core", "torch", program_format.runtime)},
    }
    scores = {name: value for name, value in findings.get_scores().items() if name not in record}
    return replace_nan_with_none(record | scores)
