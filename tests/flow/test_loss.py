"""Tests of label dropout and time sampling in the training loss."""

from unittest.mock import Mock

import pytest
import torch

from cfg_core.flow.loss import compute_flow_matching_loss, draw_training_batch
from cfg_core.flow.noise import create_generator
from tests.support import build_reference_mixture, sample_normal

SAMPLE_COUNT = 20_000


def test_label_dropout_is_independent_with_rate_p_and_does_not_modify_labels():
    model = build_reference_mixture()
    model.velocity = Mock(wraps=model.velocity)
    labels = torch.arange(SAMPLE_COUNT) % 3

    compute_flow_matching_loss(
        model, draw_training_batch(sample_normal(SAMPLE_COUNT, 2), labels, 0.3, "uniform", create_generator(0))
    )

    _, _, model_labels = model.velocity.call_args.args
    is_dropped = (model_labels == model.null_label).double()
    autocorrelation = torch.corrcoef(torch.stack([is_dropped[1:], is_dropped[:-1]]))[0, 1]
    assert float(is_dropped.mean()) == pytest.approx(0.3, abs=0.012)
    assert abs(float(autocorrelation)) < 0.03
    assert torch.equal(labels, torch.arange(SAMPLE_COUNT) % 3)


def test_logit_normal_times_have_standard_normal_logits():
    batch = draw_training_batch(
        sample_normal(SAMPLE_COUNT, 2), torch.zeros(SAMPLE_COUNT), 0, "logit_normal", create_generator(0)
    )
    logits = batch.t.logit()
    assert float(logits.mean()) == pytest.approx(0, abs=0.03)
    assert float(logits.std()) == pytest.approx(1, abs=0.03)
