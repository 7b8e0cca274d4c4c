"""Run everything that requires a GPU within eight minutes, without Ray, MLflow or a network.

Each step runs in a separate process with a timeout, so that a failure or a hang does not prevent the later steps.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_GPU_TESTS_PATH = "tests/execution/backends/test_gpu.py"
_BENCHMARK_TIMEOUT_SECONDS = {"sampling": 105, "training": 125, "frechet": 20, "precision": 40}
_CPU_TIMEOUT_FACTOR = 4
_MAX_OUTPUT_LINES = 150


class Step(NamedTuple):
    """One subprocess of the check.

    Attributes:
        name: Its title in the results.
        arguments: The arguments of the Python interpreter.
        timeout_seconds: Its time limit, to which the unused time of the earlier steps is added.
    """

    name: str
    arguments: list[str]
    timeout_seconds: float


def build_steps(output_directory: Path, device: str) -> list[Step]:
    """Return the steps of the check on `device`, which is "cuda" or "cpu"."""
    uses_gpu = device == "cuda"
    study = ["digits", "engine=local", "tracking=false", f"train.gpus={uses_gpu:d}", f"out={output_directory}/study"]
    steps = [
        Step("Tests", ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", _GPU_TESTS_PATH], timeout_seconds=110),
        Step("A study", ["-m", "cfg_core", "sweep", *study], timeout_seconds=70),
    ]
    flags = ["--gpu"] if uses_gpu else []
    for row, timeout_seconds in _BENCHMARK_TIMEOUT_SECONDS.items():
        steps.append(Step(f"Benchmark: {row}", ["-m", "benchmarks", row, *flags], timeout_seconds))
    return steps


def run_step(step: Step, environment: Mapping[str, str]) -> tuple[str, str]:
    """Run `step`, and return its outcome ("passed", "failed" or "timed out") and its output."""
    with subprocess.Popen(
        [sys.executable, "-u", *step.arguments],
        env=environment,
        process_group=0,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            output, _ = process.communicate(timeout=step.timeout_seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, _ = process.communicate()
            return "timed out", output
    return "failed" if process.returncode else "passed", output


def run_steps(output_directory: Path, steps: Sequence[Step], device: str) -> bool:
    """Run `steps`, and return True if all passed. `output_directory`/results.md is rewritten after each step."""
    shutil.rmtree(output_directory / "study", ignore_errors=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    results_path = output_directory / "results.md"
    # scikit-learn's digits require no download, and are upscaled to each network's input shape.
    environment = os.environ | {"FASHION_MNIST": "digits", "CFG_CORE_TEST_DEVICE": device, "HF_HUB_OFFLINE": "1"}

    table_lines = ["| Step | Outcome | Seconds |", "|---|---|---|"]
    detail_lines = []
    outcomes = []
    deadline = time.monotonic()
    for step in steps:
        start_time = time.monotonic()
        deadline += step.timeout_seconds
        outcome, output = run_step(step._replace(timeout_seconds=deadline - start_time), environment)
        outcomes.append(outcome)

        table_lines.append(f"| {step.name} | {outcome} | {time.monotonic() - start_time:.0f} |")
        detail_lines += ["", f"## {step.name}", "", "````", *output.splitlines()[-_MAX_OUTPUT_LINES:], "````"]
        results_path.write_text("\n".join([f"# Check of {device}", "", *table_lines, *detail_lines, ""]))
        print(table_lines[-1], flush=True)

    print(f"The results are in {results_path}, and the study's report is {output_directory}/study/report.html.")
    return all(outcome == "passed" for outcome in outcomes)


def main() -> None:
    """Run the check, and exit with status 1 unless every step passes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("reports/gpu-check"), help="the output directory")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests the check without a GPU")
    options = parser.parse_args()

    steps = build_steps(options.out, options.device)
    if options.device == "cpu":
        steps = [step._replace(timeout_seconds=_CPU_TIMEOUT_FACTOR * step.timeout_seconds) for step in steps]
    sys.exit(0 if run_steps(options.out, steps, options.device) else 1)


if __name__ == "__main__":
    main()
