"""What all recorders do alike: start and stop, pause, fail without harm, and mark targets."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

from nanguard.core.measurements import Role
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.step import thread
from nanguard.reporting.failures import WarnOnError

R = TypeVar("R", bound="Recorder")


class Recorder(ABC):
    """Turns the operations of a step into a `Trace`. A subclass supplies the way to see them."""

    def __init__(self, trace: Trace, warn_on_error: WarnOnError | None = None) -> None:
        self.trace = trace
        self.failed = False
        self._pauses = 0
        self._warn_on_error = warn_on_error or WarnOnError()
        self._undo: contextlib.ExitStack | None = None

    @abstractmethod
    def attach(self, undo: contextlib.ExitStack) -> None:
        """Starts to see the framework's operations, and puts on `undo` what ends that."""

    @abstractmethod
    def value_of(self, array: Any) -> Value | None:
        """The trace's value for what the array holds now, or None if it is no array of ours."""

    @classmethod
    def current(cls: type[R]) -> R | None:
        """The innermost recorder of this class that this thread has started."""
        for each in thread.recorders:
            if isinstance(each, cls):
                return each
        return None

    @property
    def recording(self) -> bool:
        return self._undo is not None and not (self._pauses or self.failed)

    def start(self) -> None:
        if self._undo is None:
            self._undo = contextlib.ExitStack()
            thread.recorders = (self, *thread.recorders)
            try:
                self.attach(self._undo)
            except Exception as error:
                self.fail(error)

    def stop(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            thread.recorders = tuple(each for each in thread.recorders if each is not self)
            with self._warn_on_error("the tracer"):
                undo.close()

    def __enter__(self: R) -> R:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps nanguard's own operations out of the trace."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Pauses, and turns an error into a warning and the end of this recording."""
        try:
            with self.paused():
                yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.failed = True
        self._warn_on_error.warn("the tracer", error)

    def target(self, role: Role, tree: Any) -> None:
        """Marks what the arrays in `tree` hold now as something that has to be finite."""
        with self.own_work():
            for _, array in leaves(tree, strict=False):
                value = self.value_of(array)
                if value is not None:
                    self.trace.target(role, value)

    def result(self) -> Trace | None:
        """The trace, unless recording failed: one with gaps would give a wrong answer."""
        return None if self.failed else self.trace
