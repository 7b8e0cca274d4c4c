"""Tests of a diffusers pipeline's dtypes and memory use."""

import gc
import weakref
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch

from cfg_core.errors import InputError
from cfg_core.utils.hashing import compute_hash
from tests.models.external.pipelines import (
    PIPELINE_BUILDERS,
    build_flux,
    build_sana,
    build_sd,
    save_pipeline,
    save_real_images,
)
from tests.support import build_task_context, build_test_plan, read_results

CPU = torch.device("cpu")
STUDY = [
    "data.source=real.npz",
    "data.prompts=prompts.txt",
    "model.pretrained=model",
    "sample.w=[1,3]",
    "sample.count=4",
    "sample.options.num_inference_steps=2",
    "score.features=raw",
    "score.alignment=false",
    "score.confirm=false",
    "out=out",
]
SANA_STUDY = [*STUDY, "sample.options.max_sequence_length=8"]


@pytest.fixture(autouse=True)
def _data_files():
    save_real_images()
    Path("prompts.txt").write_text("digit 1\ndigit 2")


def plan_model(*overrides):
    return build_test_plan(*STUDY, *overrides).external_models[0]


def get_loaded_dtypes(sample_function):
    return {
        name: str(component.dtype).removeprefix("torch.")
        for name, component in sample_function._pipeline.components.items()
        if isinstance(component, torch.nn.Module)
    }


@pytest.mark.parametrize(
    ("kind", "overrides", "denoiser_dtype", "other_dtype"),
    [
        ("sana", [], "float16", "float32"),
        ("sana", ["train.gpus=1"], "float16", "bfloat16"),
        ("sana", ["model.dtype=float32"], "float32", "float32"),
        ("sana", ["model.dtype.transformer=bfloat16"], "bfloat16", "float32"),
        ("sd", [], "float32", "float32"),
        ("sd", ["train.gpus=1"], "float16", "float16"),
        ("pixart", ["train.gpus=1"], "bfloat16", "bfloat16"),
    ],
)
def test_planned_dtypes_are_loaded_on_any_device(kind, overrides, denoiser_dtype, other_dtype):
    save_pipeline(PIPELINE_BUILDERS[kind])
    denoiser = "unet" if kind == "sd" else "transformer"
    expected = {denoiser: denoiser_dtype, "text_encoder": other_dtype, "vae": other_dtype}

    model = plan_model(*overrides)
    sample_function = model.load(CPU)
    assert model.dtypes == get_loaded_dtypes(sample_function) == expected
    assert f"{denoiser}={denoiser_dtype}" in model.notes[-1]
    assert sample_function(["digit 1"], [0], 3, num_inference_steps=2).values.dtype == torch.uint8


@pytest.mark.parametrize("indicator", ["name", "variant", "stored_dtype", "qk_norm"])
def test_bfloat16_sana_checkpoint_is_not_loaded_in_float16(indicator):
    directory = "Sana_BF16_diffusers" if indicator == "name" else "model"
    transformer = save_pipeline(build_sana, directory).transformer
    if indicator == "stored_dtype":
        transformer.to(torch.bfloat16)
    if indicator == "qk_norm":
        transformer = type(transformer).from_config(dict(transformer.config), qk_norm="rms_norm_across_heads")
    transformer.save_pretrained(f"{directory}/transformer", variant="bf16" if indicator == "variant" else None)

    assert set(plan_model(f"model.pretrained={directory}", "train.gpus=1").dtypes.values()) == {"bfloat16"}


def test_key_depends_only_on_resolved_dtypes():
    save_pipeline(build_sd)
    default_model = plan_model()
    # A manifest without dtypes has this key too.
    assert default_model.key == compute_hash("pipeline", default_model.weights, {}, True)
    assert default_model.key == plan_model("model.dtype=float32", "train.gpus=1").key
    assert default_model.key == plan_model("model.offload=model").key
    assert plan_model("train.gpus=1").key == plan_model("model.dtype=float16").key

    overrides = ["model.dtype=float16", "model.dtype=bfloat16", "model.dtype.vae=bfloat16"]
    keys = [plan_model(override).key for override in overrides]
    assert len({default_model.key, *keys}) == 4


@pytest.mark.slow
def test_changed_dtype_samples_new_cells(cli):
    save_pipeline(build_sd)
    cli("evaluate", *STUDY)
    float32_fids = read_results("out").fid.tolist()

    cli("evaluate", *STUDY, "model.dtype.vae=bfloat16")
    assert read_results("out").fid.tolist() != float32_fids
    assert set(read_results("out").dtype) == {"float32"}  # The column has the denoiser's dtype.
    assert "vae=bfloat16" in Path("out/report.html").read_text()


def test_incompatible_dtypes_error_names_config_key(cli):
    save_pipeline(build_sd)
    assert "model.dtype" in cli("evaluate", *STUDY, "model.dtype.unet=bfloat16", status=2)


def test_dtype_of_unknown_component_is_rejected():
    save_pipeline(build_sd)
    with pytest.raises(InputError, match=r"model\.dtype\.transformer: .*unet"):
        plan_model("model.dtype.transformer=float16")


@pytest.mark.parametrize("override", ["model.dtype=float16", "model.offload=model"])
def test_load_option_is_rejected_for_trained_model(override):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        build_test_plan(override)


def test_keep_in_fp32_modules_remain_float32(monkeypatch):
    save_pipeline(build_flux)
    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "_keep_in_fp32_modules", ["norm_q"])
    transformer = plan_model("model.dtype=bfloat16").load(CPU)._pipeline.transformer

    dtypes = {("norm_q" in name, parameter.dtype) for name, parameter in transformer.named_parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offloading_replaces_transfer_to_gpu(monkeypatch, offload):
    save_pipeline(build_sd)
    model = plan_model(f"model.offload={offload}")
    gpu = torch.device("cuda")
    offload_devices = []
    method_name = f"enable_{offload}_cpu_offload"
    monkeypatch.setattr(diffusers.DiffusionPipeline, method_name, lambda self, device: offload_devices.append(device))

    assert model.load(gpu)._pipeline.device == CPU
    model.load(CPU)
    assert offload_devices == [gpu]


def test_evicted_transformer_is_freed_before_next_load(monkeypatch):
    save_pipeline(build_flux)
    save_pipeline(partial(build_flux, is_distilled=False), "other")
    plan = build_test_plan(*STUDY, "model.pretrained=[model,other]")
    first_model, second_model = plan.external_models
    context = build_task_context(plan)
    load_transformer = diffusers.FluxTransformer2DModel.from_pretrained
    was_alive = []

    def record_and_load(*arguments, **options):
        was_alive.append(first_transformer() is not None)
        return load_transformer(*arguments, **options)

    gc.disable()  # An automatic collection could free the transformer by chance.
    try:
        context.get_network(first_model)(["digit 1"], [0], 3, height=8, width=8, num_inference_steps=2)
        first_transformer = weakref.ref(context.get_network(first_model)._pipeline.transformer)
        monkeypatch.setattr(diffusers.FluxTransformer2DModel, "from_pretrained", record_and_load)
        context.get_network(second_model)
    finally:
        gc.enable()
    assert was_alive == [False]


def limit_decoder_batch_size(monkeypatch, max_batch_size):
    """Make Sana's VAE run out of memory above `max_batch_size`. Return the list that records each batch's size."""
    decode = diffusers.AutoencoderDC.decode
    batch_sizes = []

    def decode_with_limit(self, latents, **options):
        batch_sizes.append(len(latents))
        if len(latents) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(self, latents, **options)

    monkeypatch.setattr(diffusers.AutoencoderDC, "decode", decode_with_limit)
    return batch_sizes


@pytest.mark.slow
def test_sana_decoder_oom_is_retried_with_smaller_batches(cli, monkeypatch):
    save_pipeline(build_sana)
    batch_sizes = limit_decoder_batch_size(monkeypatch, 1)
    cli("evaluate", *SANA_STUDY, "sample.batch_size=1", "out=expected")
    assert set(batch_sizes) == {1}

    cli("evaluate", *SANA_STUDY)
    assert set(batch_sizes) == {1, 2, 4}
    assert set(read_results("out").dtype) == {"float16"}
    assert read_results("out").fid.tolist() == read_results("expected").fid.tolist()


def test_sana_decoder_oom_at_batch_size_one_is_reported(cli, monkeypatch):
    save_pipeline(build_sana)
    limit_decoder_batch_size(monkeypatch, 0)
    output = cli("evaluate", *SANA_STUDY, status=2)
    assert "CUDA out of memory" in " ".join(output.split())
