"""Running a step a second time without leaving a mark. Adapters add their own state to this."""

from __future__ import annotations

import contextlib
import logging
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nanguard.guard.replay.reachable import ReachableNames
from nanguard.guard.step import thread
from nanguard.patching.patches import Hook, Moment, Patch, table

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class ReplayEnd(BaseException):
    """Ends a replay at the update, so that schedulers and logging after it do not run again."""


class RandomState:
    """The state of Python's and NumPy's generators, as far as a step is seen to use them."""

    def __init__(self, generators: list[Any], names: ReachableNames | None = None) -> None:
        self.generators = generators
        self.names = names
        self._states = [_get_state(generator) for generator in generators]

    def restore(self) -> None:
        for generator, state in zip(self.generators, self._states, strict=True):
            _set_state(generator, state)


class StepInfo:
    """What a step function's code says about replaying it. Read once, since that is slow."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.reachable = reachable = ReachableNames(step)
        self._generators: list[Any] = [v for v in reachable.values() if isinstance(v, _GENERATORS)]
        if "random" in reachable.names:
            self._generators += [random, np.random]
        self._draws = reachable.draws_data()

    def draws_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a replay would take a batch away from the run."""
        return self._draws or any(isinstance(each, Iterator) for each in (*args, *kwargs.values()))

    def random_state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomState:
        given = [each for each in (*args, *kwargs.values()) if type(each) in _GENERATORS]
        return RandomState(self._generators + given, self.reachable)


@contextlib.contextmanager
def replay_sandbox(before: RandomState | None = None) -> Iterator[None]:
    """Runs its body silently from the random state `before`, and then puts back the generators
    and the variables that the step names. Other threads are heard as usual."""
    before = before or RandomState([])
    after = RandomState([random, np.random, *before.generators])
    variables = before.names.preserved() if before.names else contextlib.nullcontext()
    was_replaying, thread.replaying = thread.replaying, True
    try:
        before.restore()
        with REPLAY.applied(), variables, np.errstate(all="ignore"), contextlib.suppress(ReplayEnd):
            yield
    finally:
        thread.replaying = was_replaying
        after.restore()


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


def unless_replaying(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A hook that makes its target do nothing in a replay, and leaves other threads alone."""
    return None if thread.replaying else original(*args, **kwargs)


def _on_log(handle: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
    if not thread.replaying:
        handle(logger, record)
    elif logger.name == "nanguard":  # a failure of our own must still be heard
        thread.replaying = False
        try:
            handle(logger, record)
        finally:
            thread.replaying = True


class _Stream:
    """Stands in for a standard stream, and passes what is written to a hook."""

    def __init__(self, stream: Any, hook: Hook) -> None:
        self._stream, self._hook = stream, hook

    def write(self, text: str) -> int:
        if self._stream is not None:
            self._hook(self._stream.write, text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _probe_logging() -> None:
    logger = logging.Logger("probe")
    logger.addHandler(logging.NullHandler())
    logger.critical("")


def _probe_warnings() -> None:
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        warnings.warn("probe", stacklevel=1)


REPLAY = Moment("a step is replayed")
_SILENT = "A replay must not repeat the step's output."

PATCHES = table(
    Patch("sys:stdout", unless_replaying, REPLAY, _SILENT, lambda: sys.stdout.write(""), _Stream),
    Patch("sys:stderr", unless_replaying, REPLAY, _SILENT, lambda: sys.stderr.write(""), _Stream),
    Patch("logging:Logger.handle", _on_log, REPLAY, _SILENT, _probe_logging),
    Patch("warnings:_showwarnmsg", unless_replaying, REPLAY, _SILENT, _probe_warnings),
)
