"""Tests that the benchmarks, most of which no other test runs, import only names that exist."""

import importlib
import pkgutil
import sys
from unittest.mock import MagicMock

import benchmarks

# Only `make bench` installs the packages that the peer imports.
PEER_MODULES = ["flow_matching.path", "flow_matching.path.scheduler", "flow_matching.solver", "torchmetrics.image.fid"]


def test_every_benchmark_module_imports(monkeypatch):
    for name in PEER_MODULES:
        monkeypatch.setitem(sys.modules, name, MagicMock())

    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    for name in names:
        importlib.import_module(f"benchmarks.{name}")

    assert "peer" in names
