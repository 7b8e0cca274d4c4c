"""The command `python -m benchmarks`, which prints a Markdown table of the selected benchmarks."""

import argparse
import os
import subprocess

import torch

from benchmarks.commands import benchmark_commands
from benchmarks.curves_and_seeds import benchmark_sequential_seeds, benchmark_weight_search
from benchmarks.default_study import benchmark_default_study
from benchmarks.frechet import benchmark_frechet_distance
from benchmarks.gaps import benchmark_gaps
from benchmarks.harness import BenchmarkConfig, print_note_row
from benchmarks.joint_search import benchmark_joint_search, benchmark_posthoc_ema
from benchmarks.pairwise import benchmark_metrics
from benchmarks.pipeline import benchmark_pipeline_overhead
from benchmarks.precision import benchmark_bf16_error
from benchmarks.sampling import benchmark_sampling, benchmark_sampling_memory
from benchmarks.studies import benchmark_mlp_study, benchmark_unet_study
from benchmarks.training import benchmark_time_to_loss, benchmark_training
from benchmarks.utilization import benchmark_utilization

GPU_BENCHMARKS = {
    "sampling": benchmark_sampling,
    "training": benchmark_training,
    "loss": benchmark_time_to_loss,
    "frechet": benchmark_frechet_distance,
    "memory": benchmark_sampling_memory,
    "precision": benchmark_bf16_error,
}
CPU_BENCHMARKS = {
    "study": benchmark_mlp_study,
    "unet": benchmark_unet_study,
    "default": benchmark_default_study,
    "gaps": benchmark_gaps,
    "commands": benchmark_commands,
    "utilization": benchmark_utilization,
    "joint": benchmark_joint_search,
    **GPU_BENCHMARKS,
    "metrics": benchmark_metrics,
    "pipeline": benchmark_pipeline_overhead,
    "curve": benchmark_weight_search,
    "ema": benchmark_posthoc_ema,
    "seeds": benchmark_sequential_seeds,
}


def main() -> None:
    """Run the benchmarks that the command line selects. If one fails, the others still run."""
    parser = argparse.ArgumentParser(
        description="Print a Markdown table of benchmarks. FASHION_MNIST may name a directory of IDX files."
    )
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(CPU_BENCHMARKS)} (default: all)")
    parser.add_argument("--gpu", action="store_true", help="run on a CUDA device")
    parser.add_argument("--float32", action="store_true", help="disable bf16, as on hardware without it")
    options = parser.parse_args()

    benchmarks = GPU_BENCHMARKS if options.gpu else CPU_BENCHMARKS
    unknown_rows = set(options.rows) - set(benchmarks)
    if unknown_rows:
        parser.error(f"This device has no row {', '.join(unknown_rows)}. Choose from {', '.join(benchmarks)}.")
    if options.gpu and not torch.cuda.is_available():
        parser.error("--gpu requires a CUDA device, but torch detects none.")

    config = BenchmarkConfig(
        device=torch.device("cuda" if options.gpu else "cpu"),
        fashion_source=os.environ.get("FASHION_MNIST", "fashion-mnist"),
        bf16=not options.float32,
    )
    print("| | Baseline | cfg-core | Ratio | Notes |\n|---|---|---|---|---|", flush=True)
    failed_rows = []
    for name in options.rows or benchmarks:
        try:
            benchmarks[name](config)
        except (SystemExit, subprocess.CalledProcessError) as error:
            print_note_row(f"The row `{name}` failed", str(error))
            failed_rows.append(name)
    if failed_rows:
        raise SystemExit(f"These rows failed: {', '.join(failed_rows)}.")


if __name__ == "__main__":
    main()
