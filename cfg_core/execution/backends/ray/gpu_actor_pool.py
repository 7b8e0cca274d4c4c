"""A pool of Ray actors that each hold a GPU and keep their networks loaded between calls.

Ray tasks cannot do that: Ray may assign a reused process another GPU than the one that torch has initialized in it.
"""

from collections.abc import Callable
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle


class _GpuActor:
    """A Ray actor that holds a GPU reservation, and runs any function in its persistent process."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, computed in the actor's process."""
        return function(*arguments)


def discard_result(result: Any) -> None:
    """Do nothing. As a remote call on the reference to `result`, it fails if and only if that result's call failed."""


class GpuActorPool:
    """Tracks whether each actor is starting, idle or busy.

    Only an actor that has started receives work, so no task waits for a GPU that may never become available.

    Attributes:
        idle_actors: The actors that have started and have no work.
    """

    def __init__(self, cpus: int, gpus: float) -> None:
        """Create an empty pool whose actors each reserve `cpus` CPUs and the fraction `gpus` of one GPU."""
        self.idle_actors: list[ActorHandle] = []
        self._actor_class: Any = ray.remote(num_cpus=cpus, num_gpus=gpus)(_GpuActor)
        self._starting_actors: dict[ObjectRef, ActorHandle] = {}  # By their startup call.
        self._busy_actors: dict[ObjectRef, ActorHandle] = {}  # By the call whose completion releases them.

    @property
    def startup_calls(self) -> list[ObjectRef]:
        """One no-op call for each starting actor, which completes when that actor is ready."""
        return list(self._starting_actors)

    @property
    def busy_count(self) -> int:
        """The number of actors that are running a call."""
        return len(self._busy_actors)

    def resize(self, target_count: int, max_count: int) -> None:
        """Mark the actors that have started as idle, and create or kill actors.

        Args:
            target_count: The pool grows to this number of actors, or to `max_count` if that is lower.
            max_count: Starting actors and then idle ones are killed while the pool has more than this number.
        """
        if self._starting_actors:
            completed_calls, _ = ray.wait(self.startup_calls, num_returns=len(self._starting_actors), timeout=0)
            for call in completed_calls:
                self.idle_actors.append(self._starting_actors.pop(call))

        actor_count = len(self.idle_actors) + len(self._starting_actors) + self.busy_count
        for _ in range(min(target_count, max_count) - actor_count):
            actor = self._actor_class.remote()
            self._starting_actors[actor.call.remote(bool)] = actor

        for _ in range(actor_count - max_count):
            if self._starting_actors:
                ray.kill(self._starting_actors.popitem()[1])
            elif self.idle_actors:
                ray.kill(self.idle_actors.pop())

    def mark_busy(self, actor: ActorHandle, call: ObjectRef) -> None:
        """Record that `actor`, which the caller has removed from `idle_actors`, is busy until `call` completes."""
        self._busy_actors[call] = actor

    def release_actor(self, call: ObjectRef, is_healthy: bool) -> None:
        """Mark the actor of the completed `call` as idle if it `is_healthy`, or else kill it."""
        actor = self._busy_actors.pop(call)
        if is_healthy:
            self.idle_actors.append(actor)
        else:
            ray.kill(actor)

    def kill_unused_actors(self) -> None:
        """Kill the idle and the starting actors, which frees their resources."""
        for actor in (*self.idle_actors, *self._starting_actors.values()):
            ray.kill(actor)
        self.idle_actors.clear()
        self._starting_actors.clear()

    def kill_all_actors(self) -> None:
        """Kill every actor, including the busy ones."""
        self.idle_actors += self._busy_actors.values()
        self.kill_unused_actors()
