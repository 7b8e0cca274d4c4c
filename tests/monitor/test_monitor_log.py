"""Tests of the monitor's log, and of the rule that selects its current records."""

import pytest

from cfg_core.storage.monitor_log import MonitorLog, StepRecord, select_current_records
from cfg_core.storage.store import Store


def build_record(step, model_key="a", scoring_key="first"):
    return StepRecord(step=step, model_key=model_key, scoring_key=scoring_key, verdict={"best": None})


@pytest.mark.parametrize(
    ("last_record", "expected_steps"),
    [
        (build_record(30), [0, 10, 20, 30]),
        (build_record(10), [0, 10, 20]),
        (build_record(10, model_key="b"), [0, 10]),
        (build_record(15), [0, 10, 15]),
        (build_record(30, scoring_key="second"), [0, 30]),
        (build_record(30, scoring_key=None), [0, 10, 20, 30]),
    ],
)
def test_record_supersedes_abandoned_steps_and_incomparable_scores(last_record, expected_steps):
    log = [build_record(0, scoring_key=None), build_record(10), build_record(20), last_record]
    current = select_current_records(log)
    assert [record.step for record in current] == expected_steps
    assert any(record is last_record for record in current)


def test_log_skips_truncated_file_and_appends_after_it():
    store = Store("out")
    MonitorLog(store).append_record(build_record(1))
    store.write("evaluations/000001.json", '{"format": 1, "st')
    store.write("evaluations/notes.json", "[]")
    MonitorLog(store).append_record(build_record(3))
    assert MonitorLog(store).read_records() == [build_record(1), build_record(3)]
