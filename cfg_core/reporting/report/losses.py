"""The figure of the training losses."""

import plotly.graph_objects as go

from cfg_core.analysis.curves import SAMPLING_COLUMNS, format_variant_name
from cfg_core.analysis.study_results import StudyResults
from cfg_core.reporting.report.plotting import LIGHT_GREY, create_figure, escape_label, format_legend_entry
from cfg_core.reporting.sample_images import PALETTE

_NON_TRIAL_COLUMNS = ("seed", *SAMPLING_COLUMNS)


def build_loss_figure(studies: dict[str, StudyResults], variant_colours: dict[str, str]) -> go.Figure | None:
    """Plot the training loss of every trained model, with one colour for all seeds of a trial.

    Args:
        studies: The studies by name.
        variant_colours: The colours in the other figures, by variant name. A trial with the same name reuses one.

    Returns:
        The figure, or None if no model was trained.
    """
    figure = create_figure("Training step", "Loss", log_y=True)
    trial_colours: dict[str, str] = {}
    for study_name, study in studies.items():
        for model in study.manifest.models:
            if model.role != "model" or model.file not in study.records:
                continue

            trial_values = {key: value for key, value in model.settings.items() if key not in _NON_TRIAL_COLUMNS}
            trial_name = format_variant_name(trial_values)
            if len(studies) > 1:
                trial_name = f"{study_name}, {trial_name}"

            is_first_seed = trial_name not in trial_colours
            if is_first_seed:
                trial_index = len(trial_colours)
                default_colour = PALETTE[trial_index] if trial_index < len(PALETTE) else LIGHT_GREY
                trial_colours[trial_name] = variant_colours.get(trial_name, default_colour)
            colour = trial_colours[trial_name]

            steps, losses = zip(*study.records[model.file]["losses"], strict=True)
            figure.add_scatter(
                x=steps,
                y=losses,
                mode="lines",
                line={"color": colour, "width": 1},
                name=format_legend_entry(trial_name),
                legendgroup=trial_name,
                showlegend=is_first_seed and colour != LIGHT_GREY,
                hovertext=escape_label(trial_name),
                hoverinfo="text+x+y",
            )
    return figure if trial_colours else None
