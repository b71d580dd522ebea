"""What is going on in this thread: the step that is running, and whether it is a replay."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from nanguard.guard.supervisor import Report, report_all

C = TypeVar("C", bound="StepCall")


class StepCall:
    """One call of a training step, as a context manager. Adapters add what they need to it.

    Its incidents wait until it ends, since a replay cannot start in the middle of the step.
    """

    _outer: StepCall | None = None

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.held: list[Report] = []

    @classmethod
    def running(cls: type[C]) -> C | None:
        """The innermost call of this class in this thread. Frameworks may nest their steps."""
        call = thread.call
        while call is not None and not isinstance(call, cls):
            call = call._outer
        return call

    def stands_in_for(self, source: object) -> bool:
        """Whether this is a replay that answers draws from `source` itself, and takes nothing."""
        return False

    def __enter__(self: C) -> C:
        self._outer, thread.call = thread.call, self
        return self

    def __exit__(self, *error: object) -> None:
        thread.call, self._outer = self._outer, None
        if self.held:
            held, self.held = self.held, []
            report_all(held)


class _Thread(threading.local):
    call: StepCall | None = None
    replaying = False
    recorders: tuple[object, ...] = ()  # that are attached, the innermost first


thread = _Thread()


def replaying() -> bool:
    return thread.replaying
