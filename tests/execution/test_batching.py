"""Grouping of tasks into the batches that workers run."""

from types import SimpleNamespace

from cfg_core.execution.batching import build_batches, iter_batch


def build_tasks(batch_keys):
    return [SimpleNamespace(key=index, batch_key=batch_key) for index, batch_key in enumerate(batch_keys)]


def get_task_keys(batches):
    return [[task.key for task in batch] for batch in batches]


def test_tasks_with_equal_batch_keys_share_batch():
    assert get_task_keys(build_batches(build_tasks("abab"), worker_count=1)) == [[0, 2], [1, 3]]


def test_every_worker_receives_batch():
    assert get_task_keys(build_batches(build_tasks("aaaaa"), worker_count=3)) == [[0, 1], [2, 3], [4]]


def test_batch_size_is_bounded():
    assert list(map(len, build_batches(build_tasks("a" * 20), worker_count=1))) == [9, 9, 2]


def test_empty_task_list_has_no_batches():
    assert build_batches([], worker_count=2) == []


def test_context_holds_following_tasks_until_batch_ends():
    tasks = build_tasks("aaa")
    context = SimpleNamespace()

    upcoming = [context.upcoming_tasks for _ in iter_batch(tasks, context)]

    assert upcoming == [tasks[1:], tasks[2:], []]
    assert (context.upcoming_tasks, context.prefetched_samples) == ((), {})
