"""The flight recorder: a log of the eager operations since the last update.

It keeps each operation's type, settings and line, and of the tensors only those that no operation
could make again: data, what was read from variables, random numbers. So it holds no activation, and
playing it back runs none of the user's code. It is one of its thread's operation callbacks.
"""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain.stack import Caller, Stack, read_caller, variable_behind
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.backends.tensorflow._internals.recording import id_of, is_pure, rank_of, size_of
from nanguard.backends.tensorflow._thread import local
from nanguard.reporting.failures import WarnOnError

# A stretch ends, between two passes, at so many operations or elements of data.
_MOST_IDLE, _MOST_TRAINING, _MOST_ELEMENTS = 2_000, 50_000, 16 << 20
_MOST_IN_A_PASS = 200_000
_MOST_LOOKS = 16
# Outside training, operations that come faster than this would be slowed too much.
_SHORTEST_SECONDS = 30e-6
_SUMMARIES = frozenset({"Mean", "Sum", "RealDiv", "Sqrt"})
_OPAQUE = (tf.resource, tf.variant, tf.string)
_UNKNOWN_LINE = Stack()

_warn_on_error = WarnOnError()
_entry = tuple.__new__  # a third of the time of `Entry(...)`


class Entry(NamedTuple):
    op_type: str
    inputs: Sequence[int | None]  # the tensors' ids; None for one that is no array of numbers
    attributes: Any
    outputs: Sequence[int]
    caller: Caller


class Stretch:
    """Entries that can be played back by themselves."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.held: dict[int, Any] = {}
        self.known: set[int] = set()  # held, or made by an entry
        self.scalars: list[Any] = []
        self.passes: list[tuple[list[int], list[int]]] = []  # losses, and their gradients
        self.elements = 0
        self.training = False
        self.began = time.perf_counter()

    def is_finite(self) -> bool:
        """As far as its sums and means show."""
        floats = (each for each in self.scalars if each.dtype.is_floating)
        return all(np.isfinite(np.asarray(each, np.float64)) for each in floats)


class FlightLog:
    """Keeps two stretches, and beside them the first in which a sum or a mean was not finite."""

    def __init__(self, wanted: Callable[[], bool]) -> None:
        self.pauses = 0
        self.backward = 0  # how many calls of `gradient` are under way
        self.guards_updates = False
        self.tapes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.waiting: set[int] = set()  # the variables with gradients that no update has taken
        self._wanted = wanted
        self._state = internals.thread_state()
        self.clear()

    def clear(self) -> None:
        self.now = Stretch()
        self.earlier: list[Stretch] = []
        self.has_gaps = self.is_spent = False
        self.looks = 0  # at numbers that were not finite
        self.bad_read: Any = None  # the last non-finite number that the script has read
        self._whole_until = 0
        self._pinned: list[Stretch] = []
        self._next_look = _MOST_IDLE
        self.waiting.clear()

    def stretches(self) -> list[Stretch]:
        return list(dict.fromkeys([*self._pinned, *self.earlier, self.now]))

    def may_look(self) -> bool:
        """Counts a look at a number that is not finite. Few are allowed between two updates."""
        self.looks += 1
        return self.looks <= _MOST_LOOKS

    def silence(self) -> None:
        self.looks = _MOST_LOOKS

    @property
    def silenced(self) -> bool:
        return self.looks >= _MOST_LOOKS

    def in_use(self) -> bool:
        """Whether another update may follow from the same operations."""
        return bool(self.waiting) or any(map(internals.can_differentiate, self.tapes))

    def begin_pass(self) -> None:
        """Call before the outermost tape opens."""
        if self.is_spent:  # it was kept for an update that never came
            self.clear()
        self._whole_until = 0
        self._look_at_limits()

    def keep_whole(self) -> None:
        """The operations that come next belong to the pass: its gradients, and their clipping."""
        self.now.training = True
        self._whole_until = len(self.now.entries) + _MOST_IDLE

    def note_pass(self, losses: Any, gradients: Any, variables: Iterable[int]) -> None:
        self.now.passes.append((ids_in(losses), ids_in(gradients)))
        self.waiting.update(variables)
        self.keep_whole()

    def note_update(self, variables: Iterable[int]) -> None:
        """Lets go of the weights, which an update would otherwise have to copy."""
        self.waiting.difference_update(variables)
        self.guards_updates = self.is_spent = True
        if not self.in_use():
            self.clear()

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Cheaper than a pause, in which TensorFlow still prepares each call of the callback."""
        callbacks = internals.thread_state().op_callbacks
        was_on = self in callbacks
        callbacks[:] = [each for each in callbacks if each is not self]
        try:
            yield
        finally:
            if was_on:  # A tape in the meantime may have started another log.
                callbacks[:] = [*(each for each in callbacks if type(each) is not FlightLog), self]

    @contextlib.contextmanager
    def following_optimizer(self) -> Iterator[None]:
        """Logs even in a pause, and reads the whole stack, which tells the phase."""
        pauses, self.pauses = self.pauses, 0
        self.backward += 1
        try:
            yield
        finally:
            self.pauses = pauses
            self.backward -= 1

    def __call__(
        self,
        op_type: Any,
        inputs: Sequence[Any],
        attributes: Any,
        outputs: Any,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> Any:
        if graph is not None:
            if not graph.building_function:  # a v1 graph, where nothing will run eagerly
                self.rest()
            # The next callback gets what this one returns.
            return None if outputs is None else list(outputs)
        if self.pauses:
            return None
        try:
            if type(op_type) is not str:
                op_type = op_type.decode()
            now, frame = self.now, sys._getframe(1)
            if is_pure(op_type):
                ids = tuple(map(id_of, inputs))
                caller = read_caller(op_type, (), frame, self._state.scope_name, self.backward > 0)
                if not now.known.issuperset(ids):
                    self._hold_strangers(
                        inputs, caller, internals.variables_passed(frame, len(ids))
                    )
                made = tuple(map(id_of, outputs or ()))
                now.known.update(made)
                now.entries.append(_entry(Entry, (op_type, ids, attributes, made, caller)))
                if op_type in _SUMMARIES and not rank_of(outputs[0]):
                    now.scalars.append(outputs[0])
            else:
                self._add_stateful(op_type, inputs, attributes, outputs or (), frame)
            if len(now.entries) > self._next_look or now.elements > _MOST_ELEMENTS:
                self._look_at_limits()
        except Exception as error:
            self.rest()
            _warn_on_error.warn("the flight recorder", error)
        return None

    def rest(self) -> None:
        """Forgets all, and stops until the next tape or compiled update."""
        callbacks = internals.thread_state().op_callbacks
        if self in callbacks:
            callbacks.remove(self)
        self.clear()

    def _hold_strangers(self, inputs: Sequence[Any], caller: Caller, passed: Any) -> None:
        now = self.now
        for position, tensor in enumerate(inputs):
            if (key := id_of(tensor)) not in now.known:
                now.known.add(key)
                now.held[key] = tensor
                if position in passed:
                    self._add_read(passed[position], key, caller.taping)
                else:
                    now.elements += size_of(tensor)

    def _add_read(self, variable: tf.Variable, key: int, taping: bool) -> None:
        caller = Caller(_UNKNOWN_LINE, "", taping, {0: variable})
        self.now.entries.append(Entry("ReadVariableOp", (None,), (), (key,), caller))

    def _add_stateful(
        self, op_type: str, inputs: Sequence[Any], attributes: Any, outputs: Any, frame: Any
    ) -> None:
        """Its results are held, since it must not run again. A read copies nothing."""
        now = self.now
        if op_type == "ReadVariableOp":
            if (variable := variable_behind(inputs[0], frame)) is not None:
                now.known.add(key := id_of(outputs[0]))
                now.held[key] = outputs[0]
                self._add_read(variable, key, internals.is_taping())
            return
        if op_type.startswith(("Iterator", "Optional", "MultiDevice", "Restore")):
            return  # They give data, which is held if it is used.
        caller = read_caller(op_type, inputs, frame, self._state.scope_name, self.backward > 0)
        numbers = [each for each in outputs if each.dtype not in _OPAQUE]
        if not (numbers or caller.variables):
            return
        if not numbers:  # A write: what was read before it no longer shares the variable's memory.
            now.elements += sum(
                each.shape.num_elements() or 0 for each in caller.variables.values()
            )
            by_hand = self.waiting and not self.guards_updates and not caller.taping
            if by_hand and any(id(each) in self.waiting for each in caller.variables.values()):
                self.clear()
                return
        given = [each if each.dtype not in _OPAQUE else None for each in inputs]
        self._hold_strangers([each for each in (*given, *outputs) if each is not None], caller, ())
        now.scalars += [each for each in numbers if not rank_of(each)]
        ids = [None if each is None else id_of(each) for each in given]
        now.entries.append(Entry(op_type, ids, attributes, list(map(id_of, outputs)), caller))

    def _look_at_limits(self) -> None:
        now, count = self.now, len(self.now.entries)
        self._next_look = count + _MOST_IDLE
        if self.backward or count < self._whole_until or internals.is_taping():
            if count > _MOST_IN_A_PASS:
                self.rest()
            return
        most = _MOST_TRAINING if now.training else _MOST_IDLE
        if count <= most and now.elements <= _MOST_ELEMENTS:
            return
        hurried = count > most and time.perf_counter() - now.began < _SHORTEST_SECONDS * count
        if not self._wanted() or (hurried and not now.training):
            self.rest()
            return
        if not (self._pinned or now.is_finite()):
            self._pinned = [*self.earlier, now]
        self.has_gaps |= bool(self.earlier)
        self.earlier, self.now = [now], Stretch()
        self._next_look, self._whole_until = _MOST_IDLE, 0


def ids_in(structure: Any) -> list[int]:
    found = map(internals.tensor_id, tf.nest.flatten(structure, expand_composites=True))
    return [each for each in found if each is not None]


class _Owner:
    pass


def _clear(reference: Callable[[], FlightLog | None]) -> None:
    if (log := reference()) is not None:
        log.clear()


def current() -> FlightLog | None:
    for each in internals.thread_state().op_callbacks:
        if type(each) is FlightLog:
            return each
    return None


def start(wanted: Callable[[], bool]) -> FlightLog:
    """`wanted` is asked now and then whether any guard still needs the log."""
    log = current()
    if log is None:
        log = FlightLog(wanted)
        # TensorFlow keeps the callbacks of a thread that has ended. Python frees its `local`.
        owner = vars(local)["flight_owner"] = _Owner()
        weakref.finalize(owner, _clear, weakref.ref(log)).atexit = False
    internals.add_op_callback(log)  # again, since another thread may have undone a part of this
    return log


def stop() -> None:
    if (log := current()) is not None:
        internals.remove_op_callback(log)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    log = current()
    if log is None:
        yield
        return
    log.pauses += 1
    try:
        yield
    finally:
        log.pauses -= 1
