"""Logs one thread's calls, through a function mode that steps aside inside modules."""

from __future__ import annotations

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.loaders import Batches
from nanguard.backends.torch._explain.flight.state import PLAIN, RandomSources, State
from nanguard.backends.torch._internals import flight as internals
from nanguard.backends.torch._internals import versions
from nanguard.guard.replay.log import MOST_BYTES, Entry, Frames, Log, Outside, Result, frames_from
from nanguard.guard.replay.pace import Pace, at_next_line
from nanguard.guard.replay.sandbox import RandomState
from nanguard.patching.tracebacks import hide_own_frames
from nanguard.reporting.failures import WarnOnError

_LARGEST_COPY = 4 << 20
_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset, torch.fx.Proxy)
_SPECIAL = kinds.MOVES | kinds.WRITES | kinds.RANDOM | kinds.READS | kinds.FROM_DATA
_warn_on_error = WarnOnError()

# What each sort of work takes off the credit of `Pace`.
_PASSING, _LOGGING, _OPENING = 1, 3, 8


class Facts(NamedTuple):
    """An outside tensor, when the log first saw it."""

    version: int
    tracked: bool  # by autograd
    computed: bool  # by code that the log has not seen


_facts = functools.lru_cache(maxsize=64)(Facts)  # quicker than making one


def _inspect(tensor: torch.Tensor) -> tuple[int, Facts]:
    tracked = tensor.requires_grad
    facts = _facts(_internals.version(tensor), tracked, tracked and not tensor.is_leaf)
    if type(tensor) is torch.Tensor:
        is_plain = tensor.layout is torch.strided and not tensor.is_nested
        return tensor.nbytes if is_plain else 0, facts
    # The script may delete a model to make room for another.
    return -1 if isinstance(tensor, torch.nn.Parameter) else 0, facts


class Flight(TorchFunctionMode):
    """`on_bad_number` hears of each NaN or Inf that the script reads from a logged tensor."""

    def __init__(self, on_bad_number: Callable[[Flight, Entry, float], None]) -> None:
        self.log = Log(torch.Tensor, _inspect, _OPAQUE)
        self.pace = Pace()
        self.sources = RandomSources()
        self.batches = Batches()
        self.inside = False  # a call that is logged as a whole, or nanguard's own work
        self.awake = False
        self.broken = False
        self.open: Entry | None = None  # the module or compiled function that is running
        self.compiled: FrameType | None = None  # that has called the open compiled function
        self.failed: tuple[Entry, int] | None = None  # the last call that raised, and its error
        self.updates = 0
        self.updated = 0  # the log's count at the last update
        self.updaters: set[int] = set()  # in this generation of the log
        self.slept_in_evaluation = False
        self.training: bool | None = None  # the mode of the last model that was differentiated
        self.trained: bool | None = None  # and of the last one before a backward pass
        self.reported = -1  # the log's count at the last incident
        self.noticed = False  # a bad metric, since the last update
        self.harmless_reads: set[Frames] = set()
        self._on_bad_number = on_bad_number
        self._placed = False
        self._thread = threading.get_ident()

    def leave(self) -> None:
        """Takes the mode off, since any mode slows each call and closes PyTorch's fast paths."""
        self.inside = True
        if self._placed and internals.remove_mode(self):
            self._placed = False

    def come_back(self) -> None:
        self.inside = False
        if self.awake and not self._placed:
            internals.place_mode(self)
            self._placed = True

    def settle(self) -> None:
        """Brings the stack of modes in line with `awake`, if this is the flight's own thread."""
        if not self.inside and self._thread == threading.get_ident():
            self.leave()
            self.come_back()

    def sleep(self) -> None:
        self.awake = False
        self.failed = None
        self.log.clear()

    def after_update(self, may_run: bool) -> None:
        self.updated, self.failed, self.noticed = self.log.count, None, False
        self.updates += 1
        self.log.most_bytes = MOST_BYTES
        self.harmless_reads.clear()
        self.awake = self.pace.after_update(self.awake) and may_run

    def fail(self, error: Exception) -> None:
        _warn_on_error.warn("the flight recorder", error)
        self.broken = True
        self.sleep()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pace, entry, was_inside = self.pace, None, self.inside
        self.inside = True
        try:
            kind = kinds.known.get(func) or kinds.kind_of(func)
            if was_inside or not self.awake or (pace.credit < 0 and not self._may_go_on()):
                if not (was_inside or self.awake):
                    self._go_off(sys._getframe(1))
            elif kind == kinds.IGNORED or _internals.inside_transform():
                pace.credit -= _PASSING
            elif kind & _SPECIAL or kwargs:
                entry = self._add_special(func, args, kwargs or {}, kind, sys._getframe(1))
            else:
                pace.credit -= _LOGGING
                state = self._modes()
                entry = self.log.add(func, args, None, frames_from(sys._getframe(1)), kind, state)
        except Exception as error:
            self.fail(error)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
            if entry is not None:
                if entry.kind & _SPECIAL:
                    self._finish_special(entry, args, result)
                else:
                    self.log.returned(entry, result)
                    if entry.kind & kinds.MAY_COPY and internals.is_copy(result, args):
                        entry.kind = kinds.PLAIN
            return result
        except BaseException as error:
            self.failed = None if entry is None else (entry, id(error))
            _hide_frame(error)
            raise
        finally:
            self.inside = was_inside

    def begin(
        self, function: Any, args: Any, kwargs: Any, kind: int, frame: FrameType | None
    ) -> Entry | None:
        """Logs a call whose inner calls are not logged. The caller has left the mode."""
        try:
            self.pace.credit -= _OPENING
            if self.pace.credit < 0 and not self._may_go_on():
                return None
            module = function if kind == kinds.MODULE else None
            state = None if _internals.inside_transform() else self._with_random(module, args, None)
            if state is None:
                return None
            if kind == kinds.COMPILED or (module is not None and internals.has_weights(module)):
                function = _weakly(function)
                self.training = state.training if state.grad else self.training
            return self.log.add(function, args, kwargs, frames_from(frame), kind, state)
        except Exception as error:
            self.fail(error)
            return None

    def end(self, entry: Entry, result: Any) -> None:
        try:
            if entry.number >= self.log.first:  # An update inside the call may have cleared it.
                self.log.returned(entry, result)
        except Exception as error:
            self.fail(error)

    def mark(self, function: Any, args: Any, kwargs: Any, kind: int) -> Entry | None:
        """Logs a backward pass or a loss. Inside a module, it is part of that module's entry."""
        if self.open is not None or not self.awake:
            return self.open
        try:
            return self.log.add(function, args, kwargs, (), kind, self._modes())
        except Exception as error:
            self.fail(error)
            return None

    def _may_go_on(self) -> bool:
        if not self.pace.may_go_on():
            recent = (each for each in self.log.all_entries() if each.number >= self.updated)
            self.slept_in_evaluation = not any(
                each.state.grad and each.kind & (kinds.MODULE | kinds.BACKWARD) for each in recent
            )
            self.sleep()
        return self.awake

    def _go_off(self, frame: FrameType | None) -> None:
        """PyTorch puts a mode back when its handler returns, so it has to go after that."""
        while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back
        if frame is not None:
            at_next_line(frame, self.settle)

    def _modes(self) -> State:
        if _internals.any_autocast():
            return State(torch.is_grad_enabled(), versions.autocast_state())
        return PLAIN[torch.is_grad_enabled()]

    def _with_random(self, module: Any, args: Any, generator: Any) -> State | None:
        sources, generators, others = self.sources, [generator] if generator else [], None
        sources.meet(args)
        if module is not None:
            _, generators, named = sources.survey(module)
            others = RandomState(named) if named else None
        if sources.devices and sources.is_capturing():
            return None
        grad, autocast, *_ = self._modes()
        training = getattr(module, "training", None)  # A frozen TorchScript module has none.
        return State(grad, autocast, sources.read(generators), others, training)

    def _add_special(
        self, func: Any, args: Any, kwargs: dict[str, Any], kind: int, frame: FrameType
    ) -> Entry | None:
        self.pace.credit -= _LOGGING
        if kind == kinds.FROM_DATA:
            if not (args and isinstance(args[0], torch.Tensor)):
                return None
            kind = kinds.PLAIN | kinds.MOVES
        if kwargs.get("inplace") is True or kwargs.get("out") is not None:
            kind |= kinds.WRITES
        state: State | None = self._modes()
        if kind & kinds.RANDOM:
            if kwargs.get("device") is not None:
                self.sources.meet_device(torch.device(kwargs["device"]))
            state = self._with_random(None, args, kwargs.get("generator"))
        if state is None:
            return None
        entry = self.log.add(func, args, kwargs, frames_from(frame), kind, state)
        if (
            kind & ~(kinds.RANDOM | kinds.PLAIN) == kinds.WRITES
            and state.grad
            and args
            and "out" not in kwargs
        ):
            entry.note = self._copy_before_writing(func, args[0])
        return entry

    def _copy_before_writing(self, func: Any, target: Any) -> Any:
        """A batch in host memory that the script is about to change in place, and a copy."""
        if type(target) is not torch.Tensor or not target.is_cpu or target.requires_grad:
            return None
        if func.__name__ == "__setitem__" or not 0 < _inspect(target)[0] <= _LARGEST_COPY:
            return None
        found = self.log.find(target)
        while type(found) is Result and found.entry.kind & kinds.VIEW and found.entry.args:
            found = found.entry.args[0]
        if type(found) is not Outside or found.facts.tracked:
            return None
        self.pace.credit -= target.nbytes >> 13
        with _internals.unrecorded():
            return target.data, target.clone()

    def _finish_special(self, entry: Entry, args: Any, result: Any) -> None:
        kind = entry.kind
        try:
            if kind & kinds.READS:
                entry.note = number = _number_read(result)
                if number is not None and not math.isfinite(number):
                    self._on_bad_number(self, entry, number)
            elif not (kind & kinds.WRITES or (args and result is args[0])):
                self.log.returned(entry, result)
                if kind & kinds.MOVES and self.batches.tags:
                    self.batches.pass_on(args[0], result)
        except Exception as error:
            self.fail(error)


def _number_read(result: Any) -> float | None:
    """The number that a scalar has given, also as text."""
    if type(result) is str:
        text = result.strip(" %").removeprefix("tensor(").partition(",")[0].rstrip(")").lower()
        return float(text) if text.lstrip("+-") in ("nan", "inf") else 0.0
    if type(result).__name__ == "ndarray" and result.shape == () and result.dtype.kind == "f":
        return float(result)
    return result if type(result) is float else None


def _weakly(function: Any) -> Any:
    try:
        return weakref.ref(function)
    except TypeError:
        return function


def _hide_frame(error: BaseException) -> None:
    """An operator's error has no frame of its own, below which `hide_own_frames` could cut."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
    hide_own_frames(error)
