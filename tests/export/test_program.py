"""Tests of the exported function against `InferencePipeline.sample`, for each kind of model and sampler."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from cfg_core.data.dataset import ConditionInfo
from cfg_core.errors import InputError, WorkError
from cfg_core.export import formats
from cfg_core.export.formats import build_format
from cfg_core.export.inputs import ProgramInputs
from cfg_core.export.program import SamplingProgram
from cfg_core.export.tracing import use_symbolic_len
from cfg_core.export.verification import ReferenceBatch
from cfg_core.flow.noise import sample_noise
from cfg_core.inference import InferencePipeline
from cfg_core.models.codecs import Codec, ModelSpace
from cfg_core.models.external.conventions import Conventions, build_label_map
from cfg_core.registry import GUIDANCE
from cfg_core.user_code import UserCode
from tests.export.pipelines import (
    assert_samples_match,
    build_data,
    build_pipeline,
    export_test_pipeline,
    read_card_example,
    run_isolated,
)

WEIGHTS = [0.0, 1.0, 1.5, 3.0, 1.0]
LABELS = [0, 1, 2, 1, 0]
SAMPLERS = [
    *({"guidance": name} for name in GUIDANCE if name not in ("vanilla", "classifier")),
    pytest.param({"guidance": "classifier"}, marks=pytest.mark.slow),
    *({"solver": name} for name in ("midpoint", "heun", "rk4", "ab2", "ddim")),
    {"guidance": {"name": "cfg", "interval": [0.3, 3], "rescale": 0.5, "channels": 2}},
    {"guidance": {"name": "apg", "weight": "rising", "radius": 1}},
    {"guidance": {"name": "cfg", "weight": "middle"}, "solver": "heun", "shift": 3, "grid": "cosine"},
]
USER_CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.label = nn.Embedding(4, 18)
        self.layer = nn.Linear(18, 18)

    def forward(self, x, t, y):
        return self.layer(x.reshape(len(x), 18) + self.label(y) * t[:, None]).reshape(x.shape)

class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(1, 2, 2, 2)
        self.up = nn.ConvTranspose2d(2, 1, 2, 2)

    def encode(self, x):
        return self.down(x)

    def decode(self, latents):
        return self.up(latents)

def guide(conditional, w, x, t, y, null_label, velocity):
    return conditional + (w - 1) * (conditional - velocity(x, t, null_label)) * (1 if t < 0.4 else 0.5)

def branch_on_w(conditional, w):
    return conditional if w > 1 else -conditional

def branch_on_values(conditional):
    return conditional if conditional.sum() > 0 else -conditional

def mix_samples(conditional, w):
    return w * conditional - conditional.mean(0)
"""


def assert_program_matches(run_program, pipeline, labels=LABELS, values=None):
    """Assert that each sample of one batch with different weights equals that of `pipeline` at the same weight."""
    noise = sample_noise(7, range(len(WEIGHTS)), pipeline.model.shape)
    samples = run_program(ProgramInputs(noise, torch.as_tensor(labels), torch.tensor(WEIGHTS)))
    expected = [pipeline.sample(values or labels, w, seed=7)[index] for index, w in enumerate(WEIGHTS)]
    assert_samples_match(samples, torch.stack(expected))


def export_and_load(pipeline, format_name):
    """Export `pipeline`, and return a function that runs the written file."""
    program_format = build_format(format_name)
    return program_format.load(export_test_pipeline(pipeline, format_name) / program_format.file_names[0])


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_tensor_weights_match_float_weights(sampler):
    pipeline = build_pipeline(build_data((4,)), schedule="cosine", steps=4, **sampler)
    program = SamplingProgram(pipeline, fixed_names=())
    assert_program_matches(lambda inputs: program(*inputs), pipeline)


@pytest.mark.parametrize(
    ("settings", "fixed_names", "forward_pass_count"),
    [
        ({}, set(), 4),
        ({"w": 1.0}, set(), 4),
        ({"w": 1.0, "guidance": "vanilla"}, {"label"}, 2),
        ({"w": 1.0, "p": 0.0}, {"label"}, 2),
        ({"guidance": {"name": "cfg", "interval": [0.1, 1]}}, set(), 3),
    ],
)
def test_weight_is_fixed_only_if_model_accepts_no_other(settings, fixed_names, forward_pass_count):
    pipeline = build_pipeline(**settings)
    reference = ReferenceBatch.from_pipeline(pipeline, (0.0, 1.0, 3.0))
    assert reference.fixed_names == fixed_names
    assert SamplingProgram(pipeline, fixed_names).count_forward_passes(reference.inputs) == forward_pass_count


def test_verification_rejects_program_that_ignores_w_or_fails_at_batch_size_one():
    pipeline = build_pipeline()
    reference = ReferenceBatch.from_pipeline(pipeline, (0.0, 1.0, 3.0))
    program = SamplingProgram(pipeline, fixed_names=())
    reference.verify_program(lambda inputs: program(*inputs))

    with pytest.raises(WorkError):
        reference.verify_program(lambda inputs: SamplingProgram(pipeline, fixed_names={"label"})(*inputs))
    with pytest.raises(WorkError, match="batch size 1,"):
        reference.verify_program(lambda inputs: program(*inputs) // (2 if len(inputs.noise) == 1 else 1))


def test_channels_last_series_has_source_layout():
    pipeline = build_pipeline(build_data((2, 6), channels_last=True))
    program = SamplingProgram(pipeline, fixed_names=())
    reference = ReferenceBatch.from_pipeline(pipeline, [1.0])
    assert program(*reference.inputs).shape == (4, 6, 2)
    reference.verify_program(lambda inputs: program(*inputs))


def test_symbolic_len_applies_only_to_tracing_thread():
    class CustomLengthTensor(torch.Tensor):
        def __len__(self):
            return 7

    tensor = torch.zeros(3).as_subclass(CustomLengthTensor)
    with use_symbolic_len(), ThreadPoolExecutor(1) as executor:
        assert len(tensor) == 3
        assert executor.submit(len, tensor).result() == 7
    assert len(tensor) == 7


@pytest.mark.parametrize("solver", ["dopri5", "sde"])
def test_adaptive_and_stochastic_solvers_are_rejected(solver):
    with pytest.raises(InputError, match=rf"(?s)sample\.solver={solver}.*sample\.solver=midpoint"):
        export_test_pipeline(build_pipeline(solver=solver))
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_name", "shape", "settings"),
    [
        ("onnx", (1, 9, 7), {"net": "unet", "steps": 1}),
        ("pt2", (3, 5, 5), {"net": "dit", "steps": 1, "guidance": "cfg_pp"}),
        ("pt2", (2, 6), {"net": "series", "steps": 1, "guidance": "autoguidance"}),
        ("onnx", (1, 6, 5), {"steps": 1, "guidance": "classifier"}),
        ("pt2", (4,), {"guidance": {"name": "apg", "interval": [0.01, 90]}, "solver": "ddim", "shift": 2}),
    ],
    ids=["unet", "dit", "series", "classifier", "apg"],
)
def test_exported_file_matches_pipeline(format_name, shape, settings):
    run_program = export_and_load(build_pipeline(build_data(shape), **settings), format_name)
    assert_program_matches(run_program, build_pipeline(build_data(shape), **settings))


@pytest.mark.slow
def test_custom_network_codec_and_rule_are_exported():
    Path("custom.py").write_text(USER_CODE)
    codec = Codec.from_source("custom.py:Codec", build_data())
    net = UserCode.from_reference("custom.py:Net", "model.net")
    pipeline = build_pipeline(net=net, codec=codec, guidance="custom.py:guide")
    assert_program_matches(export_and_load(pipeline, "pt2"), pipeline)
    assert b"custom.py" not in Path("export/model.pt2").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "w", "error_type"),
    [("branch_on_w", 2.0, InputError), ("branch_on_values", 1.0, InputError), ("mix_samples", 2.0, WorkError)],
)
def test_rule_that_cannot_be_reproduced_writes_nothing(rule, w, error_type):
    Path("custom.py").write_text(USER_CODE)
    with pytest.raises(error_type, match=r"custom\.py, line \d+" if error_type is InputError else "RMS"):
        export_test_pipeline(build_pipeline(guidance=f"custom.py:{rule}", w=w, steps=1))
    assert {path.name for path in Path().iterdir()} <= {"custom.py", "__pycache__"}


@pytest.mark.slow
def test_onnx_export_converts_each_network_once(monkeypatch):
    converted_networks = []
    convert_network = formats._convert_network

    def record_conversion(network, inputs):
        converted_networks.append(network)
        return convert_network(network, inputs)

    monkeypatch.setattr(formats, "_convert_network", record_conversion)
    pipeline = build_pipeline(guidance="autoguidance", steps=3)

    assert_program_matches(export_and_load(pipeline, "onnx"), pipeline)
    assert sorted(map(id, converted_networks)) == sorted(map(id, [pipeline.model.net, pipeline.weak.net]))


@pytest.mark.slow
@pytest.mark.parametrize(("format_name", "schedule"), [("pt2", "ddpm_linear"), ("onnx", "edm")])
def test_external_flow_is_exported_with_weights_stored_once(format_name, schedule):
    torch.manual_seed(0)
    label_embedding = torch.nn.Embedding(4, 4)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 20_000), torch.nn.Tanh(), torch.nn.Linear(20_000, 4))

    def predict_clean(x, t, y):
        return layers(x + label_embedding(y) + t[:, None] / 1000)

    data = build_data((4,))
    flow = Conventions.from_values(schedule, "clean").build_flow(predict_clean, data.shape, build_label_map(3, 3))
    flow.decode = ModelSpace(data, torch.device("cpu")).decode
    sampler = {"guidance": {"name": "cfg", "interval": [0.5, 200]}, "solver": "ddim", "steps": 3}
    pipeline = InferencePipeline(flow, data, torch.device("cpu"), sampler, 2.0)

    assert_program_matches(export_and_load(pipeline, format_name), pipeline)
    weight_bytes = 4 * sum(parameter.numel() for parameter in layers.parameters())
    assert weight_bytes < Path(f"export/model.{format_name}").stat().st_size < 2 * weight_bytes


@pytest.mark.slow
def test_vector_conditions_are_passed_in_data_units():
    statistics = {"condition_centre": (100, 0), "condition_spread": (10, 1), "condition_range": ((80, 120), (-2, 2))}
    data = build_data(
        (3,), (), embedding=3, condition_names=("a", "b"), condition_examples=((90, 1), (110, -1)), **statistics
    )
    pipeline = build_pipeline(data, steps=1)
    vectors = [[85.0 + 5 * index, index - 2.0] for index in range(len(WEIGHTS))]
    assert_program_matches(export_and_load(pipeline, "onnx"), pipeline, vectors)

    directory = Path("export").absolute()
    assert run_isolated(read_card_example(directory), directory, ["torch"]).shape == (2, 3)


@pytest.mark.slow
def test_card_of_caption_model_embeds_prompts_without_cfg_core(tmp_path):
    from tests.models.external.pipelines import VOCABULARY, build_t5_encoder, build_tokenizer

    encoder_directory = tmp_path / "encoder"
    build_t5_encoder().save_pretrained(encoder_directory)
    build_tokenizer().save_pretrained(encoder_directory)
    pipeline = build_pipeline(build_data((3,), embedding=8, text_encoder=str(encoder_directory)), steps=1)
    directory = export_test_pipeline(pipeline)
    assert json.loads((directory / "model.json").read_text())["conditions"]["caption"]["text_encoder"] == "encoder"
    encoder_directory_link = directory / "encoder"
    encoder_directory_link.symlink_to(encoder_directory)

    prompts = [VOCABULARY[-1], " ".join(VOCABULARY[-3:])]
    script = f"\nsamples = model(torch.ones(2, 3), embed_caption({prompts}), torch.full([2], 2.0))"
    samples = run_isolated(read_card_example(directory) + script, directory)
    assert_samples_match(samples, pipeline.sample(prompts, noise=torch.ones(2, 3)))
    assert not torch.allclose(samples[0], samples[1], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["pt2", "onnx"])
def test_multiple_conditions_have_separate_inputs_and_weights(format_name):
    conditions = (
        ConditionInfo(name="low-resolution", kind="image", data=build_data((1, 3, 3), ())),
        ConditionInfo(name="label", kind="class", data=build_data()),
    )
    pipeline = build_pipeline(build_data(conditions=conditions), steps=1, later_weights={"label": 1.5})
    run_program = export_and_load(pipeline, format_name)

    noise = sample_noise(0, range(3), (1, 6, 6))
    labels = {"low-resolution": torch.arange(27, dtype=torch.uint8).reshape(3, 1, 3, 3) * 9, "label": torch.arange(3)}
    weights = {"low-resolution": torch.tensor([0.0, 1.0, 2.0]), "label": torch.tensor([3.0, 1.0, 0.0])}
    expected = []
    for index in range(3):
        w = {name: float(values[index]) for name, values in weights.items()}
        expected.append(pipeline.sample(labels, w, noise=noise)[index])
    assert_samples_match(run_program(ProgramInputs(noise, labels, weights)), torch.stack(expected))

    directory = Path("export").absolute()
    record = json.loads((directory / "model.json").read_text())
    assert (record["passes"], record["conditions"]["label"]["w"]) == (3, 1.5)
    assert run_isolated(read_card_example(directory), directory).shape == (2, 1, 6, 6)
