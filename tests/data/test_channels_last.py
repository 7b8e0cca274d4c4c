"""Tests of series that are stored as (N, T, D), which `data.channels_last` reads."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from tests.data.samples import load_source
from tests.support import TINY_SETTINGS

OFFSETS = np.array([0, 100, -50], np.float32)
LABELS = np.arange(200) % 2
SERIES = (np.random.default_rng(0).normal(size=(200, 8, 3)) + 3 * LABELS[:, None, None] + OFFSETS).astype(np.float32)


def test_channels_last_series_are_stored_with_channels_first():
    np.savez("last.npz", x=SERIES, y=LABELS)
    np.savez("first.npz", x=SERIES.transpose(0, 2, 1), y=LABELS)
    last = load_source("last.npz", kind="values", channels_last=True)
    first = load_source("first.npz", kind="values")

    assert torch.equal(last.train[:], first.train[:])
    assert last.info.centre == first.info.centre
    assert last.info.key != first.info.key
    assert (last.info.to_source_layout(last.train[:1]).numpy() == SERIES).all((1, 2)).any()


@pytest.mark.slow
def test_samples_and_metric_inputs_have_the_source_layout(cli):
    np.savez("series.npz", x=SERIES, y=LABELS)
    Path("metric.py").write_text("def second_channel(samples):\n    return samples[:, :, 1].mean(1)\n")
    data = ["data.source=series.npz", "data.kind=values", "data.channels_last=true"]
    cli("sweep", *TINY_SETTINGS, *data, "score.metrics=metric.py:second_channel", "out=out")
    cli("sample", "out", "--out", "samples.npz")
    results = cfg_core.open("out")
    results.export("exported")

    exported = torch.export.load("exported/model.pt2").module()
    exported_samples = exported(torch.randn(4, 3, 8), torch.tensor([0, 1, 0, 1]), torch.full((4,), 1.5))
    for samples in (np.load("samples.npz")["x"], results.sample([0, 1]).numpy(), exported_samples.numpy()):
        assert samples.shape[1:] == (8, 3)
        assert samples.mean((0, 1)) == pytest.approx(OFFSETS, abs=10)
    assert results.table.second_channel.to_numpy() == pytest.approx(100, abs=10)
