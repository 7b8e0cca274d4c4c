"""Detection of samples that copy the training set."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cfg_core.evaluation import row_search
from cfg_core.evaluation.copying import TrainingSet, score_copying
from tests.support import build_split, sample_normal


def measure_copied_fraction(train, held_out, samples, flips=False):
    training_set = TrainingSet(build_split(train), flips)
    held_out_distances = training_set.measure_distances(held_out)
    leave_one_out_distances = training_set.measure_leave_one_out_distances(train[:500], held_out_distances)
    sample_distances = training_set.measure_distances(samples, held_out_distances)
    return score_copying(sample_distances, held_out_distances, leave_one_out_distances)["copied"]


@pytest.mark.parametrize(("copy_count", "jitter"), [(1, 0), (2, 0), (2, 0.01), (3, 0.1), (40, 0.01)])
def test_copies_are_distinguished_from_new_and_typical_samples_despite_duplicates(copy_count, jitter):
    rows, held_out, new_samples = (sample_normal(500, 16, seed=seed).float() for seed in range(3))
    train = rows.repeat(copy_count, 1) + jitter * sample_normal(500 * copy_count, 16, seed=3).float()
    assert measure_copied_fraction(train, held_out, rows + 0.05 * new_samples) == 1
    assert measure_copied_fraction(train, held_out, new_samples) < 0.04
    assert measure_copied_fraction(train, held_out, 0.5 * new_samples) < 0.04


@pytest.mark.parametrize("copy_count", [1, 2])
@pytest.mark.parametrize(("dimension_count", "shift"), [(2, 1), (2, 4), (4, 1.5), (4, 3)])
def test_shifted_held_out_split_causes_no_false_positives(dimension_count, shift, copy_count):
    rows, held_out, new_samples = (sample_normal(1000, dimension_count, seed=seed).float() for seed in range(3))
    train = rows.repeat(copy_count, 1)
    assert measure_copied_fraction(train, held_out + shift, new_samples) < 0.05
    assert measure_copied_fraction(train, held_out + shift, rows) > 0.9


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(("column_count", "cutoff"), [(10, 0), (16, 0), (30, 1.6)])
def test_chance_matches_in_discrete_data_are_not_copies(column_count, cutoff, noise):
    train, held_out, new_samples = (
        (sample_normal(2000, column_count, seed=seed) > cutoff).float() for seed in range(3)
    )
    held_out = held_out[torch.cdist(held_out, train).amin(1) > 0.5]  # Loading a data set removes these rows too.
    assert (
        measure_copied_fraction(
            train, held_out, new_samples + noise * sample_normal(2000, column_count, seed=3).float()
        )
        < 0.04
    )


def test_copies_are_detected_in_sparsely_sampled_discrete_data():
    rows, held_out = ((sample_normal(500, 50, seed=seed) > 0).float() for seed in range(2))
    assert measure_copied_fraction(rows.repeat(2, 1), held_out, rows) == 1


@pytest.mark.parametrize("mode_scale", [0, 0.02])
def test_samples_of_narrow_mode_are_not_copies(mode_scale):
    train, held_out, new_samples = (sample_normal(1000, 8, seed=seed).float() for seed in range(3))
    train[:200] *= mode_scale
    assert measure_copied_fraction(train, held_out, mode_scale * new_samples) < 0.04
    assert measure_copied_fraction(train, held_out, train[200:] + 0.01 * new_samples[200:]) == 1


def test_small_held_out_split_causes_few_false_positives():
    train, new_samples = (sample_normal(300, 16, seed=seed).float() for seed in range(2))
    fractions = [
        measure_copied_fraction(train, sample_normal(10, 16, seed=seed).float(), new_samples) for seed in range(2, 12)
    ]
    assert max(fractions) < 0.05


def test_copies_of_symmetric_images_are_detected_with_flips():
    halves = (40 * sample_normal(3, 200, 1, 6, 3) + 128).clamp(0, 250).byte()
    train, held_out, new_samples = torch.cat([halves, halves.flip(-1)], -1)
    assert measure_copied_fraction(train, held_out, train + 2, flips=True) == 1
    assert measure_copied_fraction(train, held_out, new_samples, flips=True) < 0.06


@pytest.mark.parametrize("tile_rows", [4096, 1, 7])
def test_distances_match_exhaustive_search(tile_rows, monkeypatch):
    monkeypatch.setattr(row_search, "_TILE_ROWS", tile_rows)
    train = sample_normal(50, 2, 2).float().repeat(2, 1, 1)
    queries = sample_normal(30, 2, 2, seed=1).float()
    rows = torch.cat([train, train.flip(-1)]).flatten(1).double()
    distances = torch.cdist(queries.flatten(1).double(), rows)
    nearest, indices = distances.min(1)
    separations = torch.cdist(rows[indices], rows)
    is_near = separations <= nearest.median() / 2
    is_isolated = separations.masked_fill(is_near, torch.inf).amin(1) >= 2 * (separations * is_near).amax(1)
    is_duplicate = torch.where(is_isolated[:, None], is_near, separations < 1e-6)
    expected = torch.stack([nearest, distances.masked_fill(is_duplicate, torch.inf).amin(1)], 1)

    actual = TrainingSet(build_split(train), flips=True).measure_distances(queries)
    torch.testing.assert_close(actual, expected.float())


def test_copy_has_zero_distance_among_close_vectors():
    train = sample_normal(20_000, 2).float()
    distances = TrainingSet(build_split(train)).measure_distances(train[:500])
    assert (distances[:, 0] / distances[:, 1]).nan_to_num().max() < 1e-3


def test_memory_is_bounded_by_tile_size():
    tensor_bytes = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                tensor_bytes.append(result.nbytes)
            return result

    train = torch.from_numpy(np.random.default_rng(0).normal(size=(60_000, 8)).astype(np.float32))
    with SizeRecorder():
        TrainingSet(build_split(train)).measure_distances(sample_normal(1000, 8).float())
    assert max(tensor_bytes) < 40e6  # A matrix of all the distances would take 480 MB.
