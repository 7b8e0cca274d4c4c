"""The cost of adding seeds or samples to a study, measured from its recorded work."""

from collections.abc import Iterable
from dataclasses import dataclass

from cfg_core.analysis.study_results import StudyResults


@dataclass(frozen=True)
class Cost:
    """An amount of training and sampling work.

    Attributes:
        model_count: The number of models to train.
        cell_count: The number of cells to sample and score.
        seconds: The duration summed over workers, or None unless every model and cell recorded its duration.
    """

    model_count: int
    cell_count: int
    seconds: float | None = None


def measure_seed_cost(studies: Iterable[StudyResults]) -> Cost:
    """Count the models and result cells of each study's first seed, and sum their recorded durations."""
    # The keys are file names, so that a file which several studies share is counted once.
    model_seconds: dict[str, float | None] = {}
    cell_seconds: dict[str, float | None] = {}
    cell_count = 0
    for study in studies:
        result_cells = [cell for cell in study.manifest.cells if cell.purpose == "result"]
        if not result_cells:
            continue
        first_seed = result_cells[0].seed
        seed_cells = [cell for cell in result_cells if cell.seed == first_seed]
        cell_count += len(seed_cells)

        for model in study.manifest.models:
            if model.settings.get("seed") == first_seed and not model.stopped:
                model_seconds[model.file] = study.records.get(model.file, {}).get("seconds")
        for cell in seed_cells:
            for file_name in cell.files.values():
                cell_seconds[file_name] = study.records.get(file_name, {}).get("seconds")

    durations = [*model_seconds.values(), *cell_seconds.values()]
    recorded_durations = [seconds for seconds in durations if seconds is not None]
    total_seconds = sum(recorded_durations) if len(recorded_durations) == len(durations) else None
    return Cost(len(model_seconds), cell_count, total_seconds)
