"""Tests of `train.init`: the selection of source models, their initial state, the keys and invalid sources."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import cfg_core
from cfg_core.errors import InputError
from cfg_core.training.batches import BatchLoader
from cfg_core.training.initial_state import read_initial_state
from cfg_core.training.trainer import Trainer
from cfg_core.training.worker import Worker
from tests.conftest import invoke_cli
from tests.execution.backends.processes import run_command
from tests.support import (
    TINY_SETTINGS,
    build_test_plan,
    get_first_training_spec,
    get_stored_mtimes,
    read_results,
    read_verdict,
    write_blobs,
)

SETTINGS = [*TINY_SETTINGS, "train.steps=10", "sweep.p=[0.1,0.5]", "train.bf16=false"]
LABEL_TABLE_KEY = "net.conditioning.label.weight"
# A private Ray instance needs a process that has not imported Ray. This one deletes the source after planning.
SWEEP_WITHOUT_SOURCE = """
from pathlib import Path

from cfg_core.cli.app import main
from cfg_core.reporting import files

begin_run = files.begin_run

def delete_source_and_begin_run(*arguments):
    Path("source.safetensors").unlink(missing_ok=True)
    begin_run(*arguments)

files.begin_run = delete_source_and_begin_run
main("sweep")
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The output directory of a trained study with two values of p and three seeds. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("source") / "study"
    invoke_cli("train", *SETTINGS, "sweep.seeds=3", f"out={output_directory}")
    return output_directory


def find_checkpoint(output_directory, p=0.1, seed=0):
    (path,) = Path(output_directory, "checkpoints").glob(f"p{p}-linear-seed{seed}-*")
    return path


def list_specs(plan):
    specs = []
    for trial in plan.trials.values():
        specs += trial.specs
    return specs


def build_initial_trainer(plan, spec):
    """Copy the source models to the store of `plan`, and return the trainer of `spec` before its first step."""
    plan.sweep_space.init_source.save_copies(plan.sweep_space.source_models, plan.store)
    return Trainer(spec, plan.dataset, Worker(), read_initial_state(plan.store, spec))


def write_digits(labels):
    """Write the digits of the first len(`labels`) classes, renamed to `labels`, and return the data override."""
    digits = load_digits()
    is_selected = digits.target < len(labels)
    images = (digits.images[is_selected] * 15).astype(np.uint8)
    np.savez("digits.npz", x=images, y=np.array(labels)[digits.target[is_selected]])
    return "data.source=digits.npz"


def test_each_trial_and_seed_starts_from_matching_source_model(source):
    plan = build_test_plan(*SETTINGS, "sweep.seeds=[2,1]", f"train.init={source}")
    specs = list_specs(plan)
    assert [(spec.p, spec.seed) for spec in specs] == [(0.1, 2), (0.1, 1), (0.5, 2), (0.5, 1)]

    for spec in specs:
        expected_state = cfg_core.load(find_checkpoint(source, spec.p, spec.seed), device="cpu").state_dict()
        trainer = build_initial_trainer(plan, spec)
        torch.testing.assert_close(trainer.network.state_dict(), expected_state, rtol=0, atol=0)
        assert torch.equal(trainer.optimizer.state["average"], trainer.optimizer.weights)
        assert spec.init.root_seed == spec.seed


def test_added_seed_starts_from_matching_source_model(source):
    space = build_test_plan(*SETTINGS, "sweep.seeds={until_decided: 3}", f"train.init={source}").sweep_space
    point = space.get_corner_points()[1]
    spec = space.replace_seed(space.build_spec(point), 2)
    assert spec.init.root_seed == 2
    assert spec.key == space.build_spec(point, 2).key


def test_omitted_keys_default_to_source_values(source):
    config = build_test_plan("data.source=digits", f"train.init={source}").config
    assert (config.model.net, config.model.width, config.model.depth) == ("mlp", 32, 1)
    assert (config.sweep.p, config.sweep.seeds) == ((0.1, 0.5), (0, 1, 2))
    assert [schedule.name for schedule in config.sweep.schedule] == ["linear"]


def test_key_depends_on_source_content_and_not_on_its_path(source):
    def get_key(*overrides):
        return get_first_training_spec(build_test_plan(*SETTINGS, *overrides)).key

    shutil.copy(find_checkpoint(source), "copy.safetensors")
    key = get_key("train.init=copy.safetensors")
    assert key == get_key(f"train.init={source}")
    assert key != get_key()

    shutil.copy(find_checkpoint(source, p=0.5), "copy.safetensors")
    assert key != get_key("train.init=copy.safetensors")


def test_batches_differ_between_generations_and_are_paired_between_trials(source, cli):
    cli("train", *SETTINGS, f"train.init={source}", "out=second")
    plans = [build_test_plan(*SETTINGS, *init) for init in ([], [f"train.init={source}"], ["train.init=second"])]

    def load_first_batch(spec):
        return BatchLoader(spec, plans[0].dataset, torch.device("cpu")).get_batch(0)

    batches = [load_first_batch(list_specs(plan)[0]) for plan in plans]
    assert len({tuple(batch.t.tolist()) for batch in batches}) == 3
    assert len({tuple(batch.labels.tolist()) for batch in batches}) == 3

    other_trial_batch = load_first_batch(list_specs(plans[1])[2])
    assert torch.equal(other_trial_batch.noise, batches[1].noise)


def test_descendants_of_one_checkpoint_keep_its_root_seed(source, cli):
    cli("train", *SETTINGS, f"train.init={find_checkpoint(source, seed=2)}", "out=second")
    specs = list_specs(build_test_plan(*SETTINGS, "train.init=second"))
    assert len({spec.init.digest for spec in specs}) == 4
    assert {(spec.init.root_seed, spec.init.generation) for spec in specs} == {(2, 2)}


def test_classes_are_matched_by_name_and_gaussian_is_refitted(source):
    plan = build_test_plan(*SETTINGS, write_digits(["3", "7", "new"]), f"train.init={source}")
    spec = get_first_training_spec(plan)
    state = build_initial_trainer(plan, spec).network.state_dict()
    source_state = cfg_core.load(find_checkpoint(source), device="cpu").state_dict()

    assert spec.data.classes == ("3", "7", "new")
    assert torch.equal(state[LABEL_TABLE_KEY], source_state[LABEL_TABLE_KEY][[3, 7, 10, 10]])
    torch.testing.assert_close(state["gaussian.mean"], spec.data.encode(plan.dataset.train[:]).mean(0))


def test_several_conditions_select_source_by_each_p_and_match_each_class_by_name(cli):
    digits = load_digits()
    images = (digits.images * 15).astype(np.uint8)
    for name, styles in (("first", ["bold", "plain"]), ("second", ["italic", "plain"])):
        np.savez(f"{name}.npz", x=images, y=digits.target, style=np.resize(styles, len(images)))
    settings = [*SETTINGS, "data.conditions=[label,style]", "sweep.seeds=1", "sample.w=1"]
    cli("train", *settings, "data.source=first.npz", "sweep.p={label: 0.1, style: [0.2, 0.3]}", "out=first")

    settings += ["data.source=second.npz", "train.init=first"]
    plan = build_test_plan(*settings, "sweep.p={label: 0.1, style: 0.3}")
    network = build_initial_trainer(plan, get_first_training_spec(plan)).network
    (checkpoint,) = Path("first/checkpoints").glob("p0.1-p0.3-*")
    source_table = cfg_core.load(checkpoint, device="cpu").prompt_space.encoders[1].table.weight
    expected_table = torch.stack([source_table.mean(0), source_table[1]])
    assert torch.equal(network.prompt_space.encoders[1].table.weight, expected_table)

    with pytest.raises(InputError, match=r"train\.init.*style.*label"):
        build_test_plan(*settings, "data.conditions=[style,label]")


def test_latents_keep_source_scale_and_codec_is_required(cli):
    Path("codec.py").write_text(
        "from types import SimpleNamespace\n"
        "def build(): return SimpleNamespace(encode=lambda x: x.flatten(1), decode=lambda z: z.view(-1, 1, 8, 8))\n"
    )
    cli("train", *SETTINGS, "sweep.seeds=1", "model.codec=codec.py:build", "out=first")
    digits = load_digits()
    np.savez("faint.npz", x=(digits.images * 2).astype(np.uint8), y=digits.target)

    def get_scale(*overrides):
        return get_first_training_spec(build_test_plan(*SETTINGS, "model.codec=codec.py:build", *overrides)).codec.scale

    assert get_scale("data.source=faint.npz", "train.init=first") == get_scale() != get_scale("data.source=faint.npz")
    with pytest.raises(InputError, match=r"model\.codec"):
        build_test_plan(*SETTINGS, "train.init=first")


def test_weak_model_starts_from_random_weights(source):
    plan = build_test_plan(*SETTINGS, "sample.guidance=autoguidance", "sample.w=2", f"train.init={source}")
    assert {(spec.steps == 10, spec.init is not None) for spec in list_specs(plan)} == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        (["model.width=16"], r"model\.width.* 32"),
        (["sweep.model.depth=[1,2]"], r"model\.depth"),
        (["model.net=unet"], r"model\.net.* mlp"),
        (["model.predicts=noise"], r"model\.predicts"),
        (["sweep.schedule=cosine"], r"sweep\.schedule.* linear"),
        (["sweep.p=0.3"], r"(?s)p=0\.3.*p=0\.1.*p=0\.5"),
        (["sweep.p={range: [0.1, 0.5]}", "sweep.trials=3"], r"sweep\.p"),
        (["sweep.seeds=4"], r"sweep\.seeds=\[0, 1, 2\]"),
        (["sweep.seeds={until_decided: 6}"], r"sweep\.seeds=\[0, 1, 2\]"),
        (["data.size=4"], r"\(1, 8, 8\).*\(1, 4, 4\)"),
        (["model.pretrained=model.py:load"], r"train\.init"),
        (["sweep.train.init=[a,b]"], "'init'"),
        (["train.init=missing"], r"train\.init=.*missing"),
        (["train.init=."], r"train\.init"),
    ],
)
def test_incompatible_config_is_rejected_in_planning(source, overrides, expected_text):
    with pytest.raises(InputError, match=expected_text):
        build_test_plan(*SETTINGS, f"train.init={source}", *overrides)


def test_unusable_source_is_rejected_in_planning(source):
    checkpoint = find_checkpoint(source)
    Path("truncated.safetensors").write_bytes(checkpoint.read_bytes()[:-8])
    for location in ("truncated.safetensors", write_blobs(), source / "manifest.json"):
        with pytest.raises(InputError, match=r"train\.init"):
            build_test_plan(*SETTINGS, f"train.init={location}")

    with pytest.raises(InputError, match="out="):
        build_test_plan(*SETTINGS, f"train.init={source}", f"out={source}")
    with pytest.raises(InputError, match="until_decided=4"):
        build_test_plan(*SETTINGS, f"train.init={checkpoint}", "sweep.seeds={until_decided: 4}")


def test_custom_network_must_have_source_tensors_and_classes(cli):
    Path("nets.py").write_text(
        "from cfg_core.models.networks.mlp import MLP\n"
        "def build_narrow(shape, classes): return MLP(shape, classes, 8, 1)\n"
        "def build_renamed(shape, classes): return MLP(shape, classes, 8, 1)\n"
        "def build_wide(shape, classes): return MLP(shape, classes, 16, 1)\n"
    )
    cli("train", *SETTINGS, "sweep.seeds=1", "model.net=nets.py:build_narrow", "out=first")
    settings = [*SETTINGS, "train.init=first", "out=second"]

    assert get_first_training_spec(build_test_plan(*settings, "model.net=nets.py:build_renamed")).init
    with pytest.raises(InputError, match=r"net\.enter\.weight"):
        build_test_plan(*settings, "model.net=nets.py:build_wide")
    with pytest.raises(InputError, match="'new'"):
        build_test_plan(*settings, "model.net=nets.py:build_narrow", write_digits(["3", "new"]))


def test_study_is_planned_from_its_copies_after_source_is_deleted(source, cli):
    shutil.copytree(source, "first")
    settings = [*SETTINGS, "train.init=first", "out=second"]
    cli("train", *settings)
    mtimes = get_stored_mtimes("second", "checkpoints")
    shutil.rmtree("first")

    cli("prune", "second", "--delete")
    cli("train", *settings)
    assert get_stored_mtimes("second", "checkpoints") == mtimes

    shutil.move("second", "moved")
    cli("train", "moved", "train.steps=11")
    assert len(get_stored_mtimes("moved", "checkpoints")) == 2 * len(mtimes)
    with pytest.raises(InputError, match="seed2"):
        build_test_plan("moved", "sweep.seeds=3")


@pytest.mark.slow
def test_ray_workers_need_no_access_to_source_and_verdict_counts_one_seed(finished_study, cli):

    shutil.copy(find_checkpoint(finished_study, seed=1), "source.safetensors")
    settings = [*SETTINGS, "train.init=source.safetensors", "model.dropout=0.2", "sample.w=[1,2]"]
    cli("train", *settings, "out=local")
    ray_settings = ["out=ray", "train.workers=2", "train.cpus=1", "tracking=false"]
    run_command([sys.executable, "-c", SWEEP_WITHOUT_SOURCE, *settings, *ray_settings])
    assert not Path("source.safetensors").exists()

    states = [cfg_core.load(find_checkpoint(name, seed=1), device="cpu").state_dict() for name in ("ray", "local")]
    torch.testing.assert_close(*states, rtol=0, atol=1e-4)
    assert set(read_results("ray").source_seed) == {1}
    verdict = read_verdict("ray")
    assert verdict["seeds"] == 1
    assert "train.init" in verdict["summary"]
    assert cfg_core.open("ray").sample([0, 1]).shape == (2, 1, 8, 8)

    cli("report", "ray/results.csv", "out=table")
    assert read_verdict("table")["seeds"] == 1
