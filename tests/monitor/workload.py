"""A small model, data set and training loop. Running this module trains as one rank of a two-process DDP job."""

import random
import sys
from datetime import timedelta

import numpy as np
import torch
from torch import nn

import cfg_core

NULL_LABEL = 3
LABELS = torch.arange(900) % 3
_CENTRES = torch.tensor([[-1.0, -0.7], [1.0, -0.7], [0.0, 1.2]])
_POINTS = _CENTRES[LABELS] + 0.6 * torch.randn(900, 2, generator=torch.Generator().manual_seed(0))
SAMPLES = (_POINTS - _POINTS.mean(0)) / _POINTS.std(0)
DECLARATIONS = {"model.predicts": "velocity", "model.schedule": "linear", "model.null_label": NULL_LABEL}
SETTINGS = {
    "data.source": {"x": SAMPLES, "y": LABELS},
    "sample.count": 600,
    "sample.steps": 4,
    "score.judge_steps": 100,
    "score.min_accuracy": 0.96,
}


class Flow(nn.Module):
    """A velocity network with dropout, so that its training depends on the global random state."""

    def __init__(self):
        super().__init__()
        self.input = nn.Linear(3, 64)
        self.label = nn.Embedding(NULL_LABEL + 1, 64)
        self.output = nn.Sequential(nn.SiLU(), nn.Dropout(0.02), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))

    def forward(self, x, t, y):
        return self.output(self.input(torch.cat([x, t[:, None]], 1)) + self.label(y))


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def compute_loss(model):
    """Return the flow-matching loss of one batch, which uses the global generators of torch, NumPy and Python."""
    indices = np.random.randint(len(SAMPLES), size=256)
    data = SAMPLES[indices]
    y = torch.where(torch.rand(256) < random.uniform(0.15, 0.25), NULL_LABEL, LABELS[indices])
    noise = torch.randn_like(data)
    t = torch.rand(256)
    return (model(torch.lerp(noise, data, t[:, None]), t, y) - (data - noise)).square().mean()


def train_model(model, step_count, monitor=None, interval=100):
    """Train `model`, evaluate it with any `monitor` between backward pass and update, and return the verdicts."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    verdicts = []
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        compute_loss(model).backward()
        if monitor and step % interval == 0:
            verdicts.append(monitor.evaluate(model, step))
        optimizer.step()
    return verdicts


def run_ddp_rank(rank, directory):
    """Train without a monitor, with one on all ranks, and with one on rank 0 alone, and save the results."""
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/rendezvous", timeout=timedelta(minutes=5), world_size=2, rank=rank
    )
    results = {}
    for name, has_monitor in {"none": False, "all": True, "first": rank == 0}.items():
        seed_generators(rank)
        model = nn.parallel.DistributedDataParallel(Flow())
        monitor = cfg_core.GuidanceMonitor(SETTINGS | DECLARATIONS | {"name": name}) if has_monitor else None
        verdicts = train_model(model, 150, monitor, interval=140)
        results[name] = {"verdicts": verdicts, "weights": nn.utils.parameters_to_vector(model.parameters()).detach()}
    torch.save(results, f"{directory}/rank-{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_ddp_rank(int(sys.argv[1]), sys.argv[2])
