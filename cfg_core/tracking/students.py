"""The MLflow runs and tags of distilled students."""

from collections.abc import Iterator

from cfg_core.analysis.students import DistillationResults
from cfg_core.analysis.study_results import StudyResults
from cfg_core.tracking.runs import RunSpec, iter_model_runs


def iter_student_runs(results: StudyResults) -> Iterator[RunSpec]:
    """Yield a run for each student that has finished or failed, with its loss, and its scores and samples over w."""
    for student_results in results.student_results:
        yield from iter_model_runs(student_results)


def build_student_tags(distillation: DistillationResults | None) -> dict[str, str]:
    """Return the study run's tag "students", which names the student to use, or {} without a distillation."""
    return {"students": distillation.summary} if distillation else {}
