"""User code and joint searches on Ray workers."""

from pathlib import Path

import pytest

from tests.execution.backends.processes import SWEEP_COMMAND, assert_same_study, run_command
from tests.support import TINY_SETTINGS, read_results

USER_CODE = """
import torch

def custom_cfg(conditional, unconditional, w):
    return unconditional + w * (conditional - unconditional)

def brightness(samples):
    return samples.float().mean((1, 2, 3))

class FlatCodec:
    encode = staticmethod(lambda x: x.flatten(1))
    decode = staticmethod(lambda latents: latents.reshape(-1, 1, 8, 8))
"""


@pytest.mark.slow
def test_custom_guidance_metric_codec_and_joint_search_match_across_backends(cli):
    Path("code").mkdir()
    Path("code/custom.py").write_text(USER_CODE)
    overrides = [
        *TINY_SETTINGS,
        "score.metrics=code/custom.py:brightness",
        "model.codec=code/custom.py:FlatCodec",
        "sample.ema=0.05",
        "sample.guidance=[cfg, code/custom.py:custom_cfg, {name: cfg, rescale: {search: [0, 1]}}]",
        "sample.count=256",
        "sweep.seeds=1",
        "train.cpus=1",
        "train.bf16=false",
    ]

    run_command([*SWEEP_COMMAND, *overrides, "out=ray"])
    cli("sweep", *overrides, "out=local")

    assert_same_study("ray", "local")
    assert Path("ray/search.csv").read_text() == Path("local/search.csv").read_text()
    scores = read_results("ray").set_index(["guidance", "w"])[["fid", "accuracy", "brightness"]]
    assert scores.loc["custom_cfg"].to_numpy() == pytest.approx(scores.loc["cfg"].to_numpy(), rel=1e-3)
