"""The inputs of the `score` command: opening two sets of samples, and validating that they are comparable."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import DataInfo
from cfg_core.data.loading import find_scoring_source
from cfg_core.data.pixel_ranges import PixelRange
from cfg_core.data.source import Sample, Source
from cfg_core.data.statistics import has_only_statistics
from cfg_core.errors import InputError

_BATCH_SIZE = 128


def iter_batches(source: Source) -> Iterator[tuple[Tensor, list[Sample]]]:
    """Yield each batch of `source` as a tensor (N, ...), with its N samples, which hold the labels and captions."""
    samples = source.iter_samples()
    while batch := list(islice(samples, _BATCH_SIZE)):
        yield torch.from_numpy(np.stack([sample.values for sample in batch])), batch


def open_sample_sets(real_path: str, fake_path: str, config: DataConfig) -> tuple[Source | None, Source, DataInfo]:
    """Open the real and the generated set.

    Args:
        real_path: The path or name of the real samples, or a file of their statistics.
        fake_path: The path of the generated samples.
        config: The `data` section.

    Returns:
        The real source, which is None if there are only statistics; the generated source; and their samples' format.

    Raises:
        InputError: If a set is empty, or the sets differ in shape or in kind.
    """
    has_real_samples = not has_only_statistics(real_path)
    sources = _open_sources([real_path, fake_path] if has_real_samples else [fake_path], config)
    real_source = sources[0] if has_real_samples else None
    fake_source = sources[-1]

    # A table's columns are known only after its first sample is read.
    real_sample = None if real_source is None else _read_first_sample(real_source)
    fake_source.real_columns = sources[0].columns
    fake_sample = _read_first_sample(fake_source)
    if real_sample is not None and real_sample.shape != fake_sample.shape:
        raise InputError(
            f"The real samples have the shape {real_sample.shape} and the others {fake_sample.shape}. "
            "Set data.size or data.channels."
        )
    if real_sample is not None and real_sample.dtype != fake_sample.dtype:
        raise InputError(
            f"data.kind: one of {real_path} and {fake_path} is read as images and the other as values. "
            "Set data.kind to the kind of both."
        )

    data = DataInfo(
        key="",
        shape=fake_sample.shape,
        classes=(),
        counts=(),
        held_out_counts=(),
        centre=() if fake_sample.dtype == np.uint8 else (0.0,),
        columns=sources[0].columns,
        channels_last=config.has_channels_last_values,
    )
    return real_source, fake_source, data


def _open_sources(paths: Sequence[str], config: DataConfig) -> list[Source]:
    """Open a source for each of `paths`, and apply `data.range` to those that `_select_sources_for_range` selects.

    The pixel range of the others is detected, because `data.range` would distort them.
    """
    sources = [find_scoring_source(path, config) for path in paths]
    if config.range:
        selected_sources = _select_sources_for_range(config.range, sources)
        for source in sources:
            pixel_range = config.range if source in selected_sources else None
            source.config = source.config.model_copy(update={"range": pixel_range})
    return sources


def _select_sources_for_range(pixel_range: PixelRange, sources: list[Source]) -> list[Source]:
    """Return the `sources` to which the user's `pixel_range` applies.

    These are the first non-empty group of: the sources whose range cannot be detected, those whose values span
    `pixel_range`, those whose values are within it, and all sources.
    """
    pixel_values = {}
    for source in sources:
        values = source.get_pixel_histogram()
        if values:
            pixel_values[source] = values
    return (
        [source for source, values in pixel_values.items() if values.infer_standard_range() is None]
        or [source for source, values in pixel_values.items() if values.spans_range(*pixel_range)]
        or [source for source, values in pixel_values.items() if values.is_within_range(*pixel_range)]
        or sources
    )


def _read_first_sample(source: Source) -> np.ndarray:
    """Return the values of the first sample of `source`, or raise an InputError if it is empty."""
    for sample in source.iter_samples():
        return sample.values
    raise InputError(f"{source.path} holds no usable samples. Give a path that contains images or arrays.")
