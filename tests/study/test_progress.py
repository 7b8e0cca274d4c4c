"""The text of the progress display during a study."""

import re

from cfg_core.config.loading import load_study, split_arguments
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.study import runner
from cfg_core.study.planning import plan_study
from cfg_core.study.progress import ProgressDisplay
from cfg_core.utils.progress import Stage, flush_progress


def test_training_steps_are_counted_before_any_model_is_stored(tmp_path):
    overrides = ["train.steps=1000", "sweep.p=0.1", "sweep.schedule=linear", "sweep.seeds=3", f"out={tmp_path}"]
    plan = plan_study(load_study(*split_arguments(overrides)))
    scheduler = plan.scheduler
    tasks = scheduler.get_unfinished_tasks(TrainModel)
    scheduler.submit_tasks(tasks)
    stage = Stage("")
    display = ProgressDisplay(plan, {"models": TrainModel}, stage)

    def read_counts():
        display.refresh(None)
        return re.findall(r"[\d,]+/[\d,]+", stage.description)

    assert read_counts() == ["0/3,000"]

    scheduler.update_progress([task.key for task in tasks[:2]], 1, 1000)
    assert read_counts() == ["2/3,000"]

    scheduler.records[tasks[0].key] = {}
    assert read_counts() == ["1,001/3,000", "1/3"]

    scheduler.records |= {task.key: {} for task in tasks}
    scheduler.pending_tasks.clear()
    assert read_counts() == ["3/3"]


def test_stages_before_and_after_execution_are_named(cli, study_copy, monkeypatch):
    def flush_before_call(function):
        def call(*arguments):
            flush_progress()
            return function(*arguments)

        return call

    for name in ("plan_study", "_publish_evaluation"):
        monkeypatch.setattr(runner, name, flush_before_call(getattr(runner, name)))
    first_line, last_line = [line for line in cli("sweep", study_copy).splitlines() if "elapsed" in line]
    assert first_line.startswith("planning")
    assert re.search(r"cells (\d+)/\1 ", last_line)
