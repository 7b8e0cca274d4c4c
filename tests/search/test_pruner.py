"""Tests of successive halving."""

import pytest

from cfg_core.search.pruner import SuccessiveHalvingPruner


@pytest.mark.parametrize(("competitor_count", "expected_count"), [(0, 0), (1, 1), (2, 2), (5, 3), (8, 4)])
def test_rung_promotes_better_half_or_minimum_count(competitor_count, expected_count):
    pruner = SuccessiveHalvingPruner(rung_count=2, min_promotion_count=2)
    assert pruner.select_promoted(range(competitor_count)) == list(range(expected_count))


def test_resource_doubles_up_to_maximum():
    pruner = SuccessiveHalvingPruner(rung_count=2)
    assert pruner.get_resources(64, 200) == [64, 128, 200]
    assert pruner.get_resources(pruner.get_min_resource(10), 10) == [2.5, 5, 10]
