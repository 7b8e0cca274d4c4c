"""Export of a study's model: validation, tracing, verification and the files of the output directory."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.students import DistillationResults
from cfg_core.errors import InputError, WorkError
from cfg_core.export.description import StudyFindings, build_model_record
from cfg_core.export.formats import ProgramFormat, build_format
from cfg_core.export.model_card import render_model_card
from cfg_core.export.output_directory import CARD_FILE, resolve_output_directory, stage_files, write_model_record
from cfg_core.export.program import SamplingProgram
from cfg_core.export.verification import ReferenceBatch
from cfg_core.flow.sampling import Sampler
from cfg_core.flow.solvers import SDESolver
from cfg_core.inference import InferencePipeline
from cfg_core.models.neural_flow import NeuralFlow
from cfg_core.reporting.console import print_message
from cfg_core.user_code.calling import describe_user_error
from cfg_core.utils.formatting import format_config_value, format_count
from cfg_core.utils.progress import report_stage

_SAMPLE_REMEDY = "Sample it with `cfg-core sample STUDY`, or with `results.sample`."
_TRACING_REMEDY = (
    "A network, codec or guidance rule must use only torch operations, and must not branch on the batch size or on a "
    f"tensor's values. A rule gets w as a tensor here. {_SAMPLE_REMEDY} To replace a rule by a student, run "
    "`cfg-core distill STUDY` and export with --steps."
)
_SOLVER_REMEDY = (
    "Score a deterministic fixed-step solver with `cfg-core evaluate STUDY sample.solver=midpoint`, and export again. "
    "Or train a student with `cfg-core distill STUDY`, and export it with --steps."
)


def export_study(
    analysis: Analysis,
    directory: str | os.PathLike[str],
    format_name: str,
    steps: int | None,
    force: bool,
    trust_code: bool,
) -> Path:
    """Export the model of `analysis`, which has exactly one study. `Results.export` documents the other arguments."""
    program_format = build_format(format_name)
    output_directory = resolve_output_directory(directory, force)
    pipeline = InferencePipeline.from_verdict(analysis, "cpu", trust_code, steps)
    findings = StudyFindings.from_analysis(analysis) if steps is None else StudyFindings.from_student(analysis, steps)
    for name, w in pipeline.fixed_weights.items():
        findings.paragraphs.append(f"The student was trained at a fixed weight of {w:g} for the condition {name}.")
    export_pipeline(pipeline, findings, program_format, output_directory)

    distillation = DistillationResults.from_analysis(analysis) if steps is None else None
    if distillation and distillation.recommended:
        student_steps = distillation.recommended.steps
        print_message(f"The study recommends its {student_steps}-step student. Export it with --steps {student_steps}.")
    return output_directory


def export_pipeline(
    pipeline: InferencePipeline, findings: StudyFindings, program_format: ProgramFormat, output_directory: Path
) -> None:
    """Write the program of `pipeline`, model.json and the model card to `output_directory`, or else nothing.

    Raises:
        InputError: If the model, the solver or user code cannot be exported.
        WorkError: If the written program does not reproduce the samples of `pipeline`.
    """
    _validate_pipeline(pipeline)
    with stage_files(output_directory) as staging_directory:
        reference = ReferenceBatch.from_pipeline(pipeline, (0.0, 1.0, *findings.w_range))
        program = SamplingProgram(pipeline, reference.fixed_names)
        with _wrap_export_errors("torch.export", _TRACING_REMEDY):
            forward_pass_count = program.count_forward_passes(reference.inputs)

        record = build_model_record(pipeline, reference, findings, program_format, forward_pass_count)
        card = render_model_card(pipeline.data, record, findings)
        (staging_directory / CARD_FILE).write_text(card, "utf-8", errors="backslashreplace")

        cost = format_count(forward_pass_count, "forward pass")
        print_message(f"Tracing and verifying a program of {cost} for each sample…")
        program_path = staging_directory / program_format.file_names[0]
        with _wrap_export_errors("torch.export", _TRACING_REMEDY), report_stage("tracing the sampler"):
            traced_program = program_format.trace(program, reference.inputs)
        with _wrap_export_errors(f"format={program_format.name}", program_format.failure_remedy):
            with report_stage(f"writing {program_path.name}"):
                program_format.save(traced_program, reference.inputs, program_path)
            with report_stage(f"verifying {program_path.name}"):
                reference.verify_program(program_format.load(program_path))
        write_model_record(staging_directory, record)

    print_message(
        f"Wrote {output_directory / program_path.name}, for w={format_config_value(pipeline.w)}. "
        f"{CARD_FILE} beside it has an example."
    )


def _validate_pipeline(pipeline: InferencePipeline) -> None:
    """Raise an `InputError` if `pipeline` has a kind of model or solver that no program can represent."""
    if pipeline.external_sampler:
        raise InputError(
            "This model is a diffusers pipeline or has its own sampler, so it cannot be exported. "
            f"{_SAMPLE_REMEDY} To export its network, evaluate that as model.pretrained, with cfg-core's sampler."
        )
    if pipeline.data.conditions and not isinstance(pipeline.model, NeuralFlow):
        raise InputError(
            "model.pretrained with data.conditions cannot be exported, since its calls depend on which conditions each "
            f"sample drops. {_SAMPLE_REMEDY}"
        )

    solver = Sampler.from_mapping(pipeline.sampler).solver
    if solver.adaptive:
        raise InputError(f"sample.solver={solver} is adaptive, so it cannot be exported. {_SOLVER_REMEDY}")
    if isinstance(solver, SDESolver):
        raise InputError(f"sample.solver={solver} is stochastic, so it cannot be exported. {_SOLVER_REMEDY}")


@contextmanager
def _wrap_export_errors(stage: str, remedy: str) -> Iterator[None]:
    """Silence torch's diagnostics, and convert an error to an `InputError` with `stage`, its cause and `remedy`.

    A `WorkError` or an `OSError` propagates unchanged.
    """
    logging_threshold = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except (WorkError, OSError):
        raise
    except Exception as error:
        raise InputError(f"The model cannot be exported ({stage}): {_describe_error(error)}\n{remedy}") from error
    finally:
        logging.disable(logging_threshold)


def _describe_error(error: BaseException) -> str:
    """Return the first line of the root cause of `error`, with the failing line of any user code."""
    while error.__cause__:
        error = error.__cause__
    message = str(error) if isinstance(error, InputError) else describe_user_error(error)
    return message.strip().partition("\n")[0]
