"""`cfg-core score` reads data and evaluates samples as a study does."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from cfg_core.evaluation.evaluators.loaded import ConditionEvaluator
from cfg_core.execution.tasks.baseline import ValidateEvaluator
from tests.data.samples import (
    build_noise_images,
    load_fashion_mnist,
    save_image,
    write_class_directories,
    write_hub_parquet,
    write_metadata_directory,
    write_npz,
)
from tests.support import build_test_plan, run_tasks

IMAGES, LABELS = build_noise_images(60)
IMAGES[0, 0, :2] = 0, 255  # The images span the whole range, so that it can be detected after rescaling.
RAW_FEATURES = "score.features=raw"
ZERO_FID = pytest.approx(0, abs=1e-4)


def run_score_command(cli, *arguments):
    """Run the command in one feature space, and return its scores without the notes."""
    (scores,) = json.loads(cli("score", *arguments, "--json")).values()
    return {name: value for name, value in scores.items() if not name.endswith("_notes")}


@pytest.mark.parametrize("flips", [pytest.param(False, marks=pytest.mark.slow), True])
def test_evaluator_matches_study_for_any_thread_count(cli, monkeypatch, flips):
    images, labels = load_fashion_mnist(800)
    real = write_npz(images[:400], labels[:400], "real.npz")
    fake = write_npz(images[400:], labels[400:], "fake.npz")
    overrides = ["score.judge_steps=40", "data.size=14", f"data.flips={flips}"]
    plan = build_test_plan(f"data.source={real}", *overrides)
    run_tasks(plan, [ValidateEvaluator(plan.evaluation_spec)])
    baseline = plan.store.read_record(plan.evaluation_spec.baseline_file)

    weights_digests = []
    original_method = ConditionEvaluator.measure_held_out

    def record_weights_digest(evaluator):
        record = original_method(evaluator)
        weights_digests.append(record["judge"])
        return record

    monkeypatch.setattr(ConditionEvaluator, "measure_held_out", record_weights_digest)
    single_thread_scores = run_score_command(cli, real, fake, *overrides)
    torch.set_num_threads(2)
    try:
        two_thread_scores = run_score_command(cli, real, fake, *overrides)
    finally:
        torch.set_num_threads(1)
    assert weights_digests == [baseline["judge"]] * 2
    assert single_thread_scores["judge_accuracy"] == baseline["accuracy"]
    assert two_thread_scores == pytest.approx(single_thread_scores, rel=1e-5)


def test_reference_is_training_split_of_any_source(cli):
    for split, rows in (("Training", slice(40)), ("Testing", slice(40, 60))):
        write_class_directories(IMAGES[rows], LABELS[rows], f"directories/{split}")
        write_hub_parquet(IMAGES[rows], LABELS[rows], split=split)
    write_metadata_directory(IMAGES, {"label": LABELS, "split": ["train"] * 40 + ["test"] * 20})
    np.savez("keras.npz", x_train=IMAGES[:40], y_train=LABELS[:40], x_test=IMAGES[40:], y_test=LABELS[40:])
    np.save("fake.npy", IMAGES[:40])
    for real in ("directories", "parquet", "listed", "keras.npz"):
        scores = run_score_command(cli, real, "fake.npy", RAW_FEATURES)
        assert (scores["real"], scores["fid"]) == (40, ZERO_FID)
    assert "Testing" in cli("score", "directories", "fake.npy", RAW_FEATURES)


def test_builtin_dataset_is_accepted_by_name(cli):
    np.save("fake.npy", IMAGES)
    assert run_score_command(cli, "digits", "fake.npy", RAW_FEATURES)["real"] == 1797


def test_skipped_files_of_both_sets_are_listed(cli):
    for name in ("real", "fake"):
        Path(write_class_directories(IMAGES, LABELS, name), f"0/broken {name}.png").write_text("no picture")
    Path("fake/log.txt").touch()
    assert "0/broken real.png" in cli("score", "real", "fake", RAW_FEATURES, status=2)
    output = cli("score", "real", "fake", RAW_FEATURES, "data.skip_bad=true")
    assert all(name in output for name in ("0/broken real.png", "0/broken fake.png", "log.txt"))
    scores = json.loads(cli("score", "real", "fake", RAW_FEATURES, "data.skip_bad=true", "--json"))["raw"]
    (real_note,) = scores["real_notes"]
    assert "0/broken real.png" in real_note


@pytest.mark.parametrize("directory", ["fake", "fake/images", "fake/test"])
def test_samples_need_no_labels_and_keep_their_size(cli, directory):
    images = build_noise_images(10, 70)[0][..., :8]
    write_class_directories(images, [""] * 10, directory)
    np.save("real.npy", images)
    scores = run_score_command(cli, "real.npy", "fake", RAW_FEATURES)
    assert (scores["count"], scores["fid"]) == (10, ZERO_FID)
    np.save("small.npy", IMAGES)
    assert "(1, 70, 8)" in cli("score", "small.npy", "fake", status=2)


def test_masks_are_not_scored_with_their_images(cli):
    write_class_directories(IMAGES, np.array(["images", "annotations"])[LABELS], "pets")
    assert "pets/annotations" in cli("score", "pets", "pets", RAW_FEATURES, status=2)


def test_labels_are_read_from_nested_directories_and_adm_arrays(cli):
    images = (IMAGES // 4 + 150 * LABELS[:, None, None]).astype(np.uint8)
    write_class_directories(images, [f"{label}/images" for label in LABELS], "nested")
    np.savez("adm.npz", images, LABELS)
    for fake in ("nested", "adm.npz"):
        assert run_score_command(cli, "nested", fake, "score.judge_steps=30")["accuracy"] == 1


def test_single_outlier_pixel_changes_neither_range_nor_fid(cli):
    fake = IMAGES / 255
    fake[0, 0, 0] = -0.25
    np.save("real.npy", IMAGES / 127.5 - 1)
    np.save("fake.npy", fake)
    assert run_score_command(cli, "real.npy", "fake.npy", RAW_FEATURES)["fid"] == ZERO_FID
    assert re.search("(?s)-1 as black.*0 as black.*from -0.25 to 1", cli("score", "real.npy", "fake.npy", RAW_FEATURES))


@pytest.mark.parametrize("samples", [IMAGES, IMAGES / 255, IMAGES / 255 * 4095])
def test_explicit_range_applies_to_set_without_detectable_range(cli, samples):
    write_class_directories((IMAGES / 255 * 4095).round().astype(np.uint16), LABELS, "real")
    np.save("fake.npy", samples)
    assert "data.range=" in cli("score", "real", "fake.npy", RAW_FEATURES, status=2)
    assert run_score_command(cli, "real", "fake.npy", RAW_FEATURES, "data.range=[0,4095]")["fid"] == ZERO_FID


def test_explicit_range_applies_to_both_sets_if_neither_needs_it(cli):
    np.save("set.npy", IMAGES / 255)
    assert cli("score", "set.npy", "set.npy", RAW_FEATURES, "data.range=[-1,1]").count("-1 as black") == 2


def test_explicit_range_of_standardised_samples_does_not_affect_real_set(cli):
    np.save("real.npy", IMAGES / 127.5 - 1)
    np.save("fake.npy", IMAGES / 85 - 1)
    assert run_score_command(cli, "real.npy", "fake.npy", RAW_FEATURES, "data.range=[-1,2]")["fid"] == ZERO_FID


def test_explicit_range_applies_to_set_within_it(cli):
    bright_images = IMAGES // 2 + 128
    np.save("real.npy", bright_images)
    np.save("fake.npy", bright_images / 127.5 - 1)
    assert run_score_command(cli, "real.npy", "fake.npy", RAW_FEATURES, "data.range=[-1,1]")["fid"] == ZERO_FID


def test_sample_array_next_to_labels_may_have_any_name(cli):
    np.savez("fake.npz", generated=IMAGES, labels=LABELS)
    assert run_score_command(cli, write_npz(IMAGES, LABELS), "fake.npz", RAW_FEATURES)["fid"] == ZERO_FID


def test_splits_in_names_of_unlabelled_files_are_not_pooled(cli):
    for index, image in enumerate(IMAGES):
        save_image(image, f"real/{'train' if index < 40 else 'test'}_{index}.png")
    np.save("fake.npy", IMAGES)
    assert run_score_command(cli, "real", "fake.npy", RAW_FEATURES)["real"] == 40
