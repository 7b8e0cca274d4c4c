"""Runs the examples in README.md."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.docs.pages import ONE_MODEL, SMALL_DISTILLATION, PageRunner
from tests.support import REPOSITORY_ROOT, TINY_SETTINGS, read_verdict


@pytest.mark.slow
def test_readme_goes_from_study_to_exported_student():
    target_commands = {}

    def record_make_command(command):
        """Only record the target's last command, because `make` would install packages and start this test suite."""
        output = subprocess.check_output([*command, "--dry-run", "--silent"], cwd=REPOSITORY_ROOT, text=True)
        target_commands[command[1]] = output.splitlines()[-1].split()

    overrides = [*TINY_SETTINGS, *ONE_MODEL, *SMALL_DISTILLATION]
    with PageRunner("README.md", overrides, handlers={"make": record_make_command}):
        pass

    assert target_commands["sweep"] == [".venv/bin/python", "workflows/sweep.py"]
    assert target_commands["test"][0] == ".venv/bin/pytest"
    assert [student["steps"] for student in read_verdict("reports/digits")["students"]] == [1, 2, 4]
    assert json.loads(Path("my-model/model.json").read_text())["passes"] == 2
