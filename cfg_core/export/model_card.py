"""The model card of an export, README.md. Class names and other user-supplied text are escaped."""

from cfg_core.analysis.formatting import format_score_with_interval
from cfg_core.data.dataset import DataInfo
from cfg_core.export.description import StudyFindings
from cfg_core.export.example import render_example
from cfg_core.export.formats import FORMATS
from cfg_core.reporting.console import truncate_list
from cfg_core.reporting.summaries import escape_markdown, format_markdown_row
from cfg_core.storage.store import Record
from cfg_core.utils.formatting import format_config_value, format_count


def _render_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, in which every cell is escaped."""
    return "\n".join(map(format_markdown_row, [header, ["---"] * len(header), *rows]))


def _format_tensor_type(dtype: str, shape: list[int]) -> str:
    """Format a batch of samples of `shape`, as in "uint8 (N, 1, 8, 8)"."""
    sizes = ", ".join(["N", *map(str, shape)])
    return f"{dtype} ({sizes})" if shape else f"{dtype} (N,)"


def _describe_condition(entry: Record) -> str:
    """Return the meaning of the input for the condition that `entry` of model.json describes."""
    if entry["kind"] == "class":
        classes = truncate_list([f"{index} is “{name}”" for index, name in enumerate(entry["classes"])])
        return f"Class indices: {', '.join(classes)}. model.json lists the names in order"
    if entry["kind"] == "caption":
        return (
            f"Prompt embeddings, which the example computes with the transformers model “{entry['text_encoder']}”. "
            "That text encoder is not in this directory"
        )
    if entry["kind"] == "image":
        return "Images with values from 0 to 255"

    pairs = zip(entry["columns"], entry["ranges"], strict=True)
    columns = [f"“{name}” from {low:.4g} to {high:.4g}" for name, (low, high) in pairs]
    return f"Vectors in the data's units. The model was trained on {', '.join(truncate_list(columns))}"


def _describe_weight(entry: Record, w_range: tuple[float, float] | None) -> str:
    """Return the meaning of the guidance weight of the condition `entry`, which was measured in `w_range` if given."""
    w = format_config_value(entry["w"])
    if entry["w_is_fixed"]:
        return f"Ignored: this model always samples at w={w}"
    description = f"The guidance weight of each sample. The scores are for {w}"
    if w_range is None:
        return description
    low, high = map(format_config_value, w_range)
    return f"{description}. Use values from {low} to {high}, since no others were measured"


def _render_interface(data: DataInfo, record: Record) -> str:
    """Return the table of the program's inputs and its output."""

    def format_name(argument_name: str, condition_name: str, is_dict: bool) -> str:
        if not is_dict:
            return argument_name
        is_onnx = record["format"] == "onnx"
        return f"{argument_name}.{condition_name}" if is_onnx else f'{argument_name}["{condition_name}"]'

    rows = [["noise", _format_tensor_type("float32", record["noise_shape"]), "Standard normal noise"]]
    for name, entry in record["conditions"].items():
        tensor_type = _format_tensor_type(entry["dtype"], entry["shape"])
        rows.append([format_name("labels", name, bool(data.conditions)), tensor_type, _describe_condition(entry)])

    weighted_entries = {name: entry for name, entry in record["conditions"].items() if "w" in entry}
    for index, (name, entry) in enumerate(weighted_entries.items()):
        description = _describe_weight(entry, None if index else record["w_range"])
        rows.append([format_name("w", name, len(weighted_entries) > 1), "float32 (N,)", description])

    samples = record["samples"]
    meaning = "images, with the channels first" if data.is_images else "samples in the data's units"
    rows.append(["samples", _format_tensor_type(samples["dtype"], samples["shape"]), f"The output: {meaning}"])
    return _render_table(["Name", "Type and shape", "Meaning"], rows)


def render_model_card(data: DataInfo, record: Record, findings: StudyFindings) -> str:
    """Return the text of README.md for the program that `record`, the contents of model.json, describes."""
    program_format = FORMATS[record["format"]]
    versions = record["versions"]
    w = format_config_value(record["w"])
    introduction = (
        f"{program_format.file_names[0]} is a flow model together with its guidance, solver and decoder. It runs "
        f"without cfg-core, and was verified against cfg-core {versions['cfg-core']} with {program_format.runtime} "
        f"{versions[program_format.runtime]} on a CPU."
    )
    recommendation = f"The recommended w is {w}."
    if not findings.is_recommended:
        recommendation = f"The study does not recommend this model. Its best w is {w}."
    sampler = (
        f"A sample takes {format_count(record['passes'], 'forward pass')}, in {format_count(record['steps'], 'step')} "
        f"of the solver {record['solver']}, with {record['guidance']} guidance."
    )
    score_rows = []
    for name, title in findings.score_titles.items():
        score_rows.append([title, format_score_with_interval(findings.point, name)])

    blocks = [
        f"# {escape_markdown(findings.study_name)}",
        escape_markdown(introduction),
        escape_markdown(f"{recommendation} {sampler}"),
        "## Example",
        f"Run this in the model's directory.{FORMATS[record['format']].usage_note}",
        f"```python\n{render_example(data, record)}\n```",
        "## Inputs and output",
        "The batch size N may be any number from 1. The same inputs always give the same samples.",
        _render_interface(data, record),
        "## Scores",
        _render_table(["Score", f"At w={w}, with its 95% interval"], score_rows),
        *map(escape_markdown, findings.paragraphs),
    ]
    if findings.warnings:
        blocks += ["## Checks", "\n".join(f"- {escape_markdown(message)}" for message in findings.warnings)]
    return "\n\n".join(blocks) + "\n"
