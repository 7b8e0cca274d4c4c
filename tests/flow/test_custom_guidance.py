"""Tests of custom guidance functions, and of sampling from a plain callable."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cfg_core
from tests.support import TINY_SETTINGS, build_reference_mixture, get_stored_mtimes, read_results, sample_normal

RULES_SOURCE = """
def custom_cfg(conditional, unconditional, w):
    return unconditional + w * (conditional - unconditional)

def offset_cfg(conditional, unconditional, w, offset=1):
    return unconditional + (w + offset) * (conditional - unconditional)

def use_unknown_argument(cond, uncond, w):
    return cond

def return_wrong_shape(conditional):
    return conditional.flatten()

def return_nan(conditional, w):
    return conditional.log()

def raise_error(conditional):
    return conditional.missing
"""
LABELS = [0, 1, 0, 1]
STEP_COUNT = 8


def apply_cfg(conditional, unconditional, w):
    return unconditional + w * (conditional - unconditional)


def draw_samples(model, w, **options):
    return cfg_core.sample(
        model,
        LABELS,
        w,
        noise=sample_normal(len(LABELS), *build_reference_mixture().shape),
        steps=STEP_COUNT,
        **options,
    )


@pytest.mark.parametrize("schedule", ["linear", "cosine", "polynomial"])
@pytest.mark.parametrize("options", [{}, {"interval": [0.5, 3]}, {"rescale": 0.7}, {"weight": "rising"}])
@pytest.mark.parametrize("w", [0, 1, 2.5])
def test_custom_cfg_matches_builtin_cfg_with_shared_options(schedule, options, w):
    actual = draw_samples(build_reference_mixture(schedule), w, guidance={"name": apply_cfg} | options)
    expected = draw_samples(build_reference_mixture(schedule), w, guidance={"name": "cfg"} | options)
    assert torch.allclose(actual, expected, atol=1e-9)


def test_custom_function_is_called_at_weight_one_with_options():
    def apply_offset_cfg(conditional, unconditional, w, offset):
        return apply_cfg(conditional, unconditional, w + offset)

    actual = draw_samples(build_reference_mixture(), 1, guidance={"name": apply_offset_cfg, "offset": 2})
    assert torch.allclose(actual, draw_samples(build_reference_mixture(), 3))


def test_custom_function_receives_linear_path_inputs_for_cosine_model():
    linear_model = build_reference_mixture("linear")
    times = []

    def assert_linear_inputs(conditional, x, t):
        times.append(t)
        expected = linear_model.velocity(x, x.new_full([len(x)], t), torch.tensor(LABELS))
        assert torch.allclose(conditional, expected, atol=1e-8)
        return conditional

    draw_samples(build_reference_mixture("cosine"), 1, guidance=assert_linear_inputs)
    assert len(times) == 2 * STEP_COUNT  # The midpoint solver evaluates the field twice per step.


@pytest.mark.parametrize("null_label", [-1, 7])
def test_plain_callable_matches_equivalent_flow(null_label):
    flow = build_reference_mixture("cosine")

    def compute_velocity(x, t, y):
        return flow.velocity(x, t, y.masked_fill(y == null_label, flow.null_label))

    actual = draw_samples(compute_velocity, 2, null_label=null_label, schedule="cosine")
    assert torch.equal(actual, draw_samples(flow, 2))
    assert cfg_core.sample(compute_velocity, LABELS, shape=flow.shape, schedule="cosine").shape == (4, *flow.shape)


def test_plain_callable_requires_shape_and_null_label():
    with pytest.raises(cfg_core.InputError, match="null_label=None"):
        draw_samples(build_reference_mixture().velocity, 2)
    with pytest.raises(cfg_core.InputError, match=r"shape=.*noise="):
        cfg_core.sample(build_reference_mixture().velocity, LABELS)


@pytest.mark.slow
def test_study_scores_custom_cfg_like_builtin_and_resamples_after_edit(cli):
    Path("rules.py").write_text(RULES_SOURCE)
    overrides = ["sample.guidance=[cfg,rules.py:custom_cfg]", "sweep.schedule=cosine", "score.confirm=false"]
    cli("sweep", *TINY_SETTINGS, "out=out", *overrides)
    table = read_results("out").set_index(["guidance", "seed", "w"])
    assert table.fid["custom_cfg"].tolist() == pytest.approx(table.fid["cfg"].tolist(), rel=1e-3)
    assert table.accuracy["custom_cfg"].tolist() == table.accuracy["cfg"].tolist()

    modification_times = get_stored_mtimes("out", "cells")
    cli("sweep", "out")
    assert get_stored_mtimes("out", "cells") == modification_times

    Path("rules.py").write_text(RULES_SOURCE.replace("+ w *", "+ 2 * w *"))
    cli("sweep", "out")
    table = read_results("out").set_index(["guidance", "w", "seed"]).sort_index()
    assert table.fid["custom_cfg"][1].tolist() == pytest.approx(table.fid["cfg"][2].tolist(), rel=1e-3)


def test_sample_command_runs_stored_custom_function_only_if_trusted(cli, monkeypatch, tmp_path):
    Path("rules.py").write_text(RULES_SOURCE)
    guidance = "sample.guidance={name: rules.py:offset_cfg, offset: 2}"
    cli("sweep", *TINY_SETTINGS, "out=out", guidance, "sweep.seeds=1", "score.confirm=false")
    assert set(read_results("out").guidance) == {"offset_cfg(offset=2)"}
    cli("sample", "out", "--w", 3, "--guidance", "cfg", "--out", "builtin.npz")

    # Simulate another machine, which has neither the source file nor the cache.
    Path("rules.py").unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)
    monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "empty cache"))

    assert "--trust-code" in cli("sample", "out", status=2)
    cli("sample", "out", "--w", 1, "--out", "custom.npz", "--trust-code")
    assert np.abs(np.load("custom.npz")["x"].astype(int) - np.load("builtin.npz")["x"]).max() <= 1


@pytest.mark.parametrize(
    ("guidance", "pattern"),
    [
        ("rules.py:use_unknown_argument", r"\bcond\b.*conditional, unconditional"),
        ("rules.py:return_wrong_shape", r"return_wrong_shape.*\(320,\).*\(5, 1, 8, 8\)"),
        ("rules.py:return_nan", "return_nan.*NaN"),
        ("rules.py:raise_error", r"rules\.py, line 18"),
        ("rules.py:absent", "'absent'"),
        ("{name: rules.py:offset_cfg, ofset: 2}", r"offset_cfg.*\bofset\b"),
        ("{name: rules.py:offset_cfg, w: 2}", r"\bw=2\b"),
    ],
)
def test_invalid_custom_function_is_rejected_before_training(cli, guidance, pattern):
    Path("rules.py").write_text(RULES_SOURCE)
    output = cli("sweep", *TINY_SETTINGS, "out=out", f"sample.guidance={guidance}", status=2)
    assert "sample.guidance" in output
    assert re.search(pattern, output, re.DOTALL)
    assert not Path("out").exists()
