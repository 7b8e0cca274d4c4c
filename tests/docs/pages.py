"""Runs the fenced blocks of a documentation page in order, in the working directory.

- A block with a file name is written to that file. The name is either a comment on the block's first line, as in
  `# rules.py`, or ends the preceding sentence, as in "Save this as `scores.csv`:".
- An `sh` block is run line by line, and `python` blocks are executed in one namespace.
- A `text` block is the output of a command, and is not run. Any other block is an error.
"""

import re
import runpy
import shlex
import sys
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from cfg_core import api, monitor
from cfg_core.config.loading import load_study, parse_overrides, split_arguments
from tests.conftest import invoke_cli
from tests.support import REPOSITORY_ROOT

# Overrides that shrink a study. None of them removes a trial, a seed or a value of w.
SMALL_TRAINING = ["train.steps=60", "model.width=32", "model.depth=1"]
SMALL_EVALUATION = ["sample.count=60", "sample.steps=2", "score.judge_steps=150"]
SMALL_STUDY = [*SMALL_TRAINING, *SMALL_EVALUATION]
SMALL_DISTILLATION = ["distill.train_steps=20", "distill.trajectories=128", "distill.repeats=2"]
ONE_MODEL = ["sweep.p=0.1", "sweep.schedule=linear", "sweep.seeds=1"]

_STUDY_COMMANDS = ("sweep", "train", "evaluate", "distill", "plan")
_FENCE_PATTERN = re.compile(r"\s*(```+|~~~+)(.*)")
_FILE_COMMENT_PATTERN = re.compile(r"# ([\w-]+\.\w+)\n")
_FILE_SENTENCE_PATTERN = re.compile(r"\bas `([\w-]+\.\w+)`:$")


@dataclass(frozen=True)
class Block:
    """A fenced block, with the level-2 `heading` of its section and the `line_number` of its opening fence."""

    heading: str
    line_number: int
    language: str
    code: str
    file_name: str | None


def parse_blocks(markdown):
    """Return the fenced blocks of the text `markdown`. Raise `ValueError` for one that can be neither run nor saved."""
    blocks = []
    heading = ""
    previous_line = ""
    numbered_lines = enumerate(markdown.splitlines(), 1)
    for line_number, line in numbered_lines:
        fence = _FENCE_PATTERN.fullmatch(line)
        if not fence:
            heading = line.removeprefix("## ") if line.startswith("## ") else heading
            previous_line = line or previous_line
            continue

        code = ""
        for _, code_line in numbered_lines:
            if code_line.strip() == fence[1]:
                break
            code += f"{code_line}\n"
        name_match = _FILE_COMMENT_PATTERN.match(code) or _FILE_SENTENCE_PATTERN.search(previous_line)
        if not name_match and fence[2] not in ("sh", "python", "text"):
            raise ValueError(f"line {line_number}: a block of language {fence[2]!r} requires a file name")
        blocks.append(Block(heading, line_number, fence[2], code, name_match[1] if name_match else None))
        previous_line = ""
    return blocks


def read_blocks(page_path):
    """Return the fenced blocks of the page at `page_path`, which is relative to the repository."""
    return parse_blocks((REPOSITORY_ROOT / page_path).read_text("utf-8"))


def write_example_file(page_path, file_name):
    """Write the block `file_name` of the page at `page_path` to the working directory."""
    (code,) = [block.code for block in read_blocks(page_path) if block.file_name == file_name]
    Path(file_name).write_text(code, "utf-8")


class PageRunner:
    """Runs the blocks of one page. As a context manager, it runs all remaining blocks on exit.

    Studies run in this process on the local backend, and by default without MLflow.

    Args:
        page_path: The page, relative to the repository.
        overrides: The default `key=value` overrides, which take precedence over the page's own in every study.
        handlers: A function for each command prefix, such as "ray start", that runs such a command in place of this
            class. It receives the whole command as a list.
        tracking: Whether the commands log to MLflow.

    Attributes:
        variables: The namespace of the page's Python blocks.
    """

    def __init__(self, page_path, overrides=(), handlers=None, tracking=False):
        self.variables = {"__name__": "__main__"}
        self._page_path = page_path
        self._default_overrides = overrides
        self._handlers = handlers or {}
        self._tracking = tracking
        self._remaining_blocks = deque(read_blocks(page_path))

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *exception_info):
        while self._remaining_blocks and not exception_type:
            self._run_block(self._remaining_blocks.popleft(), self._default_overrides)

    def run_section(self, heading, overrides=None):
        """Run the section `heading` with `overrides`, after any earlier blocks that have not run yet.

        The earlier blocks use the default overrides, and so does the section if `overrides` is None.

        Returns:
            The outputs of the section's commands, in order.
        """
        assert heading in [block.heading for block in self._remaining_blocks], f"no remaining block in {heading!r}"
        while self._remaining_blocks[0].heading != heading:
            self._run_block(self._remaining_blocks.popleft(), self._default_overrides)

        section_overrides = self._default_overrides if overrides is None else overrides
        outputs = []
        while self._remaining_blocks and self._remaining_blocks[0].heading == heading:
            outputs += self._run_block(self._remaining_blocks.popleft(), section_overrides)
        return outputs

    def _run_block(self, block, overrides):
        """Write or run `block`, and return the outputs of its commands."""
        if block.file_name:
            Path(block.file_name).write_text(block.code, "utf-8")
        elif block.language == "python":
            # The padding gives tracebacks the line numbers of the page.
            code = compile("\n" * block.line_number + block.code, f"<{self._page_path}>", "exec")
            with self._override_python_api(overrides), mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
                exec(code, self.variables)
        elif block.language == "sh":
            lines = block.code.replace("\\\n", "").splitlines()
            commands = [shlex.split(line, comments=True) for line in lines]
            return [self._run_command(command, overrides) for command in commands if command]
        return []

    def _run_command(self, command, overrides):
        """Run the argument list `command`, assert that it succeeds, and return its output if it is captured."""
        for prefix, handler in self._handlers.items():
            if command[: len(prefix.split())] == prefix.split():
                return handler(command)

        program, first_argument, *arguments = command
        if program == "python":
            with mock.patch.object(sys, "argv", command[1:]):
                runpy.run_path(first_argument, run_name="__main__")
            return None

        assert program == "cfg-core", f"{self._page_path}: no handler for {shlex.join(command)}"
        if first_argument in _STUDY_COMMANDS:
            load_study(*split_arguments(arguments))  # The overrides must not hide an invalid value on the page.
            arguments += overrides
        elif first_argument == "score":
            arguments += [override for override in overrides if override.startswith("score.")]
        return invoke_cli(first_argument, *arguments, tracking=self._tracking)

    @contextmanager
    def _override_python_api(self, overrides):
        """Apply `overrides` to every call of `cfg_core.run` and `cfg_core.GuidanceMonitor` within the block."""
        values = parse_overrides([*overrides, f"tracking={self._tracking}"])

        def load_overridden_study(source, page_values):
            return load_study(source, {**(page_values or {}), **values})

        with (
            mock.patch.object(api, "load_study", load_overridden_study),
            mock.patch.object(monitor, "load_study", load_overridden_study),
        ):
            yield
