"""The Python example of a model card, which runs the exported program without cfg-core."""

from typing import Any

from cfg_core.data.dataset import ConditionInfo, DataInfo
from cfg_core.data.prompts import TextEncoder
from cfg_core.export.description import get_public_encoder_name
from cfg_core.export.inputs import EXAMPLE_COUNT, build_example_values
from cfg_core.storage.store import Record

_EMBED_FUNCTION = """\
@torch.no_grad()
def embed_{identifier}(prompts, source={source}):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoder = transformers.{class_name}.from_pretrained(source).float(){submodule}
    tokens = tokenizer(
        prompts, padding=True, truncation=True, max_length={max_length}, return_attention_mask=True, return_tensors="pt"
    )
    pooled = (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(pooled) * pooled.shape[1] ** 0.5
"""


def _format_literal(value: Any) -> str:
    """Return `value` as a Python literal on one line, without the backticks that delimit Markdown code."""
    return repr(value).replace("`", r"\x60")


def _format_vector(vector: list[float]) -> str:
    """Return `vector` as a list of float literals with six significant digits."""
    return str([float(f"{value:.6g}") for value in vector])


def _get_identifier(condition: ConditionInfo) -> str:
    """Return the name of `condition` as a part of a Python identifier."""
    return condition.name.replace("-", "_")


def _render_embed_function(condition: ConditionInfo) -> str:
    """Return the source of a function that computes what `TextEncoder` does for the caption `condition`."""
    source = condition.data.text_encoder or ""
    encoder = TextEncoder(source)
    return _EMBED_FUNCTION.format(
        identifier=_get_identifier(condition),
        source=_format_literal(get_public_encoder_name(source)),
        class_name=encoder.class_name,
        submodule=f".{encoder.submodule_name}" if encoder.submodule_name else "",
        max_length=encoder.max_token_count,
    )


def _render_condition(data: DataInfo, condition: ConditionInfo, uses_numpy: bool) -> str:
    """Return an expression for the example values of `condition`, as a NumPy array or as a tensor."""
    values = build_example_values(condition)
    if condition.kind == "caption":
        expression = f"embed_{_get_identifier(condition)}({_format_literal(values)})"
        return f"{expression}.numpy()" if uses_numpy else expression

    if condition.kind == "image":
        shape = list(values.shape)
        return f'np.zeros({shape}, "uint8")' if uses_numpy else f"torch.zeros({shape}, dtype=torch.uint8)"

    if condition.kind == "vector":
        rows = ", ".join(map(_format_vector, values.tolist()))
        return f'np.array([{rows}], "float32")' if uses_numpy else f"torch.tensor([{rows}])"

    record = f'info["conditions"]["{condition.name}"]' if data.conditions else "info"
    indices = f'[{record}["classes"].index(name) for name in {_format_literal(values)}]'
    return f'np.array({indices}, "int64")' if uses_numpy else f"torch.tensor({indices})"


def _render_dict(expressions: dict[str, str]) -> str:
    """Return a dict display of `expressions`, by key."""
    entries = [f'"{key}": {expression}' for key, expression in expressions.items()]
    return f"{{{', '.join(entries)}}}"


def _render_torch_lines(data: DataInfo, weights: dict[str, float]) -> list[str]:
    """Return the statements that load model.pt2 and sample it at `weights`, by condition name."""
    labels = {condition.name: _render_condition(data, condition, False) for condition in data.get_conditions()}
    w = {name: f"torch.full([{EXAMPLE_COUNT}], {weight})" for name, weight in weights.items()}
    labels_expression = _render_dict(labels) if data.conditions else "".join(labels.values())
    w_expression = _render_dict(w) if len(w) > 1 else "".join(w.values())
    return [
        'model = torch.export.load("model.pt2").module()',
        f"labels = {labels_expression}",
        f'samples = model(torch.randn({EXAMPLE_COUNT}, *info["noise_shape"]), labels, {w_expression})',
    ]


def _render_onnx_lines(data: DataInfo, weights: dict[str, float]) -> list[str]:
    """Return the statements that load model.onnx and sample it at `weights`, by condition name."""
    inputs = {}
    for condition in data.get_conditions():
        inputs[f"labels.{condition.name}" if data.conditions else "labels"] = _render_condition(data, condition, True)
    for name, weight in weights.items():
        inputs[f"w.{name}" if len(weights) > 1 else "w"] = f'np.full({EXAMPLE_COUNT}, {weight}, "float32")'
    return [
        f'noise = np.random.randn({EXAMPLE_COUNT}, *info["noise_shape"]).astype("float32")',
        f"inputs = {_render_dict({'noise': 'noise'} | inputs)}",
        '(samples,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)',
    ]


def render_example(data: DataInfo, record: Record) -> str:
    """Return a script that draws `samples` from the program that `record`, the contents of model.json, describes.

    It has five lines, and in addition a function that embeds the prompts of each caption condition.
    """
    is_onnx = record["format"] == "onnx"
    weights = {name: entry["w"] for name, entry in record["conditions"].items() if "w" in entry}
    captions = [condition for condition in data.get_conditions() if condition.kind == "caption"]

    modules = ["json", "numpy as np", "onnxruntime"] if is_onnx else ["json", "torch"]
    if captions:
        modules += ["torch", "transformers"]
    lines = [f"import {', '.join(dict.fromkeys(modules))}"]
    lines += [f"\n{_render_embed_function(condition)}" for condition in captions]
    lines.append('info = json.load(open("model.json"))')
    lines += _render_onnx_lines(data, weights) if is_onnx else _render_torch_lines(data, weights)
    return "\n".join(lines)
