"""Tests of the flat optimizer against torch's AdamW and Muon."""

import copy

import torch
from torch import nn

from cfg_core.training.optimizer import FlatOptimizer

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1


def build_reference_adamw(parameters):
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, betas=(0.9, 0.99), eps=1e-8, weight_decay=WEIGHT_DECAY)


def test_adamw_with_clipping_matches_torch():
    torch.manual_seed(0)
    network = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    reference_network = copy.deepcopy(network)
    x = 3 * torch.randn(4, 3, 6, 6)
    optimizer = FlatOptimizer(network, WEIGHT_DECAY, max_grad_norm=0.5, ema_decay=0.9)
    reference_optimizer = build_reference_adamw(reference_network.parameters())

    for step in range(20):
        optimizer.backward(network(x).square().mean(), accumulate=False)
        optimizer.update_weights(step, LEARNING_RATE)

        reference_optimizer.zero_grad()
        reference_network(x).square().mean().backward()
        nn.utils.clip_grad_norm_(reference_network.parameters(), 0.5)
        reference_optimizer.step()

    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_muon_matches_torch_muon_on_hidden_weights_and_adamw_elsewhere():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 32), nn.Linear(32, 20), nn.Linear(20, 32))
    initial_state = copy.deepcopy(network.state_dict())
    reference_parameters = dict(copy.deepcopy(network).named_parameters())

    muon_names = ["1.weight", "2.weight"]
    muon_parameters = [reference_parameters[name] for name in muon_names]
    adamw_parameters = [parameter for name, parameter in reference_parameters.items() if name not in muon_names]
    reference_optimizers = [
        torch.optim.Muon(muon_parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        build_reference_adamw(adamw_parameters),
    ]
    optimizer = FlatOptimizer(network, WEIGHT_DECAY, max_grad_norm=1e9, ema_decay=0.9, muon_dtype=torch.bfloat16)

    for step in range(3):
        gradients = {name: torch.randn_like(parameter) for name, parameter in optimizer.parameters.items()}
        optimizer.store_gradients(list(gradients.values()), loss=torch.zeros(()), accumulate=False)
        optimizer.update_weights(step, LEARNING_RATE)

        for name, parameter in reference_parameters.items():
            parameter.grad = gradients[name]
        for reference_optimizer in reference_optimizers:
            reference_optimizer.step()

    for name, parameter in network.named_parameters():
        expected = reference_parameters[name]
        assert (parameter - expected).norm() < 0.03 * (expected - initial_state[name]).norm()
