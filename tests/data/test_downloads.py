"""Downloads of built-in and hub datasets, from a mock server on the loopback interface."""

import gzip
import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from cfg_core.data.sources import builtin
from cfg_core.errors import InputError
from tests.data.samples import build_noise_images, load_source, write_hub_parquet, write_idx

COMMIT = "1" * 40
# The hub's client sleeps between its attempts.
CLI_WITHOUT_SLEEP = "import time; time.sleep = lambda seconds: None; from cfg_core.cli.app import app; app()"


@pytest.fixture
def requested_paths(monkeypatch, tmp_path):
    """Serve the directory `site` with the headers that the hub client requires, and yield the requested paths."""
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            paths.append(self.path)

        def copyfile(self, source, destination):
            content = source.read()
            is_truncated = Path(tmp_path, "drop").exists() and not self.path.startswith("/api")
            destination.write(content[: len(content) // 2] if is_truncated else content)

        def end_headers(self):
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as http_server:
        threading.Thread(target=http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setenv("CFG_CORE_MIRROR", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv("CFG_CORE_CACHE", str(tmp_path / "cache"))
        yield paths
        http_server.shutdown()


def write_served_file(path, content):
    Path("site", path).parent.mkdir(parents=True, exist_ok=True)
    Path("site", path).write_bytes(content)


def serve_dataset(monkeypatch, constant, files, update_checksums=True):
    download = getattr(builtin, constant)
    for name, content in files.items():
        write_served_file(f"{download.name}/{name}", content)
    if update_checksums:
        checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
        monkeypatch.setattr(builtin, constant, replace(download, md5_checksums=checksums))


def build_idx_files():
    """Return the gzipped IDX files of two identical splits, keyed by file name."""
    for split in ("train", "t10k"):
        write_idx(f"idx/{split}", *build_noise_images())
    return {f"{path.name}.gz": gzip.compress(path.read_bytes()) for path in sorted(Path("idx").iterdir())}


def build_cifar_archive(parts):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for name, part in parts.items():
            content = pickle.dumps(part)
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(("constant", "name"), [("MNIST", "mnist"), ("FASHION_MNIST", "fashion-mnist")])
def test_dataset_is_downloaded_once(requested_paths, monkeypatch, constant, name):
    serve_dataset(monkeypatch, constant, build_idx_files())
    assert load_source(name).info.counts == load_source(name, size=4).info.counts == (6, 6)
    assert len(requested_paths) == 4


@pytest.mark.parametrize(
    ("constant", "names", "key"),
    [
        ("CIFAR10", ("batches.meta", "data_batch_1", "test_batch"), "label"),
        ("CIFAR100", ("meta", "train", "test"), "fine_label"),
    ],
)
def test_cifar_is_read_from_archive(requested_paths, monkeypatch, constant, names, key):
    batch = {"data": np.tile(np.repeat(np.uint8([10, 20, 30]), 1024), (4, 1)), f"{key}s": [0, 1, 1, 1]}
    parts = dict(zip(names, [{f"{key}_names": ["ship", "cat"]}, batch, batch], strict=True))
    serve_dataset(
        monkeypatch, constant, {next(iter(getattr(builtin, constant).md5_checksums)): build_cifar_archive(parts)}
    )
    dataset = load_source(constant.lower())
    assert (dataset.info.classes, dataset.info.counts) == (("ship", "cat"), (1, 3))
    assert dataset.train[:1][0, :, 5, 5].tolist() == [10, 20, 30]


def test_checksum_mismatch_prevents_unpickling(requested_paths, monkeypatch):
    serve_dataset(
        monkeypatch,
        "CIFAR10",
        {"cifar-10-python.tar.gz": build_cifar_archive({"data_batch_1": {}})},
        update_checksums=False,
    )
    monkeypatch.setattr(pickle, "load", None)
    with pytest.raises(InputError, match=r"cifar-10-python\.tar\.gz.*checksum"):
        load_source("cifar10")


def test_truncated_download_raises_and_succeeds_on_retry(requested_paths, monkeypatch):
    serve_dataset(monkeypatch, "MNIST", build_idx_files())
    Path("drop").touch()
    with pytest.raises(InputError, match=r"data\.source: .*(train|t10k)-images"):
        load_source("mnist")
    Path("drop").unlink()
    assert load_source("mnist").info.counts == (6, 6)


def test_benchmark_retains_published_split_and_reports_duplicates(requested_paths, monkeypatch):
    serve_dataset(monkeypatch, "MNIST", build_idx_files())
    dataset = load_source("mnist")
    assert dataset.info.held_out_counts == (6, 6)
    assert "12 of the 12" in dataset.notes[0]


def run_plan_on_hub_dataset(tmp_path):
    name = "data/train-00000-of-00001.parquet"
    content = Path(write_hub_parquet(*build_noise_images(), class_names=["cat", "dog"]), name).read_bytes()
    write_served_file(
        "api/datasets/me/pets/revision/main",
        json.dumps({"id": "me/pets", "sha": COMMIT, "siblings": [{"rfilename": name}]}).encode(),
    )
    write_served_file(
        f"api/datasets/me/pets/tree/{COMMIT}",
        json.dumps([{"type": "file", "path": name, "size": len(content), "oid": COMMIT}]).encode(),
    )
    write_served_file(f"datasets/me/pets/resolve/{COMMIT}/{name}", content)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": os.environ["CFG_CORE_MIRROR"], "HF_HOME": str(tmp_path / "hub")}
    command = [sys.executable, "-c", CLI_WITHOUT_SLEEP, "plan", "data.source=hf://me/pets"]
    return subprocess.run(command, env=environment, text=True, capture_output=True)


@pytest.mark.slow
def test_hub_dataset_is_loaded_by_name(requested_paths, tmp_path):
    process = run_plan_on_hub_dataset(tmp_path)
    assert process.returncode == 0
    assert "Study      pets" in process.stdout
    assert "dog" in process.stdout


@pytest.mark.slow
def test_truncated_hub_download_exits_without_traceback(requested_paths, tmp_path):
    Path("drop").touch()
    process = run_plan_on_hub_dataset(tmp_path)
    assert process.returncode == 2
    assert "data.source: cannot download me/pets" in process.stderr
    assert "Traceback" not in process.stderr
