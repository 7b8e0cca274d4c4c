"""A stand-in for third-party research code: small SiT- and DiT-style networks, and a training loop on the digits.

Tests copy this file into their working directory, so it must not import from `tests`.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

ALPHAS_CUMPROD = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
NULL_LABEL = 10
BATCH_SIZE = 128


class ConditionalMLP(nn.Module):
    """A time- and class-conditional MLP that stacks `output_count` outputs shaped like x along the channel axis."""

    def __init__(self, input_size, output_count):
        super().__init__()
        self.label_embedding = nn.Embedding(NULL_LABEL + 1, 128)
        self.time_projection = nn.Linear(16, 128)
        self.input_projection = nn.Linear(input_size, 128)
        self.layers = nn.Sequential(
            nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, output_count * input_size)
        )
        self.skip_gate = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, input_size))

    def forward(self, x, t, y):
        angles = t[:, None] * torch.arange(1, 9) * 1.5
        time_features = torch.cat([angles.sin(), angles.cos()], 1)
        flat_x = x.flatten(1)

        hidden = self.input_projection(flat_x) + self.time_projection(time_features) + self.label_embedding(y)
        output = self.layers(hidden).reshape(len(x), -1, flat_x.shape[1])
        output = output + (self.skip_gate(time_features) * flat_x)[:, None]
        return output.reshape(len(x), -1, *x.shape[2:])


class SiT(ConditionalMLP):
    """Predicts the velocity on the linear path, with noise at t = 0."""

    def __init__(self, input_size=64):
        super().__init__(input_size, output_count=1)

    def compute_loss(self, clean, noise, y):
        t = torch.rand(len(y))
        noisy = noise.lerp(clean, t[:, None, None, None])
        return (self(noisy, t, y) - (clean - noise)).square().mean()


class DiT(ConditionalMLP):
    """Predicts the noise and a variance, at integer timesteps with noise at t = 999."""

    def __init__(self, input_size=16):
        super().__init__(input_size, output_count=2)

    def forward(self, x, t, y):
        return super().forward(x, torch.linspace(0, 1, 1000)[t], y)

    def compute_loss(self, clean, noise, y):
        t = torch.randint(1000, [len(y)])
        alpha_cumprod = ALPHAS_CUMPROD[t, None, None, None]
        noisy = alpha_cumprod.sqrt() * clean + (1 - alpha_cumprod).sqrt() * noise
        predicted_noise, _ = self(noisy, t, y).chunk(2, 1)
        return (predicted_noise - noise).square().mean()


def load_digit_tensors():
    """Return the digits as images (N, 1, 8, 8) in [-1, 1], and their labels (N,)."""
    digits = load_digits()
    return torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target)


class Autoencoder:
    """Projects the digits onto their 16 principal components, as latents (N, 4, 2, 2)."""

    def __init__(self):
        images, _ = load_digit_tensors()
        pixels = images.flatten(1)
        self.mean = pixels.mean(0)
        self.components = torch.linalg.eigh(pixels.T.cov()).eigenvectors[:, -16:]

    def encode(self, images):
        return ((images.flatten(1) - self.mean) @ self.components).reshape(-1, 4, 2, 2)

    def decode(self, latents):
        return (latents.flatten(1) @ self.components.T + self.mean).reshape(-1, 1, 8, 8)


def train_model(build_model, samples, labels, checkpoint_paths, label_dropout=0.15):
    """Train a new model, and save its `state_dict` at each step in `checkpoint_paths`, which maps steps to paths."""
    torch.manual_seed(0)
    model = build_model()
    step_count = max(checkpoint_paths)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count + 1, pct_start=0.1)

    for step in range(step_count + 1):
        if step in checkpoint_paths:
            torch.save(model.state_dict(), checkpoint_paths[step])
        rows = torch.randint(len(samples), [BATCH_SIZE])
        y = labels[rows].masked_fill(torch.rand(BATCH_SIZE) < label_dropout, NULL_LABEL)
        optimizer.zero_grad()
        model.compute_loss(samples[rows], torch.randn_like(samples[rows]), y).backward()
        optimizer.step()
        lr_scheduler.step()
