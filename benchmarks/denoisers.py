"""Models of the digits with known conventions: exact denoisers, briefly trained networks, and wrappers of both."""

import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

Network = Callable[[Tensor, Tensor, Tensor], Tensor]
Denoiser = Network  # D(z + σε, σ, y) estimates the clean sample z.

NULL_LABEL = 10
ARCHITECTURES = ("mlp", "mlp_with_skip", "convolutional")
# The prediction type and the schedule of each training objective.
OBJECTIVES = {
    "velocity": ("velocity", "linear"),
    "clean": ("clean", "linear"),
    "noise": ("noise", "ddpm_linear"),
    "edm": ("clean", "edm"),
}
_LABEL_DROPOUT = 0.15
_DDPM_BETAS = torch.linspace(1e-4, 0.02, 1000)


def _broadcast(values: Tensor) -> Tensor:
    """Reshape per-sample `values` (N,) to (N, 1, 1, 1), so that they broadcast over images."""
    return values.reshape(-1, 1, 1, 1)


def _compute_sigmas(betas: Tensor) -> Tensor:
    """Return the noise level σ_t = √(1/ᾱ_t − 1) of each DDPM timestep, where ᾱ_t = ∏(1 − β_s) over s ≤ t."""
    return (1 / (1 - betas.double()).cumprod(0) - 1).sqrt().float()


def _load_images() -> tuple[Tensor, Tensor]:
    """Return scikit-learn's digits as images (N, 1, 8, 8) in [-1, 1], and their labels (N,)."""
    digits = load_digits()
    return torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target)


def build_exact_denoiser(is_diagonal: bool = False) -> Denoiser:
    """Return the optimal denoiser D(x, σ, y) of a mixture that has one Gaussian fitted to each digit class.

    The covariances are full unless `is_diagonal`. The label `NULL_LABEL` selects the whole mixture.
    """
    images, labels = _load_images()
    groups = [images[labels == label].flatten(1) for label in range(NULL_LABEL)]
    means = torch.stack([group.mean(0) for group in groups])
    covariances = torch.stack([group.T.cov() for group in groups])
    if is_diagonal:
        covariances = covariances * torch.eye(64)
    variances, bases = torch.linalg.eigh(covariances)
    variances = variances.clamp_min(1e-4)
    allowed_components = torch.cat([torch.eye(NULL_LABEL), torch.ones(1, NULL_LABEL)])

    def denoise(x: Tensor, sigma: Tensor, y: Tensor) -> Tensor:
        coordinates = ((x.flatten(1)[None] - means[:, None]) @ bases).transpose(0, 1)
        noisy_variances = variances + sigma.reshape(-1, 1, 1) ** 2
        log_density = -(coordinates**2 / noisy_variances + noisy_variances.log()).sum(2) / 2
        posterior = (log_density + allowed_components[y].log()).softmax(1)
        shrunk = (coordinates * variances / noisy_variances).transpose(0, 1) @ bases.mT + means[:, None]
        return (posterior.T[:, :, None] * shrunk).sum(0).view_as(x)

    return denoise


class SmallModel(nn.Module):
    """A network of one of `ARCHITECTURES`, for one of `OBJECTIVES`."""

    def __init__(self, architecture: str, objective: str) -> None:
        super().__init__()
        self.architecture = architecture
        self.objective = objective
        width = 24 if architecture == "convolutional" else 128
        self.label_embedding = nn.Embedding(NULL_LABEL + 1, width)
        self.time_embedding = nn.Linear(16, width)

        sizes = [(1, width), (width, width), (width, 1)]
        layers: list[nn.Module]
        if architecture == "convolutional":
            self.positions = nn.Parameter(torch.zeros(width, 8, 8))
            layers = [nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in sizes]
        else:
            self.skip = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 64))
            layers = [nn.Linear(64, width), nn.Linear(width, width), nn.Linear(width, 64)]
        self.input_layer = layers[0]
        self.body = nn.Sequential(nn.SiLU(), layers[1], nn.SiLU(), layers[2])

    def _run_layers(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Return the raw output (N, 1, 8, 8) for images `x`, times `t` (N,) scaled to about [0, 1], and labels `y`."""
        angles = t[:, None] * torch.arange(1, 9) * 1.5
        time = torch.cat([angles.sin(), angles.cos()], 1)
        condition = self.time_embedding(time) + self.label_embedding(y)
        if self.architecture == "convolutional":
            return self.body(self.input_layer(x) + self.positions + condition[:, :, None, None])
        output = self.body(self.input_layer(x.flatten(1)) + condition)
        if self.architecture == "mlp_with_skip":
            output = output + self.skip(time) * x.flatten(1)
        return output.view_as(x)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Return the velocity, the noise or the clean image (N, 1, 8, 8), whichever the objective predicts.

        `t` (N,) is σ for "edm", a timestep from 0 to 999 for "noise", and otherwise a time from 0 (noise) to 1 (data).
        """
        if self.objective != "edm":
            return self._run_layers(x, t / 999 if self.objective == "noise" else t, y)
        sigma = _broadcast(t)
        deviation = (sigma**2 + 0.25).sqrt()  # This is EDM's preconditioning, with σ_data = 0.5.
        output = self._run_layers(x / deviation, t.log() / 12 + 0.5, y)
        return 0.25 * x / deviation**2 + 0.5 * sigma * output / deviation

    def compute_loss(self, clean: Tensor, y: Tensor) -> Tensor:
        """Return the objective's loss on the images `clean` (N, 1, 8, 8) and the labels `y` (N,)."""
        noise = torch.randn_like(clean)
        if self.objective == "edm":
            sigma = _broadcast((1.2 * torch.randn(len(y)) - 0.6).exp())
            errors = (self(clean + sigma * noise, sigma.flatten(), y) - clean).square()
            return (errors * (4 + 1 / sigma**2)).mean()
        if self.objective == "noise":
            t = torch.randint(1000, [len(y)])
            sigma = _broadcast(_compute_sigmas(_DDPM_BETAS)[t])
            return (self((clean + sigma * noise) / (1 + sigma**2).sqrt(), t, y) - noise).square().mean()
        t = torch.rand(len(y))
        target = clean if self.objective == "clean" else clean - noise
        return (self(noise.lerp(clean, _broadcast(t)), t, y) - target).square().mean()

    def denoise(self, x: Tensor, sigma: Tensor, y: Tensor) -> Tensor:
        """Return the estimate of the clean images z from `x` = z + σε. The objective must be "velocity"."""
        t = _broadcast(1 / (1 + sigma))
        return t * x + (1 - t) * self(t * x, t.flatten(), y)


def train_models(architecture: str, objective: str, steps: Sequence[int], seed: int) -> Iterator[SmallModel]:
    """Train one model on the digits, and yield a copy of it at each step count in `steps`.

    This seeds torch's global generator with `seed`. The learning rate decays over the last third of the steps.
    """
    torch.manual_seed(seed)
    images, labels = _load_images()
    model = SmallModel(architecture, objective)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    batch_size = 32 if architecture == "convolutional" else 128
    for step in range(1, max(steps) + 1):
        optimiser.param_groups[0]["lr"] = 4e-3 * min(1, 3 * (1 - step / max(steps)))
        indices = torch.randint(len(images), [batch_size])
        is_dropped = torch.rand(batch_size) < _LABEL_DROPOUT
        optimiser.zero_grad()
        model.compute_loss(images[indices], labels[indices].masked_fill(is_dropped, NULL_LABEL)).backward()
        optimiser.step()
        if step in steps:
            yield copy.deepcopy(model).eval()


def wrap_variance_preserving(denoiser: Denoiser, get_sigma: Callable[[Tensor], Tensor], predicts: str) -> Network:
    """Wrap `denoiser` as a model of x = (z + σε)/√(1 + σ²), whose time t stands for σ = `get_sigma(t)`.

    The model returns the clean sample z if `predicts` is "clean", and otherwise the noise ε.
    """

    def predict(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        sigma = _broadcast(get_sigma(t).clamp(1e-3, 1e3))
        noisy = x * (1 + sigma**2).sqrt()
        clean = denoiser(noisy, sigma.flatten(), y)
        return clean if predicts == "clean" else (noisy - clean) / sigma

    return predict


def wrap_ddpm(denoiser: Denoiser, betas: Tensor = _DDPM_BETAS) -> Network:
    """Return a model that predicts the noise at the integer timesteps of `betas`."""
    sigmas = _compute_sigmas(betas)
    return wrap_variance_preserving(denoiser, lambda t: sigmas[t.long()], "noise")


def wrap_velocity(denoiser: Denoiser, shift: float = 1.0) -> Network:
    """Return a velocity on the linear path, whose time t stands for `shift` times the unshifted noise level."""

    def predict(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        time = _broadcast((t / (t + shift * (1 - t))).clamp(1e-3, 1 - 1e-3))
        return (denoiser(x / time, (1 / time - 1).flatten(), y) - x) / (1 - time)

    return predict


def scale_data(denoiser: Denoiser, factor: float) -> Denoiser:
    """Return the denoiser of the data times `factor`."""
    return lambda x, sigma, y: factor * denoiser(x / factor, sigma / factor, y)


def build_unknown_conventions(denoiser: Denoiser) -> dict[str, Network]:
    """Return `denoiser` under conventions that are not candidates of the detector, by name."""
    networks: dict[str, Network] = {
        "log sigma": lambda x, t, y: denoiser(x, t.exp().clamp(1e-3, 1e3), y),
        "log sigma / 4": lambda x, t, y: denoiser(x, (4 * t).exp().clamp(1e-3, 1e3), y),
        "sigma squared": lambda x, t, y: denoiser(x, t.clamp_min(1e-6).sqrt(), y),
        "sigma, normalized input": wrap_variance_preserving(denoiser, lambda t: t.float(), "noise"),
        "scaled linear betas to 0.0195": wrap_ddpm(denoiser, torch.linspace(0.0015**0.5, 0.0195**0.5, 1000) ** 2),
        "sigmoid betas": wrap_ddpm(denoiser, torch.linspace(-6, 6, 1000).sigmoid() * 0.02 + 1e-4),
    }
    for predicts in ("noise", "clean"):
        networks[f"log-SNR, {predicts}"] = wrap_variance_preserving(denoiser, lambda t: (-t / 2).exp(), predicts)
    for end in (0.01, 0.015, 0.03, 0.05):
        networks[f"betas to {end}"] = wrap_ddpm(denoiser, torch.linspace(1e-4, end, 1000))
    for count in (250, 500, 2000, 4000):
        networks[f"{count} timesteps"] = wrap_ddpm(denoiser, torch.linspace(0.1 / count, 20 / count, count))
    for shift in (1.5, 3):
        networks[f"time shifted by {shift}"] = wrap_velocity(denoiser, shift)
    for factor in (0.5, 0.8, 1.25, 2):
        networks[f"data times {factor}, velocity"] = wrap_velocity(scale_data(denoiser, factor))
        networks[f"data times {factor}, noise"] = wrap_ddpm(scale_data(denoiser, factor))
        networks[f"data times {factor}, EDM"] = scale_data(denoiser, factor)
    return networks
