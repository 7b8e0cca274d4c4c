"""Runs the examples in docs/guides/existing-model.md. Small models and data replace the published ones."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
from PIL import Image

from tests.docs.pages import SMALL_EVALUATION, PageRunner
from tests.models.external import pipelines, research_code
from tests.support import build_two_class_images, read_results, read_verdict

SHORT_EVALUATOR_TRAINING = "score.judge_steps=150"
EVALUATION = [SHORT_EVALUATOR_TRAINING, "sample.count=300"]


def write_dit_checkout():
    """Write a substitute for DiT's models.py, and a checkpoint that was trained on the latents of the digits."""
    shutil.copy(research_code.__file__, ".")
    Path("models.py").write_text("from research_code import DiT\nDiT_models = {'DiT-XL/2': lambda input_size: DiT()}")
    images, labels = research_code.load_digit_tensors()
    research_code.train_model(research_code.DiT, research_code.Autoencoder().encode(images), labels, {800: "DiT.pt"})


def write_pipelines_and_images():
    """Write random pipelines to directories that have the names of the hub's models, and images for them."""
    pipelines.save_pipeline(pipelines.build_sdxl, "stabilityai/stable-diffusion-xl-base-1.0")
    pipelines.save_pipeline(pipelines.build_dit, "facebook/DiT-XL-2-256")
    index_path = Path("facebook/DiT-XL-2-256/model_index.json")
    class_names = {"id2label": {"0": "tench", "1": "goldfish, Carassius auratus"}}
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | class_names))

    images, labels = build_two_class_images(40)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        for directory in (Path("photos"), Path("imagenet", ["goldfish", "tench"][label])):
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).convert("RGB").save(directory / f"{index}.png")


def compute_pixel_fid(sample_path, reference_path):
    """Return the Fréchet distance between the pixels in `sample_path` and the statistics in `reference_path`."""
    pixels = np.load(sample_path)["x"].reshape(-1, 64) / 255
    reference = np.load(reference_path)
    covariance = np.cov(pixels.T)
    cross_trace = np.sqrt(np.linalg.eigvals(covariance @ reference["sigma"]).real.clip(0)).sum()
    mean_distance = np.square(pixels.mean(0) - reference["mu"]).sum()
    return mean_distance + np.trace(covariance + reference["sigma"]) - 2 * cross_trace


def check_cfg_core_checkpoints(page):
    page.run_section("cfg-core checkpoints", [*SMALL_EVALUATION, "sample.w=[1,2]", "train.steps=60"])
    assert read_results("reports/checkpoints").model.nunique() == 2


def check_pytorch_checkpoint(page):
    plan_output = page.run_section("A PyTorch checkpoint")[1]
    assert "velocity" in plan_output
    assert set(read_results("reports/my-model").model) == {"step-750.pt", "step-1500.pt"}
    assert read_verdict("reports/my-model")["best"]["accuracy"] > 0.9
    assert Path("my-model.png").is_file()


def check_dit_checkpoint(page):
    write_dit_checkout()
    substitutes = ["data.source=digits", "data.size=8", "model.codec=research_code.py:Autoencoder"]
    page.run_section("DiT and SiT checkpoints", [*EVALUATION, *substitutes, "sample.w=[1,2]"])
    assert read_results("reports/dit").accuracy.min() > 0.7


def check_pipelines(page):
    write_pipelines_and_images()
    scoring = ["score.features=raw", "score.alignment=false", "score.confirm=false", "score.judge_steps=20"]
    page.run_section("A diffusers pipeline", [*scoring, "sample.count=6", "sample.options.num_inference_steps=2"])
    assert read_results("reports/text").fid.count() == 8
    assert read_results("reports/classes").fid.count() == 4
    assert Path("bicycles.png").is_file()


def check_unconditional_unet(page, cli):
    """The U-Net is untrained, so any accuracy above chance is due to the guiding classifier."""
    pipelines.build_pixel_unet(num_class_embeds=None).save_pretrained("ddpm")
    diffusers.DDPMScheduler(prediction_type="v_prediction").save_pretrained("ddpm")
    model = ["data.source=digits", "model.pretrained=ddpm", "train.steps=300"]
    sampling = ["sample.count=50", "sample.w=[0,8]", "score.confirm=false"]
    page.run_section("A diffusers U-Net", [SHORT_EVALUATOR_TRAINING, *model, *sampling])

    unguided_accuracy, guided_accuracy = read_results("reports/guided").accuracy
    assert unguided_accuracy < 0.25 < guided_accuracy
    cli("sample", "reports/guided", "--count", "1", "--out", "guided.png")
    assert Path("guided.png").is_file()


@pytest.mark.slow
def test_existing_model_guide_evaluates_every_kind_of_model(cli):
    with PageRunner("docs/guides/existing-model.md", EVALUATION) as page:
        check_cfg_core_checkpoints(page)
        check_pytorch_checkpoint(page)
        check_dit_checkpoint(page)
        check_pipelines(page)
        check_unconditional_unet(page, cli)

        page.run_section("Your own sampler")
        assert read_verdict("reports/sampler")["best"]["options.noise"] == 0
        assert np.load("sevens.npz")["arr_1"].tolist() == [7] * 100

        page.run_section("Finished samples", [SHORT_EVALUATOR_TRAINING])
        assert read_verdict("reports/finished")["best"]["model"] == "clean"
        assert not read_verdict("reports/finished")["confirmed"]

        page.run_section("Reference statistics", [SHORT_EVALUATOR_TRAINING])
        results = read_results("reports/reference").set_index("w")
        assert results.recall.count() == 4
        assert results.fid[2] == pytest.approx(compute_pixel_fid("runs/clean/cfg2.npz", "reference.npz"), rel=1e-3)
