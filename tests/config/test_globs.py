"""Tests of globs in the config keys that take paths."""

import re
from pathlib import Path

import pytest

from cfg_core.config.loading import load_study, parse_overrides
from cfg_core.errors import InputError
from cfg_core.models.external.resolver import expand_checkpoint_patterns
from tests.support import load_test_config

FACTORY_OVERRIDE = "model.pretrained=glue.py:load"


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def get_checkpoint_names(config):
    return [str(Path(path).relative_to(Path.cwd())) for path in expand_checkpoint_patterns(config.model.checkpoints)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("*.ckpt", ["2.ckpt", "10.ckpt"]),
        ("?.ckpt", ["2.ckpt"]),
        ("[0-9]*.ckpt", ["2.ckpt", "10.ckpt"]),
        ("[*.ckpt]", ["2.ckpt", "10.ckpt"]),
        ("[*.ckpt, b.pt]", ["2.ckpt", "10.ckpt", "b.pt"]),
        ("[?.pt,'*.ckpt']", ["b.pt", "2.ckpt", "10.ckpt"]),
        ("ckpt-[0-9]*.pt", ["ckpt-1.pt"]),
        ("[ckpt-[0-9]*.pt, [ab].pt]", ["ckpt-1.pt", "b.pt"]),
        ("[my runs/*/*.pt , b.pt]", ["my runs/a/last.pt", "b.pt"]),
        ("**/last.pt", ["my runs/a/last.pt"]),
        ("literal[1].bin", ["literal[1].bin"]),
    ],
)
def test_checkpoint_glob_override_is_expanded(value, expected):
    create_files("2.ckpt", "10.ckpt", "b.pt", "ckpt-1.pt", "ckpt-x.pt", "my runs/a/last.pt")
    create_files("literal[1].bin", "literal1.bin")
    assert get_checkpoint_names(load_test_config(FACTORY_OVERRIDE, f"model.checkpoints={value}")) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[1,2],[3]]", [[1, 2], [3]]),
        ("{a: [1], b: [2], c: {d: 3}}", {"a": [1], "b": [2], "c": {"d": 3}}),
        ('{"a":"x*, y", "b":[1]}', {"a": "x*, y", "b": [1]}),
        ("{name: dinov2, weights: *.pt}", {"name": "dinov2", "weights": "*.pt"}),
        ("[rule*.py:step, it's]", ["rule*.py:step", "it's"]),
        ("a cat, or a dog?", "a cat, or a dog?"),
    ],
)
def test_quoting_globs_preserves_yaml_structure(text, expected):
    assert parse_overrides([f"key={text}"]) == {"key": expected}


def test_glob_is_relative_to_study_file():
    create_files("run[1]/a.ckpt", "run[1]/set.npz", "b.ckpt")
    Path("run[1]/s.yaml").write_text("data: {source: '*.npz'}\nmodel: {pretrained: 'g.py:f', checkpoints: '*.ckpt'}")
    config = load_test_config("run[1]/s.yaml")
    assert get_checkpoint_names(config) == ["run[1]/a.ckpt"]
    assert config.data.source == str(Path("run[1]/set.npz").absolute())


@pytest.mark.parametrize("value", ["*.ckpt", "[*.ckpt]", "[ckpt-[0-9].pt]", "**/a.pt"])
def test_error_for_unquoted_glob_in_file_suggests_quotes(value):
    Path("s.yaml").write_text(f"model:\n  checkpoints: {value}\n")
    with pytest.raises(InputError, match=r"line 2.*in quotes"):
        load_test_config("s.yaml")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("{a,b}*.pt", ["a1.pt", "b1.pt"]),
        ("{a,b}1.pt", ["a1.pt", "b1.pt"]),
        ("{a,b}{1,2}.pt", ["a1.pt", "a2.pt", "b1.pt", "b2.pt"]),
        ("[{a,b}*.pt]", ["a1.pt", "b1.pt"]),
    ],
)
@pytest.mark.parametrize("is_in_file", [False, True])
def test_error_for_brace_glob_suggests_working_list(value, expected, is_in_file):
    create_files(*expected, "c1.pt")
    Path("s.yaml").write_text(f"model:\n  checkpoints: {value}\n")
    with pytest.raises(InputError, match="braces") as error:
        load_test_config("s.yaml" if is_in_file else f"model.checkpoints={value}")

    (suggestion,) = re.findall(r'\[".*"\]', str(error.value))
    assert get_checkpoint_names(load_test_config(FACTORY_OVERRIDE, f"model.checkpoints={suggestion}")) == expected


@pytest.mark.parametrize("key", ["data.source", "data.prompts", "score.reference", "model.codec"])
def test_single_path_key_requires_exactly_one_match(key):
    section, name = key.split(".")
    with pytest.raises(InputError, match=rf"{key}: .*\*\.npz"):
        load_test_config("digits", f"{key}=*.npz")
    create_files("a.npz")
    for config in (load_test_config("digits", f"{key}=*.npz"), load_study("digits", {key: Path("*.npz")})):
        assert getattr(getattr(config, section), name) == str(Path("a.npz").absolute())
    create_files("b.npz")
    with pytest.raises(InputError, match=rf"(?s){key}\b.*a\.npz.*b\.npz"):
        load_test_config("digits", f"{key}=*.npz")


def test_override_replaces_ambiguous_glob():
    create_files("a.npz", "b.npz")
    Path("s.yaml").write_text("data: {source: '*.npz'}")
    assert load_test_config("s.yaml", "data.source=b*").data.source == str(Path("b.npz").absolute())


def test_multiple_path_keys_take_every_match(tmp_path):
    create_files("unet-2/config.json", "unet-10/config.json", "metric_a.py", "metric_b.py")
    config = load_test_config("model.pretrained=unet-*", "score.metrics=metric_?.py:measure")
    assert config.model.pretrained == (f"{tmp_path}/unet-2", f"{tmp_path}/unet-10")
    assert config.score.metrics == (f"{tmp_path}/metric_a.py:measure", f"{tmp_path}/metric_b.py:measure")


@pytest.mark.parametrize("value", ["run-*/cfg{w}_final.npz", "**/cfg{w}_*.npz", "run-[0-9]/*{w}_final.npz"])
def test_glob_in_samples_template_preserves_fields(tmp_path, value):
    create_files("run-7/cfg1.5_final.npz", "run-7/cfg12_final.npz")
    assert load_test_config("digits", f"model.samples={value}").model.samples == f"{tmp_path}/run-7/cfg{{w}}_final.npz"


def test_text_values_are_not_expanded(tmp_path):
    create_files("cat.png", "cat/1.png", "run1/file")
    config = load_test_config(
        "digits", "model.sampler=s.py:f", "model.classes=[cat, c*]", "sample.options.a=*.png", "out=run[1]"
    )
    assert config.model.classes == ("cat", "c*")
    assert config.to_dict()["sample"]["options"]["a"] in ("*.png", ["*.png"])
    assert config.out == f"{tmp_path}/run[1]"
