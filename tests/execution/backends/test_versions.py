"""A version mismatch between the driver and the cluster is reported as an input error."""

import sys

import pytest
import ray

from tests.execution.backends.processes import build_cluster_environment, run_command, start_head_node
from tests.support import TINY_SETTINGS

# Ray compares its own version and Python's in one check, and only Ray's version is easy to override.
MISMATCHED_VERSION_SCRIPT = """
import ray
from cfg_core.cli.app import app

ray.__version__ = "2.0.0"
app()
"""


@pytest.mark.slow
def test_version_mismatch_error_names_both_versions(tmp_path):
    environment = build_cluster_environment(tmp_path / "home")
    with start_head_node(environment, 1) as head:
        command = [sys.executable, "-c", MISMATCHED_VERSION_SCRIPT, "sweep", *TINY_SETTINGS]
        output = run_command(command, status=2, env=environment | {"RAY_ADDRESS": head.address})

    for text in ("RAY_ADDRESS", "Version mismatch", f"Ray: {ray.__version__}", "Ray: 2.0.0"):
        assert text in output
