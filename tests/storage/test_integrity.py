"""Checksums of stored tensor files, and recovery from damage."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import cfg_core
from cfg_core.errors import InputError
from cfg_core.storage import integrity
from cfg_core.storage.integrity import DamagedFileError, find_damaged_file
from cfg_core.storage.store import Store
from cfg_core.training.trainer import find_latest_snapshot
from tests.conftest import invoke_cli
from tests.storage.buckets import mock_bucket
from tests.support import (
    TINY_SETTINGS,
    build_test_trainer,
    call_after_execution,
    get_stored_mtimes,
    read_results,
    read_verdict,
)

FILE_NAME = "file.safetensors"


def corrupt_tensor_data(path):
    """Overwrite the second half of the tensor data at `path` with zeros. The header and the size remain valid."""
    content = Path(path).read_bytes()
    data_size = len(content) - 8 - int.from_bytes(content[:8], "little")
    Path(path).write_bytes(content[: -(data_size // 2)] + bytes(data_size // 2))
    assert Path(path).read_bytes() != content


def read_tensor_bytes(path):
    """Return the bytes of each tensor in the safetensors file at `path`, by name."""
    return {name: tensor.numpy().tobytes() for name, tensor in safetensors.torch.load_file(path).items()}


@pytest.fixture(scope="module")
def intact_study(tmp_path_factory):
    """The output directory of a study with stored samples and an averaged checkpoint. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("intact") / "study"
    invoke_cli("sweep", *TINY_SETTINGS, "sweep.seeds=1", "sample.keep=true", "sample.ema=[0.05]", f"out={directory}")
    return directory


@pytest.fixture
def study(intact_study):
    """A modifiable copy of `intact_study`."""
    return Path(shutil.copytree(intact_study, "study"))


def test_bit_flip_is_detected_or_harmless():
    store = Store("out")
    store.write_tensors(FILE_NAME, {"fid": 1.5}, {"values": torch.arange(4.0)})
    content = store.read(FILE_NAME)
    record = store.read_record(FILE_NAME)
    assert safetensors.torch.load(content)["values"].tolist() == [0, 1, 2, 3]

    undetected_count = 0
    for index in range(len(content)):
        Path("out", FILE_NAME).write_bytes(content[:index] + bytes([content[index] ^ 2]) + content[index + 1 :])
        damaged_record = store.read_record(FILE_NAME)
        if damaged_record is not None:  # The flipped bit is in the label of the checksum.
            undetected_count += 1
            assert record.items() <= damaged_record.items()
            assert store.read_tensors(FILE_NAME)["values"].tolist() == [0, 1, 2, 3]
    assert undetected_count <= len('{"checksum": "crc32:')


def test_file_without_checksum_is_readable(caplog):
    store = Store("out")
    tensors = {"values": torch.ones(3)}
    store.write(FILE_NAME, safetensors.torch.save(tensors, {"cfg_core": json.dumps({"format": 1, "step": 2})}))
    store.write("foreign.safetensors", safetensors.torch.save(tensors))

    assert store.read_record(FILE_NAME) == {"format": 1, "step": 2}
    assert store.read_tensors(FILE_NAME)["values"].tolist() == [1, 1, 1]
    assert store.read_record("foreign.safetensors") is None
    assert caplog.records == []


@pytest.mark.parametrize("is_remote", [False, True])
def test_large_file_is_verified_again_only_after_modification(monkeypatch, is_remote):
    location = mock_bucket(monkeypatch) if is_remote else "bucket/study"
    Store(location).write_tensors(FILE_NAME, {}, {"values": torch.ones(2**22)})
    assert Store(location).read_record(FILE_NAME)
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "read_chunks", lambda file: pytest.fail("The file was read again."))
        assert Store(location).read_record(FILE_NAME)

    corrupt_tensor_data(f"bucket/study/{FILE_NAME}")

    assert Store(location).read_record(FILE_NAME) is None
    with pytest.raises(DamagedFileError, match=FILE_NAME):
        Store(location).read_tensors(FILE_NAME)


def test_damaged_snapshot_falls_back_to_previous_snapshot(caplog):
    trainer, plan = build_test_trainer(*TINY_SETTINGS)
    snapshot_names = []
    for _ in range(2):
        trainer.train_step()
        trainer.save_snapshot(plan.store)
        snapshot_names.append(find_latest_snapshot(plan.store, trainer.spec))

    corrupt_tensor_data(plan.store.format_path(snapshot_names[1]))

    assert find_latest_snapshot(plan.store, trainer.spec) == snapshot_names[0] != snapshot_names[1]
    assert snapshot_names[1] in caplog.text


@pytest.mark.parametrize(
    "directory",
    [
        "cells",
        pytest.param("checkpoints", marks=pytest.mark.slow),
        pytest.param("references", marks=pytest.mark.slow),
        pytest.param("samples", marks=pytest.mark.slow),
    ],
)
def test_rerun_restores_damaged_files(cli, study, intact_study, directory):
    paths = [path for path in sorted((study / directory).rglob("*.safetensors")) if read_tensor_bytes(path)]
    damaged_paths = paths[:1] if directory in ("cells", "samples") else paths
    for path in damaged_paths:
        corrupt_tensor_data(path)
    cell_mtimes = get_stored_mtimes(study, "cells")

    output = cli("sweep", study)

    assert find_damaged_file(output)
    for path in damaged_paths:
        name = path.relative_to(study)
        assert output.count(f"{name} in {study.absolute()} is damaged") == 1
        assert read_tensor_bytes(path) == read_tensor_bytes(intact_study / name)
    changed_cells = {name for name, _ in get_stored_mtimes(study, "cells").items() - cell_mtimes.items()}
    assert changed_cells == ({paths[0].name} if directory == "cells" else set())
    assert read_results(study).equals(read_results(intact_study))
    assert find_damaged_file(cli("sweep", study)) is None


def test_load_and_sample_reject_damaged_checkpoint(cli, study):
    checkpoint = read_results(study).checkpoint[0]
    corrupt_tensor_data(study / checkpoint)

    for source in (study, study / checkpoint):
        with pytest.raises(InputError, match=Path(checkpoint).name):
            cfg_core.load(source)
        assert "checksum" in cli("sample", source, status=2)


def test_report_excludes_damaged_cell(cli, study):
    table = read_results(study)
    corrupt_tensor_data(study / table.checkpoint[0])
    corrupt_tensor_data(study / table.cell[0])

    assert table.cell[0] in cli("report", study)
    assert table.cell[0] not in set(read_results(study).cell)
    assert read_verdict(study)["problems"]


@pytest.mark.slow
def test_damage_detected_by_task_is_repaired_in_same_run(cli, study, intact_study, monkeypatch):
    # Simulate damage that changes neither the size nor the change time, with every verification cached.
    monkeypatch.setattr(Store, "_get_version", lambda *arguments: "constant")
    monkeypatch.setattr("cfg_core.storage.store._SMALL_LOCAL_FILE_BYTES", 0)
    cli("sweep", study)
    for path in (study / "checkpoints").iterdir():
        corrupt_tensor_data(path)
    for path in (study / "cells").iterdir():
        path.unlink()

    output = cli("sweep", study, "sample.keep=false", "sample.w=[0,1,2,3]")

    assert find_damaged_file(output).startswith("checkpoints/")
    assert read_results(study).fid[:3].equals(read_results(intact_study).fid)


def test_damage_detected_by_analysis_is_repaired_in_same_run(cli, study, intact_study, monkeypatch):
    (study / read_results(study).cell[0]).unlink()
    baseline_file = json.loads((study / "manifest.json").read_text())["baseline"]
    paths_to_corrupt = [study / baseline_file]

    def corrupt_baseline_once():
        if paths_to_corrupt:
            corrupt_tensor_data(paths_to_corrupt.pop())

    call_after_execution(monkeypatch, corrupt_baseline_once)

    assert find_damaged_file(cli("sweep", study)) == baseline_file
    assert read_results(study).equals(read_results(intact_study))
