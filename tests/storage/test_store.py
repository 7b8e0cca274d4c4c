"""Atomic writes, format versions and the redaction of credentials."""

import errno
import os
import shutil
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cfg_core
from cfg_core.data.dataset import build_balanced_labels
from cfg_core.errors import InputError
from cfg_core.execution.tasks.train_model import TrainModel
from cfg_core.storage.store import Store
from cfg_core.study.strategy_loop import replay_plan
from cfg_core.utils.paths import redact_credentials
from tests.support import REFERENCE_DIRECTORY, build_test_plan, read_results, read_verdict

FORMAT_1_STUDY = REFERENCE_DIRECTORY / "format-1"


@given(fraction=st.floats(0, 1, exclude_max=True))
def test_truncated_file_is_treated_as_missing(tmp_path_factory, fraction):
    store = Store(str(tmp_path_factory.mktemp("store")))
    store.write_tensors("file", {"note": "x" * 20_000}, {"values": torch.arange(5000.0)})
    assert len(store.read_record("file")["note"]) == 20_000

    content = store.read("file")
    store.write("file", content[: int(fraction * len(content))])

    assert store.read_record("file") is None


def test_failed_write_preserves_previous_content(monkeypatch):
    store = Store("out")
    store.write("file", "old")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.EIO, "injected fault")))

    with pytest.raises(OSError, match="injected fault"):
        store.write("file", "new")

    assert store.get_file_sizes("") == {"file": 3}
    assert store.read("file") == b"old"


def test_later_format_raises_input_error():
    store = Store("out")
    store.write_tensors("file", {"format": 99}, {})

    with pytest.raises(InputError, match="format 99"):
        store.read_record("file")


@pytest.mark.parametrize(
    "text",
    [
        "s3://AKIA:hun/ter2@bucket/x?endpoint_override=host:9000",
        "failed: postgresql://me:p@ss-ter2@host/db, again",
        "https://ter2@host/x",
        "postgresql://me:hun'ter2@host/db?passwd=hunter2",
        "http://host:5000/team@x",
        "s3://bucket/x?region=eu&secret_key=hunter2&scheme=http",
    ],
)
def test_credentials_are_redacted(text):
    redacted_text = redact_credentials(text)

    assert "ter2" not in redacted_text
    assert "host" in redacted_text or "bucket/x" in redacted_text


def test_format_1_study_supports_report_and_sample_without_training(cli):
    shutil.copytree(FORMAT_1_STUDY, "old")
    expected_table = read_results(FORMAT_1_STUDY)
    assert not any(isinstance(task, TrainModel) for task in replay_plan(build_test_plan("old")))

    cli("report", "old")

    pd.testing.assert_frame_equal(read_results("old")[expected_table.columns], expected_table)
    assert read_verdict("old")["best"]["fid"] == pytest.approx(read_verdict(FORMAT_1_STUDY)["best"]["fid"])
    cli("sample", "old", "--out", "winner.png")


def test_format_1_checkpoint_reproduces_stored_preview():
    row = read_results(FORMAT_1_STUDY).iloc[-1]
    expected = Store(str(FORMAT_1_STUDY)).read_tensors(row.cell)["preview"]
    model = cfg_core.load(FORMAT_1_STUDY / row.checkpoint)
    labels = build_balanced_labels(model.data.counts, len(expected))

    samples = cfg_core.sample(model, labels, row.w, seed=int(row.seed), solver=row.solver, steps=int(row.steps))

    assert (model.data.decode(samples).int() - expected.int()).abs().max() <= 1
