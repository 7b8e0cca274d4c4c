"""Runs the examples in docs/guides/distill-and-export.md."""

from pathlib import Path

import pytest
import torch

from tests.docs.pages import ONE_MODEL, SMALL_DISTILLATION, PageRunner
from tests.support import TINY_SETTINGS, read_verdict


@pytest.mark.slow
def test_exported_students_reproduce_the_samples_of_the_study():
    with PageRunner("docs/guides/distill-and-export.md", [*TINY_SETTINGS, *ONE_MODEL, *SMALL_DISTILLATION]) as page:
        page.run_section("Distill the winner")
        assert [student["passes"] for student in read_verdict("reports/digits")["students"]] == [1, 2, 4]
        assert Path("student.png").is_file()

    expected_images = page.variables["expected_images"]
    assert expected_images.shape == (3, 1, 8, 8)
    torch.testing.assert_close(page.variables["images"], expected_images, atol=1, rtol=0)
    torch.testing.assert_close(torch.from_numpy(page.variables["onnx_images"]), expected_images, atol=1, rtol=0)
