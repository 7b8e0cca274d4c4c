"""Tests that the generated reference pages match the code."""

import pytest
from pydantic import Field

from cfg_core.utils.base_config import BaseConfig
from tools.generate_reference import PAGE_NAMES, REFERENCE_DIRECTORY, format_keys, render_page


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_committed_page_equals_generated_page(page_name):
    assert (REFERENCE_DIRECTORY / page_name).read_text("utf-8") == render_page(page_name), "Run `make reference`."


def test_config_key_without_description_is_rejected():
    class Section(BaseConfig):
        described: tuple[float, ...] = Field((0.1, 0.2), description="Either a | or b.")
        undescribed: int = 1

    with pytest.raises(ValueError, match=r"Section\.undescribed"):
        format_keys(Section)
    table = format_keys(Section, "section.", omitted=["undescribed"])
    assert table.splitlines()[2:] == [r"| `section.described` | `[0.1, 0.2]` | Either a \| or b. |"]
