"""Runs the examples in docs/guides/monitor.md."""

from pathlib import Path

import lightning
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from tests.docs.pages import PageRunner


@pytest.mark.slow
def test_monitor_guide_records_w_in_a_plain_loop_and_in_lightning():
    with PageRunner("docs/guides/monitor.md", ["sample.count=600", "sample.steps=4", "score.judge_steps=100"]) as page:
        page.run_section("In a PyTorch loop")
        table = page.variables["monitor"].table
        assert table.step.tolist() == [300, 600]
        assert table.w[1] > 0
        assert Path("reports/my-run/report.html").is_file()

        torch.manual_seed(0)
        page.run_section("In Lightning")
        table = page.variables["monitor"].table
        trainer = page.variables["trainer"]
        assert table.step.tolist() == [150, 300]
        assert float(trainer.callback_metrics["w"]) == pytest.approx(table.w[1])

    torch.manual_seed(0)
    unmonitored_module = page.variables["FlowModule"]()
    lightning.Trainer(max_epochs=2, enable_progress_bar=False).fit(unmonitored_module, page.variables["loader"])
    weights = parameters_to_vector(trainer.lightning_module.parameters())
    assert torch.equal(weights, parameters_to_vector(unmonitored_module.parameters()))
