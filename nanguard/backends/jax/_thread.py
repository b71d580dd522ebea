"""What this thread remembers between JAX calls, and while it traces one."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanguard.backends.jax._leaves import Shapes
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.core.incident import NonFiniteError
from nanguard.guard.step import StepCall
from nanguard.guard.supervisor import Report, report_all

_KEPT_GRADIENT_CALLS = 16


Program = Any  # `_compile.program.Program`, which does not load on every release


class GradientCall(NamedTuple):
    """A computation of gradients that was a call of its own, before the update's."""

    shapes: Sequence[Shapes | None]
    loss: Callable[[], float | None]
    weight: Any  # one of its arguments, which tells whether the weights have changed since
    program: Program | None
    again: Any  # the program's arguments, or else a function that repeats it, or None
    record: Any = None  # of the program's call, on the device


@dataclass(slots=True)
class UpdateCall:
    """What one call of a program did with one optimizer."""

    optimizer: ProtectedOptimizer
    program: Program
    healthy: bool | None = None  # until the call has been read


class WatchedCall(StepCall):
    """One call of a function under `Guard.watch`."""

    updates: tuple[UpdateCall, ...] = ()
    checked: tuple[int, ...] = ()  # the ids of results that a gate has checked as its loss


class _Thread(threading.local):
    differentiating = False  # inside the function that a `jax.grad` was given
    user_guarded = False  # the script's own guard will see the gradients now being taken
    transform_depth = 0  # how many optax transformations are running inside one another
    met_user_guard = False  # whether one of those inside the outermost is the script's own
    in_own_call = False  # what is compiled now is nanguard's own, and is left as it is
    updates_made = 0  # by optimizers
    in_callback = False  # without hooks: a compiled step has called the host
    loss_scale: Any = None  # without hooks: that of the coming update
    held_stops: list[NonFiniteError] | None = None  # for a trainer that raises them itself

    def __init__(self) -> None:
        self.gradient_calls: deque[GradientCall] = deque(maxlen=_KEPT_GRADIENT_CALLS)
        # By optimizer, the last call whose gradients may turn out to have been applied by hand.
        self.unguarded_gradients: dict[ProtectedOptimizer, Any] = {}
        self.last_updates: list[UpdateCall] = []
        self.last_unpaired: dict[int, tuple[int, weakref.ref[Any]]] = {}  # results, by id


thread = _Thread()


@contextlib.contextmanager
def user_guarded() -> Iterator[None]:
    """A context whose gradients `nanguard.install` leaves to the script's own guard."""
    before, thread.user_guarded = thread.user_guarded, True
    try:
        yield
    finally:
        thread.user_guarded = before


@contextlib.contextmanager
def own_calls() -> Iterator[None]:
    before, thread.in_own_call = thread.in_own_call, True
    try:
        yield
    finally:
        thread.in_own_call = before


def remember(call: GradientCall) -> None:
    """Several calls in a row on the same weights are an accumulation. Older ones are dropped."""
    if thread.gradient_calls and thread.gradient_calls[-1].weight is not call.weight:
        thread.gradient_calls.clear()
    thread.gradient_calls.append(call)


def place_among_last_results(value: Any) -> int | None:
    """Where the last update's call returned this value, if it is no known part of the state."""
    at, alive = thread.last_unpaired.get(id(value), (None, None))
    return at if alive is not None and alive() is value else None


def report(reports: Sequence[Report]) -> None:
    """Reports incidents and raises their stop, unless a trainer has asked to have it held."""
    try:
        with own_calls():
            report_all(reports)
    except NonFiniteError as error:
        if thread.held_stops is None:
            raise
        thread.held_stops.append(error)
