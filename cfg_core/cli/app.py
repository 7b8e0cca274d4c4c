"""The Typer app. Each command imports its implementation when it runs, so that `--help` imports no heavy library."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cfg_core.errors import InputError, WorkError
from cfg_core.registry import DATASETS, FEATURES, GUIDANCE, NETS, PRESETS, SCHEDULES, SOLVERS
from cfg_core.utils.garbage_collection import reduce_garbage_collection
from cfg_core.utils.paths import redact_credentials

if TYPE_CHECKING:
    from cfg_core.config.schema import StudyConfig

app = typer.Typer(
    help="Choose a flow model's label-drop probability p, schedule and guidance weight w.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_DEFAULT_BACKEND = "ray"
_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_EXIT_INTERRUPTED = 130

# In help text, a line with only "\b" tells Click not to rewrap the paragraph that follows.
_REGISTRY_HELP = f"""The presets are {", ".join(PRESETS)}.
docs/reference/config.md lists every config key. These keys take a name:

\b
engine            ray, or local for this process alone
data.source       {DATASETS}, a path, or hf://owner/name
model.net         {NETS}, or package.module:function
sweep.schedule    {SCHEDULES}
sample.guidance   {GUIDANCE}
sample.solver     {SOLVERS}
score.features    {FEATURES}"""

_REPORT_KEYS_HELP = """\b
out=DIRECTORY            The directory in which to write the report
score.min_accuracy=A     The accuracy that a setting must reach
score.minimise=SCORE     An objective other than FID; or score.maximise
score.at_least.SCORE=B   A constraint on any score; or score.at_most
score.tolerance=T        The relative difference that is too small to matter
settings=[COLUMN, ...]   The columns of a table that identify its settings
columns.NAME=HEADER      The column of a table that holds w, fid, seed and so on"""

StudyArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[STUDY] [key=value ...]",
        help="A preset (digits by default), a config file or an output directory, and overrides of its config keys.",
        show_default=False,
    ),
]


def _format_epilog(example_arguments: str, *paragraphs: str) -> str:
    """Return the end of a command's help: an example command line with `example_arguments`, then `paragraphs`."""
    return "\n\n".join([f"\b\nExample: cfg-core {example_arguments}", *paragraphs])


@contextmanager
def _handle_command_errors() -> Iterator[None]:
    """Print expected errors and interrupts to stderr and exit, and log cfg-core's warnings there within the block.

    The exit status is 2 for an InputError, 1 for a WorkError or an OSError, and 130 for Ctrl-C. For the remainder of
    the process, SIGTERM acts as Ctrl-C and stdout replaces characters that it cannot encode.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` sends SIGTERM. Treat it as Ctrl-C.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    logger = logging.getLogger("cfg_core")
    handler = logging.StreamHandler()
    logger.addHandler(handler)

    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume from the stored results.", file=sys.stderr)
        raise typer.Exit(_EXIT_INTERRUPTED) from None
    except BrokenPipeError:
        raise  # The reader of stdout has exited, as with `| head`. Typer handles this without a message.
    except (InputError, WorkError, OSError) as error:
        print(f"Error: {redact_credentials(str(error))}", file=sys.stderr)
        raise typer.Exit(_EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_FAILURE) from None
    finally:
        logger.removeHandler(handler)


@contextmanager
def _run_command(title: str) -> Iterator[None]:
    """Run the block within `_handle_command_errors`, and show its progress under `title` if it is slow."""
    from cfg_core.utils.progress import show_progress

    with _handle_command_errors(), show_progress(title):
        yield


def _print_version(is_requested: bool) -> None:
    """Print the installed version and exit if `--version` was passed. Otherwise do nothing."""
    if is_requested:
        print(f"cfg-core {metadata.version('cfg-core')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Declare the options that precede the command name. Typer reads them from this signature."""


def _load_config(arguments: list[str] | None) -> "StudyConfig":
    """Load the config that the command-line `arguments` name: an optional study, and `key=value` overrides."""
    from cfg_core.config.loading import load_study, split_arguments

    return load_study(*split_arguments(arguments or []))


def _run_study(arguments: list[str] | None, train: bool, evaluate: bool, distill: bool = False) -> None:
    """Run the study that the command-line `arguments` name, with Ray as the default backend.

    `train`, `evaluate` and `distill` select the stages. An expected error is printed, and exits with a non-zero status.
    """
    with _handle_command_errors():
        from cfg_core.api import run
        from cfg_core.config.loading import split_arguments

        run(
            *split_arguments(arguments or []),
            train=train,
            evaluate=evaluate,
            distill=distill,
            default_backend=_DEFAULT_BACKEND,
        )


# Typer uses each command's docstring as its help text, and derives each flag from a parameter's name.


@app.command(
    "sweep", epilog=_format_epilog("sweep fashion-small train.steps=3000 'sample.w=[1,1.5,2]'", _REGISTRY_HELP)
)
def handle_sweep(arguments: StudyArguments = None) -> None:
    """Run a study: train and score its models, and write the report. Finished work is reused."""
    _run_study(arguments, train=True, evaluate=True)


@app.command("train", epilog=_format_epilog("train digits 'sweep.p=[0.1,0.2]' train.workers=2", _REGISTRY_HELP))
def handle_train(arguments: StudyArguments = None) -> None:
    """Train a study's models, without sampling or scoring them."""
    _run_study(arguments, train=True, evaluate=False)


@app.command("evaluate", epilog=_format_epilog("evaluate reports/digits 'sample.guidance=[cfg,apg]'", _REGISTRY_HELP))
def handle_evaluate(arguments: StudyArguments = None) -> None:
    """Sample and score trained or existing models at each w."""
    _run_study(arguments, train=False, evaluate=True)


@app.command("distill", epilog=_format_epilog("distill reports/digits 'distill.steps=[2,4,8]'"))
def handle_distill(arguments: StudyArguments = None) -> None:
    """Train few-step students of the winner, and test them. The cheapest one within score.tolerance is recommended."""
    _run_study(arguments, train=True, evaluate=True, distill=True)


@app.command("plan", epilog=_format_epilog("plan data.source=my-images", _REGISTRY_HELP))
def handle_plan(arguments: StudyArguments = None) -> None:
    """Show a study's data, remaining work and required resources."""
    with _run_command("planning the study"):
        from cfg_core.cli.plan import print_study_plan

        print_study_plan(_load_config(arguments), _DEFAULT_BACKEND)


@app.command("report", epilog=_format_epilog("report table.csv score.min_accuracy=0.9", _REPORT_KEYS_HELP))
def handle_report(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIRECTORY ... | TABLE.csv] [key=value ...]",
            help="One output directory, several to compare, or a table with w and at least one score.",
            show_default=False,
        ),
    ] = None,
    figures: Annotated[
        str | None,
        typer.Option(
            metavar="DIRECTORY", help="Also write each figure there as PDF and PNG. It needs the extra [figures]."
        ),
    ] = None,
    figure_width: Annotated[float, typer.Option(metavar="INCHES", help="The width of those figures.")] = 3.25,
    force: Annotated[bool, typer.Option("--force", help="Replace files of the same names in --figures.")] = False,
) -> None:
    """Rebuild the report and the verdict, without sampling."""
    with _run_command("writing the report"):
        from cfg_core.reporting.paper.writer import FigureWriter
        from cfg_core.study.report import run_report

        figure_writer = None if figures is None else FigureWriter(figures, figure_width, force)
        run_report(arguments or [], figure_writer)


@app.command("sample", epilog=_format_epilog("sample reports/digits --label 7 --count 20 --out sevens.png"))
def handle_sample(
    source: Annotated[str, typer.Argument(help="A checkpoint, or an output directory for its verdict's model and w.")],
    label: Annotated[
        list[str] | None, typer.Option(help="A class's name or index; may be repeated. The default is all classes.")
    ] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt for a model of captions; may be repeated.")] = None,
    condition: Annotated[
        list[str] | None,
        typer.Option(
            help="A vector condition, as 3.5,0.2 or a=3.5,b=0.2; may be repeated. With data.conditions, NAME=VALUE, "
            "where VALUE is a class, a prompt, a vector, or an image's file or directory."
        ),
    ] = None,
    negative: Annotated[str | None, typer.Option(help="A prompt, class or condition to guide away from.")] = None,
    w: Annotated[
        list[str] | None,
        typer.Option(
            "--w",
            help="The guidance weight. The default is the verdict's, or else 1. NAME=2 sets one condition's weight.",
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The samples for each label, prompt or condition. The default is 8 for images, and otherwise 200.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the noise.")] = 0,
    student: Annotated[int | None, typer.Option(min=1, help="Sample the distilled student of this many steps.")] = None,
    guidance: Annotated[
        str | None, typer.Option(help=f"The guidance method: {GUIDANCE}, or a mapping with options.")
    ] = None,
    solver: Annotated[str | None, typer.Option(help=f"The solver: {SOLVERS}.")] = None,
    steps: Annotated[
        int | None, typer.Option(help="The number of solver steps. The default is the verdict's, or else 25.")
    ] = None,
    grid: Annotated[str | None, typer.Option(help="The schedule whose noise levels the solver follows.")] = None,
    shift: Annotated[
        float | None,
        typer.Option(help="The time shift of SD3 and FLUX. Above 1, it moves the steps towards high noise."),
    ] = None,
    weak: Annotated[str | None, typer.Option(help="The weak model's checkpoint, for autoguidance.")] = None,
    classifier: Annotated[str | None, typer.Option(help="The checkpoint of a guiding classifier.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="A .png for a grid, an .npz, a .csv, or a directory for PNG files. "
            "By default, a new file in the working directory."
        ),
    ] = None,
    adm: Annotated[bool, typer.Option("--adm", help="Write the .npz in the layout of ADM's evaluator.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file that --out names, if it exists.")] = False,
    bf16: Annotated[
        bool, typer.Option("--bf16", help="Compute in bfloat16 where a study's cells do, which is faster than float32.")
    ] = False,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Run user code that is stored in SOURCE.")] = False,
) -> None:
    """Write samples for chosen labels, prompts or conditions."""
    with _run_command("sampling"):
        from cfg_core.cli.sample import SampleOptions, run_sample_command

        options = SampleOptions(
            source=source,
            labels=label or [],
            prompts=prompt or [],
            conditions=condition or [],
            negative=negative,
            weights=w or [],
            samples_per_condition=count,
            seed=seed,
            student_steps=student,
            sampler_overrides={"guidance": guidance, "solver": solver, "steps": steps, "grid": grid, "shift": shift},
            weak_checkpoint=weak,
            classifier_checkpoint=classifier,
            output_path=out,
            adm_layout=adm,
            bf16=bf16,
            force=force,
            trust_code=trust_code,
        )
        run_sample_command(options)


@app.command("export", epilog=_format_epilog("export reports/digits --out my-model"))
def handle_export(
    study: Annotated[str, typer.Argument(help="The output directory of a finished study.")],
    out: Annotated[str, typer.Option(metavar="DIRECTORY", help="Where to write the program and its model card.")],
    format_name: Annotated[
        str, typer.Option("--format", metavar="pt2|onnx", help="pt2 runs with torch, and onnx with onnxruntime.")
    ] = "pt2",
    steps: Annotated[int | None, typer.Option(min=1, help="Export the distilled student of this many steps.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export in --out.")] = False,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Run user code that is stored in STUDY.")] = False,
) -> None:
    """Write the winner as one program that runs without cfg-core."""
    with _handle_command_errors():
        from cfg_core import api

        api.open(study).export(out, format=format_name, steps=steps, force=force, trust_code=trust_code)


@app.command("score", epilog=_format_epilog("score real-images generated-images"))
def handle_score(
    real: Annotated[
        str,
        typer.Argument(help="The real samples: anything that data.source takes, or an .npy file. They need no labels."),
    ],
    fake: Annotated[str, typer.Argument(help="The samples to score, in any of the same formats.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value ...]",
            help="Config keys of the data and score sections, such as score.features=inception.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score externally generated samples against real ones."""
    with _handle_command_errors():
        from cfg_core.analysis.verdict import replace_nan_with_none
        from cfg_core.cli.score import print_scores, score_samples
        from cfg_core.utils.progress import show_progress

        with show_progress("scoring"):
            scores = score_samples(real, fake, overrides or [])
        if as_json:
            print(json.dumps(replace_nan_with_none(scores), indent=2))
        else:
            print_scores(scores)


@app.command("ui", epilog=_format_epilog("ui reports/digits"))
def handle_ui(
    study: Annotated[str, typer.Argument(help="An output directory, a preset or a config file.")] = "digits",
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to listen on. The default is any free port.")
    ] = None,
) -> None:
    """Start MLflow locally, and print a link to a study's curves."""
    with _handle_command_errors():
        from cfg_core.cli.ui import serve_mlflow_ui

        serve_mlflow_ui(study, port)


@app.command("prune", epilog=_format_epilog("prune reports/digits --delete"))
def handle_prune(
    arguments: StudyArguments = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the listed files.")] = False,
) -> None:
    """List the stored files that a study no longer needs. Those of its report and of unfinished runs are kept."""
    with _run_command("finding unused files"):
        from cfg_core.cli.prune import prune_files

        prune_files(_load_config(arguments), delete)


def main(*command: str) -> None:
    """Run the command line on `sys.argv`. A script in workflows/ passes its `command`, which is prepended."""
    reduce_garbage_collection()
    app([*command, *sys.argv[1:]], prog_name="cfg-core")
