"""Convention detection for research checkpoints: detected values, rejected declarations and correct samples."""

import argparse
import shlex
import shutil
import textwrap
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from scipy import linalg

import cfg_core
from cfg_core.errors import InputError
from cfg_core.flow.noise import sample_noise
from cfg_core.models.external.autodetect.denoising import guard_index_errors
from tests.docs.pages import write_example_file
from tests.models.external import research_code as research
from tests.models.external.factories import compute_raw_statistics, load_real_digits
from tests.models.external.pipelines import build_pixel_unet
from tests.support import build_test_plan, read_results, read_verdict

FACTORY_TEMPLATE = """
import torch
from research_code import Autoencoder, DiT, SiT

def load_weights(model, checkpoint):
    model.load_state_dict(torch.load(checkpoint, weights_only=True))
    return model

def load_sit(checkpoint):
    return load_weights(SiT(), checkpoint)

def load_dit(checkpoint):
    return load_weights(DiT(), checkpoint)

def load_wrapped_sit(checkpoint):
    model = load_sit(checkpoint)
    return lambda x, t, y: {call}
"""
SIT_SETTINGS = ["data.source=digits", "model.pretrained=glue.py:load_sit", "model.checkpoints=sit.pt"]
DIT_SETTINGS = ["data.source=digits", "model.pretrained=glue.py:load_dit", "model.checkpoints=dit.pt"]
DIT_SETTINGS += ["model.codec=glue.py:Autoencoder"]
SIT_DECLARATIONS = ["model.predicts=velocity", "model.schedule=linear", "model.time=[0,1]", "model.null_label=10"]
DIT_DECLARATIONS = ["model.predicts=noise", "model.schedule=ddpm_linear", "model.time=[999,0]", "model.null_label=10"]
EVALUATION_SETTINGS = [
    "sample.count=300",
    "score.judge_steps=150",
    "score.min_accuracy=0.5",
    "sample.steps=10",
    "out=out",
]


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """A directory with research_code.py, sit.pt, dit.pt and the early checkpoints sit-STEPS.pt."""
    directory = tmp_path_factory.mktemp("research")
    images, labels = research.load_digit_tensors()
    early_paths = {steps: directory / f"sit-{steps}.pt" for steps in (0, 20, 45, 100)}
    research.train_model(research.SiT, images, labels, early_paths | {800: directory / "sit.pt"})
    research.train_model(research.DiT, research.Autoencoder().encode(images), labels, {800: directory / "dit.pt"})
    shutil.copy(research.__file__, directory)
    return directory


@pytest.fixture(autouse=True)
def _checkpoint_files(checkpoint_directory, _temporary_working_directory):
    shutil.copytree(checkpoint_directory, ".", dirs_exist_ok=True)
    Path("glue.py").write_text(FACTORY_TEMPLATE)


def write_wrapped_sit(call):
    """Write a factory for `lambda x, t, y: CALL`, where `model` is the SiT, and return the settings that use it."""
    Path("glue.py").write_text(FACTORY_TEMPLATE.format(call=call))
    return [*SIT_SETTINGS, "model.pretrained=glue.py:load_wrapped_sit"]


def detect_model(*settings):
    return build_test_plan(*settings).external_models[0]


def get_suggested_overrides(*settings):
    """Assert that planning rejects a declaration, and return the overrides that the error suggests."""
    with pytest.raises(InputError, match=r"^model\.") as error:
        build_test_plan(*settings)
    return shlex.split(str(error.value).splitlines()[-1])


@pytest.mark.parametrize(
    ("model", "declared"), [(SIT_SETTINGS, SIT_DECLARATIONS), (DIT_SETTINGS, DIT_DECLARATIONS)], ids=["SiT", "DiT"]
)
def test_undeclared_conventions_are_detected_and_printed(cli, model, declared):
    assert detect_model(*model).key == detect_model(*model, *declared).key
    assert detect_model(*model, *declared, "model.units=standardised").notes == ()
    printed_overrides = cli("plan", *model).partition("Detected from real samples:")[2]
    assert set(shlex.split(printed_overrides)) == {*declared, "model.units=standardised"}


@pytest.mark.parametrize(
    ("wrong_setting", "sit_correction", "dit_correction"),
    [
        ("time=[1,0]", "time=[0,1]", "time=[999,0]"),
        pytest.param("time=[0,999]", "time=[0,1]", "time=[999,0]", marks=pytest.mark.slow),
        pytest.param("predicts=clean", "predicts=velocity", "predicts=noise", marks=pytest.mark.slow),
        pytest.param("schedule=cosine", "schedule=linear", "schedule=ddpm_linear", marks=pytest.mark.slow),
        pytest.param("schedule=ddpm_scaled_linear", "schedule=linear", "schedule=ddpm_linear", marks=pytest.mark.slow),
        pytest.param("units=[0,1]", "units=standardised", None, marks=pytest.mark.slow),
        pytest.param("null_label=0", "null_label=10", None, marks=pytest.mark.slow),
        pytest.param("null_label=1000", "null_label=10", None, marks=pytest.mark.slow),
        pytest.param(
            "classes=[0,1,2,5,4,3,6,7,8,9]",
            'classes=["0","1","2","3","4","5","6","7","8","9"]',
            None,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_wrong_declaration_is_rejected_with_correct_override(wrong_setting, sit_correction, dit_correction):
    for model, correction in (
        ([*SIT_SETTINGS, *SIT_DECLARATIONS], sit_correction),
        ([*DIT_SETTINGS, *DIT_DECLARATIONS], dit_correction or sit_correction),
    ):
        assert get_suggested_overrides(*model, f"model.{wrong_setting}") == [f"model.{correction}"]
        assert detect_model(*model, f"model.{wrong_setting}", f"model.{correction}").key == detect_model(*model).key


@pytest.mark.parametrize(
    ("call", "note"),
    [
        ("model(x, 1 - t, y)", "model.velocity_to=data"),
        pytest.param("-model(x, 1 - t / 1000, y)", "model.time=[1000,0]", marks=pytest.mark.slow),
        pytest.param(
            "model(x, t, (y - 1) % 11) + 0 * torch.ones(11)[y, None, None, None]",
            "model.null_label=0",
            marks=pytest.mark.slow,
        ),
        ("__import__('types').SimpleNamespace(sample=model(x, t, y).repeat(1, 2, 1, 1))", "model.time=[0,1]"),
    ],
)
def test_wrapped_model_with_other_conventions_gives_same_samples(call, note):
    original = detect_model(*SIT_SETTINGS)
    wrapped = detect_model(*write_wrapped_sit(call))
    assert note in wrapped.notes[0]

    expected = cfg_core.sample(original.load(torch.device("cpu")), range(10), 2, steps=5)
    actual = cfg_core.sample(wrapped.load(torch.device("cpu")), range(10), 2, steps=5)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "steps", [0, pytest.param(20, marks=pytest.mark.slow), pytest.param(45, marks=pytest.mark.slow), 100]
)
def test_undertrained_checkpoint_is_accepted_as_declared(steps):
    model = detect_model(
        *SIT_SETTINGS, *SIT_DECLARATIONS[:2], "model.null_label=10", f"model.checkpoints=sit-{steps}.pt"
    )
    assert (model.predicts, model.declared_schedule, model.unusual, model.classes) == ("velocity", "linear", {}, ())
    assert ("baseline" in model.notes[0]) == (steps < 100)


def test_weak_model_requires_declarations():
    with pytest.raises(InputError, match=r"baseline.*model\.predicts"):
        detect_model(*SIT_SETTINGS, "model.checkpoints=sit-0.pt")


@pytest.mark.slow
def test_weak_checkpoints_inherit_conventions_of_strongest():
    models = build_test_plan(
        *write_wrapped_sit("-model(x, 1 - t, y)"), "model.checkpoints=[sit-0.pt,sit-45.pt,sit.pt]"
    ).external_models
    for model in models:
        assert (model.predicts, model.declared_schedule, model.null_label) == ("velocity", "linear", 10)
        assert model.unusual == {"time": [1, 0]}
    assert "sit.pt" in models[0].notes[-1]


def test_checkpoint_trained_without_label_dropout_inherits_no_null_label():
    research.train_model(research.SiT, *research.load_digit_tensors(), {400: "p0.pt"}, label_dropout=0)
    models = build_test_plan(*SIT_SETTINGS, "model.checkpoints=[p0.pt,sit.pt]").external_models
    assert [model.null_label for model in models] == [None, 10]


@pytest.mark.parametrize(("checkpoints", "name"), [("[sit-0.pt,sit-20.pt]", "sit-0.pt"), ("[sit.pt,dit.pt]", "dit.pt")])
def test_error_names_failing_checkpoint(checkpoints, name):
    with pytest.raises(InputError, match=name):
        build_test_plan(*SIT_SETTINGS, f"model.checkpoints={checkpoints}")


@pytest.mark.parametrize("is_training_checkpoint", [True, False])
def test_documented_factories_load_ema_weights(is_training_checkpoint):
    state = torch.load("sit.pt")
    training_state = {"model": torch.load("sit-0.pt"), "ema": state, "opt": {}, "args": argparse.Namespace(size=8)}
    torch.save(training_state if is_training_checkpoint else state, "saved.pt")
    Path("models.py").write_text("from research_code import SiT\nDiT_models = {'DiT-XL/2': lambda **_: SiT()}")
    write_example_file("docs/guides/existing-model.md", "load_dit.py")
    with pytest.raises(InputError, match=r"model\.pretrained.*saved\.pt") as error:
        build_test_plan("data.source=digits", "model.pretrained=saved.pt")
    code = textwrap.dedent("\n".join(line for line in str(error.value).splitlines() if line.startswith("    ")))
    Path("suggested.py").write_text(f"from research_code import SiT as MyNetwork\n{code}")
    for factory in ("load_dit.py:load", "suggested.py:load"):
        model = detect_model(*SIT_SETTINGS, f"model.pretrained={factory}", "model.checkpoints=saved.pt")
        torch.testing.assert_close(model.load(torch.device("cpu"))._network.state_dict(), state)


@pytest.mark.slow
def test_undertrained_checkpoint_is_ranked_below_final_checkpoint(cli):
    settings = [*SIT_SETTINGS, *SIT_DECLARATIONS, *EVALUATION_SETTINGS]
    cli("evaluate", *settings, "model.checkpoints=[sit-45.pt,sit.pt]", "sample.w=[1,1.5,2,3]")
    ranking = read_verdict("out")
    assert ranking["best"]["model"] == "sit.pt"
    assert [entry["model"] for entry in ranking["others"]] == ["sit-45.pt"]

    assert "0 to sample" in cli("plan", "out")
    cli("sample", "out", "--out", "more.npz")
    assert np.load("more.npz")["x"].shape == (80, 1, 8, 8)


@torch.no_grad()
def sample_reference_ddim(labels, w):
    """Return images in [0, 255] from dit.pt, by ten DDIM steps with CFG, written without cfg-core's sampler."""
    model = research.DiT()
    model.load_state_dict(torch.load("dit.pt"))
    null_labels = torch.full_like(labels, research.NULL_LABEL)

    x = sample_noise(0, range(len(labels)), (4, 2, 2))
    for t in range(999, 0, -100):
        timesteps = torch.full_like(labels, t)
        unconditional = model(x, timesteps, null_labels)[:, :4]
        conditional = model(x, timesteps, labels)[:, :4]
        noise = unconditional + w * (conditional - unconditional)
        alpha_bar = research.ALPHAS_CUMPROD[t]
        next_alpha_bar = research.ALPHAS_CUMPROD[t - 100] if t > 99 else 1
        x = next_alpha_bar**0.5 * (x - (1 - alpha_bar) ** 0.5 * noise) / alpha_bar**0.5
        x += (1 - next_alpha_bar) ** 0.5 * noise
    return ((research.Autoencoder().decode(x) + 1) * 127.5).round().clamp(0, 255)


def compute_reference_fid(images, real_images):
    generated = compute_raw_statistics(images.numpy())
    real = compute_raw_statistics(real_images.numpy())
    root_eigenvalues = linalg.eigvals(generated["sigma"] @ real["sigma"]).real.clip(0) ** 0.5
    mean_distance = np.square(generated["mu"] - real["mu"]).sum()
    return mean_distance + np.trace(generated["sigma"] + real["sigma"]) - 2 * root_eigenvalues.sum()


@pytest.mark.slow
@torch.no_grad()
def test_latent_model_fid_and_samples_match_reference_ddim_loop(cli):
    settings = [*DIT_SETTINGS, *EVALUATION_SETTINGS, "sample.w=[1,2]", "sample.solver=ddim", "score.features=raw"]
    cli("evaluate", *settings)

    plan = build_test_plan(*settings)
    labels = torch.from_numpy(plan.external_models[0].build_labels(300))
    expected_images = sample_reference_ddim(labels, w=2)
    expected_fid = compute_reference_fid(expected_images, plan.dataset.train[:])
    assert read_results("out").query("w == 2").fid.item() == pytest.approx(expected_fid, rel=0.01)

    model = cfg_core.load("out")
    images = model.decode(cfg_core.sample(model, labels, 2, solver="ddim", steps=10))
    assert (images - expected_images).abs().max() <= 1
    cli("sample", "out", "--out", "more.npz")
    assert np.load("more.npz")["x"].shape == (80, 1, 8, 8)


@pytest.mark.parametrize(
    "settings",
    [DIT_SETTINGS, [*SIT_SETTINGS, "model.checkpoints=sit-0.pt", *SIT_DECLARATIONS, "model.units=[0,1]"]],
    ids=["latents", "other_units"],
)
def test_pixel_classifier_guidance_is_rejected_in_other_spaces(settings):
    with pytest.raises(InputError, match=r"sample\.guidance.*classifier"):
        build_test_plan(*settings, "sample.guidance=classifier")


def test_model_that_ignores_labels_is_detected_as_unconditional():
    settings = write_wrapped_sit("model(x, t, 0 * y + 10)")
    model = detect_model(*settings, "sample.guidance=classifier", "sample.w=[0,2]")
    assert model.p == 1
    assert "sample.guidance=classifier" in model.notes[-1]


@pytest.mark.slow
def test_classifier_guides_unconditional_model(cli):
    settings = [*write_wrapped_sit("model(x, t, 0 * y + 10)"), *EVALUATION_SETTINGS]
    output = cli("evaluate", *settings, "sample.guidance=classifier", "sample.w=[0,2]", "train.steps=300")
    assert "it is unconditional" in output
    unguided_accuracy, guided_accuracy = read_results("out").accuracy
    assert unguided_accuracy < 0.25
    assert guided_accuracy > 0.7


@pytest.mark.parametrize("call", ["model(x, t, torch.arange(10)[y])", "model(x, t, y.clamp_max(9))"])
def test_model_that_rejects_or_clamps_extra_label_has_no_null_label(call):
    model = detect_model(*write_wrapped_sit(call))
    assert model.null_label is None
    assert model.p == 0


@pytest.mark.slow
def test_untrained_null_label_is_not_used():
    research.train_model(research.SiT, *research.load_digit_tensors(), {400: "sit.pt"}, label_dropout=0)
    model = detect_model(*SIT_SETTINGS)
    assert model.null_label is None
    assert "model.null_label=10" in model.notes[0]
    assert "label dropout" in model.notes[0]


@pytest.fixture
def torchvision_order():
    """Write the digits to shifted.npz as classes 5 to 14, and return their lexicographic order, which the SiT has."""
    images, digits = load_real_digits()
    names = np.array([str(digit + 5) for digit in range(10)])
    np.savez("shifted.npz", x=images, y=names[(digits + 5) % 10])
    return tuple(sorted(names))


@pytest.fixture
def unet_settings(torchvision_order):
    """The settings for an untrained diffusers U-Net on shifted.npz."""
    unet = build_pixel_unet(block_out_channels=[4], attention_head_dim=4)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(prediction_type="sample")).save_pretrained("unet")
    return ["data.source=shifted.npz", "model.pretrained=unet"]


def test_torchvision_order_is_detected_for_callable(torchvision_order):
    assert detect_model(*SIT_SETTINGS, "data.source=shifted.npz").classes == torchvision_order


@pytest.mark.slow
def test_undetectable_class_order_note_has_torchvision_override(torchvision_order, unet_settings):
    note = detect_model(*unet_settings).notes[-1]
    (override,) = shlex.split(note[note.index("'model.classes=") :])
    assert detect_model(*unet_settings, override).classes == torchvision_order


@pytest.mark.slow
def test_torchvision_order_and_null_label_are_detected_for_unet(torchvision_order, unet_settings, monkeypatch):
    sit = research.SiT()
    sit.load_state_dict(torch.load("sit.pt"))

    def forward(self, x, timestep, y):
        """Predict the clean sample with the trained SiT, by mapping the DDPM timestep to the linear path."""
        alpha_bar = research.ALPHAS_CUMPROD[timestep.round().long(), None, None, None]
        scale = alpha_bar.sqrt() + (1 - alpha_bar).sqrt()
        t = alpha_bar.sqrt() / scale
        return diffusers.models.unets.unet_2d.UNet2DOutput(x / scale + (1 - t) * sit(x / scale, t.flatten(), y))

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", forward)
    monkeypatch.setenv("CFG_CORE_CACHE", "cache")  # The patch does not change the U-Net's cache key.
    assert detect_model(*unet_settings).classes == torchvision_order
    assert get_suggested_overrides("model.pretrained=unet", "model.null_label=0") == ["model.null_label=10"]


@pytest.mark.slow
def test_common_orders_are_tested_for_many_classes():
    names = np.arange(40).astype(str)
    means = 2 * np.random.default_rng(0).normal(size=(40, 12))
    y = np.arange(2000) % 40
    np.savez("many.npz", x=means[y] + np.random.default_rng(1).normal(size=(2000, 12)), y=names[y])
    Path("many.py").write_text(
        f"import cfg_core\nMEANS = {means[names.argsort()].tolist()}\n"
        "def load(): return cfg_core.GaussianMixture([1] * 40, MEANS, [[1] * 12] * 40, range(40)).velocity"
    )
    settings = ["data.source=many.npz", "model.pretrained=many.py:load"]

    model = detect_model(*settings)
    assert (model.classes, model.null_label, model.unusual) == (tuple(sorted(names)), 40, {"units": "own"})
    overrides = get_suggested_overrides(*settings, f"model.classes={list(range(40))}")
    assert detect_model(*settings, *overrides).key == model.key


def test_unlabelled_data_detects_everything_except_class_order():
    images, _ = load_real_digits()
    np.savez("unlabelled.npz", x=images)
    settings = [*SIT_SETTINGS, "data.source=unlabelled.npz", "model.classes=10", "score.features=raw"]

    model = detect_model(*settings)
    assert (model.predicts, model.null_label) == ("velocity", 10)
    assert "no labels" in model.notes[-1]
    assert get_suggested_overrides(*settings, "model.time=[1,0]") == ["model.time=[0,1]"]
    assert get_suggested_overrides(*settings, "model.null_label=0") == ["model.null_label=10"]


def test_data_without_samples_requires_unchecked_declarations():
    images, _ = load_real_digits()
    np.savez("real.npz", **compute_raw_statistics(images))
    settings = [*SIT_SETTINGS, "data.source=real.npz", "data.size=8", "data.channels=1"]
    settings += ["model.classes=10", "score.features=raw"]

    with pytest.raises(InputError, match=r"no samples.*model\.predicts"):
        detect_model(*settings)
    (note,) = detect_model(*settings, *SIT_DECLARATIONS).notes
    assert "no samples" in note


def test_detection_result_is_cached(monkeypatch):
    expected = detect_model(*DIT_SETTINGS)
    monkeypatch.delattr("cfg_core.models.external.autodetect.detector.DenoisingTest")
    assert detect_model(*DIT_SETTINGS) == expected


def test_out_of_range_index_never_reaches_gpu():
    embedding = torch.zeros(11)
    gpu_labels = []
    network = guard_index_errors(
        lambda x, t, y: gpu_labels.append(y.tolist()), cpu_network=lambda x, t, y: embedding[t] + embedding[y]
    )
    x = torch.zeros(2)
    valid = torch.tensor([3, 10])
    invalid = torch.tensor([11, 3])

    network(x, valid, valid)
    for t, y in ((valid, invalid), (invalid, valid), (valid, invalid), (valid, -2 * invalid)):
        with pytest.raises(IndexError):
            network(x, t, y)
    assert gpu_labels == [[3, 10]]


@pytest.mark.slow
def test_latent_checkpoints_are_ranked_and_sampled(cli):
    images, labels = research.load_digit_tensors()
    latents = research.Autoencoder().encode(images)
    research.train_model(lambda: research.SiT(16), latents, labels, {50: "latent-1.pt", 300: "latent-2.pt"})
    Path("glue.py").write_text(FACTORY_TEMPLATE.replace("SiT()", "SiT(16)"))

    model = [*SIT_SETTINGS, "model.checkpoints=latent-*.pt", "model.codec=glue.py:Autoencoder"]
    cli("evaluate", *model, *EVALUATION_SETTINGS, "sample.w=[1,2]")
    cli("sample", "out", "--count", "1")

    assert set(read_results("out").model) == {"latent-1.pt", "latent-2.pt"}
    assert Path("samples.png").exists()
