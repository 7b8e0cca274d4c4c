"""The grid of trials, samplers and guidance weights. The weight search and the joint search start from it."""

import json
from collections.abc import Mapping, Sequence

from cfg_core.config.sampler_space import SamplerSearchSpace
from cfg_core.config.schema import SampleConfig, StudyConfig, WeightSearch
from cfg_core.config.training_space import Hyperparameters
from cfg_core.execution.tasks.base import Task
from cfg_core.execution.tasks.cells.base import EvaluationTask
from cfg_core.flow.sampling import Sampler
from cfg_core.models.base import FlowModel, Model
from cfg_core.models.specs import to_flow_spec
from cfg_core.search.joint_search import JointSearch
from cfg_core.search.plan import Plan, TaskBatches
from cfg_core.search.strategies.real_data import build_real_data_tasks
from cfg_core.search.variant import Trial, Variant
from cfg_core.storage.store import Record
from cfg_core.utils.base_config import ComponentConfig, serialize_config
from cfg_core.utils.hashing import compute_hash

_MAX_JOINT_SEARCH_WEIGHT_COUNT = 4


def train_models(plan: Plan) -> TaskBatches:
    """Yield the training tasks of all active trials."""
    yield _get_training_tasks(plan)


def evaluate_grid(plan: Plan) -> TaskBatches:
    """Yield all training and evaluation tasks in one batch, so that a model is evaluated as soon as it is trained."""
    yield _get_grid_tasks(plan)


def update_expected_tasks(plan: Plan) -> None:
    """Replace the scheduler's registered tasks by those that `plan` now has, for progress and worker placement."""
    plan.scheduler.registered_tasks.clear()
    plan.scheduler.register_tasks([*build_real_data_tasks(plan.evaluation_spec), *_get_grid_tasks(plan)])


def get_initial_weights(config: StudyConfig) -> Sequence[float]:
    """Return the weights that `sample.w` lists, or the initial weights of its search."""
    w = config.sample.w
    return w.initial_weights if isinstance(w, WeightSearch) else w


def add_trial(plan: Plan, point: Hyperparameters) -> None:
    """Add the trial at `point` and its variants to `plan`.

    Nothing is added if `plan` already has the trial, or if none of its variants can be sampled.
    """
    trial_key = plan.sweep_space.build_spec(point).key
    if trial_key in plan.trials:
        return

    seeds = plan.config.sweep.initial_seeds
    models = tuple(plan.sweep_space.build_spec(point, seed) for seed in seeds)
    columns = {axis: str(value) if isinstance(value, ComponentConfig) else value for axis, value in point.items()}
    tasks = add_variants(plan, trial_key, models, columns)
    if not tasks:
        return

    weak_specs = filter(None, (task.auxiliary_networks.weak for task in tasks))
    specs = sorted(dict.fromkeys([*models, *weak_specs]), key=lambda spec: seeds.index(spec.seed))
    plan.proposals.add_trial(Trial(trial_key, columns, tuple(specs)))


def add_variants(plan: Plan, trial_key: str, models: tuple[Model, ...], columns: Record) -> list[EvaluationTask]:
    """Add a variant of `models` for each sampler in the config, or a joint search for a sampler that has ranges.

    Args:
        plan: The plan to extend.
        trial_key: The key of the trial, or "" for an external model.
        models: A model for each seed.
        columns: The trial's values in the columns of the results.

    Returns:
        The initial tasks of the variants, and representative tasks for each joint search.
    """
    tasks = []
    for search_space in _build_search_spaces(plan.config, models[0]):
        variant = build_variant(plan, trial_key, models, columns, search_space.get_extremes()[0])
        if isinstance(variant.sampler, Sampler) and not variant.get_rejection_reason(2):
            plan.dry_runner.validate_sampler(variant.models[0], variant.sampler)
        if search_space.ranges:
            tasks += _add_joint_search(plan, variant, models, columns, search_space)
        else:
            tasks += add_variant(plan, variant)
    return tasks


def add_variant(plan: Plan, variant: Variant) -> list[EvaluationTask]:
    """Add `variant` to `plan` with an evaluation for each seed and valid initial weight, and return those tasks.

    For each invalid weight, the reason is recorded in `plan`. If no weight is valid, `variant` is not added and the
    result is [].
    """
    tasks = []
    for w in _get_variant_weights(plan.config, variant):
        if reason := variant.get_rejection_reason(w):
            plan.proposals.add_rejection(reason, len(variant.models))
        else:
            tasks += plan.add_weight(variant, w)

    if tasks:
        plan.proposals.add_variant(variant)
    return tasks


def build_variant(
    plan: Plan, trial_key: str, models: tuple[Model, ...], columns: Record, search_space: SamplerSearchSpace
) -> Variant:
    """Build the variant that samples `models` with the options in `search_space`.

    Args:
        plan: The study's plan, which is not modified.
        trial_key: The key of the trial, or "" for an external model.
        models: A model for each seed.
        columns: The trial's values in the columns of the results.
        search_space: Sampler options without ranges.

    Returns:
        The variant. It has the columns `pass_budget`, `grid`, `shift` and `ema` only if the config sets those keys.

    Raises:
        InputError: If no solver step fits the search space's budget of forward passes.
    """
    options = search_space.values.get("options")
    if options is not None:  # The model has its own sampler.
        option_columns = {f"options.{name}": _to_column_value(value) for name, value in options.items()}
        columns = columns | {"guidance": "own", "solver": None, "steps": None} | option_columns
        return Variant(trial_key, models, options, columns)

    sampler = search_space.sampler
    ema_length = search_space.values["ema"]
    if ema_length:
        models = tuple(to_flow_spec(model).replace_fields(ema_length=ema_length) for model in models)

    pass_budget = search_space.values.get("pass_budget")
    if pass_budget:
        sampler = plan.dry_runner.fit_steps(models[0], sampler, pass_budget)

    sampler_columns: Record = {
        "guidance": str(sampler.guidance),
        "solver": str(sampler.solver),
        "steps": None if sampler.solver.adaptive else sampler.steps,
    }
    sampler_columns |= {f"w.{name}": weight for name, weight in sampler.later_weights.items()}
    if pass_budget:
        sampler_columns["pass_budget"] = pass_budget
    default_config = SampleConfig()
    for name, value in {"grid": str(sampler.grid or "own"), "shift": sampler.shift, "ema": ema_length}.items():
        if getattr(plan.config.sample, name) != getattr(default_config, name):
            sampler_columns[name] = value
    return Variant(trial_key, models, sampler, columns | sampler_columns)


def _add_joint_search(
    plan: Plan,
    representative_variant: Variant,
    models: tuple[Model, ...],
    columns: Record,
    search_space: SamplerSearchSpace,
) -> list[EvaluationTask]:
    """Add a search of the ranges in `search_space` to `plan`, with the decisions that earlier runs have stored.

    Returns:
        A task of `representative_variant` for each seed. These are not added to `plan`, and only show which networks
        the search needs. If no weight is valid, the reasons are recorded, no search is added and the result is [].
    """
    weights = _select_joint_search_weights(plan.config, representative_variant)
    if not weights:
        return add_variant(plan, representative_variant)  # This only records the reasons for the rejection.

    sampler = representative_variant.sampler
    tasks = [plan.build_task(model, sampler, weights[-1]) for model in representative_variant.models]
    file = f"searches/{compute_hash(tasks[0].key, serialize_config(search_space.ranges), weights)}.json"
    stored_state = plan.store.read_json(file) or {}
    search = JointSearch(
        trial_key=representative_variant.trial_key,
        models=models,
        columns=columns,
        search_space=search_space,
        representative_variant=representative_variant,
        weights=tuple(weights),
        file=file,
        decisions=stored_state.get("made", {}),
    )
    plan.proposals.add_search(search)
    return tasks


def _select_joint_search_weights(config: StudyConfig, variant: Variant) -> list[float]:
    """Return the ascending weights, at most four, at which a joint search evaluates each candidate.

    They are the initial weights that are valid for `variant`, or [] if none is. Listed weights below 1 are used only if
    there is no other. More than four are replaced by the initial weights of a search over their range.
    """
    weights = sorted(w for w in _get_variant_weights(config, variant) if not variant.get_rejection_reason(w))
    if not isinstance(config.sample.w, WeightSearch):
        weights = [w for w in weights if w >= 1] or weights
    if len(weights) > _MAX_JOINT_SEARCH_WEIGHT_COUNT:
        return WeightSearch(search=(weights[0], weights[-1])).initial_weights
    return weights


def _get_variant_weights(config: StudyConfig, variant: Variant) -> Sequence[float]:
    """Return the study's initial weights, or only w = 1 if `variant` has no guidance weight."""
    return get_initial_weights(config) if variant.has_weight else (1.0,)


def _build_search_spaces(config: StudyConfig, model: Model) -> list[SamplerSearchSpace]:
    """Return the search spaces of the study's samplers, or of `sample.options` if `model` has its own sampler.

    In the second case, `model` validates the options at the extremes of each space.
    """
    if model.uses_study_sampler:
        assert isinstance(model, FlowModel)
        return [_bind_undropped_weights(space, model.get_later_p()) for space in config.sample.build_search_spaces()]

    option_spaces = config.sample.build_option_spaces()
    for option_space in option_spaces:
        for extreme in option_space.get_extremes():
            model.validate_options(extreme.values["options"])
    return option_spaces


def _bind_undropped_weights(search_space: SamplerSearchSpace, later_p: Mapping[str, float]) -> SamplerSearchSpace:
    """Return `search_space` with 1 in place of each range of a later weight for which `later_p` allows no other value.

    Those are the weight of a condition with p = 0, and the weights before it. A range that excludes 1 is unchanged.
    """
    if 0 not in later_p.values():
        return search_space
    names = list(later_p)
    last_index = max(index for index, name in enumerate(names) if later_p[name] == 0)

    weights = dict(search_space.values["w"])
    for name in names[: last_index + 1]:
        weight_range = search_space.ranges.get(f"w.{name}")
        if weight_range and weight_range.bounds[0] <= 1 <= weight_range.bounds[1]:
            weights[name] = 1.0
    return SamplerSearchSpace(search_space.values | {"w": weights})


def _to_column_value(value: object) -> object:
    """Convert a sampler option for the results table: numbers and non-empty strings stay, and others become JSON."""
    if isinstance(value, int | float) or (isinstance(value, str) and value):
        return value
    return json.dumps(value)


def _get_training_tasks(plan: Plan) -> list[Task]:
    """Return the active trials' training tasks, with guiding classifiers first, since every seed depends on them."""
    tasks: list[Task] = []
    for trial in sorted(plan.active_trials, key=lambda trial: trial.flow_spec is not None):
        tasks += trial.tasks
    return tasks


def _get_grid_tasks(plan: Plan) -> list[Task]:
    """Return the training tasks of the active trials, followed by the task of every evaluation in `plan`."""
    return [*_get_training_tasks(plan), *(evaluation.task for evaluation in plan.evaluations)]
