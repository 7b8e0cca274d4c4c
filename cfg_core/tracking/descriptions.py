"""The Markdown descriptions that MLflow displays above the experiment, each run and the logged model."""

import re
import textwrap
from collections.abc import Mapping

from cfg_core.analysis.study_results import StudyResults
from cfg_core.analysis.verdict import Verdict
from cfg_core.data.dataset import DataInfo
from cfg_core.evaluation.display_names import format_distance_name
from cfg_core.utils.hashing import compute_hash

DESCRIPTION_TAG = "mlflow.note.content"
_DESCRIPTION_HASH_TAG = "cfg_core.description"
WINNER_MARK = "★"
_MAX_QUOTED_LENGTH = 2000  # A description is a tag, whose length MLflow limits to 5,000 characters.
_MARKDOWN_CHARACTERS = re.compile(r"[\\`*_{}\[\]<>&#|~!$:@\n]")
# An experiment has this description until a study has a verdict.
EXPERIMENT_DESCRIPTION = (
    "A guidance study by cfg-core. To compare guidance weights, search for `tags.kind = 'model'` and open the charts, "
    "or run `cfg-core ui`. In the `by_w` charts and the `samples` pictures, the step is 1000 × w. The run whose "
    "`kind` is `study` has the verdict and the report."
)
_RUN_DESCRIPTIONS = {
    "study": "The whole study. Its artifacts have the report, and its tags have the verdict and the ranking.",
    "model": "One model. The `by_w` metrics and the `samples` pictures are its curves, at step 1000 × w. The metrics "
    "without that prefix are at its best w, and its duration is its training's.",
    "student": "A distilled copy of the winner. The `by_w` metrics and the `samples` pictures are its curves, at step "
    "1000 × w. The study's tag `students` says which student to use.",
    "cell": "One model, sampled at one w and scored.",
    "weak model": "A weaker copy of a model, which autoguidance steers away from.",
    "guiding classifier": "The classifier whose gradient guides in classifier guidance.",
}
_SCORED_RUN_KINDS = ("study", "model", "student", "cell")


def build_description_tag(results: StudyResults, kind: str) -> dict[str, str]:
    """Return the tag with the description of a run of the given `kind`, such as "model" or "cell"."""
    description = _RUN_DESCRIPTIONS[kind]
    if kind in _SCORED_RUN_KINDS:
        # The metric's key is `fid` in every feature space, so the description names the actual distance.
        space, feature_kind = next(iter(results.feature_kinds.items()))
        description += f" `fid` is {format_distance_name(feature_kind)}: the Fréchet distance in {space} features."
    return {DESCRIPTION_TAG: description}


def _escape_markdown(text: str) -> str:
    """Return `text` with character references for all that MLflow could read as markup, a link or an emoji."""
    escaped_text = _MARKDOWN_CHARACTERS.sub(lambda match: f"&#{ord(match[0])};", text)
    return textwrap.shorten(escaped_text, _MAX_QUOTED_LENGTH, placeholder=" …")


def describe_experiment(verdict: Verdict, links: Mapping[str, str]) -> str:
    """Return the description of an experiment, with `links` (URLs by title) in the line that MLflow always shows."""
    link_list = " · ".join(f"[{title}]({url})" for title, url in links.items())
    return (
        f"{link_list} — {WINNER_MARK} is the winner. A curve is one model over w. Step = 1000 × w."
        f"\n\n{_escape_markdown(verdict.summary)}\n\n"
        "The links and the verdict are those of the study that was logged last. Its run has the `kind` `study`, and "
        "each of its models and cells has a run of that `kind`."
    )


def describe_logged_model(verdict: Verdict) -> str:
    """Return the part of a logged model's description that says what it is."""
    return (
        f"{_escape_markdown(verdict.lines.recommendation)}\n\n"
        "This model is the first seed of that setting, with its guidance method, solver and w. The metrics are the "
        "verdict's, which are means over the seeds. The source run has the report."
    )


def describe_model_usage(model_uri: str, data: DataInfo) -> str:
    """Return the part of a logged model's description that shows how to load it and sample it."""
    if data.conditions:
        remark = f"A dictionary with the values of {[condition.name for condition in data.conditions]!r}."
    elif data.condition_names:
        remark = f"An array (N, {len(data.condition_names)})."
    elif data.embedding:
        remark = "A list of N prompts."
    else:
        remark = "A list of N class names or indices."
    code = (
        "import mlflow\n\n"
        f"model = mlflow.pyfunc.load_model({model_uri!r})\n"
        f"conditions = ...  # {remark}\n"
        'samples = model.predict(conditions, params={"seed": 0})'
    )
    return f"With cfg-core installed:\n\n{textwrap.indent(code, '    ')}"


def build_description_update(tags: Mapping[str, str], description: str) -> dict[str, str]:
    """Return the tags to set so that an entity with `tags` has `description`, or {} if a user has written its own."""
    current = tags.get(DESCRIPTION_TAG, EXPERIMENT_DESCRIPTION)
    is_generated = current in (EXPERIMENT_DESCRIPTION, description)
    if is_generated or compute_hash(current) == tags.get(_DESCRIPTION_HASH_TAG):
        return {DESCRIPTION_TAG: description, _DESCRIPTION_HASH_TAG: compute_hash(description)}
    return {}
