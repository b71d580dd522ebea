"""The public half of a guard, as all adapters offer it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.guard.supervisor import Supervisor

S = TypeVar("S", bound=Supervisor)
G = TypeVar("G", bound="BaseGuard[Any]")


class BaseGuard(ABC, Generic[S]):
    """A guard has no state of its own: it checks its arguments, and calls its supervisor."""

    _supervisor_type: type[S]

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        """
        Args:
            policy: what to do about a bad step; by default, skip it.
            out: a folder for the incident log, the history and the offending batches.
            on_incident: called with each `Incident`.
        """
        self._supervisor = self._supervisor_type(policy, out, on_incident)

    @abstractmethod
    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside any `jit`: checks its loss and explains it by replay."""

    @abstractmethod
    def observe(self, loss: Any) -> Any:
        """Shows the guard the loss of the coming update, in a loop without `watch`; returns it."""

    @property
    def incidents(self) -> list[Incident]:
        """The incidents so far, oldest first; the last 10,000 at most."""
        return self._supervisor.incidents()

    @property
    def skipped(self) -> bool:
        """Whether the last update was withheld."""
        return self._supervisor.skipped()

    def state_dict(self) -> dict[str, Any]:
        """Counts and history as plain data, to store beside a checkpoint."""
        return self._supervisor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from `state_dict()`, before or after `protect`."""
        self._supervisor.load_state_dict(state)


def supervisor_of(guard: BaseGuard[S]) -> S:
    return guard._supervisor


def guard_around(kind: type[G], supervisor: Supervisor) -> G:
    """A guard to show the user, for a supervisor that exists already."""
    guard = kind.__new__(kind)
    guard._supervisor = supervisor
    return guard


def new_automatic_guard(kind: type[G]) -> G:
    """A guard for one model of a script that knows nothing of nanguard."""
    guard = kind.__new__(kind)
    guard._supervisor = guard._supervisor_type(automatic=True)
    return guard


def require_function(step: object) -> None:
    if not callable(step):
        raise TypeError(f"the step must be a function, not {type(step).__name__}")
