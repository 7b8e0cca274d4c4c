"""Tests of custom data, networks, evaluators and prompts."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from cfg_core.errors import InputError
from tests.data.samples import load_fashion_mnist, write_metadata_directory, write_mixed_format_directory
from tests.docs.pages import write_example_file
from tests.models.external.factories import write_gaussian_model
from tests.support import (
    SMALL_SETTINGS,
    TINY_SETTINGS,
    build_test_plan,
    get_first_training_spec,
    get_stored_mtimes,
    read_results,
    read_verdict,
    require_hub_model,
    write_blobs,
)

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASS_NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


@pytest.mark.slow
def test_study_of_mixed_image_formats_generates_samples(cli):
    write_mixed_format_directory("pets")
    Path("pets/deep red").rename("pets/cat")
    cli("sweep", "data.source=pets", *TINY_SETTINGS, "data.size=8")
    cli("sample", "reports/pets", "--label", "cat", "--count", "100", "--out", "more")
    assert len(list(Path("more").glob("cat/*.png"))) == 100


@pytest.mark.slow
def test_custom_network_is_retrained_after_edit_and_loads_from_stored_code(cli, monkeypatch, tmp_path):
    write_example_file("docs/guides/extending.md", "my_net.py")
    cli("sweep", "digits", "model.net=my_net.py:make", *SMALL_SETTINGS, "sweep.seeds=1")
    original_checkpoint = read_results("reports/digits").checkpoint[0]

    source_path = Path("my_net.py")
    source_path.write_text(source_path.read_text().replace("SiLU", "ReLU"))
    cli("sweep", "reports/digits")
    assert read_results("reports/digits").checkpoint[0] != original_checkpoint

    source_path.unlink()
    checkpoint_path = f"reports/digits/{original_checkpoint}"
    assert "SiLU" in str(cfg_core.load(checkpoint_path))

    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="--trust-code"):
        cfg_core.load(checkpoint_path)
    assert "SiLU" in str(cfg_core.load(checkpoint_path, trust_code=True))


def test_editing_imported_module_changes_model_key():
    Path("custom").mkdir()
    Path("custom/nets.py").write_text(
        "from sizes import WIDTH\nfrom cfg_core.models.networks.mlp import MLP\n"
        "def make(shape, classes): return MLP(shape, classes, WIDTH, 1)"
    )

    specs = []
    for width in (8, 16):
        Path("sizes.py").write_text(f"WIDTH = {width}")
        specs.append(get_first_training_spec(build_test_plan("model.net=custom.nets:make")))
        assert specs[-1].build_network().net.enter.out_features == width
    assert specs[0].key != specs[1].key


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("def make(:", "net.py, line 1"),
        ("import no_such_module", "ModuleNotFoundError"),
        ("def other(): ...", "has no attribute 'make'"),
        ("def make():\n    return 1 / 0", "net.py, line 2: division by zero"),
        ("def make(): return print", "torch.nn.Module"),
        ("import torch\ndef make(): return torch.nn.Linear(1, 1)", "TypeError"),
    ],
)
def test_invalid_custom_network_is_rejected_before_training(cli, source, expected_text):
    Path("net.py").write_text(source)
    assert expected_text in cli("sweep", "model.net=net.py:make", status=2)


def test_custom_evaluator_provides_accuracy_and_features(cli):
    # The evaluator separates two of the three classes. Its features are the two coordinates and the three logits.
    Path("evaluator.py").write_text(
        "import torch\ndef make():\n"
        "    logits = lambda x: torch.stack([102 - x[:, 0], x[:, 0] - 102, -1e3 + 0 * x[:, 0]], 1)\n"
        "    return lambda x: (torch.cat([x, logits(x)], 1), logits(x))"
    )
    evaluator_settings = ["score.judge=evaluator.py:make", "score.features=classifier"]
    cli("sweep", f"data.source={write_blobs()}", *TINY_SETTINGS, *evaluator_settings)

    assert "weak_judge" in [check["check"] for check in read_verdict("reports/blobs")["checks"]]
    results = read_results("reports/blobs")
    assert set(results.dimensions) == {5}
    assert 0.5 < results.accuracy.max() <= 2 / 3
    assert len(get_stored_mtimes("reports/blobs", "checkpoints")) == 2


def test_evaluator_returning_nan_is_rejected(cli):
    Path("evaluator.py").write_text("def make(classes): return lambda x: x.flatten(1)[:, :classes] * float('nan')")
    output = cli("sweep", *TINY_SETTINGS, "score.judge=evaluator.py:make", status=2)
    assert "score.judge" in output
    assert "NaN" in output


@pytest.mark.slow
def test_external_callable_and_diffusers_unet_are_evaluated(cli):
    import diffusers

    from tests.models.external.pipelines import build_pixel_unet

    diffusers.DDPMPipeline(build_pixel_unet(), diffusers.DDPMScheduler()).save_pretrained("my-ddpm")
    settings = [setting for setting in SMALL_SETTINGS if setting.startswith(("sample.", "score."))]
    settings += ["data.source=digits", "sample.count=100", "sample.steps=8"]
    declarations = ["model.predicts=velocity", "model.schedule=cosine", "model.null_label=10"]
    cli("evaluate", "name=callable", write_gaussian_model(), *declarations, *settings)
    cli("evaluate", "name=ddpm", "model.pretrained=my-ddpm", "sample.solver=ddim", *settings)

    exact_flow_results = read_results("reports/callable")
    assert exact_flow_results.accuracy[0] < 0.25 < 0.85 < exact_flow_results.accuracy[1]
    assert read_verdict("reports/callable")["confirmed"] is True

    untrained_results = read_results("reports/ddpm")
    assert untrained_results.w.tolist() == [0, 1, 2]
    assert untrained_results.fid.notna().all()
    assert read_verdict("reports/ddpm")["best"] is None
    (checkpoint_name,) = get_stored_mtimes("reports/ddpm", "checkpoints")
    assert checkpoint_name.startswith("judge")
    cli("sample", "reports/ddpm", "--count", "1")

    output = cli("evaluate", f"data.source={write_mixed_format_directory()}", "model.pretrained=my-ddpm", status=2)
    for term in ("model.pretrained", " 11 ", " 3 "):
        assert term in output


def test_guidance_of_unconditional_model_is_rejected(cli):
    model_name = require_hub_model("google/ddpm-cifar10-32")
    output = cli("evaluate", f"model.pretrained={model_name}", status=2)
    for term in ("sample.w", model_name, "unconditional"):
        assert term in output


@pytest.mark.slow
def test_caption_model_follows_class_and_brightness(cli):
    require_hub_model(TEXT_ENCODER)
    images, labels = load_fashion_mnist(4000)
    brightnesses = images.mean((1, 2))
    class_medians = np.array([np.median(brightnesses[labels == label]) for label in range(10)])
    captions = []
    for brightness, label in zip(brightnesses, labels, strict=True):
        shade = "dark" if brightness < class_medians[label] else "bright"
        captions.append(f"a {shade} {CLASS_NAMES[label]}")
    write_metadata_directory(images, {"label": labels, "caption": captions}, "captioned")

    settings = ["train.steps=900", "model.width=128", "score.judge_steps=800", "sweep.seeds=1", "sample.count=200"]
    cli("sweep", "data.source=captioned", "data.size=14", *SMALL_SETTINGS, *settings)
    output_directory = Path("reports/captioned")
    results = read_results(output_directory)
    assert results.accuracy[0] < 0.25 < 0.6 < results.accuracy[2]

    model = cfg_core.load(output_directory / results.checkpoint[0])
    (evaluator,) = map(cfg_core.load, output_directory.glob("checkpoints/judge*"))
    prompts = [f"a dark {name}" for name in CLASS_NAMES] + [f"a bright {name}" for name in CLASS_NAMES]
    prompted_model = model.prompted(prompts)
    prompt_indices = torch.arange(1000) % 20
    expected_labels = prompt_indices % 10

    def measure_accuracies(w):
        """Return the fractions of samples with the correct class, with the correct shade, and with both."""
        samples = model.data.decode(cfg_core.sample(prompted_model, prompt_indices, w, steps=10))
        has_class = evaluator(model.data.encode(samples))[1].argmax(1) == expected_labels
        is_bright = samples.double().mean((1, 2, 3)) >= torch.tensor(class_medians)[expected_labels]
        has_shade = is_bright == (prompt_indices >= 10)
        return torch.stack([has_class, has_shade, has_class & has_shade]).double().mean(1)

    unguided_accuracies = measure_accuracies(w=1)
    assert unguided_accuracies[:2].min() > 0.6
    assert (measure_accuracies(w=3) > unguided_accuracies).all()

    def measure_brightness(*options):
        sandal_options = ["--prompt", "a sandal", "--w", "3", "--count", "50", "--out", "sandals.npz", "--force"]
        cli("sample", output_directory, *sandal_options, *options)
        return np.load("sandals.npz")["x"].mean()

    assert measure_brightness("--negative", "a bright sandal") < measure_brightness()
    assert "--prompt" in cli("sample", output_directory, status=2)


@pytest.mark.slow
def test_captions_without_labels_have_no_accuracy_or_classifier_guidance(cli):
    require_hub_model(TEXT_ENCODER)
    images, labels = load_fashion_mnist(60)
    write_metadata_directory(images, {"text": [CLASS_NAMES[label] for label in labels]})

    settings = ["data.size=8", "score.features=raw", "sample.guidance=[cfg,autoguidance]"]
    cli("sweep", "data.source=listed", *SMALL_SETTINGS, *settings)
    assert read_verdict("reports/listed")["best"]["accuracy"] is None

    output = cli("sweep", "data.source=listed", "sample.guidance=classifier", status=2)
    assert "sample.guidance" in output
    assert "labels" in output
