"""Keeps a replay from what cannot be undone: draws, waits, other threads and the user's files."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from nanguard.core.sites import is_own_file, is_user_file
from nanguard.diagnosis.limits import Abandoned
from nanguard.guard.step import thread
from nanguard.patching.patches import Hook, Moment, Patch, shadowed, table

REPLAY = Moment("a step is replayed")


def unless_replaying(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A hook that makes its target do nothing in a replay, and leaves other threads alone."""
    return None if thread.replaying else original(*args, **kwargs)


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back is not None and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename


def _giving_up(action: str, in_libraries: bool = False) -> Hook:
    """Frameworks use threads for their own ends, so by default only the user's calls count."""

    def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.replaying and (in_libraries or is_user_file(_caller())):
            raise Abandoned(f"running the step again would {action}")
        return original(*args, **kwargs)

    return hook


def _references(source: Any, /) -> int:
    return sys.getrefcount(source)


_UNSHARED = _references(iter(()))
_DRAW = _giving_up("take an item from an iterator")


def _is_local(source: Any, frame: FrameType) -> bool:
    code = frame.f_code
    if not (thread.replaying and is_user_file(code.co_filename)):
        return False
    names = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
    return any(frame.f_locals.get(name) is source for name in (*names, *code.co_cellvars))


def _around_next(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """The run loses nothing to `next(model.parameters())`, or to an iterator of the call's own."""

    def patched(source: Any, /, *default: Any) -> Any:
        shared = sys.getrefcount(source) > _UNSHARED and not _is_local(source, sys._getframe(1))
        shared = shared and not is_own_file(sys._getframe(1).f_code.co_filename)
        if shared and not (thread.call is not None and thread.call.stands_in_for(source)):
            return hook(original, source, *default)
        return original(source, *default)

    return patched


def _on_open(
    original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kw: Any
) -> Any:
    if thread.replaying and not set(mode).isdisjoint("wax+"):
        caller = _caller()
        if is_user_file(caller) or f"{os.sep}numpy{os.sep}lib{os.sep}" in caller:
            file, mode = os.devnull, mode.replace("x", "w")
    return original(file, mode, *args, **kw)


def _on_put(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A pool that a framework uses would wait for ever if its own items were dropped."""
    caller = _caller() if thread.replaying else None
    if caller is not None and (is_user_file(caller) or caller.endswith(f"{os.sep}queue.py")):
        return None
    return original(*args, **kwargs)


def _call(module: str, name: str, *args: Any) -> None:
    """A probe that passes through its target, and comes back at once with an error."""
    target = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    with contextlib.suppress(TypeError, AttributeError):
        target(*args)  # type: ignore[operator]


def _probe_breakpoint() -> None:
    with shadowed(sys, "breakpointhook", tuple):
        _call("builtins", "breakpoint")


def _row(target: str, hook: Hook, reason: str, *probe_arguments: Any) -> Patch:
    probe = functools.partial(_call, *target.split(":"), *probe_arguments)
    return Patch(target, hook, REPLAY, reason, probe)


_TAKES, _WAITS = "A replay must take no data away.", "A replay must wait for nothing."
_SHARES = "A replay must not be seen by other threads."
_TAKE = _giving_up("take an item from a queue", in_libraries=True)

PATCHES = table(
    Patch(
        "builtins:next", _DRAW, REPLAY, _TAKES, lambda: _call("builtins", "next", 0), _around_next
    ),
    _row("builtins:open", _on_open, "A replay must not write the script's files.", None),
    _row("builtins:input", _giving_up("wait for input", in_libraries=True), _WAITS, "", ""),
    Patch("builtins:breakpoint", unless_replaying, REPLAY, _WAITS, _probe_breakpoint),
    _row("pdb:Pdb.set_trace", unless_replaying, _WAITS),
    _row("queue:Queue.get", _TAKE, _TAKES),
    _row("multiprocessing.queues:Queue.get", _TAKE, _TAKES),
    _row("queue:Queue.put", _on_put, _SHARES),
    _row("multiprocessing.queues:Queue.put", _on_put, _SHARES),
    _row("threading:Thread.start", _giving_up("start a thread"), _SHARES),
    _row("concurrent.futures.thread:ThreadPoolExecutor.submit", _giving_up("use a pool"), _SHARES),
    *(
        _row(f"threading:{name}", _giving_up("wait for another thread"), _WAITS)
        for name in ("Barrier.wait", "Condition.wait", "Event.wait", "Semaphore.acquire")
    ),
)
