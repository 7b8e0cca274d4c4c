"""Tests of loading and hashing weights in every file format, from a local directory and from the hub."""

import hashlib
import shutil
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cfg_core.errors import InputError
from cfg_core.evaluation.evaluators.alignment import AlignmentModel
from cfg_core.models.codecs import DiffusersVAE, compute_vae_digest
from cfg_core.models.external.diffusers_unet import DiffusersUNetDirectory
from cfg_core.models.external.pipeline_files import PipelineDirectory
from cfg_core.utils.file_digests import compute_path_digest
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.hub import compute_model_digest, fetch_model_directory
from cfg_core.utils.transformers_loading import load_transformer
from tests.models.external.pipelines import (
    CLIP_TEXT_CONFIG,
    CLIP_VISION_CONFIG,
    build_dit,
    build_pixel_unet,
    build_sd,
    build_tokenizer,
    build_vae,
    save_real_images,
)
from tests.models.mock_hub import COMMIT, REMOTE_DIRECTORY, MockHub, list_downloaded_weights, list_files
from tests.support import build_test_plan

CPU = torch.device("cpu")
HUB_NAME = "maker/model"
FORMATS = ["bin", "fp16.safetensors", "fp16.bin"]
STUDY = ["data.source=real.npz", "sample.count=6", "score.features=raw", "score.alignment=false"]


@pytest.fixture(autouse=True)
def _data_file():
    save_real_images()


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch):
    return MockHub(monkeypatch)


@pytest.fixture(params=["directory", "hub"])
def source(request):
    """The model in `REMOTE_DIRECTORY`, named as a local path or as a repository of the mock hub."""
    return str(REMOTE_DIRECTORY) if request.param == "directory" else HUB_NAME


def convert_weights(directory, *formats):
    """Replace the safetensors file in `directory` with one file for each of `formats`. Return the first's tensors."""
    (original,) = directory.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(original).items()}
    half_tensors = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    original.unlink()
    for suffix in formats:
        stored_tensors = half_tensors if "fp16" in suffix else tensors
        if suffix.endswith("bin"):
            stem = "pytorch_model" if original.stem == "model" else original.stem
            torch.save(stored_tensors, directory / f"{stem}.{suffix}")
        else:
            save_file(stored_tensors, directory / f"{original.stem}.{suffix}", {"format": "pt"})
    return half_tensors if "fp16" in formats[0] else tensors


def sort_values(state_dict):
    return torch.cat([tensor.float().flatten() for tensor in state_dict.values()]).sort().values


def assert_has_weights(model, expected):
    """Assert that `model` has the values of `expected` in float32. transformers may rename tensors when it saves."""
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert torch.equal(sort_values(model.state_dict()), sort_values(expected))


def save_dit():
    build_dit().save_pretrained(REMOTE_DIRECTORY)


def save_unet():
    diffusers.DDPMPipeline(build_pixel_unet(), diffusers.DDPMScheduler()).save_pretrained(REMOTE_DIRECTORY)


def save_dinov2():
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    transformers.Dinov2Model(config).save_pretrained(REMOTE_DIRECTORY)


def compute_format_1_digest(directory):
    """Return the digest in stored studies and checkpoints, which covers a download of every safetensors file."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix in (".json", ".txt", ".model", ".safetensors"))
    file_digests = [hashlib.sha256(path.read_bytes()).digest() for path in paths]
    return hashlib.sha256(b"".join(file_digests)).hexdigest()[:20]


def compute_transformers_digest(source):
    return compute_model_digest(fetch_model_directory(source, "test"))


def load_pipeline(source):
    directory = PipelineDirectory(source)
    return directory.load_pipeline(CPU, dict.fromkeys(directory.weight_files, "float32"), offload=None)


def test_pipeline_components_load_different_formats(source):
    build_sd().save_pretrained(REMOTE_DIRECTORY)
    expected = {
        "unet": convert_weights(REMOTE_DIRECTORY / "unet", "fp16.safetensors", "fp16.bin"),
        "vae": convert_weights(REMOTE_DIRECTORY / "vae", "safetensors", "bin", "fp16.safetensors"),
        "text_encoder": convert_weights(REMOTE_DIRECTORY / "text_encoder", "bin", "fp16.safetensors"),
    }
    pipeline = load_pipeline(source)
    for component, tensors in expected.items():
        assert_has_weights(getattr(pipeline, component), tensors)
    if source == HUB_NAME:
        assert list_downloaded_weights(HUB_NAME) == [
            "text_encoder/pytorch_model.bin",
            "unet/diffusion_pytorch_model.fp16.safetensors",
            "vae/diffusion_pytorch_model.safetensors",
        ]


def test_dit_with_bin_weights_generates_same_samples_as_safetensors(source):
    save_dit()
    shutil.copytree(REMOTE_DIRECTORY, "original")
    for component in ("transformer", "vae"):
        convert_weights(REMOTE_DIRECTORY / component, "bin")
    index_path = REMOTE_DIRECTORY / "model_index.json"  # DiT-XL's index has the former name of the class.
    index_path.write_text(index_path.read_text().replace("DiTTransformer2DModel", "Transformer2DModel"))

    def generate_samples(location):
        (model,) = build_test_plan(*STUDY, f"model.pretrained={location}").external_models
        return model.load(CPU)([1, 2], [0, 1], 2, num_inference_steps=2).values

    assert torch.equal(generate_samples(source), generate_samples("original"))


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_sharded_weights_load_and_missing_shard_is_rejected(source, safe_serialization, variant):
    vae = build_vae()
    vae.save_pretrained(REMOTE_DIRECTORY, safe_serialization=safe_serialization, variant=variant, max_shard_size="20KB")
    assert_has_weights(DiffusersVAE(source, CPU)._vae, vae.state_dict())
    next(REMOTE_DIRECTORY.glob("*00002-of*")).unlink()
    shutil.rmtree("cache")
    with pytest.raises(InputError, match=r"model\.codec: .*no weights"):
        compute_vae_digest(source)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_unet_loads_all_formats(source, weight_format):
    save_unet()
    expected = convert_weights(REMOTE_DIRECTORY / "unet", weight_format)
    assert_has_weights(DiffusersUNetDirectory(source).load(None, torch.arange(11))._unet, expected)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_transformers_model_loads_all_formats(source, weight_format):
    save_dinov2()
    expected = convert_weights(REMOTE_DIRECTORY, weight_format)
    assert_has_weights(load_transformer(fetch_model_directory(source, "test"), "test"), expected)


def test_codec_downloads_only_one_format_of_vae():
    build_sd().save_pretrained(REMOTE_DIRECTORY)
    expected = convert_weights(REMOTE_DIRECTORY / "vae", "safetensors", *FORMATS)
    assert_has_weights(DiffusersVAE(HUB_NAME, CPU)._vae, expected)
    downloaded = list_files(Path("cached", HUB_NAME, COMMIT))
    assert downloaded == ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"]


# For each kind of model: the function that saves it, a subdirectory with weights, and the function that hashes it.
DIGEST_CASES = {
    "pipeline": (save_dit, "vae", lambda source: PipelineDirectory(source).compute_digest()),
    "vae": (save_dit, "vae", compute_vae_digest),
    "unet": (save_unet, "unet", lambda source: DiffusersUNetDirectory(source).key),
    "transformers": (save_dinov2, "", compute_transformers_digest),
}


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("kind", DIGEST_CASES)
def test_digest_covers_loaded_weights(kind, weight_format):
    save_model, component, compute_digest = DIGEST_CASES[kind]
    save_model()
    tensors = convert_weights(REMOTE_DIRECTORY / component, weight_format)
    first_digest = compute_digest(str(REMOTE_DIRECTORY))
    (path,) = (REMOTE_DIRECTORY / component).glob(f"*.{weight_format}")
    next(iter(tensors.values())).add_(1)
    save_tensors = torch.save if path.suffix == ".bin" else save_file
    save_tensors(tensors, path)
    assert compute_digest(str(REMOTE_DIRECTORY)) != first_digest


@pytest.mark.parametrize("kind", ["vae", "unet", "transformers"])
def test_digest_of_safetensors_equals_digest_of_full_download(source, kind):
    save_model, component, compute_digest = DIGEST_CASES[kind]
    save_model()
    convert_weights(REMOTE_DIRECTORY / component, "safetensors", *FORMATS)
    assert compute_digest(source) == compute_format_1_digest(REMOTE_DIRECTORY / ("vae" if kind == "vae" else ""))
    assert len(list_downloaded_weights(HUB_NAME)) == (1 if source == HUB_NAME else 0)


def test_pipeline_digest_ignores_unused_formats():
    save_dit()
    convert_weights(REMOTE_DIRECTORY / "vae", "safetensors")
    expected = compute_hash(
        {name: compute_path_digest(REMOTE_DIRECTORY / name) for name in list_files(REMOTE_DIRECTORY)}
    )
    convert_weights(REMOTE_DIRECTORY / "vae", "safetensors", *FORMATS)
    assert PipelineDirectory(str(REMOTE_DIRECTORY)).compute_digest() == expected


@pytest.mark.parametrize("pattern", ["vae/*.safetensors", "vae/config.json", "scheduler/*"])
def test_pipeline_with_missing_file_is_rejected_at_planning(source, pattern):
    save_dit()
    next(REMOTE_DIRECTORY.glob(pattern)).unlink()
    with pytest.raises(InputError, match=rf"model\.pretrained: .*{pattern.partition('/')[0]}"):
        build_test_plan(*STUDY, f"model.pretrained={source}")


@pytest.mark.parametrize("weight_format", ["safetensors", "bin"])
def test_truncated_weights_are_rejected_at_planning(weight_format):
    save_dit()
    convert_weights(REMOTE_DIRECTORY / "vae", weight_format)
    path = REMOTE_DIRECTORY / f"vae/diffusion_pytorch_model.{weight_format}"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(InputError, match=rf"model\.pretrained: .*vae: {path.name}"):
        build_test_plan(*STUDY, f"model.pretrained={REMOTE_DIRECTORY}")


def test_bin_file_with_non_tensor_objects_is_rejected_at_planning():
    save_dit()
    tensors = convert_weights(REMOTE_DIRECTORY / "vae", "bin")
    torch.save(tensors | {"ratio": Fraction(1, 3)}, REMOTE_DIRECTORY / "vae/diffusion_pytorch_model.bin")
    with pytest.raises(InputError, match="weights_only=True"):
        build_test_plan(*STUDY, f"model.pretrained={REMOTE_DIRECTORY}")


def test_weights_with_missing_parameter_are_rejected():
    vae = build_vae()
    vae.save_pretrained(REMOTE_DIRECTORY)
    tensors = {name: tensor for name, tensor in vae.state_dict().items() if name != "quant_conv.bias"}
    save_file(tensors, REMOTE_DIRECTORY / "diffusion_pytorch_model.safetensors")
    with pytest.raises(InputError, match=r"quant_conv\.bias"):
        DiffusersVAE(str(REMOTE_DIRECTORY), CPU)


def test_clip_with_bin_weights_measures_alignment(source):
    text_config = CLIP_TEXT_CONFIG | {"max_position_embeddings": 8}
    config = transformers.CLIPConfig(text_config=text_config, vision_config=CLIP_VISION_CONFIG, projection_dim=4)
    transformers.CLIPModel(config).save_pretrained(REMOTE_DIRECTORY)
    image_processor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    transformers.CLIPProcessor(image_processor, build_tokenizer()).save_pretrained(REMOTE_DIRECTORY)
    shutil.copytree(REMOTE_DIRECTORY, "original")
    convert_weights(REMOTE_DIRECTORY, "bin")

    data = SimpleNamespace(is_images=True)
    images = torch.arange(384).byte().view(2, 3, 8, 8)
    prompts = ["digit 1", "digit 2"]
    actual = AlignmentModel.from_source(source, data).load(CPU)(images, prompts)
    expected = AlignmentModel.from_source("original", data).load(CPU)(images, prompts)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("has_listing", [True, False])
def test_cached_model_loads_offline(mock_hub, has_listing):
    save_dinov2()
    convert_weights(REMOTE_DIRECTORY, "bin", "fp16.bin")
    expected = compute_transformers_digest(HUB_NAME)
    mock_hub.is_online = False
    if not has_listing:
        shutil.rmtree("cache")
    assert compute_transformers_digest(HUB_NAME) == expected


def test_uncached_weights_offline_report_network_error(mock_hub):
    save_dit()
    PipelineDirectory(HUB_NAME)
    mock_hub.is_online = False
    with pytest.raises(InputError, match="the network is down"):
        build_test_plan(*STUDY, f"model.pretrained={HUB_NAME}")
