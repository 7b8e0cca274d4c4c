"""Tests that results record their dtype, and that `train.bf16=false` never reuses a result computed in bfloat16."""

import json
from pathlib import Path

import pandas as pd
import pytest

from cfg_core.storage.store import Store
from cfg_core.training.precision import combine_dtype_names
from cfg_core.training.trainer import Trainer, find_latest_snapshot
from cfg_core.training.worker import Worker
from tests.support import TINY_SETTINGS, build_test_plan, get_first_training_spec, read_results

OVERRIDES = [*TINY_SETTINGS, "sweep.seeds=1", "sample.w=[1,2]", "score.judge_steps=60", "score.confirm=false"]


def read_dtypes(output_directory):
    """Return the set of dtype names in models.csv, and the set in results.csv."""
    model_dtypes = set(pd.read_csv(Path(output_directory, "models.csv"))["dtype"])
    return model_dtypes, set(read_results(output_directory)["dtype"])


def get_modification_times(directory):
    return {path.name: path.stat().st_mtime_ns for path in Path(directory).rglob("*.safetensors")}


@pytest.mark.slow
def test_disabling_bf16_recomputes_in_float32_and_keeps_both_results(cli, set_bf16_support):
    set_bf16_support(True)
    cli("sweep", *OVERRIDES, "out=out")
    assert read_dtypes("out") == ({"bfloat16"}, {"bfloat16"})
    bf16_scores = read_results("out").fid.tolist()

    cli("sweep", *OVERRIDES, "train.bf16=false", "out=out")
    cli("sweep", *OVERRIDES, "train.bf16=false", "out=float32_only")
    assert read_dtypes("out") == ({"float32"}, {"float32"})
    assert read_results("out").fid.tolist() == read_results("float32_only").fid.tolist() != bf16_scores

    modification_times = get_modification_times("out")
    cli("sweep", "out")
    cli("sweep", "out", "train.bf16=true")
    assert get_modification_times("out") == modification_times
    assert read_results("out").fid.tolist() == bf16_scores


@pytest.mark.slow
def test_toggling_bf16_without_hardware_support_recomputes_nothing(cli, set_bf16_support):
    set_bf16_support(False)
    cli("sweep", *OVERRIDES, "out=out")
    modification_times = get_modification_times("out")

    cli("sweep", "out", "train.bf16=false")

    assert get_modification_times("out") == modification_times
    assert read_dtypes("out") == ({"float32"}, {"float32"})


@pytest.mark.slow
def test_disabling_bf16_resamples_float32_model_without_retraining(cli, set_bf16_support):
    set_bf16_support(True)
    cli("train", *OVERRIDES, "train.bf16=false", "out=out")
    cli("sweep", *OVERRIDES, "sample.keep=true", "out=out")
    assert read_dtypes("out") == ({"float32"}, {"bfloat16"})
    checkpoint_times = get_modification_times("out/checkpoints")
    bf16_scores = read_results("out").fid.tolist()

    cli("sweep", "out", "train.bf16=false")

    assert get_modification_times("out/checkpoints") == checkpoint_times
    assert read_dtypes("out") == ({"float32"}, {"float32"})
    assert read_results("out").fid.tolist() != bf16_scores


@pytest.mark.parametrize(
    ("arguments", "expects_warning"),
    [pytest.param(["sweep", "out"], False, marks=pytest.mark.slow), (["evaluate", "out", "train.bf16=false"], True)],
)
def test_bf16_model_is_evaluated_on_other_hardware_without_retraining(
    cli, set_bf16_support, arguments, expects_warning
):
    set_bf16_support(True)
    cli("train", *OVERRIDES, "out=out")

    set_bf16_support(False)
    output = cli(*arguments)

    assert read_dtypes("out") == ({"bfloat16"}, {"float32"})
    assert ("train.bf16=true" in output) == expects_warning


def test_float32_training_does_not_resume_bf16_snapshot(set_bf16_support):
    set_bf16_support(True)
    plan = build_test_plan(*OVERRIDES)
    trainer = Trainer(get_first_training_spec(plan), plan.dataset, Worker(bf16=True))
    trainer.train_step()
    trainer.save_snapshot(plan.store)
    assert (
        find_latest_snapshot(plan.store, get_first_training_spec(build_test_plan(*OVERRIDES, "train.bf16=false")))
        is None
    )

    # With train.bf16=true, a float32 worker does resume the snapshot, and keeps recording bfloat16.
    resumed_trainer = Trainer(trainer.spec, plan.dataset, Worker())
    resumed_trainer.load_snapshot(
        plan.store, find_latest_snapshot(plan.store, get_first_training_spec(build_test_plan(*OVERRIDES)))
    )
    assert resumed_trainer.dtype == "bfloat16"


@pytest.mark.parametrize(("manifest_bf16", "is_retrained"), [(None, False), (False, False), (True, True)])
def test_missing_checkpoint_dtype_is_inferred_from_manifest(cli, set_bf16_support, manifest_bf16, is_retrained):
    set_bf16_support(False)
    cli("train", *OVERRIDES, "out=out")

    # Rewrite the output directory as a release that recorded no dtype stored it.
    store = Store("out")
    checkpoint_path = get_first_training_spec(build_test_plan("out")).file
    record = store.read_record(checkpoint_path)
    record_without_dtype = {key: record[key] for key in ("recipe", "losses", "seconds")}
    store.write_tensors(checkpoint_path, record_without_dtype, store.read_tensors(checkpoint_path))
    for path in [Path("out/manifest.json"), *Path("out").glob("pending/*")]:
        manifest = json.loads(path.read_text())
        del manifest["study"]["train"]["bf16"]
        if manifest_bf16 is not None:
            manifest["study"]["train"]["bf16"] = manifest_bf16
        path.write_text(json.dumps(manifest))

    modification_times = get_modification_times("out")
    cli("train", *OVERRIDES, "out=out")  # This replaces the manifest, so the inferred dtype must outlive it.
    assert get_modification_times("out") == modification_times
    assert (get_first_training_spec(build_test_plan("out", "train.bf16=false")).file != checkpoint_path) == is_retrained


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["float16", "float16"], "float16"), (["float32", "bfloat16", None], "bfloat16"), (["float32", None], None)],
)
def test_combined_dtype_is_lowest_precision_or_unknown(names, expected):
    assert combine_dtype_names(names) == expected
