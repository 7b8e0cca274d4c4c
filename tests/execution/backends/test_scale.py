"""The driver's memory and time as the number of cells grows."""

import time

import psutil
import pytest

from tests.execution.backends.processes import SWEEP_COMMAND, ManagedProcess
from tests.support import TINY_SETTINGS, get_stored_mtimes, open_report_in_browser, read_results, write_blobs


def measure_study_cost(cell_count):
    """Run a study of `cell_count` cells on Ray, and return the driver's peak RSS in bytes and the seconds per cell."""
    output_directory = f"{cell_count}/out"
    weights = [round(1 + 4 * index / cell_count, 4) for index in range(cell_count // 2)]  # There are two seeds.
    overrides = [
        f"data.source={write_blobs()}",
        *TINY_SETTINGS,
        "sample.count=30",
        f"sample.w={weights}",
        "score.confirm=false",
        f"out={output_directory}",
        "tracking=false",
    ]

    peak_bytes = 0
    with ManagedProcess([*SWEEP_COMMAND, *overrides]) as driver:
        while driver.poll() is None:
            peak_bytes = max(peak_bytes, psutil.Process(driver.pid).memory_info().rss)
            time.sleep(0.1)
        driver.wait_for_exit()
    assert len(read_results(output_directory)) == cell_count

    # The interval between the later cell files excludes Ray's startup time.
    mtimes = sorted(get_stored_mtimes(output_directory, "cells").values())[cell_count // 4 :]
    seconds_per_cell = (mtimes[-1] - mtimes[0]) / 1e9 / len(mtimes)
    print(f"{cell_count} cells: driver {peak_bytes / 1e6:.0f} MB, {seconds_per_cell:.3f} s per cell")
    return peak_bytes, seconds_per_cell


@pytest.mark.slow
def test_driver_memory_and_time_per_cell_are_bounded_at_tenfold_cell_count():
    small_peak_bytes, small_seconds_per_cell = measure_study_cost(200)
    large_peak_bytes, large_seconds_per_cell = measure_study_cost(2000)

    assert large_peak_bytes < 1.5 * small_peak_bytes
    assert large_seconds_per_cell < 3 * small_seconds_per_cell  # With quadratic total cost, the factor would be 10.
    with open_report_in_browser("2000/out/report.html") as (page, problems):
        assert page.locator("#weight").count() == 1
        assert problems == []
