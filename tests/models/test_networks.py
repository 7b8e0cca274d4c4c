"""Tests of the built-in networks, their custom kernels and their compilation."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfg_core.models.networks import transformer
from cfg_core.models.networks.classifiers import EvaluatorNetwork
from cfg_core.models.networks.normalization import GroupNorm
from cfg_core.registry import NETS
from cfg_core.utils.acceleration import compile_with_fallback, wrap_with_fixed_batch_size
from tests.support import require_executable, sample_normal

SHAPES = [(1, 8, 8), (4, 13, 21), (3, 2, 2), (2, 64), (5, 37), (1, 1)]
NETWORK_CASES = [(name, shape) for name, shape in product(NETS, SHAPES) if NETS[name].sample_ndim in (None, len(shape))]


def build_random_network(name, shape):
    """Build a three-class network with random weights, since zero-initialized layers would mask most of it."""
    torch.manual_seed(0)
    network = NETS[name](shape, classes=3, width=16, depth=1)
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.2)
    return network


@pytest.mark.parametrize(("name", "shape"), NETWORK_CASES)
def test_output_row_depends_only_on_matching_input_time_and_label(name, shape):
    network = build_random_network(name, shape)
    x = torch.randn(2, *shape)
    t = torch.tensor([0.2, 0.7])
    y = torch.tensor([0, 3])

    output = network(x, t, y)

    torch.testing.assert_close(output[1:], network(x[1:], t[1:], y[1:]), atol=1e-4, rtol=1e-4)
    for perturbed_output in (network(x.flip(0), t, y), network(x, t.flip(0), y), network(x, t, y.flip(0))):
        assert (perturbed_output - output).abs().max() > 1e-3


@given(st.integers(1, 4), st.integers(1, 300))
def test_series_receptive_field_covers_whole_input(channels, length):
    network = build_random_network("series", (channels, length)).double()
    x = sample_normal(1, channels, length).requires_grad_()

    output = network(x, torch.ones(1).double(), torch.tensor([0]))

    (gradient,) = torch.autograd.grad(output[0, 0, -1], x)
    assert output.shape == x.shape
    assert gradient.all()


def test_evaluator_learns_sine_frequency_at_random_phase():
    torch.manual_seed(0)
    train_count = 3200
    frequencies = 1 + 5 * torch.rand(3500, 1)
    phases = torch.rand(3500, 1)
    waves = (2 * torch.pi * (frequencies * torch.arange(50) / 50 + phases)).sin()[:, None]
    evaluator = EvaluatorNetwork((1, 50), output_size=1)
    optimizer = torch.optim.Adam(evaluator.parameters(), lr=2e-3)

    for indices in torch.arange(train_count).split(32):
        optimizer.zero_grad()
        _, predictions = evaluator(waves[indices])
        (predictions - frequencies[indices]).square().mean().backward()
        optimizer.step()

    _, predictions = evaluator(waves[train_count:])
    # The best constant prediction has a mean absolute error of 1.25.
    assert (predictions - frequencies[train_count:]).abs().mean() < 0.25


@pytest.mark.parametrize("is_modulated", [False, True])
@pytest.mark.parametrize("channels", [3, 8, 32])
def test_channels_last_group_norm_matches_torch_output_and_gradients(channels, is_modulated):
    layer = GroupNorm(channels).double()
    layer.weight.data, layer.bias.data = sample_normal(2, channels, seed=1)
    x = (sample_normal(3, channels, 5, 4) + 2).requires_grad_()
    modulation = [sample_normal(3, 2 * channels, seed=2).requires_grad_()] if is_modulated else []

    def compute_output_and_gradients(memory_format):
        output = layer(x.contiguous(memory_format=memory_format), *modulation)
        return output, torch.autograd.grad(
            output, [x, *modulation, *layer.parameters()], sample_normal(*x.shape, seed=3)
        )

    output, gradients = compute_output_and_gradients(torch.channels_last)
    # The contiguous format is dispatched to torch's kernel.
    expected_output, expected_gradients = compute_output_and_gradients(torch.contiguous_format)

    assert output.grad_fn.name() != expected_output.grad_fn.name()
    torch.testing.assert_close(output, expected_output)
    torch.testing.assert_close(gradients, expected_gradients)


@pytest.mark.slow
def test_compiled_network_matches_eager_and_reuses_graph():
    require_executable("c++")
    inputs = (torch.randn(11, 1, 8, 8), torch.rand(11), torch.arange(11) % 4)
    graph_counts = []
    for weight_scale in (1, 2):
        network = build_random_network("unet", (1, 8, 8))
        with torch.no_grad():
            network.enter.weight.mul_(weight_scale)
            compiled_network = wrap_with_fixed_batch_size(
                compile_with_fallback(network, on_failure=pytest.fail), batch_size=4
            )
            torch.testing.assert_close(compiled_network(*inputs), network(*inputs), atol=1e-4, rtol=1e-4)
        graph_counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graph_counts[0] == graph_counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_training_pass_compiles_to_one_graph_with_eager_gradients(name):
    shape = (2, 16) if NETS[name].sample_ndim == 2 else (1, 8, 8)
    network = build_random_network(name, shape)
    inputs = (torch.randn(2, *shape), torch.tensor([0.2, 0.7]), torch.tensor([0, 3]))
    compiled_network = torch.compile(network.forward, fullgraph=True, backend="eager")

    gradients = torch.autograd.grad(compiled_network(*inputs).square().mean(), list(network.parameters()))

    expected = torch.autograd.grad(network(*inputs).square().mean(), list(network.parameters()))
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_missing_compiler_falls_back_to_eager_and_is_reported_once():
    from torch._inductor import config

    network = build_random_network("mlp", (5,))
    inputs = (torch.randn(3, 5), torch.rand(3), torch.arange(3))
    messages = []

    with config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        compiled_network = compile_with_fallback(network, on_failure=messages.append)
        for _ in range(2):
            assert torch.equal(compiled_network(*inputs), network(*inputs))

    assert len(messages) == 1
    assert "compiler" in messages[0]


def test_compiled_gelu_matches_torch_output_and_gradient(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 1e4])]).double().requires_grad_()

    output = transformer._GELU()(x)
    expected_output = torch.nn.GELU("tanh")(x)
    (gradient,) = torch.autograd.grad(output.sum(), x)
    (expected_gradient,) = torch.autograd.grad(expected_output.sum(), x)

    assert output.grad_fn.name() != expected_output.grad_fn.name()
    assert torch.allclose(output, expected_output, atol=1e-12)
    assert torch.allclose(gradient, expected_gradient, atol=1e-12)


def test_unfused_attention_matches_torch(monkeypatch):
    monkeypatch.setattr(transformer, "_CPU_USES_ONEDNN", True)
    query, key, value = sample_normal(3, 2, 4, 49, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value)
    assert torch.allclose(transformer._compute_attention(query, key, value), expected)


def test_compile_error_falls_back_to_eager_permanently(monkeypatch):
    def raise_compile_error(*inputs):
        raise RuntimeError("first line\nsecond line")

    monkeypatch.setattr(torch, "compile", lambda function, **options: raise_compile_error)
    network = torch.nn.Linear(2, 2)
    x = torch.ones(3, 2)
    messages = []

    compiled_network = compile_with_fallback(network, on_failure=messages.append)

    for _ in range(2):
        assert torch.equal(compiled_network(x), network(x))
    assert messages == ["first line"]
