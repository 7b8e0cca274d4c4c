"""The test environment, and the fixtures that all test packages share."""

import json
import os
import sys
from functools import partial

import pytest
import torch
from hypothesis import settings

from tests.support import OFFLINE_MLFLOW_ENVIRONMENT, TINY_SETTINGS

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
os.environ.update(OFFLINE_MLFLOW_ENVIRONMENT, HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Otherwise idle OpenMP threads of subprocesses spin on the busy cores.
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "CFG_CORE_REPORTS", "CFG_CORE_MIRROR"):
    os.environ.pop(name, None)
torch.set_num_threads(1)


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # All other tests expect exact CPU results.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache_directory(tmp_path_factory):
    """Use a temporary cache directory for the test session."""
    os.environ["CFG_CORE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    """Run each test in an empty working directory, and restore `sys.path` afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # A study adds the directory of the user's code.


@pytest.fixture(autouse=True)
def _disable_timed_progress_lines(monkeypatch):
    """Keep a test's output independent of its duration."""
    monkeypatch.setattr("cfg_core.utils.progress._MIN_LOG_INTERVAL_SECONDS", float("inf"))


@pytest.fixture(scope="session")
def shared_mlflow_uri(tmp_path_factory):
    """The URI of an MLflow database for tests that do not inspect it. Creating its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def invoke_cli(*arguments, status=0, engine="local", tracking=False):
    """Run a cfg-core command in this process, assert that it exits with `status`, and return its output.

    `engine` and `tracking` are appended as overrides to the commands that accept them.
    """
    from typer.testing import CliRunner

    from cfg_core.cli.app import app

    command_line = [str(argument) for argument in arguments]
    if command_line[0] in ("sweep", "train", "evaluate", "distill"):
        command_line += [f"engine={engine}", f"tracking={tracking}"]
    elif command_line[0] == "report":
        command_line += [f"tracking={tracking}"]
    result = CliRunner().invoke(app, command_line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def cli():
    """A function that runs a command in this process, by default on the local backend and without MLflow."""
    return invoke_cli


@pytest.fixture
def tracked_cli(monkeypatch, shared_mlflow_uri):
    """Like `cli`, with MLflow tracking to the shared database."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_mlflow_uri)
    return partial(invoke_cli, tracking=True)


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory):
    """The output directory of a small study with four trials. Tests must not modify it.

    The study runs in float32, so that its samples match those of the Python API.
    """
    output_directory = tmp_path_factory.mktemp("finished") / "study"
    invoke_cli(
        "sweep",
        *TINY_SETTINGS,
        f"out={output_directory}",
        "sweep.p=[0.1,0.5]",
        "sweep.schedule=[linear,cosine]",
        "sample.count=300",
        "train.bf16=false",
    )
    return output_directory


@pytest.fixture(scope="session")
def clip_directory(tmp_path_factory):
    """The directory of a tiny CLIP model with random weights."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    directory = tmp_path_factory.mktemp("clip")
    words = ["<pad>", "<unk>", "digit", *map(str, range(10)), "<end>"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 13)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 14, "eos_token_id": 13, "bos_token_id": 1, "max_position_embeddings": 16},
        vision_config=sizes | {"image_size": 16, "patch_size": 8},
    )
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(directory)
    processor_config = {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor_config))
    return directory
