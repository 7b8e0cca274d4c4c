"""Simulates the whole test of distilled students, to measure how often it names one at a known true gap.

Each simulated study ranks a teacher over three seeds and recommends its w. It then chooses the w of three students,
and tests them on fresh noise. Run it with `python -m benchmarks.students`.
"""

import argparse
import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cfg_core.analysis.non_inferiority import StudentOutcome, Teacher, get_stage_repeat_counts, needs_more_repeats
from cfg_core.analysis.objective import ConstrainedObjective
from cfg_core.analysis.ranking_inputs import RankingInputs
from cfg_core.analysis.verdict import compute_verdict

WEIGHTS = (1.0, 1.25, 1.5, 1.75, 2.0, 3.0, 5.0)
TOLERANCE = 0.1
_SEED_COUNT = 3
_STUDENT_COUNT = 3
_SHARED_DEVIATION = 0.1  # Of log FID between sets of noise, which the teacher and the students share.
_PAIRED_SAMPLE_FRACTION = 0.85  # The samples that a student gets right exactly when the teacher does.


@dataclass(frozen=True)
class Scenario:
    """The truth about three equally good students.

    Attributes:
        gap: The relative excess of their FID over the teacher's, at equal accuracy.
        recall_gap: Their relative loss of recall.
        weight_factor: They behave at w as the teacher does at `weight_factor` · w.
        min_accuracy: The limit. The lowest FID has an accuracy of 0.92, so a higher limit determines w.
        paired_deviation: The standard deviation of a student's log FID and log recall that is not the teacher's.
        sample_count: The number of samples in a cell.
        max_repeat_count: The highest number of sets of fresh noise.
    """

    gap: float = 0.0
    recall_gap: float = 0.0
    weight_factor: float = 1.0
    min_accuracy: float = 0.95
    paired_deviation: float = 0.03
    sample_count: int = 1000
    max_repeat_count: int = 40


class _Noise:
    """One set of initial noise, on which any model can be scored at any w."""

    def __init__(self, scenario: Scenario, generator: np.random.Generator) -> None:
        self._scenario = scenario
        self._generator = generator
        self._log_fid_error = _SHARED_DEVIATION * generator.normal()
        self._margins = generator.logistic(size=scenario.sample_count)

    def score_model(self, weights, seed=0, is_student=False) -> dict:
        """Return the columns of a cell for each of `weights`, of the teacher or of a new student."""
        scenario = self._scenario
        log_w = np.log(weights)
        fid = np.exp(self._log_fid_error)
        recall = 0.7
        margins = self._margins
        if is_student:
            log_w = log_w + math.log(scenario.weight_factor)
            fid_error, recall_error = scenario.paired_deviation * self._generator.normal(size=2)
            fid *= (1 + scenario.gap) * math.exp(fid_error)
            recall *= (1 - scenario.recall_gap) * math.exp(recall_error)
            # Resampling some of the margins keeps their distribution, and so the student's true accuracy.
            is_paired = self._generator.random(len(margins)) < _PAIRED_SAMPLE_FRACTION
            margins = np.where(is_paired, margins, self._generator.logistic(size=len(margins)))

        accuracy_logits = 1.6 + 2.5 * log_w
        return {
            "w": weights,
            "fid": fid * (3.2 + 14 * (log_w - math.log(1.4)) ** 2),
            "accuracy": (margins < accuracy_logits[:, None]).mean(1),
            "recall": np.full(len(weights), recall),
            "seed": np.full(len(weights), seed),
            "count": np.full(len(weights), scenario.sample_count),
        }


def _build_table(scores: list[dict]) -> pd.DataFrame:
    """Concatenate results of `_Noise.score_model` to a table of cells."""
    columns = {name: np.concatenate([item[name] for item in scores]) for name in scores[0]}
    return pd.DataFrame(columns | {"features": "raw", "purpose": "result"})


def simulate_distillation(scenario: Scenario, generator: np.random.Generator) -> bool:
    """Simulate one study and its distillation, and return True if any student is found to be non-inferior."""
    study_noises = [_Noise(scenario, generator) for _ in range(_SEED_COUNT)]
    seed_cells = [noise.score_model(WEIGHTS, seed) for seed, noise in enumerate(study_noises)]
    objective = ConstrainedObjective(limit=scenario.min_accuracy)
    verdict = compute_verdict(RankingInputs(_build_table(seed_cells), objective))
    recommendation = verdict.best_recommendation
    w = recommendation.next_w or recommendation.point.w

    repeat_counts = get_stage_repeat_counts(scenario.max_repeat_count)
    repeat_noises = [_Noise(scenario, generator) for _ in range(scenario.max_repeat_count)]
    teacher_repeats = _build_table([noise.score_model([w]) for noise in repeat_noises])
    teacher = Teacher(verdict.best, w, _build_table(seed_cells[:1]), teacher_repeats[: repeat_counts[0]], TOLERANCE)

    students = []
    for _ in range(_STUDENT_COUNT):
        cells = _build_table([study_noises[0].score_model(WEIGHTS, is_student=True)])
        student_w = teacher.select_weight(cells)
        repeats = _build_table([noise.score_model([student_w], is_student=True) for noise in repeat_noises])
        students.append((cells, repeats))

    test_count = _STUDENT_COUNT * len(repeat_counts)
    for repeat_count in repeat_counts:
        teacher = replace(teacher, repeats=teacher_repeats[:repeat_count])
        comparisons = [
            teacher.compare_student(cells, repeats[:repeat_count], test_count) for cells, repeats in students
        ]
        if not needs_more_repeats(comparisons):
            break
    return any(comparison.outcome is StudentOutcome.NON_INFERIOR for comparison in comparisons)


def measure_pass_rate(scenario: Scenario, study_count: int, seed: int = 0) -> float:
    """Return the fraction of `study_count` simulated distillations that name a student."""
    generator = np.random.default_rng(seed)
    return sum(simulate_distillation(scenario, generator) for _ in range(study_count)) / study_count


SCENARIOS = {
    "FID 10% worse": Scenario(gap=TOLERANCE),
    "FID 10% worse, and the limit does not determine w": Scenario(gap=TOLERANCE, min_accuracy=0.85),
    "FID 10% worse, and guided 15% less": Scenario(gap=TOLERANCE, weight_factor=0.85),
    "FID 10% worse, with 5,000 samples in a cell": Scenario(gap=TOLERANCE, sample_count=5000, max_repeat_count=12),
    "Recall 10% lower": Scenario(recall_gap=TOLERANCE),
    "FID 15% worse": Scenario(gap=0.15),
    "FID 5% worse": Scenario(gap=0.05),
    "As good as the teacher": Scenario(),
}


def main() -> None:
    """Print the rate at which a student is named in each of `SCENARIOS`, as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400, help="The number of simulated studies in each row.")
    study_count = parser.parse_args().studies

    print("| The three students | A student is named |\n|---|---|")
    for seed, (name, scenario) in enumerate(SCENARIOS.items()):
        print(f"| {name} | {measure_pass_rate(scenario, study_count, seed):.1%} |", flush=True)


if __name__ == "__main__":
    main()
