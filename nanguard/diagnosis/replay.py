"""Running a step a second time without leaving a mark. Adapters add their own state to this."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from nanguard.core.shield import warnings_held

_DRAWING_NAMES = frozenset({"next", "__next__", "get_next", "popleft", "get_nowait"})
_local = threading.local()


class ReplayEnd(BaseException):
    """Ends a replay at the update, so that schedulers and logging after it do not run again."""


def replaying() -> bool:
    return getattr(_local, "active", False)


class RandomState:
    """The state of Python's and NumPy's generators, as far as a step is seen to use them."""

    def __init__(self, generators: list[Any]) -> None:
        self._saved = [(generator, _get_state(generator)) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._saved:
            _set_state(generator, state)


class Habits:
    """What a step function's code says about replaying it. Read once, since that is slow."""

    def __init__(self, step: Callable[..., Any]) -> None:
        names, reachable = _names_used(step), reachable_from(step)
        self._generators = [each for each in reachable if isinstance(each, _GENERATORS)]
        if "random" in names:
            self._generators += [random, np.random]
        self._draws = not names.isdisjoint(_DRAWING_NAMES) or any(
            isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in reachable
        )

    def draws_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a replay would take a batch away from the run."""
        return self._draws or any(isinstance(each, Iterator) for each in (*args, *kwargs.values()))

    def random_state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomState:
        given = [each for each in (*args, *kwargs.values()) if type(each) in _GENERATORS]
        return RandomState(self._generators + given)


@contextlib.contextmanager
def rehearsal(before: RandomState | None = None) -> Iterator[None]:
    """Runs its body from the random state `before`, silently, and puts the generators back."""
    used = [] if before is None else [generator for generator, _ in before._saved]
    after = RandomState([random, np.random, *used])
    was_active, _local.active = replaying(), True
    try:
        if before is not None:
            before.restore()
        with warnings_held(), _silence(), contextlib.suppress(ReplayEnd):
            yield
    finally:
        _local.active = was_active
        after.restore()


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(),
            np.errstate(all="ignore"),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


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


def reachable_from(step: Callable[..., Any]) -> list[Any]:
    """The globals, closure variables and attributes of `self` that the function's code names."""
    function, names = _innermost(step), sorted(_names_used(step))
    scopes = getattr(function, "__globals__", {}), getattr(_owner(step), "__dict__", {})
    found = [scope[name] for scope in scopes for name in names if name in scope]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            found.append(cell.cell_contents)
    return found


def _owner(step: Callable[..., Any]) -> Any:
    return getattr(step, "__self__", None)


def _innermost(step: Callable[..., Any]) -> Any:
    return inspect.unwrap(getattr(step, "__func__", getattr(step, "func", step)))


def _names_used(step: Callable[..., Any]) -> set[str]:
    code = getattr(_innermost(step), "__code__", None)
    return set() if code is None else set(_names_in(code))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
