"""Runs examples/training-loop.ipynb."""

from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from tests.support import REPOSITORY_ROOT, read_verdict


@pytest.mark.slow
def test_notebook_follows_w_and_displays_verdict_without_code_files(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
    notebook = NotebookClient(nbformat.read(REPOSITORY_ROOT / "examples/training-loop.ipynb", 4)).execute()
    outputs = []
    for cell in notebook.cells:
        outputs.extend(cell.get("outputs", ()))

    table = pd.read_csv("reports/own-loop/steps.csv")
    assert table.step.tolist() == list(range(0, 1501, 300))
    assert pd.isna(table.w[0])
    assert table.w[2:].notna().all()

    verdict = read_verdict("reports/own-loop/study")
    assert verdict["confirmed"]
    assert f"with w={verdict['best']['w']:g}:" in outputs[-1].data["text/html"]
    assert [output for output in outputs if output.output_type == "stream"] == []
    assert sum("application/vnd.plotly.v1+json" in output.data for output in outputs) == 2
    assert not list(Path().rglob("*.py"))
