"""The follow-up shell commands that a verdict suggests.

In each public function, `executable` is the shell word that runs cfg-core. A command that would need a live
object is given as a Python call instead.
"""

import json
import shlex
from itertools import pairwise

import pandas as pd

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.certainty_text import group_by_limiting_weight
from cfg_core.analysis.students import DistillationResults
from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.variant_result import VariantResult
from cfg_core.analysis.verdict import Verdict
from cfg_core.config.parsing import parse_override_value
from cfg_core.config.schema import WeightSearch
from cfg_core.user_code.live import find_live_values, format_run_call, list_live_references
from cfg_core.utils.formatting import format_config_value

# Above this number of classes, the suggested command samples one class instead of all.
_MAX_SAMPLED_CLASS_COUNT = 100
# A narrow violation needs a small increase, so the added weight is this fraction of the way to the next one.
_LATER_WEIGHT_FRACTION = 0.25
_CONDITION_PLACEHOLDERS = {"caption": "PROMPT", "image": "IMAGE_FILE"}


def _format_command(executable: str, *arguments: str) -> str:
    """Join a command line. `arguments` are shell-quoted here, and `executable` must be quoted already."""
    return f"{executable} {shlex.join(arguments)}"


def _format_study_command(executable: str, command: str, study: StudyResults, overrides: list[str]) -> str:
    """Return the command that runs `study` with `overrides`, or the Python call if the study has live objects."""
    location = study.store.redacted_location
    live_values = find_live_values(study.manifest.study.to_dict())
    if not live_values:
        return _format_command(executable, command, location, *overrides)

    values = {}
    for override in overrides:
        key, _, text = override.partition("=")
        values[key] = parse_override_value(key, text)
    return format_run_call(location, values | live_values)


def _requires_live_object(study: StudyResults, cell: pd.Series) -> bool:
    """Return True if the model or the guidance rule of `cell` is a live object."""
    rule = study.manifest.curves[study.find_cell_entry(cell).curve].rule
    return bool(list_live_references(study.manifest.study.model.external_source) or (rule and rule.is_live))


def build_sample_command(analysis: Analysis, executable: str = "cfg-core") -> str | None:
    """Build the `sample` command for the best variant at its recommended w.

    Its source is the output directory if `analysis` is of one study under its stored objective. Otherwise it is the
    checkpoint, followed by options for w and, unless `analysis` is of a table, for the sampler.

    Returns:
        The command, or None if there is no recommendation, if the study scores sample files, or if a table names no
        checkpoint.
    """
    verdict = analysis.verdict
    if verdict is None or verdict.invalid_reason:
        return None
    first_study = analysis.first_study
    if first_study and first_study.manifest.study.model.samples:
        return None

    cell = verdict.best.cells.iloc[0]
    if analysis.studies and _requires_live_object(analysis.get_study(cell), cell):
        return "results.sample(labels)  # on the results that cfg_core.run returns"

    condition_options = _build_condition_options(first_study) if first_study else []
    # An output directory identifies the variant only if this verdict is the one that is stored there.
    if len(analysis.studies) == 1 and analysis.objective == analysis.get_study(cell).objective:
        location = analysis.get_study(cell).store.redacted_location
        return _format_command(executable, "sample", location, *condition_options)

    checkpoint = cell.get("checkpoint")
    if not isinstance(checkpoint, str) or not checkpoint:
        return None

    options = ["--w", format_config_value(verdict.best_recommendation.point.w), *condition_options]
    if analysis.studies:
        study = analysis.get_study(cell)
        checkpoint = study.store.format_path(checkpoint)
        options += _build_sampler_options(study, verdict.best.cells[verdict.best.cells.seed == cell.seed])
    return _format_command(executable, "sample", checkpoint, *options)


def build_student_commands(distillation: DistillationResults, executable: str = "cfg-core") -> dict[str, str]:
    """Build the commands "Sample" and "Export" for the recommended student, or return {} if there is none."""
    student = distillation.recommended
    if student is None:
        return {}
    location = student.results.store.redacted_location
    steps = str(student.steps)
    if list_live_references(student.results.manifest.study.model.external_source):  # It has its teacher's code.
        return {
            "Sample": f"results.sample(labels, student={steps})",
            "Export": f"results.export('my-model', steps={steps})",
        }
    condition_options = _build_condition_options(student.results)
    return {
        "Sample": _format_command(executable, "sample", location, "--student", steps, *condition_options),
        "Export": _format_command(executable, "export", location, "--steps", steps, "--out", "my-model"),
    }


def _build_condition_options(study: StudyResults) -> list[str]:
    """Return the `sample` options that select a condition, or an empty list if the command's default suits.

    A text-conditional model gets a placeholder `--prompt`. A model with too many classes to sample all gets `--label`
    with its first class. Each of `data.conditions` gets the same as `--condition`, and an image gets a placeholder.
    """
    manifest = study.manifest
    if manifest.data.conditions:
        options = []
        for condition in manifest.data.conditions:
            if condition.kind in _CONDITION_PLACEHOLDERS:
                options += ["--condition", f"{condition.name}={_CONDITION_PLACEHOLDERS[condition.kind]}"]
            elif len(condition.data.classes) > _MAX_SAMPLED_CLASS_COUNT:
                options += ["--condition", f"{condition.name}={condition.data.classes[0]}"]
        return options
    if manifest.data.condition_names:
        return []
    if manifest.data.embedding or manifest.prompts:
        return ["--prompt", "PROMPT"]

    class_names = study.external_models[0].class_names if study.external_models else manifest.data.classes
    if len(class_names) > _MAX_SAMPLED_CLASS_COUNT:
        return ["--label", class_names[0]]
    return []


def _build_sampler_options(study: StudyResults, cells: pd.DataFrame) -> list[str]:
    """Return the options that select the sampler and auxiliary networks of `cells`, which are one model's curve."""
    # The cell with the largest w is used, because a cell at w = 1 records no weak model or classifier.
    entry = study.find_cell_entry(cells.sort_values("w").iloc[-1])

    options = []
    for key, value in study.manifest.curves[entry.curve].sampler.items():
        if key == "later_weights":
            for name, weight in value.items():
                options += ["--w", f"{name}={format_config_value(weight)}"]
        elif value and (key, value) != ("shift", 1):
            options += [f"--{key}", value if isinstance(value, str) else json.dumps(value)]
    for flag, checkpoint in (("--weak", entry.weak), ("--classifier", entry.guide)):
        if checkpoint:
            options += [flag, study.store.format_path(checkpoint)]
    return options


def build_tie_break_command(analysis: Analysis, executable: str = "cfg-core") -> str | None:
    """Build the `sweep` command that adds the seeds, samples or values of w that would break a study's ties.

    Returns:
        The command, or None if `analysis` is not of a single study or if no command would help.
    """
    verdict = analysis.verdict
    study = analysis.first_study
    if verdict is None or study is None or len(analysis.studies) > 1:
        return None
    if study.manifest.study.model.samples:  # cfg-core cannot add to sample files that were generated externally.
        return None
    if study.manifest.seeds_exceed_budget:  # The verdict reports this, and only the user can raise the budget.
        return None

    override = _build_tie_break_override(verdict, study) or _build_later_weight_override(verdict, study)
    if override is None:
        return None
    objective_overrides = _build_objective_overrides(analysis, study)
    return _format_study_command(executable, "sweep", study, [override, *objective_overrides])


def _build_tie_break_override(verdict: Verdict, study: StudyResults) -> str | None:
    """Return the `key=value` override that adds the values of w, seeds or samples that `verdict.tie_break` advises.

    Return None if it advises nothing that an override can apply.
    """
    tie_break = verdict.tie_break
    if tie_break.needs_finer_grid and verdict.best.is_grid:
        weights = _refine_weight_grid(verdict.best, study)
        conditions = study.manifest.data.conditions
        key = f"sample.w.{conditions[0].name}" if conditions else "sample.w"
        return f"{key}=[{','.join(map(format_config_value, weights))}]"
    if not (tie_break.seed_count or tie_break.sample_count):
        return None

    if "source_seed" in study.cells:  # With train.init, the seeds must first be added to the source.
        return None

    max_seed_count = verdict.ranking_inputs.max_seed_count
    if max_seed_count:
        return f"sweep.seeds.until_decided={max(max_seed_count, tie_break.seed_count or 0)}"
    if not tie_break.seed_count:
        return f"sample.count={tie_break.sample_count}"

    current_seeds = study.manifest.study.sweep.all_seeds
    unused_seeds = [seed for seed in range(tie_break.seed_count) if seed not in current_seeds]
    added_count = max(1, tie_break.seed_count - len(current_seeds))
    seeds = [*current_seeds, *unused_seeds[:added_count]]
    if seeds == list(range(len(seeds))):
        return f"sweep.seeds={len(seeds)}"
    return f"sweep.seeds={seeds}"


def _build_later_weight_override(verdict: Verdict, study: StudyResults) -> str | None:
    """Return the override that adds a later condition's weight just above one that narrowly violates its constraint.

    Return None if there is no such weight, or if a joint search selected it, since a list would replace that search.
    """
    if not verdict.has_winner:
        return None
    for column, limited_results in group_by_limiting_weight(verdict.variant_results).items():
        if column == "w" or column in verdict.ranking_inputs.searched_columns:
            continue
        weights = set(study.cells[column].dropna().tolist())
        low = float(limited_results[0].cells[column].iloc[0])
        high = min((weight for weight in weights if weight > low), default=low + 1)
        added_weight = round(low + _LATER_WEIGHT_FRACTION * (high - low), 6)
        return f"sample.{column}=[{','.join(map(format_config_value, sorted({*weights, added_weight})))}]"
    return None


def _refine_weight_grid(best: VariantResult, study: StudyResults) -> list[float]:
    """Return the study's values of w, plus one on either side of the sampled value that is nearest to the optimum.

    Each added value lies between that value and its sampled neighbour, so none is added beyond the end of the grid.
    """
    sampled_weights = best.knots.w.tolist()
    nearest_index = sampled_weights.index(best.nearest_cells.w.iloc[0])
    neighbourhood = sampled_weights[max(nearest_index - 1, 0) : nearest_index + 2]
    added_weights = [WeightSearch.interpolate_weight(low, high) for low, high in pairwise(neighbourhood)]

    configured_weights = study.manifest.study.sample.w
    current_weights = configured_weights if isinstance(configured_weights, list) else sampled_weights
    return sorted({*current_weights, *added_weights})


def build_objective_change_command(analysis: Analysis, executable: str = "cfg-core") -> str | None:
    """Build the `evaluate` command that stores the objective of `analysis` in its study's config.

    Returns:
        The command, or None if `analysis` is not of a single study or if the study already has that objective.
    """
    study = analysis.first_study
    if len(analysis.studies) != 1 or not study:
        return None

    overrides = _build_objective_overrides(analysis, study)
    if not overrides:
        return None
    return _format_study_command(executable, "evaluate", study, overrides)


def _build_objective_overrides(analysis: Analysis, study: StudyResults) -> list[str]:
    """Return the `score.*` overrides by which the objective of `analysis` differs from that of `study`.

    They cover the optimized score, the constraint and `score.allow_copying`. `score.tolerance` is included whenever
    `analysis` sets it.
    """
    requested = analysis.objective
    stored = study.objective
    overrides = []

    if (requested.score_name, requested.maximises) != (stored.score_name, stored.maximises):
        overrides.append(f"score.{requested.objective_key}={requested.score_name}")

    if requested.limit is not None and requested.constraints != stored.constraints:
        for objective in requested.split_constraints():
            key = objective.constraint_config_key
            if not objective.constrains_accuracy:
                key += f".{objective.constraint_name}"
            overrides.append(f"{key}={objective.limit}")

    if requested.allows_copying != stored.allows_copying:
        overrides.append(f"score.allow_copying={str(requested.allows_copying).lower()}")
    if analysis.tolerance is not None:
        overrides.append(f"score.tolerance={analysis.tolerance}")
    return overrides
