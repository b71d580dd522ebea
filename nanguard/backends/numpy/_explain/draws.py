"""Keeps what a step draws from iterators and queues, and gives its replay the same again.

For the length of the call, a stand-in takes the source's place in the step's variables. So it does
not matter how the step spells its draw, and a replay cannot reach the source itself.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nanguard.diagnosis.limits import Abandoned
from nanguard.guard.replay.effects import Place, StepEffects, is_drawn_from
from nanguard.guard.replay.sandbox import RandomState
from nanguard.guard.step import StepCall

_MOST_KEPT = 256  # A step that draws a whole data set must not hold it.
_SPECIAL = ("__next__", "__len__", "__bool__", "__getitem__", "__call__", "__enter__", "__exit__")


class _Answer(NamedTuple):
    question: tuple[int, str]  # the source's id and the method
    value: Any
    error: Exception | None
    random: RandomState  # A source that shuffles moves the generators, which its stand-in does not.


class Draws:
    """Those of one call of a step."""

    def __init__(self, call: StepCall, random: RandomState) -> None:
        self._random = random
        self._args, self._kwargs = list(call.args), dict(call.kwargs)
        self._kept: list[_Answer] = []
        self._left: deque[_Answer] | None = None  # in a replay
        self._thread: int | None = None  # while the step runs
        effects = random.effects or StepEffects(call.function)
        given = [*map(functools.partial(Place, self._args), range(len(self._args)))]
        given += map(functools.partial(Place, self._kwargs), self._kwargs)
        self._places = [it for it in (*given, *effects.places()) if is_drawn_from(it.read())]
        sources = [each.read() for each in self._places]
        self.complete = all(each.writable for each in self._places) and all(
            any(hasattr(each, name) for each in sources) for name in effects.drawing_methods()
        )

    def batch(self) -> list[Any]:
        return [each.value for each in self._kept if each.value is not None]

    def run(self, function: Callable[..., Any], again: bool = False) -> Any:
        """Calls the step, or with `again` replays it."""
        self._left, self._thread = deque(self._kept) if again else None, threading.get_ident()
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_thread", None)
            made: dict[int, Any] = {}
            for place in self._places:
                if is_drawn_from(source := place.read()) and (again or not is_stand_in(source)):
                    kind: type = type(source)
                    made.setdefault(id(source), _stand_in_type(kind)(source, self))
                    place.write(made[id(source)])
                    undo.callback(_put_back, place, made[id(source)], source)
            return function(*self._args, **self._kwargs)

    def ask(self, source: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread != threading.get_ident():
            return getattr(source, name)(*args, **kwargs)
        if self._left is not None:
            if not self._left or self._left[0].question != (id(source), name):
                raise Abandoned("running the step again would take data away from the run")
            answer = self._left.popleft()
            answer.random.restore()
        else:
            try:
                value, error = getattr(source, name)(*args, **kwargs), None
            except Exception as raised:
                value, error = None, raised
            answer = _Answer((id(source), name), value, error, RandomState(self._random.generators))
            self._kept += [answer][: _MOST_KEPT - len(self._kept)]
        if answer.error is not None:
            raise answer.error
        return answer.value


def _put_back(place: Place, stand_in: Any, source: Any) -> None:
    """Unless the step has put a new source there, as at the end of an epoch."""
    if place.read() is stand_in:
        place.write(source)


class _StandIn:
    __slots__ = ("_nanguard_draws", "_nanguard_source")

    def __init__(self, source: Any, draws: Draws) -> None:
        object.__setattr__(self, "_nanguard_source", source)
        object.__setattr__(self, "_nanguard_draws", draws)

    def __getattribute__(self, name: str) -> Any:
        source = object.__getattribute__(self, "_nanguard_source")
        value = getattr(source, name)
        if getattr(value, "__self__", None) is not source or not callable(value):
            return value
        return functools.partial(object.__getattribute__(self, "_nanguard_draws").ask, source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_nanguard_source"), name, value)

    def __iter__(self) -> Iterator[Any]:
        items = self.__iter__()  # which `__getattribute__` takes to the source
        return self if items is object.__getattribute__(self, "_nanguard_source") else items


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), _StandIn)


@functools.lru_cache(maxsize=64)
def _stand_in_type(kind: type) -> type[_StandIn]:
    def forward(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)

    methods = {name: forward(name) for name in _SPECIAL if name in dir(kind)}
    return type(kind.__name__, (_StandIn,), {"__slots__": (), **methods})
