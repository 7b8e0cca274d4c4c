"""Formatting of counts in messages."""

import pytest

from cfg_core.utils.formatting import format_count


@pytest.mark.parametrize(
    ("count", "noun", "expected"),
    [(1, "forward pass", "1 forward pass"), (2, "forward pass", "2 forward passes"), (1200, "step", "1,200 steps")],
)
def test_noun_agrees_with_count(count, noun, expected):
    assert format_count(count, noun) == expected
