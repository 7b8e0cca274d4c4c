"""Fixtures for the tests of complete studies."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def study_copy(finished_study):
    """A modifiable copy of `finished_study`, in the directory "copy"."""
    return Path(shutil.copytree(finished_study, "copy"))
