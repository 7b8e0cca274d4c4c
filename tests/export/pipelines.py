"""Builders of small pipelines with random weights, and a runner of exported programs in an isolated process."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from cfg_core.data.dataset import DataInfo
from cfg_core.export.description import StudyFindings
from cfg_core.export.exporter import export_pipeline
from cfg_core.export.formats import build_format
from cfg_core.inference import InferencePipeline
from cfg_core.models.specs import FlowSpec, GuidingClassifierSpec

FINDINGS = StudyFindings(
    study_name="test",
    is_recommended=True,
    w_range=(0.0, 3.0),
    point=pd.Series({"w": 2.0, "fid": 4.0, "fid_low": 3.0, "fid_high": 5.0}),
    score_titles={"fid": "FID"},
    paragraphs=[],
    warnings=[],
)
_TRAINING_FIELDS = {"flips": False, "steps": 1, "batch_size": 1, "lr": 1.0}


def build_data(shape=(1, 6, 6), classes=("a", "b", "c"), **fields):
    """Return the metadata of images or, unless `shape` has three dimensions, of values."""
    if len(shape) < 3:
        fields |= {"centre": (10.0,) * shape[0], "spread": (2.0,) * shape[0]}
    counts = (1,) * max(1, len(classes))
    return DataInfo(key="test", shape=shape, classes=classes, counts=counts, held_out_counts=counts, **fields)


def build_random_network(spec):
    """Return the network of `spec`, with noise added to its weights so that no layer is zero."""
    network = spec.build_seeded_network().eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(spec.seed)
    for parameter in network.parameters():
        parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    network.gaussian.deviation.fill_(0.3)  # Few pixels are then clipped.
    return network


def build_pipeline(data=None, net="mlp", schedule="linear", p=0.1, w=2.0, width=16, codec=None, **sampler):
    """Return a pipeline with random weights. By default it takes two Euler steps of CFG."""
    data = data or build_data()
    fields = _TRAINING_FIELDS | {"data": data, "schedule": schedule, "codec": codec}
    later_p = {condition.name: p for condition in data.conditions[1:]}
    spec = FlowSpec(**fields, net=net, width=width, depth=1, predicts="velocity", p=p, later_p=later_p)
    sampler = {"guidance": "cfg", "solver": "euler", "steps": 2} | sampler
    pipeline = InferencePipeline(build_random_network(spec), data, torch.device("cpu"), sampler, w)
    if sampler["guidance"] == "autoguidance":
        pipeline.weak = build_random_network(spec.replace_fields(seed=1))
    if sampler["guidance"] == "classifier":
        pipeline.classifier = build_random_network(GuidingClassifierSpec(**fields | {"schedule": "cosine"}))
    return pipeline


def export_test_pipeline(pipeline, format_name="pt2", directory="export"):
    """Export `pipeline`, which verifies the file, and return the output directory."""
    output_directory = Path(directory).absolute()
    export_pipeline(pipeline, FINDINGS, build_format(format_name), output_directory)
    return output_directory


def read_card_example(directory):
    """Return the only Python example of the model card in `directory`."""
    (example,) = re.findall(r"```python\n(.*?)\n```", (directory / "README.md").read_text("utf-8"), re.DOTALL)
    return example


def run_isolated(script, directory, blocked_modules=()):
    """Run `script` in `directory`, in a process that cannot import cfg_core, and return its variable `samples`."""
    output_path = directory.parent / "samples.npy"
    prefix = f"import sys\nsys.modules.update(dict.fromkeys({['cfg_core', *blocked_modules]}))\n"
    suffix = f"\nimport numpy\nnumpy.save({str(output_path)!r}, samples)\n"
    process = subprocess.run(
        [sys.executable, "-c", prefix + script + suffix], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return torch.from_numpy(np.load(output_path))


def assert_samples_match(actual, expected):
    """Assert that floats are equal up to rounding, or that uint8 images differ by one level in at most 1% of pixels."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.is_floating_point():
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
        return
    difference = (actual.int() - expected.int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() <= 0.01
