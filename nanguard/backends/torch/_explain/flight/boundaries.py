"""The hooks at which the flight recorder steps aside, and when it is on at all."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.recording import Flight
from nanguard.backends.torch._internals import flight as internals
from nanguard.backends.torch._thread import thread
from nanguard.guard.replay.log import Entry
from nanguard.guard.step import replaying
from nanguard.patching.tracebacks import hide_own_frames

T = TypeVar("T")
Listener = Callable[[Flight, Entry, float], None]

# The recorder is on while any of these is alive. Each hears of the NaN that the script reads.
holders: weakref.WeakKeyDictionary[Any, Listener] = weakref.WeakKeyDictionary()
_flights: weakref.WeakSet[Flight] = weakref.WeakSet()
_WRAPPERS = frozenset({"DistributedDataParallel", "DeepSpeedEngine"})


class _ThreadEnd:
    """Takes the mode off while its thread can still run Python, which freeing a mode needs."""

    def __init__(self, flight: Flight) -> None:
        self._flight = flight

    def __del__(self) -> None:
        self._flight.sleep()
        self._flight.settle()


def flight() -> Flight:
    """This thread's, which is made when it is first needed."""
    found = thread.flight
    if type(found) is not Flight:
        found = thread.flight = Flight(_on_bad_number)
        thread.flight_end = _ThreadEnd(found)
        _flights.add(found)
    return found


def hold(holder: object, listener: Listener) -> None:
    if holder not in holders:
        weakref.finalize(holder, _stop_unless_held).atexit = False
    holders[holder] = listener


def release(holder: object) -> None:
    holders.pop(holder, None)
    _stop_unless_held()
    flight().settle()


def wake() -> None:
    """Logs from here on, with full credit."""
    here = flight()
    here.pace.refill()
    here.awake = may_run(here)
    here.settle()


def may_run(here: Flight) -> bool:
    return bool(holders) and not here.broken and torch.utils.data.get_worker_info() is None


def _stop_unless_held() -> None:
    """The garbage collector may call this anywhere, so each mode comes off at its next call."""
    if not list(holders):
        for each in list(_flights):
            each.sleep()


def _on_bad_number(here: Flight, entry: Entry, number: float) -> None:
    for listener in list(holders.values())[-1:]:
        listener(here, entry, number)


def unlogged(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    here = thread.flight
    if here.inside or type(here) is not Flight:
        return function(*args, **kwargs)
    here.leave()
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        hide_own_frames(error, function)
        raise
    finally:
        here.come_back()


def logged(function: Callable[[], T]) -> T:
    """For the script's own code that `unlogged` code calls: an optimizer's closure."""
    here = thread.flight
    if not here.inside or here.open is not None:
        return function()
    here.come_back()
    try:
        return function()
    finally:
        here.leave()


def on_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    here = thread.flight
    if not here.awake and not _wakes(here := flight(), module):
        here.leave()
        try:
            return original(module, *args, **kwargs)
        finally:
            here.come_back()
    if _only_passes_on(module):
        here.settle()
        return original(module, *args, **kwargs)
    return _as_one_entry(here, original, module, args, kwargs, kinds.MODULE)


def on_custom_function(call: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    here = thread.flight
    if here.inside or not here.awake:
        return call(cls, *args, **kwargs)
    return _as_one_entry(here, call, cls, args, kwargs, kinds.FUNCTION)


def on_functional_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    here = flight()
    if not here.awake:
        return unlogged(original, *args, **kwargs)
    return _as_one_entry(here, _call, original, args, kwargs, kinds.WHOLE)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _as_one_entry(
    here: Flight, call: Callable[..., Any], first: Any, args: Any, kwargs: Any, kind: int
) -> Any:
    here.leave()
    entry = here.open = here.begin(first, args, kwargs, kind, sys._getframe(2))
    try:
        result = call(first, *args, **kwargs)
        if entry is not None:
            here.end(entry, result)
        return result
    except BaseException as error:
        here.failed = None if entry is None else (entry, id(error))
        hide_own_frames(error, call)
        raise
    finally:
        here.open = None
        here.come_back()


def on_compiler_switch(original: Any, callback: Any, frame: FrameType) -> Any:
    """Compiled code must not see the mode. In a replay it runs uncompiled, in that thread alone."""
    here = thread.flight
    if frame is here.compiled:
        entry, here.open, here.compiled = here.open, None, None
        if entry is not None:
            here.end(entry, internals.compiled_result(frame))
            error = sys.exc_info()[1]
            here.failed = here.failed if error is None else (entry, id(error))
        here.come_back()
    elif callback is not None and internals.runs_compiled_function(frame):
        if replaying():
            internals.excuse_uncompiled(frame)
            return None
        if not here.inside:
            here = flight()
            here.leave()
            here.compiled = frame
            if here.awake or _wakes(here, None):
                call = internals.compiled_call(frame)
                here.open = here.begin(*call, kinds.COMPILED, frame.f_back)
    return callback


def on_next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    """The data set's own calls are not logged. Its batch is an outside tensor, with a tag."""
    here = flight()
    batch = unlogged(original, iterator)
    if holders and not here.broken:
        try:
            here.batches.add(iterator, batch, here.log)
        except Exception as error:
            here.fail(error)
    return batch


def on_swap(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    flight().log.clear()
    return unlogged(original, *args, **kwargs)


def on_warning(show: Callable[..., Any], message: Any) -> Any:
    """A warning that names its function's caller has found the mode's handler there."""
    handler = Flight.__torch_function__.__code__
    frame: Any = sys._getframe() if message.filename == handler.co_filename else None
    while frame is not None and frame.f_code is not handler:
        frame = frame.f_back
    caller = frame and frame.f_back
    if caller and caller.f_code is torch.overrides.handle_torch_function.__code__:
        caller = caller.f_back.f_back
    if caller:
        message.filename, message.lineno = caller.f_code.co_filename, caller.f_lineno
    return show(message)


def _wakes(here: Flight, module: Any) -> bool:
    pace = here.pace
    trains = here.slept_in_evaluation and torch.is_grad_enabled()
    trains = trains and getattr(module, "training", True)
    if not (trains or pace.has_rested()) or _internals.inside_backward() or not may_run(here):
        return False
    pace.grant()
    here.awake, here.slept_in_evaluation = True, False
    return True


def _only_passes_on(module: Any) -> bool:
    """A wrapper that talks to other ranks, or a module whose `forward` Lightning has redirected."""
    kind = type(module)
    if kind.__name__ in _WRAPPERS or torch.nn.parallel.DistributedDataParallel in kind.__mro__:
        return True
    return "forward" in module.__dict__ and hasattr(kind, "training_step")


def _stop() -> None:
    if type(here := thread.flight) is Flight:
        here.sleep()
        here.settle()


atexit.register(_stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop)
