"""Cache keys cover every file that user code imports or reads, and no other file."""

import contextlib
import importlib
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import yaml

import cfg_core
from cfg_core.errors import InputError
from cfg_core.storage.store import Store
from cfg_core.user_code import UserCode
from cfg_core.user_code.locations import is_system_file, is_untracked
from cfg_core.user_code.session import start_session, verify_dependencies
from cfg_core.utils.hashing import compute_hash
from tests.execution.backends.processes import SWEEP_COMMAND, build_clean_environment, run_command
from tests.support import SMALL_SETTINGS, TINY_SETTINGS, build_test_plan, get_first_training_spec, read_results

IMPORTS_SOURCE = """
import functools, glob, importlib, importlib.util, json, os, sys, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np, pandas as pd, safetensors, safetensors.torch, torch, yaml
SOURCE_DIRECTORY = Path(__file__).parent
"""
# Each kind of user code scales its output by get_gain().
COMPONENTS_SOURCE = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x, t, y):
        return self.layer(x) * get_gain()

class Codec:
    def encode(self, x):
        return x.flatten(1) * get_gain()

    def decode(self, latents):
        return latents.reshape(-1, 1, 8, 8) / get_gain()

def rule(conditional, unconditional, w):
    return conditional + get_gain() * (w - 1) * (conditional - unconditional)

def metric(samples):
    return samples.float().mean((1, 2, 3)) * get_gain()

def build_evaluator():
    return lambda x: x.flatten(1)[:, :10] * get_gain()

def build_sampler():
    return lambda conditions, seeds, w: torch.full((len(seeds), 1, 8, 8), int(get_gain() + w), dtype=torch.uint8)

def build_model():
    from sklearn.datasets import load_digits
    import cfg_core
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1)
    means = torch.stack([images[digits.target == label].mean(0) for label in range(10)])
    model = cfg_core.GaussianMixture(torch.ones(10), means, torch.full_like(means, 0.4), range(10), "linear")
    return lambda x, t, y: model.velocity(x, t, y) + 0 * get_gain()
"""
COMPONENT_SETTINGS = {
    "network": ["model.net=user.py:Net"],
    "codec": ["model.codec=user.py:Codec"],
    "rule": ["sample.guidance=user.py:rule"],
    "metric": ["score.metrics=user.py:metric"],
    "evaluator": ["score.judge=user.py:build_evaluator"],
    "sampler": ["data.source=digits", "model.sampler=user.py:build_sampler"],
    "pretrained": ["model.pretrained=user.py:build_model", "model.null_label=10"],
}
READ_GAIN_EXPRESSION = "float((SOURCE_DIRECTORY / 'gain.txt').read_text())"
READER_EXPRESSIONS = {
    "open": "float(open('gain.txt').read())",
    "yaml": "yaml.safe_load(open(SOURCE_DIRECTORY / 'gain.txt'))",
    "numpy": "float(np.load(SOURCE_DIRECTORY / 'gain.npy', mmap_mode='r+')[0])",
    "pandas": "float(pd.read_parquet(SOURCE_DIRECTORY / 'gain.parquet').gain[0])",
    "torch": "float(torch.load(SOURCE_DIRECTORY / 'gain.pt'))",
    "load_file": "float(safetensors.torch.load_file(SOURCE_DIRECTORY / 'gain.safetensors')['gain'])",
    "safe_open": "float(safetensors.safe_open('gain.safetensors', 'np').get_tensor('gain')[0])",
    "thread": f"ThreadPoolExecutor(1).submit(lambda: {READ_GAIN_EXPRESSION}).result()",
    "listdir": "len(os.listdir(SOURCE_DIRECTORY / 'items'))",
    "path_glob": "len(list(SOURCE_DIRECTORY.glob('items/*.item')))",
    "glob": "len(glob.glob('**/*.item', recursive=True))",
    "exists": "1 + (SOURCE_DIRECTORY / 'items' / '1.item').exists()",
    "import_module": "sys.path.insert(0, str(SOURCE_DIRECTORY / 'lib')) or importlib.import_module('gains').GAIN",
    "spec": "(spec := importlib.util.spec_from_file_location('m', 'lib/gains.py')).loader.exec_module("
    "module := importlib.util.module_from_spec(spec)) or module.GAIN",
}
STUDY_SETTINGS = [
    *SMALL_SETTINGS,
    "sweep.seeds=1",
    "sample.w=[1,2]",
    "score.judge_steps=60",
    "score.confirm=false",
    "train.bf16=false",
]
NETWORK_SIZE_SETTINGS = ["model.width=32", "model.depth=1"]


def write_code(body, expression="GAIN"):
    """Write user.py with the module-level code `body`, a `get_gain` that returns `expression`, and all components."""
    Path("user.py").write_text(
        f"{IMPORTS_SOURCE}\n{body}\ndef get_gain():\n    return {expression}\n{COMPONENTS_SOURCE}"
    )


def write_text_with_fixed_time(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    os.utime(path, (1e9, 1e9))


def write_gain(gain):
    """Write `gain` in every file format. Each text file keeps its size and its modification time."""
    write_text_with_fixed_time("gain.txt", str(gain))
    write_text_with_fixed_time("lib/gains.py", f"GAIN = {gain}")
    np.save("gain.npy", [float(gain)])
    pd.DataFrame({"gain": [gain]}).to_parquet("gain.parquet")
    torch.save(torch.tensor(gain), "gain.pt")
    safetensors.torch.save_file({"gain": torch.tensor([gain])}, "gain.safetensors")
    shutil.rmtree("items", ignore_errors=True)
    for index in range(gain):
        write_text_with_fixed_time(f"items/{index}.item", "")


def get_cell_key(*settings):
    return build_test_plan(*settings).evaluations[-1].task.key


def assert_key_depends_on_gain(*settings):
    """Assert that editing the gain files changes the cell key, and that reverting the edit restores it."""
    keys = []
    for gain in (1, 2, 1):
        write_gain(gain)
        keys.append(get_cell_key(*settings))
    assert keys[0] == keys[2] != keys[1]


def get_result_mtimes(output_directory):
    return {path.name: path.stat().st_mtime_ns for path in Path(output_directory).rglob("*.safetensors")}


@pytest.mark.parametrize("component", COMPONENT_SETTINGS)
@pytest.mark.parametrize(
    ("body", "expression"),
    [("from gains import GAIN", "GAIN"), (f"cached = functools.cache(lambda: {READ_GAIN_EXPRESSION})", "cached()")],
    ids=["module_on_path", "cached_lazy_read"],
)
def test_component_key_covers_dependencies(component, body, expression):
    sys.path.append(str(Path("lib").absolute()))
    write_code(body, expression)
    assert_key_depends_on_gain(*COMPONENT_SETTINGS[component])


@pytest.mark.parametrize("reader", READER_EXPRESSIONS)
def test_key_covers_file_for_every_reader_api(reader, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write_code(f"GAIN = {READER_EXPRESSIONS[reader]}")
    for gain in (1, 2):
        write_gain(gain)
        metric = build_test_plan(*COMPONENT_SETTINGS["metric"]).evaluation_spec.metrics[0]
        assert metric(torch.ones(1, 1, 8, 8), ["a prompt"], []).item() == gain
    assert_key_depends_on_gain(*COMPONENT_SETTINGS["metric"])


def test_key_covers_module_already_imported_by_caller(monkeypatch):
    write_gain(3)
    monkeypatch.syspath_prepend("lib")
    importlib.import_module("gains")
    write_code("GAIN = importlib.import_module('gains').GAIN")
    assert_key_depends_on_gain(*COMPONENT_SETTINGS["metric"])


def test_key_without_dependencies_equals_source_digest():
    write_code("SOURCE_DIRECTORY.resolve()\nimport scipy.stats", "1")
    spec = get_first_training_spec(build_test_plan(*COMPONENT_SETTINGS["network"]))
    source_key = compute_hash("user", "Net", {"user.py": Path("user.py").read_text()}, None)
    assert spec.net.extend_key(spec.net.key) == source_key


def test_metric_dependency_does_not_change_key_of_network_in_same_module():
    write_code(f"def reward(samples):\n    return metric(samples) * {READ_GAIN_EXPRESSION}", "1")
    write_gain(1)
    key_without_metric = get_first_training_spec(build_test_plan(*COMPONENT_SETTINGS["network"])).key
    assert (
        get_first_training_spec(build_test_plan(*COMPONENT_SETTINGS["network"], "score.metrics=user.py:reward")).key
        == key_without_metric
    )


@pytest.mark.parametrize("option", ["gain.txt", "{directory}/gain.txt", "items", "{directory}/items"])
def test_key_covers_path_in_rule_option(option):
    write_code(
        "def scaled(conditional, table):\n    path = Path(table)\n"
        "    return conditional * (len(list(path.iterdir())) if path.is_dir() else float(path.read_text()))"
    )
    assert_key_depends_on_gain(
        f"sample.guidance={{name: user.py:scaled, table: {option.format(directory=Path.cwd())}}}"
    )


def test_editing_option_file_does_not_change_keys_of_other_rule():
    write_code("def scaled(conditional, table):\n    return conditional * float(Path(table).read_text())")
    rules = [f"{{name: user.py:scaled, table: {Path(name).absolute()}}}" for name in ("a.txt", "b.txt")]
    Path("a.txt").write_text("1")
    keys = []
    for gain in "23":
        Path("b.txt").write_text(gain)
        keys.append(
            [
                row.task.key
                for row in build_test_plan(*TINY_SETTINGS, f"sample.guidance=[{', '.join(rules)}]").evaluations
            ]
        )
    assert keys[0][0] == keys[1][0]
    assert keys[0][-1] != keys[1][-1]


SIDE_EFFECTS_SOURCE = """
if not (SOURCE_DIRECTORY / "log.txt").exists():
    print("started", file=open(SOURCE_DIRECTORY / "log.txt", "w"))
if not (SOURCE_DIRECTORY / "cached.pt").exists():
    torch.save(torch.tensor(float((SOURCE_DIRECTORY / "gain.txt").read_text())), SOURCE_DIRECTORY / "cached.pt")
GAIN = float(torch.load(SOURCE_DIRECTORY / "cached.pt"))
os.listdir(SOURCE_DIRECTORY)
list(SOURCE_DIRECTORY.glob("out/**/*"))

def touch_files():
    print(os.urandom(4), file=open(SOURCE_DIRECTORY / "log.txt", "a"))
    if os.path.exists("/proc/uptime"):
        open("/proc/uptime").read()
    with tempfile.TemporaryDirectory() as directory:
        torch.save(torch.rand(1), Path(directory, "value.pt"))
        torch.load(Path(directory, "value.pt"))
    return GAIN
"""


@pytest.mark.slow
def test_unchanged_rerun_computes_nothing_despite_logs_caches_and_temporary_files(cli):
    write_gain(1)
    write_code(SIDE_EFFECTS_SOURCE, "touch_files()")
    cli("sweep", *STUDY_SETTINGS, *COMPONENT_SETTINGS["network"], "out=out")
    original_mtimes = get_result_mtimes("out")
    cli("sweep", "out")
    assert get_result_mtimes("out") == original_mtimes
    cfg_core.load(Path("out", read_results("out").checkpoint[0]))


LATE_READ_SOURCE = f"""
read_gain = functools.cache(lambda: {READ_GAIN_EXPRESSION})

def late_rule(conditional, unconditional, w, t):
    gain = read_gain() if t > 0.6 else 1
    return conditional + gain * (w - 1) * (conditional - unconditional)

class LateNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x, t, y):
        return super().forward(x) * (read_gain() if (t > 0.6).any() else 1)
"""


@pytest.mark.parametrize(
    "settings", [["sample.guidance=user.py:late_rule", *NETWORK_SIZE_SETTINGS], ["model.net=user.py:LateNet"]]
)
@pytest.mark.slow
def test_worker_only_dependency_is_covered_after_move_and_edit(cli, settings, monkeypatch, tmp_path):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    write_gain(1)
    write_code(LATE_READ_SOURCE)
    cli("sweep", *STUDY_SETTINGS, *settings, "out=out")
    original_mtimes = get_result_mtimes("out")
    first_scores = read_results("out").fid.tolist()
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    cli("sweep", *STUDY_SETTINGS, *settings, "out=out")
    assert get_result_mtimes("out") == original_mtimes

    write_gain(5)
    cli("sweep", *STUDY_SETTINGS, *settings, "out=out")
    cli("sweep", *STUDY_SETTINGS, *settings, "out=new")
    assert read_results("out").fid.tolist() == read_results("new").fid.tolist() != first_scores


def test_dependency_edited_during_run_fails_cells(cli, monkeypatch):
    write_gain(1)
    write_code("", READ_GAIN_EXPRESSION)
    monkeypatch.setattr("cfg_core.study.runner.describe_local_resources", lambda *arguments: write_gain(2))
    output = cli("sweep", *STUDY_SETTINGS, *NETWORK_SIZE_SETTINGS, *COMPONENT_SETTINGS["metric"], "out=out", status=1)
    assert "gain.txt" in output
    assert not list(Path("out").glob("cells/*"))


def test_checkpoint_is_rejected_while_dependency_differs(cli):
    sys.path.append(str(Path("lib").absolute()))
    write_gain(1)
    write_code(f"from gains import GAIN\nGAIN *= {READ_GAIN_EXPRESSION}")
    cli("train", *STUDY_SETTINGS, *COMPONENT_SETTINGS["network"], "out=out")
    (checkpoint,) = Path("out/checkpoints").glob("p0.1-*")
    for path, text in (("gain.txt", "2"), ("lib/gains.py", "GAIN = 2")):
        write_text_with_fixed_time(path, text)
        with pytest.raises(InputError, match=path):
            cfg_core.load(checkpoint)
        write_gain(1)
        cfg_core.load(checkpoint)

    write_text_with_fixed_time("other/gains.py", "GAIN = 1")
    sys.path.insert(0, str(Path("other").absolute()))
    cfg_core.load(checkpoint)
    write_text_with_fixed_time("other/gains.py", "GAIN = 2")
    with pytest.raises(InputError, match=r"other/gains\.py"):
        cfg_core.load(checkpoint)


def test_checkpoint_is_rejected_after_file_is_added_to_listed_directory(cli):
    write_gain(1)
    write_code("GAIN = sum(1 + len(path.read_text()) for path in SOURCE_DIRECTORY.glob('items/*'))")
    cli("train", *STUDY_SETTINGS, *COMPONENT_SETTINGS["network"], "out=out")
    (checkpoint,) = Path("out/checkpoints").glob("p0.1-*")
    cfg_core.load(checkpoint)
    Path("items/1.item").touch()
    with pytest.raises(InputError, match=r"items/1\.item"):
        cfg_core.load(checkpoint)


def test_worker_runs_stored_code_that_has_no_recorded_dependencies():
    write_gain(3)
    write_code(f"GAIN = {READ_GAIN_EXPRESSION}")
    stored = UserCode.from_mapping(
        UserCode.from_reference("user.py:get_gain", "test").model_dump(exclude={"dependencies"})
    )
    stored.require_trust("checkpoint", trust_code=True)
    start_session(Store("out"))
    assert pickle.loads(pickle.dumps(stored)).call_factory() == 3
    verify_dependencies()
    assert not Path("out/dependencies").exists()


def test_adaptive_sweep_measure_key_covers_rule_dependencies():
    write_code("", READ_GAIN_EXPRESSION)
    measure_keys = []
    for gain in (1, 2):
        write_gain(gain)
        measure_keys.append(
            build_test_plan(*COMPONENT_SETTINGS["rule"], "sweep.early_stop=true").sweep_state.evaluation_digest
        )
    assert measure_keys[0] != measure_keys[1]


def test_evaluator_with_dropout_is_rejected():
    write_code("def build_noisy_evaluator():\n    return lambda x: torch.nn.functional.dropout(x.flatten(1))[:, :10]")
    with pytest.raises(InputError, match=r"score\.judge.*dropout"):
        build_test_plan("score.judge=user.py:build_noisy_evaluator")


@pytest.mark.slow
def test_file_that_only_ray_workers_read_is_covered(cli):
    write_gain(1)
    write_code(LATE_READ_SOURCE)
    settings = [*STUDY_SETTINGS, "model.net=user.py:LateNet", "sample.guidance=user.py:late_rule", "train.cpus=1"]
    run_command([*SWEEP_COMMAND, *settings, "tracking=false", "out=ray"], env=build_clean_environment())
    original_mtimes = get_result_mtimes("ray")
    first_scores = read_results("ray").fid.tolist()
    cli("sweep", *settings, "out=ray")
    assert get_result_mtimes("ray") == original_mtimes
    write_gain(2)
    cli("sweep", *settings, "out=ray")
    assert read_results("ray").fid.tolist() != first_scores


def test_checkpoint_locates_dependencies_after_move_and_source_edit(cli, monkeypatch, tmp_path):
    Path("project/src").mkdir(parents=True)
    monkeypatch.chdir("project/src")
    write_gain(2)
    write_code(
        f"sys.path.insert(0, str(SOURCE_DIRECTORY / 'lib'))\nfrom gains import GAIN\nGAIN *= {READ_GAIN_EXPRESSION}"
    )
    cli("train", *STUDY_SETTINGS, *COMPONENT_SETTINGS["network"], f"out={tmp_path}/project/out")
    monkeypatch.chdir(tmp_path)
    (checkpoint,) = Path("project/out/checkpoints").glob("p0.1-*")
    expected = cfg_core.sample(cfg_core.load(checkpoint), [0, 1])
    shutil.copy(checkpoint, "copy.safetensors")

    Path("project").rename("moved")
    checkpoint = Path("moved", *checkpoint.parts[1:])
    assert torch.equal(cfg_core.sample(cfg_core.load(checkpoint), [0, 1]), expected)
    with pytest.raises(InputError, match=r"gain\.txt.*working directory"):
        cfg_core.load("copy.safetensors")
    with contextlib.chdir("moved"):
        assert torch.equal(cfg_core.sample(cfg_core.load(tmp_path / "copy.safetensors"), [0, 1]), expected)

    Path("moved/src/gain.txt").write_text("3")
    with pytest.raises(InputError, match=r"moved/src/gain\.txt was edited"):
        cfg_core.load(checkpoint)
    Path("moved/src/gain.txt").write_text("2")
    Path("moved/src/user.py").write_text("raise SystemExit")
    assert torch.equal(cfg_core.sample(cfg_core.load(checkpoint), [0, 1]), expected)


@pytest.mark.parametrize(
    ("body", "expression"),
    [("from registered import GAIN", "GAIN"), ("", "importlib.import_module('registered').GAIN")],
    ids=["on_import", "in_a_call"],
)
def test_module_that_cannot_be_imported_twice_is_reused_while_unchanged(body, expression, monkeypatch):
    monkeypatch.setattr(np, "registered_names", [], raising=False)
    write_gain(2)
    Path("registered.py").write_text(
        f"{IMPORTS_SOURCE}assert not np.registered_names\nnp.registered_names.append('gain')\n"
        f"GAIN = {READ_GAIN_EXPRESSION}"
    )
    write_code(body, expression)
    settings = (
        [*COMPONENT_SETTINGS["metric"], *COMPONENT_SETTINGS["evaluator"]] if body else COMPONENT_SETTINGS["metric"]
    )
    assert get_cell_key(*settings) == get_cell_key(*settings)

    write_code(body, f"3 * {expression}")
    metric = build_test_plan(*settings).evaluation_spec.metrics[0]
    assert metric(torch.ones(1, 1, 8, 8), ["a prompt"], []).item() == 6
    assert str(Path("gain.txt").absolute()) in metric.code.dependencies

    write_gain(5)
    with pytest.raises(InputError, match=r"gain\.txt.*restart"):
        build_test_plan(*settings)


def test_run_and_sample_preserve_caller_modules(monkeypatch):
    write_code("", "1")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "user", raising=False)
    module = importlib.import_module("user")
    search_path = list(sys.path)
    settings = {}
    for setting in STUDY_SETTINGS:
        key, value = setting.split("=")
        settings[key] = yaml.safe_load(value)
    cfg_core.run("digits", settings | {"model.net": "user.py:Net", "tracking": False}).sample([0])
    assert sys.modules["user"] is module
    assert sys.path == search_path


SUBPROCESS_SAMPLER_SOURCE = """
import subprocess

def build_external_sampler():
    def sample(conditions, seeds, w):
        subprocess.run(f"echo {w} {' '.join(map(str, seeds))} > scratch/values.txt", shell=True, check=True)
        (path,) = SOURCE_DIRECTORY.glob("scratch/*.txt")
        weight, *values = path.read_text().split()
        images = np.stack([np.random.default_rng(int(value)).integers(0, 100, (8, 8)) for value in values])
        return (float(weight) * images).astype("uint8")

    return sample
"""


@pytest.mark.slow
def test_sampler_subprocess_output_is_not_dependency(cli):
    Path("scratch").mkdir()
    write_code(SUBPROCESS_SAMPLER_SOURCE, "1")
    settings = ["sample.w=[1,2]", "sample.count=50", "score.judge_steps=60", "score.confirm=false", "out=out"]
    cli("evaluate", "data.source=digits", "model.sampler=user.py:build_external_sampler", *settings)
    original_mtimes = get_result_mtimes("out")
    cli("evaluate", "out")
    assert get_result_mtimes("out") == original_mtimes


@pytest.mark.parametrize("variable", ["HF_HOME", "TORCH_HOME"])
def test_user_file_next_to_library_cache_is_tracked(variable, monkeypatch):
    monkeypatch.setenv(variable, "/scratch/user")
    assert not is_untracked("/scratch/user/weights.pt", "/project", None)
    assert is_untracked("/scratch/user/hub/weights.pt", "/project", None)


def test_project_file_in_system_directory_is_tracked():
    assert not is_system_file("/usr/src/app/weights/model.pt", "/usr/src/app/code")
    assert is_system_file("/usr/share/fonts/sans.ttf", "/usr/src/app/code")
