"""A worker compiles once for each architecture, however many models it trains or samples."""

from functools import partial

import pytest
import torch

from cfg_core.execution.tasks.context import TaskContext
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.models.networks.mlp import MLP
from cfg_core.training.worker import Worker
from cfg_core.utils.acceleration import compile_with_fallback
from tests.support import TINY_SETTINGS, build_test_plan, run_tasks

pytestmark = pytest.mark.slow


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The list of the graphs that torch.compile captures. They run eagerly."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    torch.compiler.reset()
    yield graphs
    torch.compiler.reset()


def test_only_first_model_is_compiled_in_training_and_in_sampling(compiled_graphs, monkeypatch):
    monkeypatch.setattr("cfg_core.training.trainer._MIN_COMPILED_CPU_STEPS", 0)
    network = ["model.net=unet", "model.width=8", "model.dropout=0.1", "train.steps=2", "train.batch_size=8"]
    grid = ["sweep.p=[0.1,0.2]", "sweep.schedule=[linear,cosine]", "sample.w=[1,2]", "sample.steps=1"]
    plan = build_test_plan(*TINY_SETTINGS, *network, *grid)
    cells = [evaluation.task for evaluation in plan.evaluations]
    run_tasks(plan, [task for task in cells[0].dependencies if not isinstance(task, TrainModel)])
    context = TaskContext(plan.config, plan.store, Worker(compiled=True))

    for tasks in (plan.scheduler.get_unfinished_tasks(TrainModel), cells):
        graph_counts = []
        for task in tasks:
            compiled_graphs.clear()
            task.run(context)
            graph_counts.append(len(compiled_graphs))
        assert len(tasks) >= 8
        assert graph_counts == [1] + [0] * (len(tasks) - 1)


@torch.no_grad()
def test_each_of_many_architectures_is_compiled_once(compiled_graphs):
    widths = list(range(8, 88, 8))
    inputs = (torch.zeros(2, 4), torch.zeros(2), torch.zeros(2, dtype=torch.long))

    for width in 2 * widths:
        compile_with_fallback(MLP((4,), 3, width, 1), on_failure=pytest.fail)(*inputs)

    assert len(compiled_graphs) == len(widths)
