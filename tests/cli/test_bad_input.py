"""Tests of the command line's handling of invalid input, and of `--help` and `--version`."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cfg_core.registry import FEATURES, GUIDANCE, NETS, PRESETS, SCHEDULES, SOLVERS
from tests.support import REPOSITORY_ROOT, write_blobs

HEAVY_PACKAGES = {"torch", "numpy", "pandas", "scipy", "ray", "mlflow", "plotly"}


@pytest.mark.parametrize(
    ("arguments", "expected_terms"),
    [
        (["train.stepz=5"], ["train", "stepz", "steps,"]),
        (["trian.steps=5"], ["trian"]),
        (["sweep.p=1.5"], ["sweep.p", "1.5"]),
        (["sweep.p=[]"], ["sweep.p"]),
        (["sweep.p=yes"], ["sweep.p", "number"]),
        (["sweep.schedule=cosin"], ["sweep.schedule", "'cosin'", "linear, cosine"]),
        (["sweep.seeds=0"], ["sweep.seeds", "0"]),
        (["sweep.train.workers=[1,2]"], ["sweep.train", "workers"]),
        (["sweep.train.lr=[-1]"], ["sweep.train", "lr", "-1"]),
        (["sweep.p={range: [0.1, 0.5]}"], ["sweep.p", "sweep.trials"]),
        (["sweep.p=0", "sample.w=2"], ["p = 0", "cfg", "sample.w"]),
        (["sweep.seeds=1000", "sample.steps=[1,2,3,4]"], ["128,000", "100,000"]),
        (["sample.w=[1,.nan]"], ["sample.w"]),
        (["sample.w=[1,2"], ["sample.w", "YAML"]),
        (["sample.w={search: [5, 1]}"], ["sample.w", "search"]),
        (["sample.count=1e9"], ["sample.count", "1000000"]),
        (["sample.guidance=apg", "sample.solver=[euler,dopri5]"], ["apg", "momentum", "dopri5"]),
        (["sample.guidance=[{name: cfg, label: a}, {name: apg, label: a}]"], ["'a'"]),
        (["data.source=no/such/path"], ["data.source", "no/such/path"]),
        (["data.source=blobs.npz", "model.net=unet"], ["model.net", "unet"]),
        (["data.source=~no-such-user/pets"], ["data.source", "~no-such-user/pets"]),
        (["out=."], ["out", "study.yaml"]),
        (["data=5"], ["data:", "5"]),
        (["model.net=no_such_module:make"], ["model.net", "no_such_module"]),
        (["train.workers=100"], ["train.workers"]),
        (["train.gpus=1", "train.workers=99"], ["train.gpus"]),
        (["train.cpus=999"], ["train.cpus"]),
        (["out=blobs.npz/subdirectory"], ["out", "blobs.npz/subdirectory"]),
        (["out=ftp://nowhere/x"], ["out", "ftp://nowhere/x"]),
        (["fashoin"], ["fashoin", *PRESETS]),
        (["digits", "fashion"], ["fashion", "key=value"]),
        (["malformed.yaml"], ["malformed.yaml", "line 3", "YAML"]),
        (["repeated.yaml"], ["repeated.yaml", "duplicate key"]),
        (["list.yaml"], ["list.yaml"]),
    ],
)
def test_invalid_input_exits_with_short_message_before_any_work(cli, monkeypatch, arguments, expected_terms):
    monkeypatch.setattr("cfg_core.study.runner._get_backend", None)  # Starting a backend now raises TypeError.
    write_blobs()
    Path("malformed.yaml").write_text("train:\n  steps: 5\n sweep: {p: 0.1\n")
    Path("repeated.yaml").write_text("train: {steps: 5}\ntrain: {lr: 0.1}\n")
    Path("study.yaml").write_text("name: unrelated")
    Path("list.yaml").write_text("- 1\n")

    message = cli("sweep", *arguments, status=2, engine="ray").partition("Error: ")[2]

    for term in expected_terms:
        assert term in message
    assert len(message) < 400


def test_evaluating_untrained_models_suggests_training(cli):
    assert "train" in cli("evaluate", status=2).partition("Error: ")[2]


def run_sweep_script(*arguments):
    """Run workflows/sweep.py in a subprocess, and return the completed process and the names of imported modules."""
    command = [sys.executable, "-X", "importtime", REPOSITORY_ROOT / "workflows/sweep.py", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    import_lines = [line for line in process.stderr.splitlines() if line.startswith("import time:")]
    return process, {line.rpartition("|")[2].strip() for line in import_lines}


@pytest.mark.slow
def test_script_rejects_input_without_traceback_or_importing_ray():
    process, imported_modules = run_sweep_script("train.workers=100")

    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert "torch" in imported_modules
    assert "ray" not in imported_modules


def test_help_lists_every_choice_without_heavy_imports():
    process, imported_modules = run_sweep_script("--help")

    assert process.returncode == 0
    assert "typer" in imported_modules
    assert imported_modules & HEAVY_PACKAGES == set()
    for registry in (PRESETS, SCHEDULES, GUIDANCE, SOLVERS, NETS, FEATURES):
        assert [name for name in registry if name not in process.stdout] == []


def test_version_matches_pyproject(cli):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version").split()[-1] == project["version"]
