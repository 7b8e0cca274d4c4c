"""The progress display on stderr: a bar in a terminal or a notebook, and periodic log lines elsewhere.

An entry point opens the display with `show_progress`. The code below it adds stages with `report_stage` or
`track_progress`, which show nothing if no display is open in their thread. A timer thread draws, so that a long call
into a library still shows its elapsed time.
"""

import html
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rich.console import Console

from cfg_core.utils.formatting import format_duration, replace_unsafe_characters

ItemT = TypeVar("ItemT")

_BAR_DELAY_SECONDS = 1.0
_REFRESH_INTERVAL_SECONDS = 0.2
# The interval between log lines grows with the elapsed time.
_MIN_LOG_INTERVAL_SECONDS = 10.0
_LOG_INTERVAL_DIVISOR = 50
_BAR_WIDTH = 16
_ERASE_LINE = "\r\x1b[K"


@dataclass(eq=False)
class Stage:
    """One step of the work. Its owner updates the attributes, and the display reads them.

    Attributes:
        description: What is being done, such as "decoding images".
        total_count: The number of items to process, or None if that is unknown.
        completed_count: The number of items that are processed.
        status: Text to show in place of the counts and of the extrapolated remaining time.
    """

    description: str
    total_count: float | None = None
    completed_count: float = 0
    status: str | None = None
    _start_time: float = field(default_factory=time.monotonic)

    def format_description(self) -> str:
        """Return the description with the counts, such as "decoding images 1,200/60,000"."""
        if self.status or not (self.total_count or self.completed_count):
            return self.description
        total = f"/{self.total_count:,}" if self.total_count else ""
        return f"{self.description} {self.completed_count:,}{total}"

    def format_status(self) -> str | None:
        """Return `status`, or else the remaining time at the mean throughput so far, or None if that is unknown."""
        if self.status or not (self.total_count and 0 < self.completed_count < self.total_count):
            return self.status
        remaining_ratio = self.total_count / self.completed_count - 1
        return f"about {format_duration((time.monotonic() - self._start_time) * remaining_ratio)} remaining"


class _Display:
    """Draws the open stages of the thread that created it on the stderr of that time."""

    def __init__(self, title: str) -> None:
        self.stages: list[Stage] = []
        self.lock = threading.RLock()
        self.stop_event = threading.Event()
        self._title = title
        self._console = Console(file=sys.stderr)
        self._owner_id = threading.get_ident()
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._has_terminal_bar = False
        self._notebook_output: Any = None

    def run_timer(self) -> None:
        """Call `draw` periodically until `stop_event` is set."""
        while not self.stop_event.wait(_REFRESH_INTERVAL_SECONDS):
            self.draw()

    def draw(self, is_forced: bool = False) -> None:
        """Redraw the bar or print a log line, if that is due or `is_forced`. A closed stream is ignored."""
        now = time.monotonic()
        elapsed_seconds = now - self._start_time
        console = self._console
        log_interval_seconds = max(_MIN_LOG_INTERVAL_SECONDS, elapsed_seconds / _LOG_INTERVAL_DIVISOR)

        with self.lock, suppress(OSError, ValueError):
            if console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal):
                if is_forced or (elapsed_seconds >= _BAR_DELAY_SECONDS and not self._is_in_debugger()):
                    self._draw_bar(*self._describe_stages(elapsed_seconds))
            elif is_forced or now - self._last_log_time >= log_interval_seconds:
                text, _ = self._describe_stages(elapsed_seconds)
                self._write(f"{text}\n")
                self._last_log_time = now

    def erase_bar(self) -> None:
        """Remove the bar until the next `draw`."""
        if self._notebook_output:
            self._notebook_output.update({"text/html": ""}, raw=True)
        if self._has_terminal_bar:
            self._has_terminal_bar = False
            with suppress(OSError, ValueError):
                self._write(_ERASE_LINE)

    def _describe_stages(self, elapsed_seconds: float) -> tuple[str, float]:
        """Return the line to show, and the completed fraction of the innermost stage that has a total, or 0."""
        stages = list(self.stages)
        measured_stages = [stage for stage in stages if stage.total_count or stage.status]
        innermost_stage = measured_stages[-1] if measured_stages else Stage("")
        description = " · ".join(filter(None, map(Stage.format_description, stages))) or self._title
        parts = [description, f"{format_duration(elapsed_seconds)} elapsed", innermost_stage.format_status()]
        fraction = min(1, innermost_stage.completed_count / (innermost_stage.total_count or 1))
        return replace_unsafe_characters(" · ".join(filter(None, parts))), fraction

    def _draw_bar(self, text: str, fraction: float) -> None:
        """Replace the bar by one that is filled to `fraction`, in [0, 1], followed by `text`."""
        if self._console.is_jupyter:
            from IPython.display import display

            self._notebook_output = self._notebook_output or display({"text/html": ""}, raw=True, display_id=True)
            markup = f'<progress value="{fraction:.3f}"></progress> {html.escape(text)}'
            self._notebook_output.update({"text/html": markup}, raw=True)
            return

        bar = ("#" * round(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        line = f"[{bar}] {' '.join(text.split())}"[: self._console.width - 1]
        self._write(f"{_ERASE_LINE}{line}\r")  # Output from user code then starts in the first column.
        self._has_terminal_bar = True

    def _is_in_debugger(self) -> bool:
        """Return True if the owner's thread waits at a prompt of pdb, which a bar would overwrite."""
        frames = traceback.walk_stack(sys._current_frames().get(self._owner_id))
        return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in frames)

    def _write(self, text: str) -> None:
        """Write and flush `text`."""
        print(text, end="", file=self._console.file, flush=True)


_is_suppressed = ContextVar("is_suppressed", default=False)
_current_display: ContextVar[_Display | None] = ContextVar("current_display", default=None)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Print no message and open no progress display in the block. Other threads, and user code, still print."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def is_output_suppressed() -> bool:
    """Return True within `suppress_output`."""
    return _is_suppressed.get()


@contextmanager
def show_progress(title: str, verbose: bool = True) -> Iterator[None]:
    """Show the progress of the block on stderr, unless it finishes quickly.

    A terminal or a notebook gets a bar after one second, which is removed at the end. Any other stream gets a line
    every ten seconds, or less often in a long run. Within another `show_progress`, the outer display is used.

    Args:
        title: The text to show while no stage is open.
        verbose: If False, the block runs within `suppress_output`.
    """
    if not verbose:
        with suppress_output():
            yield
        return
    if _current_display.get() or is_output_suppressed():
        yield
        return

    display = _Display(title)
    # A notebook finds the running cell in the context.
    timer = threading.Thread(target=copy_context().run, args=[display.run_timer], name="progress", daemon=True)
    timer.start()
    token = _current_display.set(display)
    try:
        yield
    finally:
        _current_display.reset(token)
        display.stop_event.set()
        timer.join()
        display.erase_bar()


@contextmanager
def report_stage(description: str, total_count: float | None = None) -> Iterator[Stage]:
    """Yield a stage, which any open display shows until the block ends. The arguments are its attributes."""
    display = _current_display.get()
    stages = display.stages if display else []
    stage = Stage(description, total_count)
    stages.append(stage)
    try:
        yield stage
    finally:
        stages.remove(stage)


def track_progress(
    items: Iterable[ItemT],
    description: str,
    total_count: int | None = None,
    get_count: Callable[[ItemT], int] | None = None,
) -> Iterator[ItemT]:
    """Yield `items` within a stage, which counts each item once the caller has processed it.

    Args:
        items: The items, or batches of items.
        description: What is being done.
        total_count: The number of items, if it is known.
        get_count: Returns the number of items in a batch. By default, each element of `items` counts as one.
    """
    with report_stage(description, total_count) as stage:
        for item in items:
            yield item
            stage.completed_count += get_count(item) if get_count else 1


def flush_progress() -> None:
    """Show the open stages now, without waiting until that is due. It does nothing within `suppress_output`."""
    display = _current_display.get()
    if display and not is_output_suppressed():
        display.draw(is_forced=True)


@contextmanager
def pause_progress() -> Iterator[None]:
    """Remove any bar for the duration of the block, so that a message does not share its line."""
    display = _current_display.get()
    with display.lock if display else nullcontext():
        if display:
            display.erase_bar()
        yield
