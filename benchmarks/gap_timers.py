"""Timers that run as a script against either this checkout or the release, and so import nothing from benchmarks/.

`python gap_timers.py TIMER RESULT.npz ARGUMENT...` writes the seconds of the timed call and its result.
"""

import sys
import time
from importlib.util import find_spec
from typing import Any

import numpy as np

import cfg_core


def time_data_loading(source: str) -> tuple[float, Any]:
    """Decode `source` into the cache, and return the seconds and the dataset's key, which digests every sample."""
    if find_spec("cfg_core.data.loading"):
        from cfg_core.data.config import DataConfig
        from cfg_core.data.loading import load_dataset
    else:
        from cfg_core.data.opening import open_data as load_dataset
        from cfg_core.data.settings import DataSettings as DataConfig

    start_time = time.perf_counter()
    dataset, _ = load_dataset(DataConfig(source=source))
    return time.perf_counter() - start_time, dataset.info.key


def time_sampling(checkpoint: str, sample_count: str, steps: str, precision: str = "float32") -> tuple[float, Any]:
    """Return the seconds and the samples of `cfg_core.sample` with Euler steps at w = 2, after a warm-up call."""
    model = cfg_core.load(checkpoint, **({"bf16": True} if precision == "bf16" else {}))
    labels = np.arange(int(sample_count)) % model.null_label
    cfg_core.sample(model, labels[: 2 * model.batch_rows], 2.0, solver="euler", steps=1)

    start_time = time.perf_counter()
    samples = cfg_core.sample(model, labels, 2.0, solver="euler", steps=int(steps))
    return time.perf_counter() - start_time, samples.numpy()


if __name__ == "__main__":
    timer_name, result_path, *arguments = sys.argv[1:]
    seconds, result = {"data": time_data_loading, "sampling": time_sampling}[timer_name](*arguments)
    np.savez(result_path, seconds=seconds, result=result)
