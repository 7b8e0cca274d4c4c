"""Settings, data builders and assertion helpers that several test modules share."""

import json
import os
import re
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

REPOSITORY_ROOT = Path(__file__).parent.parent
REFERENCE_DIRECTORY = REPOSITORY_ROOT / "tests/reference"
OFFLINE_MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# Overrides for a short study with the default network. `TINY_SETTINGS` also shrinks the network.
SMALL_SETTINGS = [
    "train.steps=60",
    "sweep.p=0.1",
    "sweep.schedule=linear",
    "sweep.seeds=2",
    "sample.w=[0,1,2]",
    "sample.steps=2",
    "sample.count=60",
    "score.judge_steps=150",
]
TINY_SETTINGS = [*SMALL_SETTINGS, "model.width=32", "model.depth=1", "score.min_accuracy=0.1"]

_FIRST_CHART_SELECTOR = "#trade-off-0 .scatterlayer .trace"
_SELECT_OVERFLOWING_SCRIPT = (
    "elements => elements.filter(e => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 4)"
)


def require_dependency(condition, dependency):
    """Skip the test unless `condition` holds. In CI, which installs every `dependency`, fail it instead."""
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(f"requires {dependency}")
    pytest.skip(f"requires {dependency}")


def require_executable(name):
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    path = shutil.which(name)
    require_dependency(path, f"the executable {name}")
    return path


def require_hub_model(name):
    """Return `name`, or skip the test if that Hugging Face model is unavailable."""
    from cfg_core.errors import InputError
    from cfg_core.utils.hub import ModelRepository

    try:
        ModelRepository(name, "test", ["*.json"])
    except InputError:
        require_dependency(False, f"{name} from the Hugging Face hub")
    return name


def require_fashion_mnist():
    """Return the directory of Fashion-MNIST's IDX files, or skip the test if they are not installed."""
    directory = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    require_dependency(directory.is_dir(), "Debian's dataset-fashion-mnist, or its IDX files in $FASHION_MNIST")
    return directory


def build_reference_mixture(schedule="linear"):
    """Return the Gaussian mixture whose exact flows are stored in reference/exact_flows.json."""
    from cfg_core import GaussianMixture

    values = json.loads((REFERENCE_DIRECTORY / "exact_flows.json").read_text())["mixture"]
    return GaussianMixture(values["weights"], values["means"], values["stds"], values["labels"], schedule=schedule)


def sample_normal(*shape, seed=0):
    """Return seeded float64 standard normal values of the given `shape`."""
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def build_split(samples):
    """Return an unlabelled `Split` of the tensor `samples`, in order."""
    from cfg_core.data.dataset import Split

    index = np.zeros((3, len(samples)), np.int64)
    index[0] = np.arange(len(samples))
    return Split(samples.numpy(), index)


def write_blobs(path="blobs.npz", count=600):
    """Write `count` 2-D vectors of three classes, far from the origin, to `path`, and return `path`."""
    labels = np.arange(count) % 3
    centres = np.array([[100, 0], [104, 0], [102, 40]])
    np.savez(path, x=centres[labels] + np.random.default_rng(0).normal(size=(count, 2)) * [0.6, 6], y=labels)
    return path


def prepare_network_data(net):
    """Return the data overrides that the built-in network `net` needs. For "series", write the digits as series."""
    if net != "series":
        return []
    from sklearn.datasets import load_digits

    np.savez("series.npz", x=load_digits().images / 16, y=load_digits().target)
    return [f"data.source={Path('series.npz').absolute()}", "data.kind=values"]


def build_two_class_images(count, side=8):
    """Return uint8 noise images (count, side, side) and their labels (count,): class 0 is dark and class 1 is light."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(0).integers(0, 156, (count, side, side), np.uint8)
    return (noise + 100 * labels[:, None, None]).astype(np.uint8), labels


def load_test_config(*arguments):
    """Return the study config for the command-line `arguments`."""
    from cfg_core.config.loading import load_study, split_arguments

    return load_study(*split_arguments([str(argument) for argument in arguments]))


def build_test_plan(*arguments, trains=True):
    """Return the plan for the command-line `arguments`, without running any task."""
    from cfg_core.study.planning import plan_study

    return plan_study(load_test_config(*arguments), trains)


def get_first_training_spec(plan):
    """Return the training spec at the first corner of the search space of `plan`."""
    return plan.sweep_space.build_spec(plan.sweep_space.get_corner_points()[0])


def build_task_context(plan, device="cpu", **sample_overrides):
    """Return a task context for `plan` on `device`. The keyword arguments override the config's `sample` section."""
    from cfg_core.execution.tasks.context import TaskContext
    from cfg_core.training.worker import Worker

    sample_config = plan.config.sample.model_copy(update=sample_overrides)
    config = plan.config.model_copy(update={"sample": sample_config})
    return TaskContext(config, plan.store, Worker(torch.device(device)))


def run_tasks(plan, tasks):
    """Run `tasks` and their dependencies on the local backend."""
    from cfg_core.execution.backends.local import run_locally

    plan.scheduler.submit_tasks(tasks)
    run_locally(plan.config, plan.scheduler, [list(plan.scheduler.pending_tasks.values())], lambda waiting: None)


def call_after_execution(monkeypatch, callback):
    """Call `callback` after the local backend has finished, and before the report is written."""
    from cfg_core.execution.backends.local import run_locally

    def run_then_call(*arguments):
        run_locally(*arguments)
        callback()

    monkeypatch.setattr("cfg_core.study.runner.run_locally", run_then_call)


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def build_test_trainer(*settings, worker=None):
    """Return a trainer for the first model of the study with `settings`, and the study's plan."""
    from cfg_core.training.trainer import Trainer
    from cfg_core.training.worker import Worker

    plan = build_test_plan(*settings)
    return Trainer(get_first_training_spec(plan), plan.dataset, worker or Worker()), plan


def get_ema_weights(trainer):
    """Return the EMA parameters of `trainer` as one flat tensor."""
    with trainer.use_ema_weights() as network:
        return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def read_results(output_directory):
    """Return a study's results.csv as a data frame, with exact floats."""
    return pd.read_csv(Path(output_directory) / "results.csv", float_precision="round_trip")


def read_verdict(output_directory):
    """Return a study's parsed verdict.json."""
    return json.loads((Path(output_directory) / "verdict.json").read_text())


def get_stored_mtimes(output_directory, subdirectory):
    """Return the modification time in nanoseconds of each safetensors file below `subdirectory`, by file name."""
    paths = Path(output_directory, subdirectory).rglob("*.safetensors")
    return {path.name: path.stat().st_mtime_ns for path in paths}


def read_directory_contents(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def get_mlflow_runs(uri, name):
    """Return a client for `uri`, and the runs of the experiment `name` grouped by their "kind" tag."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs_by_kind = {}
    for run in client.search_runs([client.get_experiment_by_name(name).experiment_id], max_results=50_000):
        runs_by_kind.setdefault(run.data.tags["kind"], []).append(run)
    return client, runs_by_kind


@contextmanager
def launch_browser():
    """Yield a Playwright Chromium browser that can reach only 127.0.0.1. Only one may be open at a time."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=require_executable("chromium"), args=arguments)
        yield browser
        browser.close()


@contextmanager
def open_browser_page(width=1200, browser=None, **options):
    """Yield a page in a new profile of `browser`, or of a newly launched browser if it is None."""
    with ExitStack() as stack:
        browser = browser or stack.enter_context(launch_browser())
        context = stack.enter_context(browser.new_context(viewport={"width": width, "height": 900}, **options))
        yield context.new_page()


@contextmanager
def open_report_in_browser(path, width=1200, **options):
    """Open the report at `path` offline, and wait for its first chart.

    Yields:
        The page, and a list to which every console error, page error and network request is appended.
    """
    problems = []

    def record_console_error(message):
        if message.type == "error":
            problems.append(message.text)

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            problems.append(request.url)

    with open_browser_page(width, offline=True, **options) as page:
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", record_network_request)
        page.goto(Path(path).absolute().as_uri())
        page.wait_for_selector(_FIRST_CHART_SELECTOR, state="attached")
        yield page, problems


def assert_report_fits(path, browser=None):
    """Assert that the report at `path` renders without overflow or errors at desktop and phone widths.

    If $SCREENSHOTS names a directory, a screenshot at each width is saved there.

    Returns:
        The visible text of the report.
    """
    screenshot_directory = os.environ.get("SCREENSHOTS")
    with open_report_in_browser(path, 1200, browser=browser) as (page, problems):
        for width in (1200, 390):
            if width != page.viewport_size["width"]:
                # The legends' heights are computed when the page loads.
                page.set_viewport_size({"width": width, "height": 900})
                page.reload()
                page.wait_for_selector(_FIRST_CHART_SELECTOR, state="attached")

            assert page.evaluate("document.documentElement.scrollWidth") == width
            containers = page.locator("aside, aside ul, .classes, #ranking .scroll")
            assert containers.evaluate_all(_SELECT_OVERFLOWING_SCRIPT) == []
            assert not re.search(r"\b(nan|None|undefined)\b(?! of)", page.inner_text("body"))
            if screenshot_directory:
                page.screenshot(path=f"{screenshot_directory}/{Path.cwd().name}-{width}.png", full_page=True)
        assert problems == []
        return page.inner_text("body")
