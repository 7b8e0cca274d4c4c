"""Runs examples/study.ipynb."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import REPOSITORY_ROOT, read_verdict


class RecordingNotebookClient(NotebookClient):
    """Records every display update in `display_updates`. An executed notebook retains only the last one."""

    def __init__(self, notebook):
        super().__init__(notebook)
        self.display_updates = []

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data":
            self.display_updates.append(message["content"]["data"])
        return super().process_message(message, cell, index)


@pytest.mark.slow
def test_notebook_displays_progress_bar_verdict_and_figures(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    client = RecordingNotebookClient(nbformat.read(REPOSITORY_ROOT / "examples/study.ipynb", 4))

    outputs = []
    for cell in client.execute().cells:
        outputs.extend(cell.get("outputs", ()))

    updated_html = [update["text/html"] for update in client.display_updates]
    assert any("<progress" in html and "cells " in html for html in updated_html)

    mime_bundles = [output.data for output in outputs if "data" in output]
    best_w = read_verdict("reports/notebook")["best"]["w"]
    assert any(f"with w={best_w:g}:" in bundle.get("text/html", "") for bundle in mime_bundles)
    assert sum("application/vnd.plotly.v1+json" in bundle for bundle in mime_bundles) == 3
    assert [output for output in outputs if output.get("name") == "stderr"] == []
