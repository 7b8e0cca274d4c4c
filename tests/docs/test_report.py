"""Runs the examples in docs/guides/report.md."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.docs.pages import ONE_MODEL, PageRunner
from tests.execution.backends.processes import ManagedProcess, is_url_reachable, wait_until
from tests.support import TINY_SETTINGS, get_stored_mtimes, read_results, read_verdict, require_executable

OVERRIDES = [*TINY_SETTINGS, *ONE_MODEL]


def run_ui_until_reachable(command):
    """Run the `cfg-core ui` command until it serves the URL that it prints, then interrupt it."""
    with ManagedProcess([sys.executable, "-m", "cfg_core", *command[1:]]) as server:
        url = wait_until(lambda: re.search(r"http://127\.0\.0\.1\S+(?=\n)", server.output), "the URL", server)[0]
        assert is_url_reachable(url)
        server.send_signal(signal.SIGINT)
        server.wait_for_exit()


@pytest.mark.slow
def test_report_guide_extends_reranks_compares_and_prunes_a_study():
    handlers = {"cfg-core ui": run_ui_until_reachable}
    with PageRunner("docs/guides/report.md", OVERRIDES, handlers, tracking=True) as page:
        page.run_section("", [*OVERRIDES, "sample.steps=3"])  # The next run leaves these cells for pruning.
        checkpoint_mtimes = get_stored_mtimes("reports/digits", "checkpoints")

        page.run_section("Resolve a tie", ["sweep.seeds=2", "sample.steps=2"])
        assert set(read_results("reports/digits").seed) == {0, 1}
        assert get_stored_mtimes("reports/digits", "checkpoints").items() > checkpoint_mtimes.items()

        page.run_section("Rank by another objective")
        assert read_verdict("reports/digits/rebuilt")["objective"]["name"] == "kid"
        assert read_verdict("reports/digits")["objective"]["name"] == "fid"

        page.run_section("Compare studies", TINY_SETTINGS)
        assert len(read_results("reports/comparison")) == 2 * len(read_results("reports/digits"))

        require_executable("chromium")
        page.run_section("Use the results in a paper")
        assert Path("paper/figures/trade-off-0.pdf").read_bytes().startswith(b"%PDF")

        page.run_section("Browse the runs in MLflow")
        assert page.variables["images"].shape == (3, 1, 8, 8)

        cell_count = len(get_stored_mtimes("reports/digits", "cells"))
        page.run_section("Free disk space")
        assert len(get_stored_mtimes("reports/digits", "cells")) < cell_count
