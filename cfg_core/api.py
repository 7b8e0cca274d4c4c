"""The Python API for studies. The commands `sweep`, `train` and `evaluate` are thin wrappers around `run`."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.study_results import StudyResults
from cfg_core.config.loading import StudySource, has_explicit_output_directory, load_study
from cfg_core.errors import InputError
from cfg_core.execution.backends.ray.environment import is_ray_initialized
from cfg_core.inference import InferencePipeline
from cfg_core.reporting import files
from cfg_core.reporting.paper.writer import FigureWriter
from cfg_core.reporting.report.page import build_report_figures, render_summary
from cfg_core.storage.integrity import DamagedFileError
from cfg_core.storage.store import Store
from cfg_core.study.isolation import isolate_study
from cfg_core.study.runner import run_study
from cfg_core.study.stored_report import StoredReport
from cfg_core.tracking.model_logging import get_logged_model_uri
from cfg_core.user_code.live import LiveObjects, get_live_objects, use_live_objects
from cfg_core.user_code.modules import preserve_user_modules
from cfg_core.utils.devices import resolve_device
from cfg_core.utils.progress import show_progress


class Results:
    """The results in an output directory, as `run` and `open` return them.

    A notebook displays this object as the verdict and the ranking.

    Attributes:
        folder: The path or URI of the output directory.
    """

    def __init__(self, study_results: StudyResults, live_objects: LiveObjects | None = None) -> None:
        self.folder = study_results.store.redacted_location
        self._study_analysis = Analysis.from_studies([study_results])
        self._live_objects = live_objects  # Holding the snapshots lets `sample` use the weights that were scored.

    @property
    def _analysis(self) -> Analysis:
        """The analysis from which the other members are computed. A subclass may load it lazily."""
        return self._study_analysis

    @cached_property
    def table(self) -> pd.DataFrame:
        """The content of results.csv, with one row for each cell and feature space."""
        return files.build_results_table(self._analysis)

    @cached_property
    def verdict(self) -> dict[str, Any]:
        """The content of verdict.json. Its "best" is None if no setting can be recommended."""
        record = files.build_verdict_record(self._analysis, get_logged_model_uri(self._analysis))
        return json.loads(json.dumps(record))  # The round trip gives the same types as reading the file.

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The report's plotly figures by name, such as "trade-off-0". It is empty if there is no verdict."""
        verdict = self._analysis.verdict
        return build_report_figures(self._analysis, verdict) if verdict else {}

    def save_figures(
        self, directory: str | os.PathLike[str], *, width: float = 3.25, force: bool = False, verbose: bool = True
    ) -> list[Path]:
        """Write each chart and sample grid of the report as a vector PDF and a PNG, sized for a paper.

        It requires the extra `figures`, and an installed Chrome or Chromium, which runs without network access.

        Args:
            directory: The local directory to write.
            width: The width of each figure in inches. The default is one column of a two-column paper.
            force: Whether to write to a directory that is not empty, and replace the files that have a figure's name.
            verbose: Whether to print the progress.

        Returns:
            The absolute path of each file.

        Raises:
            InputError: If an argument is invalid, the extra or the browser is missing, or no cell has a score.
            WorkError: If the browser fails.
        """
        with show_progress("drawing figures", verbose):
            return FigureWriter(directory, width, force).write_figures(self._analysis)

    def sample(
        self,
        labels: Any,
        *,
        w: float | Sequence[float] | Mapping[str, float] | None = None,
        seed: int = 0,
        noise: Any = None,
        student: int | None = None,
        device: torch.device | str = "cpu",
        bf16: bool = False,
        trust_code: bool = False,
        verbose: bool = True,
    ) -> Tensor:
        """Generate one sample for each label, with the verdict's model, guidance method, solver and w.

        Args:
            labels: N class names, or class indices if no class has a numeric name. A model that was trained on
                captions takes N prompts. A model with K vector conditions takes an (N, K) array or data frame in the
                data's units, or N numbers if K is 1. A model with `data.conditions` takes a mapping from each name to
                N values, or to one for all samples. Its images are uint8, (N, C, H, W).
            w: The guidance weight. The default is the verdict's. For several conditions, one weight for all, a list in
                their order, or a mapping of those that differ from the verdict's.
            seed: The seed of the noise.
            noise: The initial noise to use instead of the seeded noise: a tensor or array, (N, *noise_shape).
            student: The steps of the distilled student to sample in place of the verdict's model, at its own w.
            device: The device on which to sample.
            bf16: Whether to compute in bfloat16 where a study's cells do, which is faster than float32.
            trust_code: Whether to run stored user code that no study on this machine has used.
            verbose: Whether to print notes, and the progress of a slow call.

        Returns:
            A CPU tensor. Images are uint8, (N, C, H, W). Vectors, series and latents are floats in the data's shape
            and units, (N, *shape).

        Raises:
            InputError: If a label, `noise` or `device` is invalid, the results have no verdict or no model, or the
                model needs untrusted code.
            WorkError: If the samples contain NaN or infinity.
        """
        analysis = self._select_winning_study()
        with preserve_user_modules(), show_progress("sampling", verbose):
            pipeline = InferencePipeline.from_verdict(analysis, resolve_device(device), trust_code, student)
            if bf16:
                pipeline.enable_bf16()
            return pipeline.sample(labels, w, seed, noise)

    def distill(self, overrides: Mapping[str, Any] | None = None, *, verbose: bool = True) -> "Results":
        """Train few-step students of the verdict's model and compare them with it, as `cfg-core distill` does.

        Args:
            overrides: Changes to the study's config, such as `{"distill.steps": [2, 4]}`.
            verbose: Whether to print the progress and the verdict.

        Returns:
            The study's new results, whose `verdict` has "students". This object is unchanged.

        Raises:
            InputError: If these are not the results of one study, or its model cannot be distilled.
            WorkError: If a task failed.
        """
        if len(self._analysis.studies) != 1:
            raise InputError(f"{self.folder} is the report of a table or a comparison. Open one study to distill it.")
        (study,) = self._analysis.studies.values()
        with use_live_objects(self._live_objects):
            return run(study.store.location, overrides, distill=True, verbose=verbose)

    def export(
        self,
        directory: str | os.PathLike[str],
        *,
        format: str = "pt2",
        steps: int | None = None,
        force: bool = False,
        trust_code: bool = False,
        verbose: bool = True,
    ) -> Path:
        """Write the verdict's model, guidance, solver and codec as one program that runs without cfg-core.

        The program maps `(noise, labels, w)` to the samples that `sample` gives. It is written beside model.json and a
        model card, and only after it has been verified against `sample`.

        Args:
            directory: The local directory to write.
            format: "pt2" for `torch.export`, or "onnx", which requires the extra of that name.
            steps: The steps of the distilled student to export in place of the verdict's model.
            force: Whether to write to a directory that is not empty, and replace an earlier export there.
            trust_code: Whether to run stored user code that no study on this machine has used.
            verbose: Whether to print the progress and the result.

        Returns:
            The absolute path of `directory`.

        Raises:
            InputError: If an argument is invalid, the results have no model, or the model cannot be exported.
            WorkError: If the program does not reproduce the samples of `sample`.
        """
        from cfg_core.export.exporter import export_study  # It imports torch's tracers, which only export needs.

        analysis = self._select_winning_study()
        with isolate_study(verbose), show_progress("exporting"):
            return export_study(analysis, directory, format, steps, force, trust_code)

    def _select_winning_study(self) -> Analysis:
        """Return the analysis of the study that has the verdict's model, or raise an `InputError` for a table."""
        if not self._analysis.studies:
            raise InputError(f"{self.folder} is the report of a table, so it has no model. Open a study.")
        return self._analysis.select_winning_study()

    def __repr__(self) -> str:
        verdict = self._analysis.verdict
        return f"<Results in {self.folder}: {verdict.summary if verdict else 'no cell has a score yet.'}>"

    def _repr_html_(self) -> str:
        """Return the verdict and the ranking as HTML, which a notebook displays."""
        return render_summary(self._analysis)


class _ReportResults(Results):
    """The results in the report directory of a comparison or a table.

    The verdict, and a comparison's table, are read from that directory. The other members need the report's sources.
    """

    def __init__(self, report: StoredReport) -> None:
        self.folder = report.store.redacted_location
        self.verdict = report.verdict
        self._report = report
        self._live_objects = None

    @property
    def _analysis(self) -> Analysis:
        """The analysis, recomputed from the report's sources. It raises `InputError` if they are missing or changed."""
        return self._report.analysis

    @cached_property
    def table(self) -> pd.DataFrame:
        """The report's results.csv or, for the report of a score table, that table's rows."""
        return self._report.read_table()

    def __repr__(self) -> str:
        return f"<Results in {self.folder}: {self.verdict['summary']}>"


def run(
    study: StudySource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    train: bool = True,
    evaluate: bool = True,
    distill: bool = False,
    verbose: bool = True,
    default_backend: str | None = None,
) -> Results:
    """Run the tasks of a study that have no stored result, and write its report, as `cfg-core sweep` does.

    The caller's environment variables, signal handlers, random state and torch's thread count are restored afterwards.

    Args:
        study: A preset name, the path or URI of a YAML file or an output directory, or a mapping of config values.
            The default is the preset "digits", unless `overrides` name the data.
        overrides: Values that take precedence over those of `study`, as in `{"sweep.p": [0.1, 0.2]}`. They may also be
            tuples, ranges, paths and small arrays. `data.source` also takes a mapping of arrays, a data frame or a data
            set. `model.pretrained`, `model.sampler`, `sample.guidance`, `score.metrics` and `score.judge` also take a
            module or a function, which is copied and never modified.
        train: Whether to train the models that have no checkpoint.
        evaluate: Whether to sample and score the models.
        distill: Whether to distill the verdict's model afterwards, as `Results.distill` does.
        verbose: Whether to print the plan, the progress and the verdict.
        default_backend: "ray" or "local", which applies if the config does not set `engine`. The default is "ray" if
            the caller has called `ray.init`, and otherwise "local", which runs in this process.

    Returns:
        The results in the study's output directory.

    Raises:
        InputError: If the config, an argument or the data is invalid.
        WorkError: If a task failed. `open` then returns the results of the other tasks.
    """
    with (
        isolate_study(verbose),
        show_progress("running the study"),
        use_live_objects(get_live_objects()) as live_objects,
    ):
        config = load_study(study, overrides)
        backend = config.engine or default_backend or ("ray" if is_ray_initialized() else "local")
        has_explicit_out = has_explicit_output_directory(study, overrides or {})

        def run_and_analyze() -> Results:
            """Run the study, and return its results with their analysis."""
            return Results(run_study(config, backend, train, evaluate, has_explicit_out, distill), live_objects)

        try:
            return run_and_analyze()
        except DamagedFileError:
            # The analysis detected a damaged file that planning had not. Planning now detects it, and recomputes it.
            return run_and_analyze()


def open(folder: str | os.PathLike[str]) -> Results:
    """Return the results in a directory. Nothing is sampled, and the directory is not modified.

    Args:
        folder: The path or URI of a study's output directory, or of a directory in which `cfg-core report` wrote a
            comparison or a table's report.

    Raises:
        InputError: If the directory is neither.
    """
    store = Store(str(folder))
    report = StoredReport.find(store)
    return _ReportResults(report) if report else Results(StudyResults.from_store(store))
