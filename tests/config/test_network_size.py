"""Tests of the size limits that reject a network before it is allocated."""

from pathlib import Path

import pytest

from cfg_core.errors import InputError
from tests.support import build_test_plan, get_first_training_spec

NETWORK_SOURCE = """
import functools, torch

get_scale = functools.cache(lambda: torch.ones(1))

class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = get_scale()
        sizes = [(8, width), (width, width), (width, 8)]
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))

    def forward(self, x, t, y):
        return self.layers(x) * self.scale
"""


@pytest.mark.parametrize("command", ["plan", "sweep"])
@pytest.mark.parametrize(
    ("overrides", "expected_size", "expected_limit"),
    [
        (["model.width=100000"], "model.width=100000", "2,000,000,000"),
        (["model.net=unet", "model.width=100000"], "model.width=100000", "2,000,000,000"),
        (["model.width=1000000000000"], "model.width=1000000000000", "1,000,000"),
        (["model.depth=1000000"], "model.depth=1000000", "2,000"),
        (["sweep.model.width=[32,100000]"], "sweep.model.width=100000", "2,000,000,000"),
    ],
)
def test_oversized_network_is_rejected(cli, command, overrides, expected_size, expected_limit):
    output = cli(command, *overrides, "out=out", status=2)
    assert expected_size in output
    assert expected_limit in output
    assert not Path("out").exists()


def test_counting_custom_network_leaves_no_meta_tensors():
    Path("net.py").write_text(NETWORK_SOURCE)
    weight_count = 100_000**2 + 18 * 100_000 + 8
    with pytest.raises(InputError, match=f"{weight_count:,}"):
        build_test_plan("model.net=net.py:Net", "model.width=100000")
    assert (
        not get_first_training_spec(build_test_plan("model.net=net.py:Net", "model.width=600"))
        .build_network()
        .net.scale.is_meta
    )
