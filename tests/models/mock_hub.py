"""A mock of the Hugging Face hub, which serves `hub/COMMIT/` under any name and downloads to `cached/`."""

import hashlib
import shutil
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub.hf_api import RepoFile

from cfg_core.utils import file_digests, hub

COMMIT = "c" * 40
REMOTE_DIRECTORY = Path("hub", COMMIT)


class MockHub:
    """Replaces the download and listing functions of huggingface_hub for one test.

    Attributes:
        revisions: The commit of each revision name. None is the default branch.
        is_online: If False, nothing is downloaded and listing a repository raises.
    """

    def __init__(self, monkeypatch):
        self.revisions = {None: COMMIT}
        self.is_online = True
        monkeypatch.setattr("huggingface_hub.snapshot_download", self.download_snapshot)
        monkeypatch.setattr("huggingface_hub.list_repo_tree", self.list_tree)
        # Bypassing the in-memory cache makes each call behave as in a new process.
        monkeypatch.setattr(hub, "_download_cached_snapshot", hub._download_cached_snapshot.__wrapped__)
        monkeypatch.setattr(file_digests, "_remote_checksums", {})
        monkeypatch.setenv("CFG_CORE_CACHE", str(Path("cache").absolute()))  # listings are cached by commit

    def download_snapshot(self, name, revision, allow_patterns):
        commit = self.revisions.get(revision, revision)
        snapshot = Path("cached", name, commit)
        for file_name in list_files(Path("hub", commit)) if self.is_online else ():
            is_requested = any(fnmatch(file_name, pattern) for pattern in allow_patterns)
            if is_requested and not (snapshot / file_name).exists():
                (snapshot / file_name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path("hub", commit, file_name), snapshot / file_name)
        return snapshot

    def list_tree(self, name, revision, recursive):
        if not self.is_online:
            raise ConnectionError("the network is down")
        for file_name in list_files(Path("hub", revision)):
            content = Path("hub", revision, file_name).read_bytes()
            lfs = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
            is_lfs_file = file_name.endswith((".safetensors", ".bin"))
            yield RepoFile(path=file_name, size=len(content), oid=COMMIT, lfs=lfs if is_lfs_file else None)


def list_files(directory):
    """Return the sorted relative paths of all files below `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def list_downloaded_weights(name):
    """Return the weight files of the repository `name` that have been downloaded."""
    return [file for file in list_files(Path("cached", name, COMMIT)) if file.endswith((".safetensors", ".bin"))]
