"""The stored results of a distillation: each student's scores and test, the one to use, and their form as text."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pandas as pd

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.copying import get_copying_cutoff
from cfg_core.analysis.curves import average_over_seeds, get_interval_columns
from cfg_core.analysis.formatting import format_gap, format_score
from cfg_core.analysis.non_inferiority import Comparison, StudentOutcome, Teacher, adapt_scale, get_stage_repeat_counts
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.verdict import replace_nan_with_none
from cfg_core.errors import InputError
from cfg_core.flow.students import MAX_REPEAT_COUNT, MAX_STUDENT_STEPS
from cfg_core.storage.manifest import DistilledEntry
from cfg_core.utils.formatting import format_config_value, format_count

_MAX_SUGGESTED_REPEAT_COUNT = 400


@dataclass
class DistilledResult:
    """The cells of a teacher, a student or a baseline, in the first feature space.

    Attributes:
        entry: Its entry in the manifest.
        results: A view of the study that has only its cells.
        cells: Its cells on the study's noise, with a row for each w. It is empty unless all of them are stored.
        repeats: Its cells on fresh noise, with a row for each repeat. It is empty unless all of them are stored.
        w: Its w, or None if that is not chosen yet, or if it diverged at every w.
        comparison: A student's test, or None while a cell is missing.
    """

    entry: DistilledEntry
    results: StudyResults
    cells: pd.DataFrame
    repeats: pd.DataFrame
    w: float | None = None
    comparison: Comparison | None = None

    @classmethod
    def from_entry(cls, analysis: Analysis, study: StudyResults, entry: DistilledEntry) -> Self:
        """Read the cells of `entry` from `study`, which is the only study of `analysis`."""
        results = study.select_distilled(entry)
        inputs = RankingInputs(results.cells, analysis.ranking_inputs.objective)
        feature_space = analysis.ranking_inputs.feature_spaces[0]

        def select_complete_cells(purpose: str) -> pd.DataFrame:
            """Return the cells that have `purpose`, or none of them if any is missing."""
            files = [cell.files[feature_space] for cell in entry.cells if cell.purpose == purpose]
            if not files or not all(name in study.records for name in files):
                return pd.DataFrame()
            cells = inputs.select_cells(purpose)
            return cells[cells.features == feature_space]

        return cls(entry, results, select_complete_cells("result"), select_complete_cells("confirmation"))

    @property
    def steps(self) -> int:
        """The number of solver steps."""
        return self.entry.curve.settings["steps"]

    @property
    def checkpoint(self) -> str:
        """The store path of a student's checkpoint."""
        assert self.entry.model is not None
        return self.entry.model.file

    @property
    def outcome(self) -> StudentOutcome | None:
        """The outcome of a student's test, or None while a cell is missing."""
        return self.comparison.outcome if self.comparison else None

    @property
    def is_non_inferior(self) -> bool:
        """Whether a student has passed its test."""
        return self.outcome is StudentOutcome.NON_INFERIOR


@dataclass
class DistillationResults:
    """The students of a study's verdict, compared with their teacher.

    Attributes:
        inputs: The inputs of the study's ranking.
        test: The teacher's side of the test.
        teacher: The teacher's cells.
        students: The students, in ascending order of steps.
        baselines: The teacher with as few forward passes as the students.
        config: The `distill` section, with its defaults resolved.
    """

    inputs: RankingInputs
    test: Teacher
    teacher: DistilledResult
    students: list[DistilledResult]
    baselines: list[DistilledResult]
    config: dict[str, Any]

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self | None:
        """Analyze the students of the only study of `analysis`.

        Returns:
            The results, or None if the study has no students, if a cell of the teacher is missing, or if `analysis`
            is a comparison or has another objective than the one for which the students were trained.
        """
        study = analysis.first_study
        distillation = study.manifest.distillation if study else None
        if not study or not distillation or len(analysis.studies) > 1 or analysis.objective != study.objective:
            return None
        verdict = analysis.verdict
        teacher = DistilledResult.from_entry(analysis, study, distillation.teacher)
        if verdict is None or teacher.cells.empty or teacher.repeats.empty:
            return None

        inputs = analysis.ranking_inputs
        teacher.w = float(teacher.repeats.w.iloc[0])
        copying_cutoff = get_copying_cutoff(inputs) if inputs.objective.excludes_copying else math.inf
        students = [DistilledResult.from_entry(analysis, study, entry) for entry in distillation.students]
        baselines = [DistilledResult.from_entry(analysis, study, entry) for entry in distillation.baselines]
        best = adapt_scale(verdict.best, pd.concat([result.repeats for result in (teacher, *students)]))
        test = Teacher(best, teacher.w, teacher.cells, teacher.repeats, inputs.tolerance, copying_cutoff)

        for result in (*students, *baselines):
            if len(result.cells):
                result.w = test.select_weight(result.cells)
        test_count = len(students) * len(get_stage_repeat_counts(distillation.config["repeats"]))
        for student in students:
            if len(student.repeats):
                student.w = float(student.repeats.w.iloc[0])
                student.comparison = test.compare_student(student.cells, student.repeats, test_count)
            elif len(student.cells) and student.w is None:
                student.comparison = Comparison(StudentOutcome.DIVERGED)
        return cls(inputs, test, teacher, students, baselines, distillation.config)

    @cached_property
    def recommended(self) -> DistilledResult | None:
        """The non-inferior student with the fewest steps, or None if there is none."""
        return next((student for student in self.students if student.is_non_inferior), None)

    def get_mean_scores(self, result: DistilledResult) -> pd.Series:
        """Return the mean scores of `result` over its repeats, with 95% intervals. It is empty without repeats."""
        if result.repeats.empty:
            return pd.Series()
        # The repeats have the model's seed, but each is an independent replicate of its sampling noise.
        repeats = result.repeats.assign(seed=range(len(result.repeats))).drop(columns="source_seed", errors="ignore")
        return average_over_seeds(repeats, self.inputs.score_ranges).iloc[0]

    def format_gaps(self, student: DistilledResult) -> tuple[str, str] | None:
        """Return the gap of `student` in the objective and its upper bound, as in "2.1%", or None without a gap."""
        gap = student.comparison.objective_gap if student.comparison else None
        if gap is None:
            return None
        scale = self.test.result.scale
        return format_gap(gap.mean, scale), format_gap(gap.compute_upper_bound(), scale)

    @property
    def summary(self) -> str:
        """The student to use and its gap, or that there is none and which key to raise."""
        tolerance = f"{100 * self.inputs.tolerance:.3g}%"
        student = self.recommended
        if student is None:
            return f"No student is shown to be within {tolerance} of the teacher. {self._describe_remedy()}"

        teacher_pass_count = format_score("passes", self.get_mean_scores(self.teacher).passes)
        score_name = self.inputs.get_display_name(self.inputs.objective.score_name)
        gap, upper_bound = self.format_gaps(student) or ("", "")
        return (
            f"Use the {student.steps}-step student with w={format_config_value(student.w)}, confirmed on fresh noise. "
            f"It cuts the forward passes for each sample from {teacher_pass_count} to {student.steps}. "
            f"Its gap in {score_name} is {gap}, and at most {upper_bound} with 95% confidence, which is within the "
            f"tolerance of {tolerance}."
        )

    def _describe_remedy(self) -> str:
        """Return the sentences that say why no student is non-inferior, and which key of `distill` to raise."""
        for student in self.students:
            if student.comparison and student.outcome is StudentOutcome.UNDECIDED:
                repeat_count = student.comparison.find_deciding_repeat_count(_MAX_SUGGESTED_REPEAT_COUNT // 2)
                if repeat_count and self.config["repeats"] < MAX_REPEAT_COUNT:
                    # The count is doubled, since the observed gap gives a lower one only an even chance.
                    repeat_count = max(repeat_count, self.config["repeats"])
                    return (
                        f"The {student.steps}-step student measures within it, but too imprecisely. "
                        f"Raise distill.repeats to {min(2 * repeat_count, MAX_REPEAT_COUNT)}."
                    )

        student = self.students[-1]
        if student.outcome is None:
            return "Some of their results are missing. Run cfg-core distill again."
        if student.outcome is StudentOutcome.DIVERGED:
            return f"The {student.steps}-step student diverged. Lower distill.lr to {self.config['lr'] / 10:g}."
        gaps = self.format_gaps(student) or ("", "")
        remedies = [f"distill.train_steps to {4 * self.config['train_steps']}"]
        if student.steps < MAX_STUDENT_STEPS:
            remedies.insert(0, f"distill.steps to {min(2 * student.steps, MAX_STUDENT_STEPS)}")
        return (
            f"The {student.steps}-step student has a gap of {gaps[0]}, and its outcome is “{student.outcome}”. "
            f"Raise {', or '.join(remedies)}."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the keys that a distillation adds to verdict.json, which docs/reference/output.md documents."""
        teacher_scores = self._serialize_scores(self.teacher)
        return replace_nan_with_none(
            {
                "student": self.recommended.steps if self.recommended else None,
                "student_summary": self.summary,
                "students": [self._serialize_student(student) for student in self.students],
                "teacher": {"seed": self.teacher.entry.cells[0].seed, "repeats": len(self.teacher.repeats)}
                | teacher_scores,
            }
        )

    def _serialize_scores(self, result: DistilledResult) -> dict[str, Any]:
        """Return the `passes` and `w` of `result`, and its mean scores over the repeats with their intervals."""
        names = self.inputs.reported_scores
        columns = dict.fromkeys(["passes", "w", *names, *get_interval_columns(names), "recall", "copied"])
        return self.get_mean_scores(result).reindex(list(columns)).astype(float).to_dict()

    def _serialize_student(self, student: DistilledResult) -> dict[str, Any]:
        """Return a student's entry in verdict.json. Its gaps are relative, like `score.tolerance`."""
        record = {"steps": student.steps} | self._serialize_scores(student) | {"passes": student.steps}
        record |= dict.fromkeys(["gap", "gap_high", "recall_gap", "recall_gap_high"])
        comparison = student.comparison
        if comparison and comparison.objective_gap:
            to_relative = self.test.result.scale.gap_to_relative
            record["gap"] = to_relative(comparison.objective_gap.mean)
            record["gap_high"] = to_relative(comparison.objective_gap.compute_upper_bound())
        if comparison and comparison.recall_gap:
            record["recall_gap"] = -math.expm1(-comparison.recall_gap.mean)
            record["recall_gap_high"] = -math.expm1(-comparison.recall_gap.compute_upper_bound())
        return record | {
            "meets_constraint": bool(comparison and comparison.is_feasible),
            "non_inferior": student.is_non_inferior,
            "outcome": student.outcome.value if student.outcome else None,
            "checkpoint": student.checkpoint,
        }


def find_student(analysis: Analysis, steps: int) -> DistilledResult:
    """Return the tested student of `steps` solver steps in the study of `analysis`.

    Raises:
        InputError: If there is no such student.
    """
    distillation = DistillationResults.from_analysis(analysis)
    students = {student.steps: student for student in distillation.students} if distillation else {}
    tested_steps = [step_count for step_count, student in students.items() if len(student.repeats)]
    if steps in tested_steps:
        return students[steps]

    remedy = f"Run cfg-core distill with distill.steps={format_config_value(sorted({*students, steps}))}"
    if tested_steps:
        remedy += f", or choose from the tested step counts: {', '.join(map(str, tested_steps))}"
    raise InputError(f"the study {analysis.name} has no student of {format_count(steps, 'step')}. {remedy}.")
