"""Running a step a second time without leaving a mark. Adapters add their own state to this."""

from __future__ import annotations

import contextlib
import gc
import logging
import random
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np

from nanguard.diagnosis.limits import Abandoned
from nanguard.guard.replay.barriers import REPLAY, unless_replaying
from nanguard.guard.replay.effects import StepEffects, is_drawn_from
from nanguard.guard.replay.reachable import ReachableNames
from nanguard.guard.step import thread
from nanguard.patching.patches import Hook, Patch, table

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_VISITED, _WIDEST = 4096, 64


class ReplayEnd(BaseException):
    """Ends a replay at the update, so that schedulers and logging after it do not run again."""


class RandomState:
    """Python's and NumPy's generators, and the variables, as far as a step is seen to use them."""

    def __init__(self, generators: list[Any], effects: StepEffects | None = None) -> None:
        self.generators = generators
        self.effects = effects
        self._states = [_get_state(generator) for generator in generators]
        self._variables = effects.read() if effects else []

    def restore(self) -> None:
        for generator, state in zip(self.generators, self._states, strict=True):
            _set_state(generator, state)
        if self.effects is not None:
            self.effects.write(self._variables)


class StepInfo:
    """What a step function's code says about replaying it. Read once, since that is slow."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.reachable = ReachableNames(step)
        self._step = step
        self._effects: StepEffects | None = None

    def draws_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a replay would take a batch away from the run."""
        self._read(args, kwargs)
        return self._draws or any(map(is_drawn_from, (*args, *kwargs.values())))

    def random_state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomState:
        self._read(args, kwargs)
        given = [each for each in (*args, *kwargs.values()) if type(each) in _GENERATORS]
        return RandomState(self._generators + given, self._effects)

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._effects is None:
            self._effects = effects = StepEffects(self._step, (*args, *kwargs.values()))
            found = {id(each): each for each in effects.values()}.values()
            self._generators = [v for v in found if v is random or issubclass(type(v), _GENERATORS)]
            if "random" in effects.attributes or "random" in self.reachable.names:
                self._generators += [np.random]
            self._draws = effects.draws_data()


@contextlib.contextmanager
def replay_sandbox(
    before: RandomState | None = None, *, draws_kept: bool = False
) -> Iterator[None]:
    """Runs its body silently from the state `before`, and then puts back the generators and the
    variables that the step names. Other threads are heard as usual. With `draws_kept`, the
    adapter has what the step drew, and gives it that again."""
    before = before or RandomState([])
    # The step's names are read as they stand now.
    if not draws_kept and before.effects is not None and before.effects.draws_data():
        raise Abandoned("running the step again would take data away from the run")
    after = RandomState([random, np.random, *before.generators])
    variables = before.effects.preserved() if before.effects else contextlib.nullcontext()
    was_replaying, thread.replaying = thread.replaying, True
    try:
        with REPLAY.applied(), variables, np.errstate(all="ignore"), contextlib.suppress(ReplayEnd):
            before.restore()
            yield
    finally:
        thread.replaying = was_replaying
        after.restore()


def generators_below(roots: Iterable[Any], also: type) -> list[Any]:
    """The random generators among the attributes of objects, and of theirs, whoever wrote them."""
    found, pending = [], deque(roots)
    seen: set[int] = set()
    while pending and len(seen) < _MOST_VISITED:
        kind = type(value := pending.popleft())
        if id(value) in seen or issubclass(kind, (type, ModuleType, str, int, float)):
            continue
        seen.add(id(value))
        if issubclass(kind, (*_GENERATORS, also)):
            found += [] if issubclass(kind, random.SystemRandom) else [value]
        elif kind in (list, tuple, dict, OrderedDict):
            pending += list(islice(value.values() if issubclass(kind, dict) else value, _WIDEST))
        elif kind.__dictoffset__:
            pending += list(object.__getattribute__(value, "__dict__").values())
    return found


def read_state(get_state: Callable[..., Any], *args: Any) -> Any:
    """Calls a generator's getter, while the garbage collector is paused.

    PyTorch makes the state's tensor while it holds the generator's lock. Before Python 3.12 that
    can start a collection, in which another thread may take the GIL and wait for the lock for ever.
    """
    collects = gc.isenabled()
    try:
        if collects:
            gc.disable()
        return get_state(*args)
    finally:
        if collects:
            gc.enable()


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return read_state(getattr(generator, "get_state", None) or generator.getstate)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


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


_SILENT = "A replay must not repeat the step's output."

PATCHES = table(
    Patch("sys:stdout", unless_replaying, REPLAY, _SILENT, lambda: sys.stdout.write(""), _Stream),
    Patch("sys:stderr", unless_replaying, REPLAY, _SILENT, lambda: sys.stderr.write(""), _Stream),
    Patch("logging:Logger.handle", _on_log, REPLAY, _SILENT, _probe_logging),
    Patch("warnings:_showwarnmsg", unless_replaying, REPLAY, _SILENT, _probe_warnings),
)
