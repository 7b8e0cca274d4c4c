"""The notation with which `sweep.p` and `sample.w` address each condition."""

import pytest

from cfg_core.config.loading import load_study, parse_overrides
from cfg_core.errors import InputError


def load_config(*overrides, source=None):
    return load_study(source, parse_overrides(["data.conditions=[label,bold,slant]", *overrides]))


def test_plain_value_is_the_default_of_every_condition():
    config = load_config("sweep.p=[0.1,0.3]", "sweep.p.bold=0.5", "sample.w=[2,1]", "sample.w.label.search=[1,3]")

    assert list(config.sweep.axes.items())[:3] == [("p", (0.1, 0.3)), ("p.bold", (0.5,)), ("p.slant", (0.1, 0.3))]
    assert config.sample.w.search == (1, 3)
    later_weights = [tuple(sampler.later_weights.values()) for sampler in config.sample.build_samplers()]
    assert later_weights == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_later_weights_are_searched_jointly_by_default():
    (space,) = load_config(source={}).sample.build_search_spaces()

    assert {name: values.bounds for name, values in space.ranges.items()} == {"w.bold": (1, 5), "w.slant": (1, 5)}


def test_method_without_a_weight_has_one_sampler():
    (sampler,) = load_config("sample.guidance=vanilla", "sample.w=[2,3]").sample.build_samplers()

    assert sampler.later_weights == {"bold": 1, "slant": 1}


def test_serialized_config_loads_to_an_equal_config():
    config = load_config("sweep.p.slant={range: [0.1, 0.4]}", "sweep.trials=3", "sample.w.bold=[1,2]")
    values = config.to_dict()

    assert list(values["sample"]["w"]) == ["label", "bold", "slant"]
    assert load_study(values).to_dict() == values
    assert load_config("sample.w.bold=4", source=values).sample.later_w["slant"] == config.sample.later_w["slant"]


@pytest.mark.parametrize(
    ("override", "expected_text"),
    [
        ("sample.w.italic=2", "w.italic"),
        ("sample.w.bold=[1,1000]", "w.bold"),
        ("sweep.p.bold=1.5", "p.bold"),
        ("sweep.p.bold={range: [0.1, 0.4]}", "sweep.p.bold"),
        ("sample.guidance=[cfg,apg]", "guidance=apg"),
        ("sample.later_w.bold=2", "later_w"),
    ],
)
def test_invalid_value_names_its_key(override, expected_text):
    with pytest.raises(InputError, match=expected_text):
        load_config(override)
