"""Running a step a second time without leaving a mark. Adapters add their own state to this."""

from __future__ import annotations

import contextlib
import io
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nanguard.core.shield import warnings_held
from nanguard.diagnosis.scope import Scope


class _Thread(threading.local):
    active = False


_local = _Thread()


class ReplayEnd(BaseException):
    """Ends a replay at the update, so that schedulers and logging after it do not run again."""


def replaying() -> bool:
    return _local.active


class RandomState:
    """The state of Python's and NumPy's generators, as far as a step is seen to use them."""

    def __init__(self, generators: list[Any], scope: Scope | None = None) -> None:
        self.generators = generators
        self.scope = scope
        self._states = [_get_state(generator) for generator in generators]

    def restore(self) -> None:
        for generator, state in zip(self.generators, self._states, strict=True):
            _set_state(generator, state)


class Habits:
    """What a step function's code says about replaying it. Read once, since that is slow."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._scope = scope = Scope(step)
        self._generators: list[Any] = [v for v in scope.values() if isinstance(v, _GENERATORS)]
        if "random" in scope.names:
            self._generators += [random, np.random]
        self._draws = scope.draws_data()

    def draws_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a replay would take a batch away from the run."""
        return self._draws or any(isinstance(each, Iterator) for each in (*args, *kwargs.values()))

    def random_state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomState:
        given = [each for each in (*args, *kwargs.values()) if type(each) in _GENERATORS]
        return RandomState(self._generators + given, self._scope)


@contextlib.contextmanager
def rehearsal(before: RandomState | None = None) -> Iterator[None]:
    """Runs its body silently from the random state `before`, and then puts back the generators
    and the variables that the step names."""
    before = before or RandomState([])
    after = RandomState([random, np.random, *before.generators])
    variables = before.scope.preserved() if before.scope else contextlib.nullcontext()
    was_active, _local.active = replaying(), True
    try:
        before.restore()
        with warnings_held(), variables, _silence(), contextlib.suppress(ReplayEnd):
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
