"""Repeated planning of a study, until its keys cover every file that its user code reads."""

import time
from collections.abc import Callable
from itertools import chain

from cfg_core.config.schema import StudyConfig
from cfg_core.errors import InputError, WorkError
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.search.plan import Plan
from cfg_core.storage.store import Store
from cfg_core.user_code.dependencies import get_path
from cfg_core.user_code.live import validate_live_references
from cfg_core.user_code.session import get_session, start_session
from cfg_core.utils.base_config import serialize_config

_MAX_PLAN_COUNT = 20
_POLL_SECONDS = 3.0


def plan_with_dependencies(config: StudyConfig, build_plan: Callable[[], Plan]) -> Plan:
    """Call `build_plan` until the plan's keys cover every file that user code read, and return that plan.

    Each attempt starts a new user code session, which imports the code again. `WorkError` is raised if the code still
    reads new files after `_MAX_PLAN_COUNT` attempts, and `InputError` if a live object of `config` is missing.
    """
    validate_live_references(serialize_config(config), Store(config.out or "").redacted_location)
    known_reads: dict[str, set[str]] = {}
    for _ in range(_MAX_PLAN_COUNT):
        session = start_session(Store(config.out or ""), config.sample.options.values())
        session.unsaved_reads = known_reads
        for method in config.sample.guidance:
            if isinstance(method, CustomGuidance):
                method.discard_code()
        plan = build_plan()
        session.store = plan.store  # This instance holds the run's lock.
        for code in list(session.unresolved_code):
            code.get_dependency_key()
        uncovered = session.find_uncovered_reads()
        if not uncovered:
            return plan
        for code_key, reads in uncovered.items():
            known_reads.setdefault(code_key, set()).update(reads)
    raise _create_unbounded_reads_error(uncovered)


def run_with_dependencies(plan: Plan, run_plan: Callable[[Plan], None], build_plan: Callable[[], Plan]) -> Plan:
    """Call `run_plan`, and again with a new plan if a worker saw user code read a file that keys lack.

    An `InputError` or `WorkError` from `run_plan` is discarded if there was such a read, and propagates otherwise.

    Args:
        plan: The first plan, whose store is locked.
        run_plan: Executes the missing tasks of a plan.
        build_plan: Plans the same study again.

    Returns:
        The last plan.

    Raises:
        WorkError: If user code still reads new files after `_MAX_PLAN_COUNT` plans.
    """
    for _ in range(_MAX_PLAN_COUNT):
        session = get_session()
        session.save_records()
        try:
            run_plan(plan)
        except (InputError, WorkError):
            if not session.find_uncovered_reads(includes_workers=True):
                raise
        uncovered = session.find_uncovered_reads(includes_workers=True)
        session.save_records()
        if not uncovered:
            return plan
        guard = plan.store.guard
        plan = build_plan()
        plan.store.guard = guard
    raise _create_unbounded_reads_error(uncovered)


class DependencyMonitor:
    """Ends a plan's work early once its keys are known to be incomplete, so that no backend retries its tasks."""

    def __init__(self) -> None:
        self._polled_at = time.monotonic()

    def raise_if_outdated(self) -> None:
        """Raise `WorkError` if user code has read a file that the plan's keys do not cover, to trigger replanning.

        It checks at most once in `_POLL_SECONDS`, so it can be called at any rate.
        """
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = time.monotonic()
        if get_session().find_uncovered_reads(includes_workers=True):
            raise WorkError("user code has read a file that the keys of this plan do not cover")


def _create_unbounded_reads_error(uncovered: dict[str, set[str]]) -> WorkError:
    """Return the error for user code that reads new files in every plan. It names one file of `uncovered`."""
    path = get_path(min(chain.from_iterable(uncovered.values())))
    return WorkError(
        f"after {_MAX_PLAN_COUNT} plans, user code still reads files that it had not read before, such as {path}. "
        "Read them on import or in the factory, or pass their directory as an option."
    )
