"""Studies of modules, functions and data in the caller's memory, through `cfg_core.run`."""

import copy
import gc
import runpy
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient
from sklearn.datasets import load_digits
from torch import distributed, nn

import cfg_core
from cfg_core.config.loading import load_study, parse_overrides
from cfg_core.study.isolation import isolate_study
from cfg_core.study.planning import plan_study
from cfg_core.user_code.live import use_live_objects
from tests.execution.backends.processes import run_command
from tests.support import TINY_SETTINGS, get_stored_mtimes, read_results

DIT_SOURCE = '''
import torch
from torch import nn

class DiT(nn.Module):
    """A transformer of patches with adaptive normalization, label dropout and a learned variance."""

    def __init__(self, width=48):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 4, 4)
        self.positions = nn.Parameter(torch.randn(4, width) / 4)
        self.labels = nn.Embedding(11, width)
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU())
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.05, batch_first=True, norm_first=True)
        self.modulation = nn.Linear(width, 2 * width)
        self.output = nn.ConvTranspose2d(width, 2, 4, 4)

    def forward(self, x, t, y):
        if self.training:
            y = torch.where(torch.rand(len(y)) < 0.2, 10, y)
        condition = self.labels(y) + self.time(t[:, None])
        tokens = self.block(self.patches(x).flatten(2).mT + self.positions + condition[:, None])
        shift, scale = self.modulation(condition)[:, None].chunk(2, -1)
        return self.output((tokens * (1 + scale) + shift).mT.unflatten(2, (2, 2)))

def load(checkpoint):
    model = DiT()
    model.load_state_dict(torch.load(checkpoint))
    return model
'''
COMMON_ARGUMENTS = ["sample.w=[1,2]", "sample.count=60", "score.judge_steps=150", "score.min_accuracy=0.1"]
COMMON_ARGUMENTS += ["score.confirm=false", "tracking=false", "train.cpus=1"]
FLOW_ARGUMENTS = [*COMMON_ARGUMENTS, "sample.steps=2", "model.predicts=velocity", "model.schedule=linear"]
FLOW_ARGUMENTS += ["model.null_label=10"]
SCORES = ["w", "fid", "accuracy", "kid", "precision", "recall"]


@pytest.fixture(scope="module")
def dit_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "dit.py"
    path.write_text(DIT_SOURCE)
    return path


@pytest.fixture(scope="module")
def trained_dit(dit_file):
    digits = load_digits()
    images = torch.tensor(digits.images).float()[:, None] / 8 - 1
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = runpy.run_path(dit_file)["DiT"]()
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for indices in torch.randint(len(images), (150, 64)):
            x, t = images[indices], torch.rand(64)
            noise = torch.randn_like(x)
            output = model(noise.lerp(x, t[:, None, None, None]), t, torch.tensor(digits.target)[indices])
            optimizer.zero_grad()
            (output[:, :1] - (x - noise)).square().mean().backward()
            optimizer.step()
    return model


@pytest.fixture
def dit(trained_dit):
    """A DiT in training mode with gradients, and with one frozen parameter and one layer in eval mode."""
    model = copy.deepcopy(trained_dit)
    model(torch.ones(2, 1, 8, 8), torch.ones(2), torch.arange(2)).sum().backward()
    model.positions.requires_grad_(False)
    model.time.eval()
    return model


def run_flow(model, overrides=None):
    settings = parse_overrides(FLOW_ARGUMENTS) | {"out": "live"}
    return cfg_core.run(settings, {"model.pretrained": model, **(overrides or {})}, verbose=False)


def describe_module(model):
    """Return everything about `model` that a study must not change."""
    tensors = [
        (id(tensor), tensor.data_ptr(), tensor.dtype, tensor.requires_grad, tensor.tolist(), tensor.grad.tolist())
        for tensor in model.parameters()
    ]
    return tensors, [(module.training, type(module).forward) for module in model.modules()]


def list_cells(directory="live"):
    return get_stored_mtimes(directory, "cells")


@pytest.mark.slow
def test_wrapped_module_in_training_mode_has_scores_of_its_checkpoint(dit, dit_file, cli, capfd):
    torch.save(dit.state_dict(), "dit.pt")
    cli("evaluate", *FLOW_ARGUMENTS, f"model.pretrained={dit_file}:load", "model.checkpoints=dit.pt", "out=saved")
    expected = read_results("saved")[SCORES]

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        compiled = torch.compile(dit, backend="eager")
        compiled(torch.ones(2, 1, 8, 8), torch.ones(2), torch.arange(2))
        parallel = nn.parallel.DistributedDataParallel(dit)
        state = describe_module(dit)
        capfd.readouterr()

        pd.testing.assert_frame_equal(run_flow(compiled).table[SCORES], expected, check_exact=True)
        cells = list_cells()
        for model in (dit, parallel, torch.compile(parallel)):
            run_flow(model)
            assert list_cells() == cells

        results = run_flow(lambda x, t, y: parallel(x, t, y))
        pd.testing.assert_frame_equal(results.table[SCORES], expected, check_exact=True)
    finally:
        distributed.destroy_process_group()
    assert describe_module(dit) == state
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_results_sample_scored_weights_and_directory_names_required_objects(dit, cli):
    results = run_flow(dit)
    samples = results.sample([1, 2])
    cells = list_cells()
    dit.output.bias.data += 0.05
    assert torch.equal(results.sample([1, 2]), samples)
    assert torch.equal(cfg_core.open("live").sample([1, 2]), samples)
    assert not torch.equal(run_flow(dit).sample([1, 2]), samples)
    assert len(list_cells()) == 2 * len(cells)

    gc.collect()
    with pytest.raises(cfg_core.InputError, match="DiT"):
        cfg_core.open("live").sample([1], trust_code=True)
    assert "'model.pretrained': <DiT>" in cli("sweep", "live", status=2)
    assert "'model.pretrained': <DiT>" in Path("live/study.yaml").read_text()
    assert "cfg-core sample" not in Path("live/report.html").read_text()
    assert "'score.min_accuracy': 0.05, 'model.pretrained': <DiT>}" in cli("report", "live", "score.min_accuracy=0.05")

    cells = list_cells()
    assert cfg_core.run("live", {"model.pretrained": dit}, verbose=False).verdict == cfg_core.open("live").verdict
    assert list_cells() == cells


@pytest.mark.slow
def test_half_precision_module_is_unchanged_after_error(dit):
    def failing_rule(conditional):
        raise ZeroDivisionError

    dit.bfloat16()
    state = describe_module(dit)
    with pytest.raises(cfg_core.InputError, match="failing_rule: ZeroDivisionError"):
        run_flow(dit, {"sample.guidance": failing_rule})
    assert describe_module(dit) == state


@pytest.mark.slow
def test_live_sampler_runs_in_eval_mode(dit):
    def sampler(conditions, seeds, w):
        x = torch.stack([torch.randn(1, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        for t in (0, 0.5):
            x = x + 0.5 * w * dit(x, torch.full([len(x)], float(t)), torch.tensor(conditions))[:, :1]
        return (127.5 * x + 128).clamp(0, 255).byte()

    settings = parse_overrides(COMMON_ARGUMENTS) | {"out": "live", "data.source": "digits", "model.sampler": sampler}
    results = cfg_core.run(settings, verbose=False)
    assert results.table.w.tolist() == [1, 2]
    assert torch.equal(results.sample([3, 4]), results.sample([3, 4]))
    assert dit.training


@pytest.mark.slow
def test_files_and_modules_that_live_model_reads_enter_its_key(dit, monkeypatch):
    def model(x, t, y):
        import live_gain

        return dit(x, t, y) * live_gain.GAIN * float(Path("gain.txt").read_text())

    def compute_key():
        with isolate_study(verbose=False), use_live_objects():
            config = load_study(parse_overrides(FLOW_ARGUMENTS), {"model.pretrained": model})
            return plan_study(config).external_models[0].key

    monkeypatch.syspath_prepend(Path.cwd())
    Path("live_gain.py").write_text("GAIN = 1.0")
    Path("gain.txt").write_text("1.0")
    keys = [compute_key(), compute_key()]
    Path("gain.txt").write_text("1.01")
    keys.append(compute_key())
    Path("live_gain.py").write_text("GAIN = 1.01")
    keys.append(compute_key())
    sys.modules.pop("live_gain", None)
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_default_directory_of_other_live_data_is_not_replaced():
    from cfg_core.reporting.files import begin_run
    from cfg_core.study.manifest_builder import build_manifest

    x = torch.randn(60, 2, generator=torch.Generator().manual_seed(0))
    settings = parse_overrides(TINY_SETTINGS)
    with use_live_objects():
        plan = plan_study(load_study(settings, {"data.source": {"x": x, "y": torch.arange(60) % 2}}))
    begin_run(plan.store, build_manifest(plan))
    with pytest.raises(cfg_core.InputError, match=r"data\.source: .*out="):
        cfg_core.run(settings, {"data.source": {"x": x + 1, "y": torch.arange(60) % 2}}, verbose=False)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"model.net": nn.Linear}, "model.net"),
        ({"model.pretrained": nn.Linear(2, 2), "model.checkpoints": "a.pt"}, "checkpoints"),
        ({"data.source": "<live>:dict", "score.metrics": "<live>:ink"}, "data.source, score.metrics"),
    ],
)
def test_unsupported_or_missing_live_object_is_rejected(overrides, key):
    with pytest.raises(cfg_core.InputError, match=key):
        cfg_core.run("digits", overrides)
    assert not Path("reports").exists()


@pytest.mark.slow
def test_notebook_functions_compute_nothing_after_kernel_restart():
    definitions = """
        import cfg_core, pandas as pd, numpy as np
        LIMIT = 3.0
        def clip(x):
            return x.clamp(-LIMIT, LIMIT)
        def clipped(conditional, unconditional, w):
            return unconditional + w * clip(conditional - unconditional)
        def norm(samples):
            return samples.norm(dim=1)
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)) + np.arange(200)[:, None] % 2 * 5)
        frame["label"] = np.arange(200) % 2
    """
    settings = parse_overrides([*TINY_SETTINGS, "sweep.seeds=1", "score.confirm=false", "tracking=false", "out=live"])
    live_values = "{'data.source': frame, 'sample.guidance': clipped, 'score.metrics': norm}"
    call = f"assert cfg_core.run({settings!r}, {live_values}, verbose=False).sample([0, 1]).shape == (2, 2)"

    def run_cells(*sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
        NotebookClient(notebook, timeout=300).execute()
        assert not any(cell.outputs for cell in notebook.cells)

    run_cells(definitions, call)
    cells = list_cells()
    count = f"import glob; assert len(glob.glob('live/cells/**/*.safetensors', recursive=True)) == {len(cells)}"
    run_cells("unrelated = 1", definitions, call, count, "LIMIT = 0.5", call)
    assert cells.items() < list_cells().items()
    assert len(list_cells()) == 2 * len(cells)
    assert "norm" in read_results("live")


@pytest.mark.slow
def test_live_objects_have_same_results_on_ray(dit):
    torch.save(dit.state_dict(), "dit.pt")
    script = f"""{DIT_SOURCE}
import cfg_core
from sklearn.datasets import load_digits

def custom_cfg(conditional, unconditional, w):
    return unconditional + w * (conditional - unconditional)

def brightness(samples):
    return samples.float().mean((1, 2, 3))

digits = load_digits()
data = torch.utils.data.TensorDataset(torch.tensor(digits.images / 16), torch.tensor(digits.target))
live_values = {{"data.source": data, "model.pretrained": load("dit.pt")}}
live_values |= {{"sample.guidance": custom_cfg, "score.metrics": brightness}}
for engine in ("ray", "local"):
    cfg_core.run({parse_overrides(FLOW_ARGUMENTS)!r}, live_values | {{"engine": engine, "out": engine}}, verbose=False)
"""
    Path("train.py").write_text(script)
    run_command([sys.executable, "train.py"])
    columns = [*SCORES, "brightness", "cell"]
    pd.testing.assert_frame_equal(read_results("ray")[columns], read_results("local")[columns], rtol=1e-4)
