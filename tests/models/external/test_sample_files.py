"""Tests of evaluating sample files and reference statistics that were created outside cfg-core."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cfg_core
from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.reporting.report.gallery import build_gallery
from cfg_core.storage.store import Store
from tests.models.external.factories import compute_raw_statistics, load_real_digits, sample_digits
from tests.support import get_stored_mtimes, open_report_in_browser, read_results, read_verdict

WEIGHTS = (1, 1.5, 2, 3.0)
# The samples are perturbed real digits, so they count as copies.
BASE_STUDY = ["data.source=digits", "score.judge_steps=150", "score.allow_copying=true", "out=out"]
STUDY = [*BASE_STUDY, "score.min_accuracy=0.5"]


def to_adm_layout(images):
    """Convert greyscale images (N, H, W) to the layout of ADM's sample files, (N, H, W, 3)."""
    return images[..., None].repeat(3, -1)


def save_samples(pattern="runs/cfg{w}.npz", has_labels=True, **sampler_options):
    """Write an .npz file or a directory of images for each of `WEIGHTS`, and return the `model.samples` override."""
    for w in WEIGHTS:
        path = Path(pattern.format(w=w))
        path.parent.mkdir(parents=True, exist_ok=True)
        images, labels = sample_digits(w, **sampler_options)
        if path.suffix:
            arrays = [to_adm_layout(images), labels] if has_labels else [to_adm_layout(images)]
            np.savez(path, *arrays)
            continue

        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            directory = path / str(label) if has_labels else path
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / f"{index}.png")
    return f"model.samples={pattern}"


@pytest.mark.slow
def test_npz_files_and_image_directories_give_equal_scores(cli):
    output = cli("evaluate", save_samples(), *STUDY)
    assert "Use the model with w=2:" in output
    assert "Sample:" not in output  # There is no model to sample from.
    assert read_results("out")["count"].tolist() == [300] * 4
    assert "no model" in cli("sample", "out", status=2)

    cli("evaluate", save_samples("directories/w={w}/images"), *STUDY, "out=from_images")
    columns = ["w", "count", "fid", "accuracy", "precision", "recall"]
    expected = read_results("out")[columns].to_numpy()
    assert expected == pytest.approx(read_results("from_images")[columns].to_numpy(), rel=1e-4)


def test_preview_tiles_have_classes_of_real_preview(cli):
    labels = np.repeat(np.arange(10), [12, *[4] * 9])  # These proportions differ from those of the data.
    np.savez("cfg2.npz", np.tile(20 * labels[:, None, None], (1, 8, 8)).astype(np.uint8), labels)
    cli("evaluate", "model.samples=cfg{w}.npz", *STUDY)

    analysis = Analysis.from_studies([StudyResults.from_store(Store("out"))])
    gallery = build_gallery(analysis, analysis.verdict)
    picture = Image.open(io.BytesIO(base64.b64decode(gallery.recommended_frame["picture"].partition(",")[2])))
    tile_labels = np.asarray(picture)[::9, ::9].ravel() // 20
    assert len(tile_labels) == 30
    assert list(map(str, tile_labels)) == gallery.tile_classes


def test_only_changed_file_is_scored_again(cli):
    cli("evaluate", save_samples(count=60), *STUDY)
    initial_mtimes = get_stored_mtimes("out", "cells")

    np.savez("runs/cfg2.npz", *sample_digits(2, count=60, seed=1))
    cli("evaluate", "out")
    assert len(get_stored_mtimes("out", "cells").items() - initial_mtimes.items()) == 1


@pytest.mark.slow
def test_model_and_seed_fields_define_variants_and_seeds(tracked_cli):
    for model, grain in (("good", 0), ("bad", 90)):
        for seed in range(3):
            save_samples(f"runs/{model}/{seed}-cfg{{w}}.npz", seed=seed, grain=grain)
    tracked_cli("evaluate", "model.samples=runs/{model}/{seed}-cfg{w}.npz", *STUDY, "name=files")

    verdict = read_verdict("out")
    assert verdict["best"]["model"] == "good"
    assert verdict["seeds"] == 3
    assert verdict["others"][0]["outcome"] == "behind"


@pytest.mark.slow
def test_subset_of_file_sorted_by_class_is_stratified(cli):
    for w in WEIGHTS:
        images, labels = sample_digits(w)
        order = labels.argsort()
        np.savez(f"cfg{w}.npz", images[order], labels[order])
    cli("evaluate", "model.samples=cfg{w}.npz", *STUDY, "sample.count=100")

    class_accuracies = pd.read_csv("out/classes.csv").filter(like="accuracy: ")
    assert class_accuracies.mean(axis=1, skipna=False).tolist() == pytest.approx(read_results("out").accuracy.tolist())


@pytest.mark.slow
def test_label_convention_and_value_range_are_resolved_per_file(cli):
    images, labels = load_real_digits()
    np.savez("one-based.npz", images, labels + 1)
    # One file has the classes' indices, and the other their names. Only these two files need `data.range`.
    for w, first_label in ((2, 0), (3, 1)):
        images, labels = sample_digits(w)
        np.savez(f"cfg{w}.npz", images * 4.0 - 300, labels + first_label)
    Path("cfg1_5.npz").touch()

    output = cli("evaluate", "model.samples=cfg{w}.npz", *STUDY, "data.source=one-based.npz", "data.range=[-300,720]")
    assert read_results("out").accuracy.min() > 0.9
    assert re.search(r"ignored.*cfg1_5\.npz", output)


@pytest.mark.slow
def test_unlabelled_samples_have_no_accuracy_constraint(cli):
    output = cli("evaluate", save_samples(has_labels=False), *BASE_STUDY)
    assert re.search("without labels.*accuracy", output)
    assert read_verdict("out")["best"]["w"] == 2
    assert read_verdict("out")["min_accuracy"] is None


def to_raw_features(images):
    return to_adm_layout(images).transpose(0, 3, 1, 2).reshape(len(images), -1) / 255


@pytest.mark.slow
@pytest.mark.parametrize("has_images", [True, False])
def test_reference_file_supplies_statistics(cli, has_images):
    real_images, _ = load_real_digits()
    real_features = to_raw_features(real_images)
    fake_features = to_raw_features(sample_digits(2)[0])
    statistics = compute_raw_statistics(to_adm_layout(real_images).transpose(0, 3, 1, 2))
    image_arrays = [to_adm_layout(real_images)[:400]] if has_images else []
    np.savez("reference.npz", *image_arrays, **statistics, mu_s=[0], sigma_s=[0])

    score_overrides = ["score.reference=reference.npz", "score.features=raw", "score.neighbours=3"]
    size_overrides = [] if has_images else ["data.size=8"]
    cli("evaluate", save_samples(), *score_overrides, *size_overrides, "out=out")
    row = read_results("out").set_index("w").loc[2]
    assert row.fid == pytest.approx(cfg_core.compare_features(real_features, fake_features)["fid"], rel=1e-4)
    assert ("precision" in row) == has_images

    scores = json.loads(cli("score", "reference.npz", "runs/cfg2.npz", *score_overrides, "--json"))["raw"]
    assert scores["fid"] == pytest.approx(row.fid, rel=1e-4)
    if has_images:
        expected = cfg_core.compare_features(real_features[:400], fake_features, k=3)
        assert scores["precision"] == pytest.approx(expected["precision"])
    else:
        assert scores.get("precision") is None

    with open_report_in_browser("out/report.html") as (page, problems):
        assert page.locator("#strip img").count() == (5 if has_images else 4)
        assert problems == []


@pytest.fixture
def invalid_files():
    """Write valid files for runs/cfg{w}.npz, and invalid sample and reference files beside that directory."""
    images, labels = sample_digits(1, 20)
    Path("runs").mkdir()
    for name in ("runs/cfg1", "twice1", "twice1.0", "same1", "same2"):
        np.savez(f"{name}.npz", images, labels)
    np.savez("shifted1.npz", images, labels + 5)
    np.savez("flat1.npz", images.reshape(20, -1), labels)
    np.savez("narrow.npz", mu=np.zeros(4), sigma=np.eye(4))
    np.savez("inconsistent.npz", mu=np.zeros(64), sigma=np.eye(4))


@pytest.mark.usefixtures("invalid_files")
@pytest.mark.parametrize(
    ("overrides", "expected_pattern"),
    [
        (["model.samples=runs/cfg.npz"], r"model\.samples: .*runs/cfg\.npz.*\{w\} field"),
        (["model.samples=absent/cfg{w}.npz"], r"model\.samples: .*absent/cfg\{w\}\.npz"),
        (["sample.count=21"], r"sample\.count: .*cfg1\.npz.* 20 .* 21 "),
        (["model.samples=shifted{w}.npz"], r"model\.samples: .*shifted1\.npz.*labels.*\b10\b"),
        (["model.samples=same{w}.npz"], r"model\.samples: .*same1\.npz.*same2\.npz.*identical"),
        (["model.samples=flat{w}.npz"], r"model\.samples: .*flat1\.npz.*\(64,\).*\(1, 8, 8\)"),
        (["model.samples=twice{w}.npz"], r"model\.samples: .*twice1\.0\.npz.*twice1\.npz.*w=1"),
        (["score.reference=narrow.npz", "score.features=raw"], r"score\.reference.*\b4\b.*raw.*\b64\b"),
        (["score.reference=narrow.npz", "score.features=classifier"], r"score\.reference.*judge"),
        (["score.reference=shifted1.npz", "score.features=raw"], r"score\.reference.*\bmu\b.*sigma"),
        (["score.reference=inconsistent.npz", "score.features=raw"], r"score\.reference.*\(64,\).*\(4, 4\)"),
    ],
)
def test_invalid_input_is_rejected_before_output_directory_is_created(cli, overrides, expected_pattern):
    output = cli("evaluate", "model.samples=runs/cfg{w}.npz", *STUDY, *overrides, status=2)
    assert re.search(expected_pattern, output, re.DOTALL)
    assert not Path("out").exists()


@pytest.mark.usefixtures("invalid_files")
def test_score_command_rejects_statistics_with_other_feature_count(cli):
    np.savez("rgb.npz", to_adm_layout(sample_digits(1, 20)[0]))
    output = cli("score", "narrow.npz", "rgb.npz", "score.features=raw", status=2)
    assert re.search(r"\b4\b.*raw.*\b192\b", output)


@pytest.mark.slow
def test_table_columns_are_matched_to_real_columns_by_name(cli):
    rng = np.random.default_rng(0)

    def build_table(std):
        labels = np.arange(300) % 2
        tail_lengths = 9 * labels + rng.normal(0, std, 300)
        return pd.DataFrame({"tail length": tail_lengths, "mass": rng.normal(50, 1, 300), "label": labels})

    build_table(1).to_csv("real.csv", index=False)
    for w in (1, 2):
        samples = build_table(1 / w)
        samples.to_csv(f"plain{w}.csv", index=False)
        reordered = samples.iloc[:, ::-1].rename(columns={"tail length": "Tail_Length"})
        reordered.assign(seconds=rng.random(300)).to_csv(f"reordered{w}.csv", index=False)

    plain_scores = json.loads(cli("score", "real.csv", "plain2.csv", "--json"))["standardised"]
    reordered_scores = json.loads(cli("score", "real.csv", "reordered2.csv", "--json"))["standardised"]
    assert "seconds" in str(reordered_scores.pop("fake_notes"))
    assert reordered_scores.items() <= plain_scores.items()

    command = ["evaluate", "data.source=real.csv", "score.judge_steps=150"]
    for name in ("plain", "reordered"):
        cli(*command, f"model.samples={name}{{w}}.csv", f"out={name}")
    assert read_results("reordered").fid.tolist() == read_results("plain").fid.tolist()

    samples.rename(columns={"mass": "weight"}).to_csv("reordered2.csv", index=False)
    assert re.search(r"\bmass\b", cli("score", "real.csv", "reordered2.csv", status=2))
    assert re.search(r"\bmass\b", cli(*command, "model.samples=reordered{w}.csv", "out=reordered", status=2))
