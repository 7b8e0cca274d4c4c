"""The key of a user's callable or evaluator changes if and only if its weights do, however it stores them."""

import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import REPOSITORY_ROOT, build_test_plan

MODEL_SETTINGS = ["model.pretrained=user.py:load", "model.predicts=velocity", "model.schedule=linear"]
MODEL_SETTINGS += ["model.null_label=10"]
COMMON_SOURCE = """
import functools, threading, types
import numpy as np, torch
from torch import nn

def get_weights():
    return torch.from_numpy(np.load("weights.npy"))

def predict(table, x, t=None, y=None):
    '''As a model, scale x by a weight for each label and each of two time ranges. Without t, return class logits.'''
    if t is None:
        return x.flatten(1)[:, :10] * table[:10].sum(1) + 8
    return x * table[y, (t > 0.9).long()].reshape(-1, 1, 1, 1)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("unused", torch.ones(1))

    def forward(self, *inputs):
        return predict(torch.as_tensor(self.table), *inputs)

def build_net(table):
    net = Net()
    net.table = table
    return net
"""
# The source of a factory `load` for each kind of reference from a callable to its weights.
FACTORY_SOURCES = {
    "closure": "def load():\n table = get_weights()\n return lambda *inputs: predict(table, *inputs)",
    "default": "def load(): return lambda *inputs, table=get_weights(): predict(table, *inputs)",
    "partial": "def load(): return functools.partial(predict, get_weights())",
    "global": "TABLE = get_weights()\ndef load(): return lambda *inputs: predict(TABLE, *inputs)",
    "imported_global": "import store\ndef load(): return lambda *inputs: predict(store.TABLE, *inputs)",
    "class_attribute": "class Subclass(Net): table = get_weights()\ndef load(): return Subclass()",
    "bound_method": "def load(): return build_net(nn.Parameter(get_weights())).forward",
    "decorated": "def load(): return torch.no_grad()(build_net(get_weights()).forward)",
    "parameter": "def load(): return build_net(nn.Parameter(get_weights()))",
    "tensor_attribute": "def load(): return build_net(get_weights())",
    "array_attribute": "def load(): return build_net(get_weights().numpy())",
    "list_attribute": "def load(): return build_net(get_weights().tolist())",
    "non_persistent_buffer": (
        "def load():\n net = Net()\n net.register_buffer('table', get_weights(), persistent=False)\n return net"
    ),
    "forward_hook": (
        "def load():\n net = build_net(nn.Parameter(torch.ones(11, 2)))\n table = get_weights()\n"
        " net.register_forward_hook(lambda _, inputs, output: predict(table, *inputs))\n return net"
    ),
    "nested_objects": (
        "def load():\n state = types.SimpleNamespace(tables={'a': [get_weights()]}, lock=threading.Lock())\n"
        " return lambda *inputs: predict(state.tables['a'][0], *inputs)"
    ),
    "read_per_call": "def load(): return lambda *inputs: predict(get_weights(), *inputs)",
    "cached_lazy_read": (
        "get_cached = functools.cache(get_weights)\ndef load(): return lambda *inputs: predict(get_cached(), *inputs)"
    ),
    "read_in_property": (
        "class Subclass(Net): table = property(lambda self: get_weights())\ndef load(): return Subclass()"
    ),
}
# Each case runs convention detection four times, so the quick suite has one for each branch of `compute_fingerprint`.
QUICK_FACTORY_NAMES = ("closure", "parameter", "read_per_call")
BUILTIN_LAYERS_SOURCE = """
class BuiltinLayers(nn.Module):
    def __init__(self, shape, classes, activation):
        super().__init__()
        self.shape = shape
        self.classes = classes
        self.embedding = nn.Embedding(classes + 1, 64)
        self.layers = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), activation, nn.Dropout(0.1))
        self.convolution = nn.Conv2d(1, 1, 3, padding=1)
        self.unused = nn.TransformerEncoderLayer(8, 2, 8)

    @torch.no_grad()
    def forward(self, x, t, y):
        return self.convolution(self.layers(x.flatten(1) + self.embedding(y)).reshape(-1, *self.shape))
"""
# Indices into the weight table, which has a row for each label and a column for each time range.
NULL_LABEL_INDEX = (10, 0)
CLASS_INDEX = (7, 0)
LATE_TIME_INDEX = (4, 1)


def write_factory(source):
    Path("user.py").write_text(f"{COMMON_SOURCE}\n{source}\n")
    Path("store.py").write_text("import numpy as np, torch\nTABLE = torch.from_numpy(np.load('weights.npy'))")


def plan_with_weights(perturbed_index, *settings):
    """Write a table of ones, with a small change at `perturbed_index` unless that is None, and plan a study."""
    table = np.ones((11, 2), np.float32)
    if perturbed_index:
        table[perturbed_index] += 1e-5  # This is below the resolution of half precision.
    np.save("weights.npy", table)
    return build_test_plan(*settings)


@pytest.mark.parametrize(
    "factory_name",
    [name if name in QUICK_FACTORY_NAMES else pytest.param(name, marks=pytest.mark.slow) for name in FACTORY_SOURCES],
)
def test_cell_key_depends_on_every_weight_of_callable(factory_name):
    write_factory(FACTORY_SOURCES[factory_name])
    indices = [None, NULL_LABEL_INDEX, CLASS_INDEX, LATE_TIME_INDEX, None]
    keys = [plan_with_weights(index, *MODEL_SETTINGS).evaluations[0].task.key for index in indices]
    assert keys[0] == keys[-1]
    assert len(set(keys)) == 4


@pytest.mark.parametrize("factory_name", ["closure", "bound_method", "non_persistent_buffer", "read_per_call"])
def test_score_files_depend_on_evaluator_weights(factory_name):
    write_factory(FACTORY_SOURCES[factory_name])
    plans = (plan_with_weights(index, "score.judge=user.py:load") for index in (None, CLASS_INDEX, None))
    original, perturbed, restored = (plan.evaluation_spec.files for plan in plans)
    assert original == restored != perturbed


def test_module_without_extra_state_is_hashed_by_state_dict_only():
    """The first release hashed every module like this, so its stored results remain valid."""
    write_factory(f"{BUILTIN_LAYERS_SOURCE}def load(shape, classes): return BuiltinLayers(shape, classes, nn.SiLU())")
    model = build_test_plan(*MODEL_SETTINGS).external_models[0]
    state = model.load(torch.device("cpu"))._network.state_dict()
    state_bytes = b"".join(tensor.numpy().tobytes() for tensor in state.values())
    assert model.weights == sha256(state_bytes).hexdigest()[:20]


def test_key_depends_on_float_argument_of_builtin_layer():
    activation = "nn.LeakyReLU(float(get_weights()[0, 0]))"
    write_factory(
        f"{BUILTIN_LAYERS_SOURCE}def load(shape, classes): return BuiltinLayers(shape, classes, {activation})"
    )
    plans = (plan_with_weights(index, *MODEL_SETTINGS) for index in (None, (0, 0), None))
    original, perturbed, restored = (plan.external_models[0].key for plan in plans)
    assert original == restored != perturbed


@pytest.mark.slow
def test_key_is_independent_of_process_hash_seed_and_thread_count():
    write_factory(
        "def load():\n"
        " table = torch.rand(10**6).sum() * torch.ones(11, 2)\n"  # The rounding of a long sum depends on the threads.
        " state = {name: {'a', 'b', 'c', name} for name in {'d', 'e', 'f'}}, threading.Lock()\n"
        " return lambda x, t, y: state and predict(table, x, t, y) + torch.linspace(-1, 2, 10**6).sin().sum()"
    )
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-m", __name__], env=environment, text=True)
    assert output.split()[-1] == build_test_plan(*MODEL_SETTINGS).external_models[0].key


if __name__ == "__main__":  # The subprocess of the test above.
    torch.set_num_threads(3)
    print(build_test_plan(*MODEL_SETTINGS).external_models[0].key)
