"""Ray starts even if the temporary directory's path is too long for its Unix sockets."""

import os
import sys
from pathlib import Path

import pytest

from cfg_core.errors import InputError
from cfg_core.execution.backends.ray import environment
from tests.execution.backends.processes import build_clean_environment, run_command

LONG_PATH = "scratch/users/someone/job-1234567/directory-for-temporary-files"
START_RAY_SCRIPT = """
from cfg_core.execution.backends.ray.environment import prepare_environment
prepare_environment()
import os, ray
from cfg_core.execution.backends.ray.connection import connect_to_ray
with connect_to_ray():
    print(ray.get(ray.remote(lambda: 6 * 7).remote()), os.environ["RAY_TMPDIR"])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Ray reads TMPDIR only on Linux")
def test_ray_writes_session_files_to_long_tmpdir():
    directory = Path(LONG_PATH).absolute()
    directory.mkdir(parents=True)

    output = run_command([sys.executable, "-c", START_RAY_SCRIPT], env=build_clean_environment(TMPDIR=str(directory)))

    result, link = output.split()[-2:]
    assert result == "42"
    assert list(directory.glob("ray/session_2*/logs/raylet.out"))
    assert not Path(link).parent.exists()


def test_long_ray_tmpdir_is_symlinked_and_restored(monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", LONG_PATH)

    with environment.use_short_temp_directory():
        assert len(os.environ["RAY_TMPDIR"]) < len(LONG_PATH)
        assert Path(os.environ["RAY_TMPDIR"]).samefile(LONG_PATH)

    assert os.environ["RAY_TMPDIR"] == LONG_PATH


def test_symlink_failure_names_path_and_variable(monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", LONG_PATH)
    monkeypatch.setattr(environment, "_SHORT_TMPDIR", "missing")

    with pytest.raises(InputError, match=f"{LONG_PATH}.*RAY_TMPDIR"), environment.use_short_temp_directory():
        pass
