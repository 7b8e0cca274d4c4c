"""Terminal output that describes a plan: its data, models, sampling and remaining work."""

from cfg_core.analysis.curves import format_variant_name
from cfg_core.data.dataset import ConditionInfo, DataInfo
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.reporting.console import print_message, truncate_list
from cfg_core.search.plan import Plan
from cfg_core.study.cost_advice import list_cost_advice
from cfg_core.study.cost_estimate import CostEstimate
from cfg_core.study.strategy_loop import can_add_cells
from cfg_core.utils.formatting import format_config_value, format_duration


def print_introduction(plan: Plan) -> None:
    """Print the study's name, a summary of its data, and the notes of `plan`, as a run does when it starts.

    If the output directory holds a study of another name, a note says that this run changes it.
    """
    print_message(f"Study {plan.config.name}: {_format_data_summary(plan)}.")
    if plan.previous_manifests and plan.previous_manifests[0].study.name != plan.config.name:
        print_message(
            f"This run changes the study {plan.previous_manifests[0].study.name} in {plan.store} in place. "
            "To make a new study, pass out=DIRECTORY."
        )
    skipped_lines = truncate_list([f"Not part of the data: {note}" for note in plan.skipped_files])
    for line in [*skipped_lines, *plan.notes]:
        print_message(line)


def print_plan(plan: Plan, resources: str, estimate: CostEstimate) -> None:
    """Print the output of `cfg-core plan`.

    Args:
        plan: The plan, with the stored work already replayed.
        resources: A description of the hardware that the backend would use.
        estimate: The estimated cost of the remaining work.
    """
    print_message(f"Study      {plan.config.name}")
    print_message(f"Output     {plan.store}")
    _print_data(plan)
    print_message(f"Model      {_format_model(plan)}")
    print_message(f"Sampling   {_format_sampling(plan)}")
    print_message(f"Features   {', '.join(space.label for space in plan.evaluation_spec.spaces)}")
    _print_progress(plan)
    _print_cost(plan, estimate)
    print_message(f"Resources  {resources}")
    for note in plan.notes:
        print_message(note)


def _format_sample_type(data: DataInfo) -> str:
    """Return a plural phrase for the samples' type and shape, such as "images of 3×32×32" or "vectors of 8"."""
    if len(data.shape) == 1:
        return f"vectors of {data.shape[0]}"
    if len(data.shape) == 2:
        channel_count, step_count = data.shape
        noun = "channels" if channel_count > 1 else "channel"
        return f"series of {step_count} steps in {channel_count} {noun}"
    noun = "images" if data.is_images else "arrays"
    return f"{noun} of {'×'.join(map(str, data.shape))}"


def _format_data_summary(plan: Plan) -> str:
    """Return a phrase with the data's sample type, training and held-out counts, and conditions.

    For data that consists only of reference statistics, the phrase says so instead.
    """
    data = plan.dataset.info
    if not data.has_samples:
        return "the real data's statistics, without its images"

    purpose = "to compare with" if plan.external_models else "to train on"
    sizes = f"{sum(data.counts):,} {_format_sample_type(data)} {purpose} and {sum(data.held_out_counts):,} held out"
    if data.conditions:
        return f"{sizes}, conditioned on {' and '.join(map(_format_condition, data.conditions))}"

    conditions = []
    if data.classes:
        conditions.append(f"{len(data.classes)} classes")
    if plan.dataset.captions:
        conditions.append("captions")
    if names := list(data.condition_names):
        noun = "conditions" if len(names) > 1 else "condition"
        conditions.append(f"the {noun} {', '.join(truncate_list(names))}")
    return f"{sizes}, with {' and '.join(conditions) or 'no labels'}"


def _format_condition(condition: ConditionInfo) -> str:
    """Return the name and the kind of `condition`, such as "label (10 classes)"."""
    descriptions = {
        "class": f"{len(condition.data.classes)} classes",
        "caption": "captions",
        "vector": f"vectors of {len(condition.data.condition_names)}",
        "image": _format_sample_type(condition.data),
    }
    return f"{condition.name} ({descriptions[condition.kind]})"


def _print_data(plan: Plan) -> None:
    """Print the data summary, each class's training and held-out counts, and the skipped files."""
    data = plan.dataset.info
    print_message(f"Data       {_format_data_summary(plan)}")
    for name, count, held_out_count in zip(data.classes, data.counts, data.held_out_counts, strict=False):
        print_message(f"             {count:>9,} + {held_out_count:<7,} {name}")
    for note in plan.skipped_files:
        print_message(f"Skipped    {note}")


def _format_model(plan: Plan) -> str:
    """Return the `model` keys and main training hyperparameters or, for external models, their source and names."""
    config = plan.config
    if not plan.external_models:
        training = config.train.model_dump(include={"steps", "batch_size", "lr"}, exclude_none=True)
        return format_variant_name(config.model.model_dump(exclude_none=True) | training)

    source = format_config_value(config.model.pretrained or config.model.sampler or config.model.samples)
    if names := [model.name for model in plan.external_models if model.name]:
        return f"{source}, pretrained: {', '.join(truncate_list(names))}"
    return f"{source}, pretrained"


def _format_sampling(plan: Plan) -> str:
    """Return one line with the guidance methods and joint searches, the guidance weights and the samples per cell."""
    search_winners = [search.variant for search in plan.searches]
    methods = dict.fromkeys(variant.columns["guidance"] for variant in plan.variants if variant not in search_winners)
    methods |= dict.fromkeys(f"a search of {', '.join(search.ranges)}" for search in plan.searches)

    sample = plan.config.sample
    phrases = list(methods)
    for key, w in {"w": sample.w, **{f"w.{name}": w for name, w in sample.later_w.items()}}.items():
        weights = format_config_value(w) if isinstance(w, tuple) else f"searched in {format_config_value(w.search)}"
        phrases.append(f"{key} {weights}")
    if sample.passes:
        phrases.append(f"{format_config_value(sample.passes)} passes a sample")
    return f"{'; '.join(phrases)}; {plan.evaluation_spec.count:,} samples a cell"


def _print_progress(plan: Plan) -> None:
    """Print the training status of each trial, then the numbers of completed and remaining models and cells."""
    for trial in plan.trials.values():
        name = format_variant_name(trial.columns)
        if "p" not in trial.columns:
            name += " (guiding classifier)"
        trained_count = sum(map(plan.scheduler.is_done, trial.tasks))
        status = f"{trained_count} of {len(trial.tasks)} trained"
        if plan.sweep_state.is_pruned(trial.key):
            status = "stopped early"
        print_message(f"Trial      {name}: {status}")
    if plan.remaining_trial_count:
        print_message(f"Trial      {plan.remaining_trial_count} more, which Optuna will choose")

    done_count, total_count = plan.scheduler.count_tasks(TrainModel)
    print_message(f"Models     {done_count} of {total_count} done, {total_count - done_count} to train")
    done_count, total_count = plan.scheduler.count_tasks(EvaluationTask)
    qualifier = "at least " if can_add_cells(plan) else ""
    print_message(f"Cells      {done_count} of {total_count} done, {qualifier}{total_count - done_count} to sample")


def _print_cost(plan: Plan, estimate: CostEstimate) -> None:
    """Print the remaining forward passes, post-hoc EMA disk space and time, and advice on shortening a long study."""
    budget = plan.config.sample.budget
    budget_clause = f"; the whole study's budget is {budget:,}" if budget else ""
    pass_count = f"{estimate.forward_pass_count:,}"
    if estimate.is_approximate:
        pass_count = f"about {pass_count}"
    print_message(
        f"Passes     {pass_count} left to sample, where a pass is one sample through a network{budget_clause}"
    )
    if estimate.posthoc_ema_bytes:
        print_message(f"Disk       {estimate.posthoc_ema_bytes / 2**20:,.1f} MiB for post-hoc EMA")

    print_message(f"Time       {_format_time(estimate)}")
    for sentence in list_cost_advice(plan, estimate.seconds_by_stage or {}):
        print_message(f"           {sentence}")
    if estimate.distillation_seconds:
        print_message(
            f"Distill    up to about {format_duration(estimate.distillation_seconds)} more in cfg-core distill"
        )


def _format_time(estimate: CostEstimate) -> str:
    """Return the remaining time in total and by stage, "none" if it is 0, or a note if it is unknown."""
    if estimate.seconds_by_stage is None:
        return "not known until one cell of this model is stored"
    stages = sorted(estimate.seconds_by_stage.items(), key=lambda item: -item[1])
    parts = [f"{stage} {format_duration(seconds)}" for stage, seconds in stages if seconds]
    if not parts:
        return "none"
    return f"about {format_duration(sum(estimate.seconds_by_stage.values()))} in one process here ({', '.join(parts)})"
