"""Tests of the snapshots of live modules and functions: their digests, and the copies that they restore."""

import copy
import gc
import importlib
import os
import random
import socket
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cfg_core.errors import InputError
from cfg_core.user_code.capture import capture_snapshot
from cfg_core.user_code.snapshot import find_snapshot

CPU = torch.device("cpu")
NOTEBOOK = """
import abc, dataclasses, enum, functools, threading, typing
import numpy as np, torch
from torch import nn

GAIN = 2.0
TABLE = np.arange(3.0)
NAMES = {"a", "b", "c", "d"}
loss = 0.5

class Mode(enum.Enum):
    FAST = 1
    EXACT = 2
    def get_factor(self):
        return self.value

class Size(typing.NamedTuple):
    width: int = 3

@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    offset: float = 0.25
    tags: list = dataclasses.field(default_factory=list)

class Negate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return -x

class Base(nn.Module, abc.ABC, typing.Generic[typing.TypeVar("T")]):
    @abc.abstractmethod
    def get_bias(self): ...

@functools.lru_cache
def count_down(n):
    return 0 if n == 0 else 1 + count_down(n - 1)

class Net(Base):
    loss = 1.0
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.ReLU())
        self.gate = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        self.layers.register_forward_hook(lambda module, inputs, output: output + 1)
        self.activation = torch.tanh
        self.options, self.mode, self.size, self.lock = Options(), Mode.EXACT, Size(), threading.Lock()
    @functools.cached_property
    def depth(self):
        return count_down(4)
    def get_bias(self):
        return self.options.offset + self.mode.get_factor() + self.size.width + self.depth + self.loss
    @torch.no_grad()
    def forward(self, x):
        with self.lock:
            return scale(self.activation(self.gate(self.layers(Negate.apply(x))))) + self.get_bias()

def scale(x):
    return GAIN * x + float(TABLE.sum()) + len(NAMES) + ("a" in {"a", "e", "f"})

def build_function(model, shift):
    def call(x, power=1):
        return (model(x) + shift) ** power
    return call

torch.manual_seed(0)
model = Net()
function = build_function(model, 0.125)
"""
INPUT = torch.linspace(-1, 1, 12).reshape(4, 3)


def run_notebook(source=NOTEBOOK, file_name="<cell>"):
    """Execute `source` as a notebook does, and return its globals."""
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng():
        exec(compile(source, file_name, "exec", dont_inherit=True), namespace)
    return namespace


def compute_digest(value):
    return capture_snapshot(value).digest


def restore_copy(value):
    return capture_snapshot(value).restore_callable(CPU, "copy")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("manual_seed(0)", "manual_seed(1)"),
        ("GAIN = 2.0", "GAIN = 2.5"),
        ("GAIN * x +", "GAIN * x -"),
        ("np.arange(3.0)", "np.arange(3.0) * 2"),
        ('"c", "d"', '"c", "e"'),
        ("model, 0.125", "model, 0.25"),
        ("power=1", "power=2"),
        ("torch.tanh", "torch.sigmoid"),
        ("nn.ReLU()", "nn.SiLU()"),
        ("nn.BatchNorm1d(3)", "nn.BatchNorm1d(3, eps=0.1)"),
        ("output + 1", "output + 2"),
        ("offset: float = 0.25", "offset: float = 0.5"),
        ("Mode.EXACT", "Mode.FAST"),
        ("1 + count_down", "2 + count_down"),
        ("loss = 1.0", "loss = 2.0"),
    ],
)
def test_change_of_code_or_value_changes_digest(old, new):
    assert compute_digest(run_notebook(NOTEBOOK.replace(old, new))["function"]) != compute_digest(
        run_notebook()["function"]
    )


def test_digest_ignores_position_mode_gradients_and_unread_globals():
    expected = compute_digest(run_notebook()["function"])
    source = "\n\n" + NOTEBOOK.replace("loss = 0.5", "loss = 0.1").replace("return GAIN", "# A\n    return GAIN")
    namespace = run_notebook(source, "<another cell>")
    model = namespace["model"]
    model.gate(INPUT).sum().backward()
    model.eval().requires_grad_(False)
    copy.copy(namespace["Options"]())
    assert compute_digest(namespace["function"]) == expected


@pytest.mark.slow
def test_digest_is_equal_in_another_process():
    script = NOTEBOOK + "from cfg_core.user_code.capture import capture_snapshot as c; print(c(function).digest)"
    # Other hooks change the ids of the model's hooks, and the hash seed changes the order of sets.
    prologue = "import torch; torch.nn.ReLU().register_forward_hook(print)\n"
    digests = [
        subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"PYTHONHASHSEED": seed}).strip()
        for source, seed in ((script, "1"), (prologue + script, "2"))
    ]
    assert len(digests[0]) == 64
    assert digests[0] == digests[1]


def test_copy_computes_eval_output_and_is_independent_of_original():
    namespace = run_notebook()
    model = namespace["model"]
    forward = type(model).forward
    snapshot = capture_snapshot(namespace["function"])
    output = snapshot.restore_callable(CPU, "copy")(INPUT)

    assert model.training
    assert model.layers[1].num_batches_tracked == 0
    assert type(model).forward is forward
    model.eval()
    assert torch.equal(output, namespace["function"](INPUT))

    namespace["GAIN"] = 7.0
    model.layers[0].weight.data.zero_()
    assert not torch.equal(output, namespace["function"](INPUT))
    assert torch.equal(output, snapshot.restore_callable(CPU, "copy")(INPUT))


def test_imported_user_module_is_copied_by_value(monkeypatch):
    source = """
        from torch import nn
        DROPOUT = nn.Dropout(0.5)
        UNUSED = 1
        def call(x):
            return DROPOUT(x) * 3
    """
    Path("live_helpers.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(".")
    helpers = importlib.import_module("live_helpers")
    del sys.modules["live_helpers"]

    def function(x):
        return helpers.call(x)

    digest = compute_digest(function)
    assert torch.equal(restore_copy(function)(INPUT), INPUT * 3)
    helpers.UNUSED = 2
    assert compute_digest(function) == digest
    helpers.call = lambda x: x
    assert compute_digest(function) != digest


def test_copy_of_user_module_shares_globals_with_its_functions():
    helpers = ModuleType("helpers")
    exec("GAIN = 1\ndef scale(x): return GAIN * x", vars(helpers))

    def call_with_gain(name):
        helpers.GAIN = 3
        return getattr(helpers, name)(2)

    assert restore_copy(partial(call_with_gain, "scale"))() == 6
    assert helpers.GAIN == 1


@pytest.mark.parametrize(("module", "name"), [(random, "random"), (random, "getstate"), (np.random, "randn")])
def test_function_of_global_generator_is_referenced_by_name(module, name):
    draw = getattr(module, name)
    digest = compute_digest(partial(draw))
    module.random()
    assert compute_digest(partial(draw)) == digest
    assert restore_copy(partial(draw)).func is draw


def test_library_class_with_alias_is_referenced_by_name():
    def attend(x, backend=SDPBackend.MATH):
        with sdpa_kernel([backend, SDPBackend.FLASH_ATTENTION]):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    assert torch.equal(restore_copy(attend)(INPUT), attend(INPUT))


def test_copy_preserves_tied_weights_dtypes_and_shared_closure_cells():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([[True, False]]).T.expand(2, 3))
    model.register_buffer("empty", torch.empty(0, 3))
    restored = restore_copy(model)
    assert restored[0].weight is restored[1].weight
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)

    call_count = 0

    def increment():
        nonlocal call_count
        call_count += 1

    def count_calls():
        increment()
        return call_count

    assert restore_copy(count_calls)() == 1
    assert call_count == 0


def test_tensors_and_devices_are_restored_on_requested_device():
    def get_devices(tensor, device):
        return tensor.device.type, device.type

    snapshot = capture_snapshot(partial(get_devices, torch.ones(2), CPU))
    assert snapshot.restore_callable(torch.device("meta"), "copy")() == ("meta", "meta")


def test_data_parallel_wrapper_is_removed_at_top_level_and_replaced_in_closure():
    model = nn.Linear(3, 3)
    wrapper = nn.DataParallel(model)
    assert compute_digest(wrapper) == compute_digest(model)
    torch.testing.assert_close(restore_copy(lambda x: wrapper(x) + wrapper.module(x))(INPUT), 2 * model.cpu()(INPUT))


@pytest.mark.slow
def test_digest_ignores_order_of_default_values_in_diffusers_config():
    scheduler = pytest.importorskip("diffusers").DDIMScheduler()
    digest = compute_digest(scheduler.step)
    scheduler.config["_use_default_values"].reverse()
    assert compute_digest(scheduler.step) == digest
    assert restore_copy(lambda: scheduler.config.num_train_timesteps)() == 1000
    scheduler.register_to_config(clip_sample=False)
    assert compute_digest(scheduler.step) != digest


def test_uncopyable_object_raises_only_when_used():
    with socket.socket() as connection:
        restored = restore_copy(lambda is_used: connection.fileno() if is_used else 0)
    assert restored(False) == 0
    with pytest.raises(InputError, match="socket"):
        restored(True)


def test_snapshot_is_released_with_its_last_reference():
    snapshot = capture_snapshot(nn.Linear(3, 3))
    digest = snapshot.digest
    assert find_snapshot(digest) is snapshot
    del snapshot
    gc.collect()
    assert find_snapshot(digest) is None
