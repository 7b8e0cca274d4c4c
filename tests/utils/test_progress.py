"""The progress display: when it draws, what it shows, and on which stream."""

import io
import sys
import threading

import pytest

import cfg_core
from cfg_core.reporting.console import print_message
from cfg_core.utils import progress
from cfg_core.utils.progress import Stage, flush_progress, report_stage, show_progress, track_progress
from tests.data.samples import build_noise_images, write_class_directories


class RecordingStream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal
        self.write_event = threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        count = super().write(text)
        self.write_event.set()
        return count


@pytest.fixture
def replace_stderr(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", float("inf"))
    monkeypatch.setattr(progress, "_REFRESH_INTERVAL_SECONDS", 0.001)

    def replace_stream(is_terminal):
        monkeypatch.setattr(sys, "stderr", RecordingStream(is_terminal))
        return sys.stderr

    return replace_stream


@pytest.fixture
def finished_stages(monkeypatch):
    """The stages that are created during the test."""
    stages = []

    def create_stage(*arguments):
        stages.append(Stage(*arguments))
        return stages[-1]

    monkeypatch.setattr(progress, "Stage", create_stage)
    return stages


@pytest.mark.parametrize("is_terminal", [False, True])
def test_quick_work_is_silent_and_leaves_no_thread(replace_stderr, is_terminal):
    stream = replace_stderr(is_terminal)
    with show_progress("title"):
        assert list(track_progress(range(3), "items", 3)) == [0, 1, 2]
    assert stream.getvalue() == ""
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_blocking_call_logs_plain_lines_to_stderr(replace_stderr, monkeypatch, capsys):
    stream = replace_stderr(is_terminal=False)
    with show_progress("title"), report_stage("items", 4000) as stage:
        stage.completed_count = 1000
        monkeypatch.setattr(progress, "_MIN_LOG_INTERVAL_SECONDS", 0)
        assert stream.write_event.wait(60)
    assert stream.getvalue().startswith("items 1,000/4,000 · ")
    assert not {"\r", "\x1b"} & set(stream.getvalue())
    assert capsys.readouterr().out == ""


def test_terminal_bar_fits_one_line_and_is_erased_before_message(replace_stderr):
    stream = replace_stderr(is_terminal=True)
    with show_progress("title"), report_stage("\x1b[2J\n" + "x" * 100, 2) as stage:
        stage.completed_count = 1
        flush_progress()
        bar = stream.getvalue().removeprefix("\r\x1b[K").removesuffix("\r")
        print_message("message")
        assert stream.getvalue().endswith("\r\x1b[K")
    assert len(bar) == 59
    assert bar.count("#") == bar.count("-") == 8
    assert bar.isprintable()


def test_verbose_false_silences_nested_display(replace_stderr):
    stream = replace_stderr(is_terminal=False)
    with show_progress("outer", verbose=False), show_progress("inner"):
        flush_progress()
    assert stream.getvalue() == ""


def test_nested_display_adds_its_stages_to_outer_display(replace_stderr):
    stream = replace_stderr(is_terminal=False)
    with show_progress("title"), report_stage("outer"):
        with show_progress("unused"), report_stage("inner"):
            flush_progress()
        flush_progress()
    first_line, second_line = stream.getvalue().splitlines()
    assert first_line.startswith("outer · inner · ")
    assert "inner" not in second_line


def test_remaining_time_extrapolates_throughput(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda: 10)
    assert " 30 s " in Stage("items", total_count=4, completed_count=1, _start_time=0).format_status()


def test_score_counts_every_image(cli, finished_stages):
    images, labels = build_noise_images()
    write_class_directories(images, labels)
    cli("score", "class_directories", "class_directories", "score.features=raw")
    counts = {stage.description: stage.completed_count for stage in finished_stages}
    assert counts["decoding images"] == counts["real features"] == counts["generated features"] == len(images)


def test_sampling_counts_every_sample(finished_study, finished_stages):
    cfg_core.sample(cfg_core.load(finished_study), [0] * 7, steps=1, batch_size=3)
    assert [(stage.completed_count, stage.total_count) for stage in finished_stages] == [(7, 7)]
