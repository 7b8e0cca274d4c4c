"""Tests of diffusers pipelines as external models, which compare their samples with direct calls."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from cfg_core.errors import InputError, WorkError
from cfg_core.models.external.base import derive_sample_seeds
from tests.models.external.pipelines import (
    CLIP_VISION_CONFIG,
    PIPELINE_BUILDERS,
    build_dit,
    build_sd,
    save_pipeline,
    save_real_images,
)
from tests.models.mock_hub import MockHub
from tests.support import build_test_plan, build_two_class_images, read_results, read_verdict

CPU = torch.device("cpu")
PROMPTS = ["digit 1", "digit 2 digit 7", "3"]
SEEDS = [1, 2, 3]
TWO_STEPS = {"num_inference_steps": 2}
SMALL_OVERRIDES = ["sample.count=6", "score.features=raw", "score.alignment=false", "score.confirm=false"]
CLASS_STUDY = ["data.source=real.npz", "model.pretrained=model", "out=out", *SMALL_OVERRIDES]
PROMPT_STUDY = [*CLASS_STUDY, "data.prompts=prompts.txt"]


@pytest.fixture(autouse=True)
def _data_files():
    save_real_images()
    Path("prompts.txt").write_text("\n".join(PROMPTS))


@pytest.fixture(scope="module")
def pipeline_factory(tmp_path_factory):
    """A function that copies a saved pipeline of a kind to a directory, and returns it as diffusers loads it."""
    cache_directory = tmp_path_factory.mktemp("pipelines")
    pipelines = {}

    def copy_pipeline(kind, directory="model"):
        if kind not in pipelines:
            save_pipeline(PIPELINE_BUILDERS[kind], cache_directory / kind)
            pipelines[kind] = diffusers.DiffusionPipeline.from_pretrained(cache_directory / kind)
        shutil.copytree(cache_directory / kind, directory)
        return pipelines[kind]

    return copy_pipeline


def get_study(kind):
    return CLASS_STUDY if kind == "dit" else PROMPT_STUDY


def sample_directly(pipeline, conditions, seeds, **arguments):
    """Call `pipeline` once for each condition, without cfg-core, and return uint8 images (N, C, H, W)."""
    images = []
    for condition, seed in zip(conditions, seeds, strict=True):
        first_argument = [condition] if isinstance(condition, int) else condition
        images.append(pipeline(first_argument, generator=torch.manual_seed(seed), **arguments).images[0])
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def assert_images_match(actual, expected):
    """Assert equality up to one level in a few pixels, because rounding errors depend on the batch size."""
    assert actual.dtype == torch.uint8
    assert actual.shape == expected.shape
    difference = (actual.int() - expected.int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() < 0.01


def plan_model(*overrides):
    return build_test_plan(*overrides).external_models[0]


def format_options(**options):
    return [f"sample.options.{name}={json.dumps(value)}" for name, value in options.items()]


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


@pytest.mark.parametrize(
    "kind", ["dit", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sd", "sdxl", "sd3", "flux"))]
)
def test_study_and_sample_command_match_direct_calls(cli, pipeline_factory, monkeypatch, kind):
    pipeline = pipeline_factory(kind)
    options = dict(TWO_STEPS)
    if kind == "flux":
        options |= {"height": 8, "width": 8, "guidance_scale": 2.5}  # FLUX does not read its size from its model.

    def build_arguments(w):
        if kind == "flux":
            return options | {"true_cfg_scale": w, "negative_prompt": ""}
        return options | {"guidance_scale": w}

    study = [*get_study(kind), "sample.w=[0,1,3]", "sample.keep=true", *format_options(**options)]
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Module, "register_parameter", lambda *_: pytest.fail("Planning constructed a module."))
        tasks = [evaluation.task for evaluation in build_test_plan(*study).evaluations]

    output = cli("evaluate", *study)
    assert re.search(r"\b1 cell.*w below 1", output)
    assert not re.search(r"it/s|%\||Loading|Warning", output)  # These are the libraries' progress bars and warnings.
    assert read_results("out").w.tolist() == [task.w for task in tasks] == [1, 3]
    assert read_verdict("out")["best"]["fid"] > 0
    assert "Samples" in Path("out/report.html").read_text()

    conditions = tasks[0].model.build_labels(6).tolist() if kind == "dit" else PROMPTS * 2
    stored_samples = [load_file(f"out/{task.samples_directory}/0.safetensors")["samples"] for task in tasks]
    for task, samples in zip(tasks, stored_samples, strict=True):
        seeds = derive_sample_seeds(task.noise_seed, range(6))
        assert_images_match(samples, sample_directly(pipeline, conditions, seeds, **build_arguments(task.w)))
    assert (stored_samples[0] != stored_samples[1]).float().mean() > 0.05

    flag, condition = ("--label", 7) if kind == "dit" else ("--prompt", "digit 4")
    cli("sample", "out", flag, condition, "--count", 2, "--w", 2, "--seed", 5, "--out", "samples.npz")
    expected = sample_directly(pipeline, [condition] * 2, derive_sample_seeds(5, range(2)), **build_arguments(2))
    assert_images_match(torch.from_numpy(np.load("samples.npz")["x"]), expected)
    assert "w below 1" in cli("sample", "out", flag, condition, "--w", 0.5, status=2)


@pytest.mark.parametrize(
    ("kind", "scheduler"),
    [("dit", diffusers.DDPMScheduler()), ("sd3", diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True))],
)
def test_scheduler_noise_from_global_rng_is_seeded_per_sample(kind, scheduler):
    save_pipeline(PIPELINE_BUILDERS[kind], scheduler=scheduler)
    pipeline = diffusers.DiffusionPipeline.from_pretrained("model")
    conditions = [4, 5, 6] if kind == "dit" else PROMPTS
    expected = sample_directly(pipeline, conditions, SEEDS, guidance_scale=2, num_inference_steps=3)

    model = plan_model(*get_study(kind))
    sample_function = model.load(CPU)
    rng_state = torch.get_rng_state()
    assert torch.equal(sample_function(conditions, SEEDS, 2, num_inference_steps=3).values, expected)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(model.load(CPU)(conditions[2:], SEEDS[2:], 2, num_inference_steps=3).values, expected[2:])


@pytest.mark.parametrize(
    ("kind", "module_class", "method_name"),
    [("sd", diffusers.UNet2DConditionModel, "forward"), ("sdxl", diffusers.AutoencoderKL, "decode")],
)
def test_pipeline_is_reusable_after_oom(pipeline_factory, monkeypatch, kind, module_class, method_name):
    expected = sample_directly(pipeline_factory(kind), PROMPTS[:1], SEEDS[:1], guidance_scale=2, **TWO_STEPS)
    sample_function = plan_model(*PROMPT_STUDY).load(CPU)
    original_method = getattr(module_class, method_name)
    call_count = 0

    def raise_oom(self, *arguments, **options):
        nonlocal call_count
        call_count += 1
        if kind == "sdxl":
            self.double()  # This simulates SDXL's upcast of its VAE on a GPU.
        if kind == "sdxl" or call_count == 2:
            raise torch.OutOfMemoryError
        return original_method(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(module_class, method_name, raise_oom)
        with pytest.raises(torch.OutOfMemoryError):
            sample_function(PROMPTS, SEEDS, 2, **TWO_STEPS)
    assert_images_match(sample_function(PROMPTS[:1], SEEDS[:1], 2, **TWO_STEPS).values, expected)


@pytest.fixture
def overflowing_pipeline(pipeline_factory, monkeypatch):
    """Save a Stable Diffusion pipeline whose images are NaN for w above 50."""
    pipeline_factory("sd")
    guidance_scale = property(lambda self: np.inf if self._guidance_scale > 50 else self._guidance_scale)
    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "guidance_scale", guidance_scale)


@pytest.mark.usefixtures("overflowing_pipeline")
def test_nan_images_are_not_quantized():
    sample_function = plan_model(*PROMPT_STUDY).load(CPU)
    assert sample_function(PROMPTS[:1], SEEDS[:1], 99, **TWO_STEPS).values.isnan().any()


@pytest.mark.slow
@pytest.mark.usefixtures("overflowing_pipeline")
def test_nan_images_fail_their_cell(cli):
    assert "diverged" in cli("evaluate", *PROMPT_STUDY, "sample.w=[1,2,99]", *format_options(**TWO_STEPS), status=1)
    assert read_results("out").dropna(subset="fid").w.tolist() == [1, 2]
    assert "diverged" in cli("sample", "out", "--prompt", "3", "--w", 99, status=1)


@pytest.mark.slow
def test_weight_search_excludes_w_below_one(cli, pipeline_factory):
    pipeline_factory("dit")
    cli("evaluate", *CLASS_STUDY, "sample.count=20", "sample.w={search: [0, 4]}", *format_options(**TWO_STEPS))
    assert read_results("out").w.min() >= 1


@pytest.mark.slow
def test_images_blocked_by_safety_checker_are_counted(cli, monkeypatch):
    checker_class = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker
    safety_components = {
        "safety_checker": checker_class(transformers.CLIPConfig(vision_config=CLIP_VISION_CONFIG, projection_dim=4)),
        "feature_extractor": transformers.CLIPImageProcessor(size=8, crop_size=8),
    }
    save_pipeline(lambda: diffusers.StableDiffusionPipeline(**build_sd().components | safety_components))

    def block_third_image(self, clip_input, images):
        images[2:3] = 0
        return images, [index == 2 for index in range(len(images))]

    monkeypatch.setattr(checker_class, "forward", block_third_image)
    output = cli("evaluate", *PROMPT_STUDY, "sample.w=[1,3]", *format_options(**TWO_STEPS))
    assert re.search(r"safety checker.*16\.7%", output)
    assert read_results("out").blocked.tolist() == pytest.approx([1 / 6] * 2)


def test_sdxl_has_no_watermark_and_distinguishes_null_from_empty_negative_prompt(pipeline_factory, monkeypatch):
    pipeline = pipeline_factory("sdxl")
    module = diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl
    monkeypatch.setattr(module, "is_invisible_watermark_available", lambda: True)
    monkeypatch.setattr(
        module, "StableDiffusionXLWatermarker", lambda: pytest.fail("The watermarker was constructed."), raising=False
    )
    options = format_options(negative_prompt=[None, "", "digit 9"], **TWO_STEPS)
    plan = build_test_plan(*PROMPT_STUDY, "sample.w=3", *options)
    tasks = [evaluation.task for evaluation in plan.evaluations]
    assert len({task.samples_key for task in tasks}) == 3

    sample_function = plan.external_models[0].load(CPU)
    distinct_outputs = set()
    for task in tasks:
        samples = sample_function(PROMPTS, SEEDS, 3, **task.options).values
        assert_images_match(samples, sample_directly(pipeline, PROMPTS, SEEDS, guidance_scale=3, **task.options))
        distinct_outputs.add(samples.numpy().tobytes())
    assert len(distinct_outputs) == 3


def test_skip_layer_guidance_is_evaluated_only_above_w_one(pipeline_factory):
    pipeline = pipeline_factory("sd3")
    step_count = 4  # The first step never skips layers, and the last one is too small to have an effect.
    options = format_options(skip_guidance_layers=[[0]], skip_layer_guidance_stop=1, num_inference_steps=step_count)
    plan = build_test_plan(*PROMPT_STUDY, "sample.w=[1,3]", *options)
    (task,) = [evaluation.task for evaluation in plan.evaluations]
    assert task.w == 3
    assert "skip-layer guidance" in " ".join(plan.notes)

    sample_function = plan.external_models[0].load(CPU)
    samples = sample_function(PROMPTS, SEEDS, 3, **task.options).values
    assert_images_match(samples, sample_directly(pipeline, PROMPTS, SEEDS, guidance_scale=3, **task.options))
    assert not torch.equal(samples, sample_function(PROMPTS, SEEDS, 3, num_inference_steps=step_count).values)


@pytest.mark.parametrize(
    ("kind", "image_size", "rewrite_argument"),
    [("pixart", 8, "clean_caption"), ("sana", 32, "complex_human_instruction")],
)
def test_resolution_binning_and_prompt_rewriting_are_disabled(pipeline_factory, kind, image_size, rewrite_argument):
    pipeline = pipeline_factory(kind)
    if kind == "sana":
        pipeline = diffusers.SanaPipeline.from_pretrained("model", torch_dtype={"transformer": torch.float16})
    model = plan_model(*PROMPT_STUDY)
    assert f"use_resolution_binning=False, {rewrite_argument}=False" in model.notes[0]

    sample_function = model.load(CPU)
    options = TWO_STEPS | {"max_sequence_length": 8}
    arguments = options | {
        "use_resolution_binning": False,
        "clean_caption": False,
        "height": image_size,
        "width": image_size,
    }
    if kind == "sana":
        # With the option enabled, the pipeline's default instruction applies.
        samples = sample_function(PROMPTS[:1], SEEDS[:1], 4.5, complex_human_instruction=True, **options).values
        assert_images_match(samples, sample_directly(pipeline, PROMPTS[:1], SEEDS[:1], **arguments))
        arguments["complex_human_instruction"] = None
    samples = sample_function(PROMPTS, SEEDS, 4.5, **options).values
    assert_images_match(samples, sample_directly(pipeline, PROMPTS, SEEDS, **arguments))


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [("QwenImagePipeline", {"true_cfg_scale": 3, "negative_prompt": [""]}), ("ZImagePipeline", {"guidance_scale": 2})],
)
def test_w_is_converted_to_guidance_argument_of_pipeline(pipeline_factory, monkeypatch, class_name, expected):
    pipeline = pipeline_factory("flux")
    update_json("model/model_index.json", _class_name=class_name)
    calls = []

    def record_call(self, **arguments):
        calls.append(arguments)
        return diffusers.ImagePipelineOutput(np.zeros((1, 8, 8, 3)))

    monkeypatch.setattr(getattr(diffusers, class_name), "from_pretrained", lambda *arguments, **options: pipeline)
    monkeypatch.setattr(type(pipeline), "__call__", record_call)
    plan_model(*PROMPT_STUDY).load(CPU)(["3"], [0], 3)
    assert {name: value for name, value in calls[0].items() if re.search("scale|negative", name)} == expected


@pytest.mark.parametrize(
    ("kind", "name", "value", "expected_pattern"),
    [
        ("sd", "guidance_scale", 3, r"sample\.w"),
        ("flux", "true_cfg_scale", 3, r"sample\.w"),
        ("flux", "negative_prompt", [None], "null"),
        ("sdxl", "latents", 1, "reserved"),
        ("sdxl", "generator", 1, "reserved"),
        ("sdxl", "prompt_2", 1, "reserved"),
        ("sdxl", "output_type", 1, "reserved"),
        ("sdxl", "num_images_per_prompt", 1, "reserved"),
        ("sd", "steps", 3, r"\[height, width, num_inference_steps"),
        ("sd", "negative_prompt", 3, "3 .*string"),
        ("sd3", "skip_layer_guidance_scale", 2, r"sample\.options\.skip_guidance_layers"),
        ("sd3", "skip_guidance_layers", [7, 8], r"\[\[7,8,9\]\]"),
    ],
)
def test_invalid_option_is_rejected_at_planning(pipeline_factory, kind, name, value, expected_pattern):
    pipeline_factory(kind)
    with pytest.raises(InputError, match=rf"sample\.options\.{name}: .*{expected_pattern}"):
        build_test_plan(*PROMPT_STUDY, *format_options(**{name: value}))


def test_guidance_scale_is_rejected_for_undistilled_flux(pipeline_factory):
    pipeline_factory("flux")
    update_json("model/transformer/config.json", guidance_embeds=False)
    with pytest.raises(InputError, match=r"sample\.options\.guidance_scale: .*distilled"):
        build_test_plan(*PROMPT_STUDY, *format_options(guidance_scale=3))


@pytest.mark.parametrize(
    ("kind", "override", "expected_pattern"),
    [
        ("sd", "sample.w=[0,0.5]", "w below 1"),
        ("sd", "data.prompts=null", r"^data\.prompts"),
        ("dit", "data.prompts=prompts.txt", r"^data\.prompts"),
        ("dit", "model.null_label=10", r"^model\.null_label: .*pipeline"),
        ("dit", "model.classes=1001", r"^model\.classes: .*1001.*1000"),
        ("dit", "data.source=digits", r"^model\.classes: .*id2label"),
    ],
)
def test_config_incompatible_with_pipeline_is_rejected_at_planning(pipeline_factory, kind, override, expected_pattern):
    pipeline_factory(kind)
    with pytest.raises(InputError, match=expected_pattern):
        build_test_plan(*get_study(kind), override)


@pytest.mark.parametrize(
    ("kind", "config_name", "values", "expected_pattern"),
    [
        ("sd", "unet/config", {"time_cond_proj_dim": 4}, "time_cond_proj_dim"),
        ("sd", "model_index", {"_class_name": "ConsistencyModelPipeline"}, "ConsistencyModelPipeline.*true_cfg_scale"),
        ("sd", "model_index", {"_class_name": "StableDiffusionImg2ImgPipeline"}, "Img2ImgPipeline.*text-to-image"),
        ("sd", "model_index", {"_class_name": "SanaSprintPipeline"}, "SanaSprintPipeline.*distilled"),
        ("sd", "model_index", {"_class_name": "FuturePipeline"}, "FuturePipeline.*newer diffusers"),
        ("sd", "model_index", {"_class_name": ["custom", "CustomPipeline"]}, r"custom\.py.*model\.sampler"),
        ("sd", "model_index", {"unet": ["custom_unet", "CustomUNet"]}, r"custom_unet\.py.*model\.sampler"),
        ("dit", "transformer/config", {"num_embeds_ada_norm": 10}, r"1000.*null label.*\b10\b"),
        ("dit", "transformer/config", {"num_embeds_ada_norm": 1200}, "1000.*null label.*1200"),
    ],
)
def test_unsupported_pipeline_is_rejected_at_planning(pipeline_factory, kind, config_name, values, expected_pattern):
    pipeline_factory(kind)
    update_json(f"model/{config_name}.json", **values)
    with pytest.raises(InputError, match=rf"(?s)^model\.pretrained: .*{expected_pattern}"):
        build_test_plan(*get_study(kind))


@pytest.mark.parametrize("file_name", ["None.py", "transformer/diffusers.py"])
def test_file_that_diffusers_would_import_is_rejected(pipeline_factory, file_name):
    pipeline_factory("dit")
    Path("model", file_name).touch()
    with pytest.raises(InputError, match=rf"^model\.pretrained: .*{re.escape(file_name)}.*model\.sampler"):
        build_test_plan(*CLASS_STUDY)


def test_classes_map_to_labels_by_name_by_order_or_by_declaration(pipeline_factory):
    pipeline_factory("dit")
    id2label = {"1": "goldfish, Carassius auratus", "2": "white shark", "134": "crane", "517": "crane"}
    update_json("model/model_index.json", id2label=id2label)

    def plan_with_classes(class_names, *overrides):
        images, _ = build_two_class_images(4 * len(class_names))
        np.savez("labelled.npz", x=images, y=np.repeat(class_names, 4))
        return plan_model(*CLASS_STUDY, "data.source=labelled.npz", "sample.count=2000", *overrides)

    assert plan_model(*CLASS_STUDY).class_names[:3] == ("0", "goldfish", "white shark")
    assert plan_with_classes(["White_Shark", "carassius auratus"]).classes[1:3] == ("carassius auratus", "White_Shark")

    matched_model = plan_with_classes(["goldfish", "white shark"])
    declared_model = plan_with_classes(["goldfish", "white shark"], "model.classes=2")
    assert matched_model.model_labels == [1, 2]
    assert declared_model.model_labels == [0, 1]
    assert matched_model.key != declared_model.key
    assert plan_with_classes(["a", "b"], "model.classes=[x,b,a]").model_labels == [2, 1]

    synsets = [f"n{label:08}" for label in range(1000)]
    assert plan_with_classes(synsets).model_labels == list(range(1000))
    for class_names in (["crane", "goldfish"], ["goldfish", *synsets[1:]]):
        with pytest.raises(InputError, match=r"^model\.classes: .*id2label"):
            plan_with_classes(class_names)


def test_key_of_local_pipeline_is_cached_digest_of_its_files(pipeline_factory, monkeypatch):
    pipeline_factory("dit")
    original_model = plan_model(*CLASS_STUDY)
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", lambda *arguments: pytest.fail("An unchanged file was hashed again."))
        assert plan_model(*CLASS_STUDY).key == original_model.key

    shutil.copytree("model", "copy")
    assert plan_model(*CLASS_STUDY, "model.pretrained=copy").key == original_model.key

    weights_path = Path("model/vae/diffusion_pytorch_model.safetensors")
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"\0\0\0\1")
    assert plan_model(*CLASS_STUDY).key != original_model.key
    with pytest.raises(WorkError, match=r"^model\.pretrained: .*changed"):
        original_model.load(CPU)


def test_hub_pipeline_is_pinned_to_commit_and_planning_downloads_no_weights(pipeline_factory, monkeypatch):
    old_commit = "a" * 40
    new_commit = "b" * 40
    mock_hub = MockHub(monkeypatch)
    mock_hub.revisions = {None: old_commit, "v1": old_commit}
    pipeline = pipeline_factory("dit", f"hub/{old_commit}")
    save_pipeline(build_dit, f"hub/{new_commit}", diffusers.DDPMScheduler())
    for unused_file in ("whole.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"):
        Path("hub", old_commit, unused_file).touch()

    model = plan_model(*CLASS_STUDY, "model.pretrained=maker/dit")
    assert model.source == f"maker/dit@{old_commit}"
    assert model.weights == old_commit
    assert list(Path("cached").rglob("*.safetensors")) == []

    mock_hub.revisions[None] = new_commit
    assert plan_model(*CLASS_STUDY, "model.pretrained=maker/dit").key != model.key
    for revision in ("v1", old_commit):
        assert plan_model(*CLASS_STUDY, f"model.pretrained=maker/dit@{revision}").key == model.key

    samples = model.load(CPU)([3], [1], 4, **TWO_STEPS).values
    assert_images_match(samples, sample_directly(pipeline, [3], [1], **TWO_STEPS))
    downloaded_commits = [path.parts[3] for path in Path("cached").rglob("*.safetensors")]
    assert downloaded_commits == [old_commit] * 2


@pytest.mark.slow
def test_rerun_of_finished_study_imports_neither_diffusers_nor_transformers(cli, pipeline_factory):
    pipeline_factory("dit")
    cli("evaluate", *CLASS_STUDY, "model.classes=3", "sample.w=[1,2]", *format_options(**TWO_STEPS))

    code = "import sys, cfg_core; cfg_core.run('out'); print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "diffusers", "transformers"} & set(imported_modules) == {"torch"}
