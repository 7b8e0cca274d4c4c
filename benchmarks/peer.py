"""The baseline: a script on flow_matching and torchmetrics, with the optimizations that torch offers."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from flow_matching.path import AffineProbPath
from flow_matching.path.scheduler import CondOTScheduler, CosineScheduler
from flow_matching.solver import ODESolver
from torch import Tensor, nn
from torchmetrics.image.fid import _compute_fid

from cfg_core.models.networks.layers import modulate
from cfg_core.models.networks.normalization import GroupNorm
from cfg_core.models.networks.unet import UNet
from cfg_core.models.specs import FlowSpec

_SCHEDULERS = {"linear": CondOTScheduler, "cosine": CosineScheduler}
# The data, the labels, the noise, the times and the mask of the labels to drop.
Batch = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class PeerOptions:
    """The optimizations of the peer's training or sampling, among which `peer_tuning` selects the fastest.

    Attributes:
        bf16: Whether the network runs under bfloat16 autocast.
        channels_last: Whether a U-Net uses that memory format.
        compiled: Whether the network goes through torch.compile.
        joins_branches: Whether sampling evaluates both branches of guidance in one batch.
        batch_size: The number of rows in each network call of sampling.
    """

    bf16: bool = False
    channels_last: bool = False
    compiled: bool = False
    joins_branches: bool = False
    batch_size: int | None = None

    def __str__(self) -> str:
        """List the options that are in use, such as "bf16, compiled, batches of 500"."""
        labels = {
            "bf16": self.bf16,
            "float32": not self.bf16,
            "channels_last": self.channels_last,
            "compiled": self.compiled,
            "joined branches": self.joins_branches,
            f"batches of {self.batch_size}": self.batch_size,
        }
        return ", ".join(label for label, is_used in labels.items() if is_used)


class _TorchGroupNorm(nn.GroupNorm):
    """cfg-core's modulated group normalization, computed with torch's kernel."""

    def forward(self, x: Tensor, scale_and_shift: Tensor | None = None) -> Tensor:
        """Return group_norm(x) · (1 + scale) + shift for `x`, (N, C, H, W), and `scale_and_shift`, (N, 2C)."""
        normalized = super().forward(x)
        if scale_and_shift is None:
            return normalized
        return modulate(normalized, scale_and_shift[..., None, None], dim=1)


def prepare_model(model: Any, options: PeerOptions) -> Any:
    """Return a copy of cfg-core's `model` that uses torch's standard layers and `options`."""
    peer_model = copy.deepcopy(model)
    peer_model.compiled_net = None
    peer_model.compute_dtype = torch.float32
    for name, layer in list(peer_model.named_modules()):
        if isinstance(layer, GroupNorm):
            torch_layer = _TorchGroupNorm(layer.num_groups, layer.num_channels)
            torch_layer.weight = layer.weight
            torch_layer.bias = layer.bias
            peer_model.set_submodule(name, torch_layer)

    if isinstance(peer_model.net, UNet):
        peer_model.net.set_memory_format(torch.channels_last if options.channels_last else torch.contiguous_format)
    if options.bf16:
        peer_model.use_bf16(casts_weights=not model.training)
    if options.compiled:
        # Further models of the same architecture reuse the compiled code.
        peer_model.compiled_net = torch.compile(peer_model.net.forward, dynamic=False)
    return peer_model


def iter_random_batches(x: Tensor, y: Tensor, batch_size: int, p: float) -> Iterator[Batch]:
    """Yield training batches of the data `x` and the labels `y` forever, with label dropout probability `p`."""
    while True:
        indices = torch.randint(len(x), (batch_size,), device=x.device)
        t, dropout_draws = torch.rand(2, batch_size, device=x.device)
        noise = torch.randn(batch_size, *x.shape[1:], device=x.device)
        yield x[indices], y[indices], noise, t, dropout_draws < p


def train_model(model: Any, spec: FlowSpec, batches: Iterator[Batch], step_count: int) -> Any:
    """Train `model` in place with fused AdamW for the first `step_count` steps of `spec`, and return its EMA."""
    path = AffineProbPath(_SCHEDULERS[spec.schedule.name]())
    ema_model = copy.deepcopy(model).requires_grad_(False)
    parameters = list(model.parameters())
    ema_parameters = list(ema_model.parameters())
    optimizer = torch.optim.AdamW(parameters, spec.lr, betas=(0.9, 0.99), weight_decay=spec.weight_decay, fused=True)
    warmup_steps = spec.warmup * spec.steps

    for step, (x, y, noise, t, is_dropped) in zip(range(step_count), batches, strict=False):
        cosine_factor = (1 + math.cos(math.pi * max(0, step - warmup_steps) / (spec.steps - warmup_steps))) / 2
        optimizer.param_groups[0]["lr"] = spec.lr * min((step + 1) / warmup_steps, cosine_factor)

        path_sample = path.sample(noise, x, t)
        velocity = model.velocity(path_sample.x_t, t, y.masked_fill(is_dropped, model.null_label))
        optimizer.zero_grad()
        nn.functional.mse_loss(velocity, path_sample.dx_t).backward()
        nn.utils.clip_grad_norm_(parameters, spec.clip, foreach=True)
        optimizer.step()

        with torch.no_grad():
            torch._foreach_lerp_(ema_parameters, parameters, 1 - min(spec.ema, (1 + step) / (10 + step)))
    return ema_model.eval()


@torch.no_grad()
def generate_samples(
    model: Any, noise: Tensor, labels: Tensor, w: float, step_count: int, options: PeerOptions
) -> Tensor:
    """Integrate `noise` (N, ...) with the midpoint solver and classifier-free guidance of weight `w`.

    At w = 0 and w = 1, only one branch is evaluated.
    """
    has_two_branches = w not in (0, 1)

    def compute_guided_velocity(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        null_labels = torch.full_like(y, model.null_label)
        if not has_two_branches:
            return model.velocity(x, t[None], y if w == 1 else null_labels)
        if options.joins_branches:
            velocities = model.velocity(torch.cat([x, x]), t[None], torch.cat([null_labels, y]))
            unconditional, conditional = velocities.chunk(2)
        else:
            unconditional = model.velocity(x, t[None], null_labels)
            conditional = model.velocity(x, t[None], y)
        return unconditional.lerp(conditional, w)

    # Every call has the same number of rows, so a compiled network is compiled once.
    batch_size = options.batch_size or len(noise)
    if has_two_branches and options.joins_branches:
        batch_size //= 2
    solver = ODESolver(compute_guided_velocity)
    batches = zip(noise.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([solver.sample(x, 1 / step_count, "midpoint", y=y) for x, y in batches])


def compute_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean (D,) and the covariance (D, D) of `features` (N, D), in float64."""
    return features.double().mean(0), features.double().T.cov()


def compute_frechet_distance(reference_moments: tuple[Tensor, Tensor], features: Tensor) -> float:
    """Return the distance that torchmetrics' `FrechetInceptionDistance` computes after feature extraction."""
    return float(_compute_fid(*reference_moments, *compute_moments(features)))
