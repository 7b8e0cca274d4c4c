"""Checkpoints of the post-hoc EMA weights that a study evaluates."""

from cfg_core.execution.tasks.average_model import AverageModel
from cfg_core.models.specs import to_flow_spec
from cfg_core.search.plan import Plan, TaskBatches


def store_ema_checkpoints(plan: Plan) -> TaskBatches:
    """Yield the tasks that save each evaluated model at its EMA length, so that it loads like any other checkpoint."""
    models = dict.fromkeys(evaluation.task.model for evaluation in plan.evaluations)
    yield [AverageModel(to_flow_spec(model)) for model in models if model.averaged_checkpoint_file]
