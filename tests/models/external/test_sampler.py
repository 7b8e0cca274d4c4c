"""Tests of a user's sampling function as an external model."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import cfg_core
from tests.models.external.factories import QUICK_SETTINGS, compute_raw_statistics, load_real_digits, write_sampler
from tests.support import get_mlflow_runs, get_stored_mtimes, read_results, read_verdict

STUDY = [*QUICK_SETTINGS, "sample.w=[1,1.5,2,3]", "score.min_accuracy=0.5"]
SINGLE_CELL_STUDY = [*STUDY, "sample.w=2", "sample.count=50", "score.confirm=false"]


@pytest.fixture
def cached_evaluator(finished_study):
    """Copy a trained evaluator and its reference features to the output directory, so that the test reuses them."""
    for subdirectory in ("references", "checkpoints"):
        shutil.copytree(finished_study / subdirectory, f"out/{subdirectory}")


pytestmark = pytest.mark.usefixtures("cached_evaluator")


@pytest.mark.slow
def test_options_are_swept_and_best_variant_is_confirmed_and_sampled(cli):
    output = cli("evaluate", write_sampler(), *STUDY, "sample.options.grain=[0,90]")
    weights_by_grain = read_results("out").groupby("options.grain").w.agg(list).to_dict()
    assert weights_by_grain == {0: [1, 1.5, 2, 3], 90: [1, 1.5, 2, 3]}
    verdict = read_verdict("out")
    assert verdict["best"]["options.grain"] == 0
    assert verdict["best"]["w"] == pytest.approx(2, abs=0.4)
    assert verdict["confirmed"] is True
    assert len(verdict["others"]) == 1
    assert "From the same noise, it beats “grain=90”" in output

    cli("sample", "out", "--label", "3", "--count", "2", "--out", "threes.npz")
    assert np.array_equal(np.load("threes.npz")["x"], cfg_core.open("out").sample([3, 3]))
    with pytest.raises(cfg_core.InputError, match="sampler"):
        cfg_core.load("out")

    initial_mtimes = get_stored_mtimes("out", "cells")
    cli("evaluate", "out", "sample.options.grain=[0,90,30]", "sample.batch_size=7", "score.confirm=false")
    assert len(get_stored_mtimes("out", "cells").items() - initial_mtimes.items()) == 4

    cli("prune", "out", "--delete")
    pruned_mtimes = get_stored_mtimes("out", "")
    cli("evaluate", "out")
    assert get_stored_mtimes("out", "") == pruned_mtimes


@pytest.mark.slow
def test_checkpoints_are_ranked_and_tracked_as_separate_runs(tracked_cli, shared_mlflow_uri):
    for step, blur in ((200, 80), (1000, 0), (900, 3)):
        Path(f"step{step}.txt").write_text(str(blur))
    tracked_cli("evaluate", write_sampler(), *STUDY, "model.checkpoints=step*.txt", "name=checkpoints")

    assert read_results("out").model.unique().tolist() == ["step200.txt", "step900.txt", "step1000.txt"]
    verdict = read_verdict("out")
    assert {entry["model"] for entry in (verdict["best"], *verdict["ties"])} <= {"step900.txt", "step1000.txt"}
    assert verdict["others"][-1]["model"] == "step200.txt"
    _, runs_by_kind = get_mlflow_runs(shared_mlflow_uri, "checkpoints")
    assert len({run.data.metrics["fid"] for run in runs_by_kind["model"]}) == 3


@pytest.mark.slow
def test_checkpoints_with_equal_distributions_are_tied(cli):
    """The checkpoints differ only in their random numbers, so the paired test must account for independent noise."""
    sampler = write_sampler("default_rng(seed)", "default_rng([seed, int(blur)])", "(grain + blur)", "grain")
    for salt in range(8):
        Path(f"salt{salt}").write_text(str(salt))
    cli("evaluate", sampler, *STUDY, "model.checkpoints=salt*", "score.confirm=false")
    assert len(read_verdict("out")["ties"]) >= 6


@pytest.mark.slow
def test_weight_search_finds_optimum(cli):
    cli("evaluate", write_sampler(), *STUDY, "sample.w={search: [1, 4]}")
    assert read_verdict("out")["best"]["w"] == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize(
    ("replacements", "overrides", "expected_pattern"),
    [
        (["default_rng(seed)", "default_rng()"], [], r"model\.sampler.*same seeds"),
        (["default_rng(seed)", "default_rng([seed, seeds[0]])"], [], r"model\.sampler.*batch"),
        (["(w - 2)", "(2 - 2)"], [], r"w=1\b.*w=1\.5"),
        (["(w - 2)", "(max(w, 1) - 2)"], ["sample.w=[0,1,2]"], r"w=0\b.*w=1\b"),
        (["(w - 2)", "(2 - 2)"], ["sample.w=2"], r"w=2\b.*w=3\b"),
        (['.astype("uint8")', " / 255"], [], r"model\.sampler.*float64.*uint8"),
        (["np.clip(images,", "np.clip(images[1:],"], [], r"model\.sampler.* 1 samples.* 2 seeds"),
        (["np.clip(images, 0, 255)", "np.reshape(images, (-1, 64))"], [], r"model\.sampler.*\(64,\)"),
        (["images = []", "images = [][1]"], [], "IndexError"),
        (["seeds, w, grain=0", "seeds"], [], r"model\.sampler.*\(conditions, seeds\).*\(conditions, seeds, w\)"),
        (["return sample", "return 3"], [], r"model\.sampler.*\bint\b"),
        (["grain=0", "grain"], [], r"sample\.options\.grain"),
        (["checkpoint=None):", "):\n    checkpoint = None"], ["model.checkpoints=[a,b]"], r"model\.checkpoints.*make"),
        ([], ["sample.options.steps=5"], r"sample\.options.*'steps'.*\[grain\]"),
        ([], ["sample.steps=5"], r"sample\.steps.*sample\.options"),
        ([], ["model.checkpoints=absent*.pt"], r"model\.checkpoints.*absent\*\.pt"),
        ([], ["model.checkpoints=[a,b]"], r"model.*\ba and b\b"),
        ([], ["model.classes=[a,b]"], r"model\.classes"),
        ([], ["data.source="], r"data\.source"),
        ([], ["model.pretrained=x"], "pretrained.*sampler"),
    ],
)
def test_invalid_sampler_is_rejected_before_any_cell(cli, replacements, overrides, expected_pattern):
    for checkpoint in ("a", "b"):
        Path(checkpoint).write_text("0")
    output = cli("evaluate", write_sampler(*replacements), *STUDY, *overrides, status=2)
    assert re.search(expected_pattern, output)
    assert not get_stored_mtimes("out", "cells")


@pytest.mark.slow
def test_editing_module_imported_through_sys_path_invalidates_cells(cli):
    Path("repo").mkdir()
    imports = "import sys\nsys.path.insert(0, 'repo')\nimport dependency\n"
    sampler = write_sampler("def make(", f"{imports}def make(", "+ blur", "+ dependency.get_grain()")
    for grain in (0, 100):
        Path("repo/dependency.py").write_text(f"def get_grain(): return {grain}")
        cli("evaluate", sampler, *SINGLE_CELL_STUDY)

    assert len(get_stored_mtimes("out", "cells")) == 2
    assert read_results("out").accuracy[0] < 0.95


@pytest.mark.slow
def test_cell_key_covers_contents_of_file_named_by_option(cli):
    sampler = write_sampler("grain=0):", "file):\n        grain = float(open(file).read())")
    for grain in (0, 0, 100):
        Path("grain.txt").write_text(str(grain))
        cli("evaluate", sampler, *SINGLE_CELL_STUDY, "sample.options.file=grain.txt")
    assert len(get_stored_mtimes("out", "cells")) == 2


def test_modified_or_deleted_checkpoint_is_not_sampled(cli, monkeypatch):
    checkpoint = Path("last.txt")
    checkpoint.write_text("0")
    cli("evaluate", write_sampler(), *SINGLE_CELL_STUDY, "model.checkpoints=last.txt")
    initial_mtimes = get_stored_mtimes("out", "cells")

    # The introduction is printed after planning and before any task runs.
    monkeypatch.setattr("cfg_core.study.runner.print_introduction", lambda plan: checkpoint.write_text("50"))
    assert re.search(r"last\.txt.*changed", cli("evaluate", "out", "sample.w=[2,3]", status=1))
    assert get_stored_mtimes("out", "cells") == initial_mtimes
    assert re.search(r"last\.txt.*changed", cli("sample", "out", status=1))

    checkpoint.unlink()
    assert re.search(r"last\.txt.*model\.checkpoints", cli("sample", "out", status=1))


def test_sampler_receives_labels_in_order_of_model_classes(cli):
    sampler = write_sampler("groups[int(str(condition)[-1])]", "groups[9 - condition]")
    cli("evaluate", sampler, *STUDY, "model.classes=[9,8,7,6,5,4,3,2,1,0]", "sample.w=[2,3]")
    assert read_results("out").accuracy.min() > 0.8

    cli("sample", "out", "--label", "1", "--count", "2", "--adm", "--out", "adm.npz")
    arrays = np.load("adm.npz")
    assert arrays["arr_0"].shape == (2, 8, 8, 3)
    assert arrays["arr_0"].dtype == np.uint8
    assert arrays["arr_1"].tolist() == [8, 8]


@pytest.mark.slow
def test_reference_statistics_suffice_without_real_samples(cli):
    images, _ = load_real_digits()
    np.savez("stats.npz", **compute_raw_statistics(images))
    overrides = [override for override in QUICK_SETTINGS if not override.startswith("data.source=")]
    overrides += ["score.reference=stats.npz", "score.features=raw", "data.size=8", "data.channels=1"]
    output = cli("evaluate", write_sampler(), *overrides, "model.classes=10", "sample.w=[1,1.5,2,3]")

    assert re.search("precision.*recall.*density.*coverage", output, re.IGNORECASE)
    assert not {"precision", "copied"} & set(read_results("out"))
    assert read_verdict("out")["best"]["w"] == pytest.approx(2, abs=0.4)
    assert "Real samples" not in Path("out/report.html").read_text()


def test_bare_weights_file_error_shows_factory_template(cli):
    output = cli("evaluate", "model.pretrained=DiT-XL-2.pt", status=2)
    assert "def load(checkpoint)" in output
    assert "model.checkpoints=DiT-XL-2.pt" in output
