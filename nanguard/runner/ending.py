"""How a guarded process ends: what is reported last, and with which exit status."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nanguard.core.incident import NonFiniteError
from nanguard.guard import run
from nanguard.patching.patches import Moment, Patch, table
from nanguard.reporting.console import say

STOPPED_BY_GUARD = 3


def on_uncaught(error: BaseException | None) -> None:
    """Lets the adapters see an error that nothing has caught: a NaN may have caused it."""
    supervisors = sys.modules.get("nanguard.guard.supervisor")  # Importing it would load NumPy.
    if supervisors is not None and error is not None and not is_stop(error):
        supervisors.show_uncaught(error)


def report_waiting() -> None:
    """Reports what compiled steps have decided, where no further step may come to do it."""
    if supervisors := sys.modules.get("nanguard.guard.supervisor"):
        supervisors.poll_all()


def is_stop(error: BaseException | None) -> bool:
    """Whether a guard raised the error, or one that it was raised from."""
    while error is not None and not (isinstance(error, NonFiniteError) and error.incident):
        error = error.__cause__
    return error is not None


def exit_status(own: int, error: BaseException | None = None) -> int:
    """Closes the guards, and gives the status for a script that has ended with `own`."""
    supervisors = sys.modules.get("nanguard.guard.supervisor")
    stopped = supervisors is not None and supervisors.close_all()
    # A worker's stop reaches us as some other error, or as a launcher's status.
    if stopped or is_stop(error) or (own and run.happened_in_a_worker("stop")):
        say(f"the guard stopped the run (exit status {STOPPED_BY_GUARD})")
        return STOPPED_BY_GUARD
    if not own and run.happened("stalled") and not run.happened("learning"):
        say(
            "the run ended in a streak of bad steps, and no model was still learning "
            f"(exit status {STOPPED_BY_GUARD})"
        )
        return STOPPED_BY_GUARD
    return own


class _Ending:
    """What a program that called `install` has shown of its own end. Python does not tell."""

    status = 0
    error: BaseException | None = None


@contextlib.contextmanager
def own_exit_status() -> Iterator[None]:
    """Gives a program that called `install` the exit status that `nanguard run` would give it."""
    pid = os.getpid()
    _Ending.status, _Ending.error = 0, None

    def finish() -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.interactive
        if os.getpid() == pid and not interactive:
            status = exit_status(_Ending.status, _Ending.error)
            if status != _Ending.status:
                _exit_last_with(status)

    atexit.register(finish)
    try:
        yield
    finally:
        atexit.unregister(finish)


def _exit_last_with(status: int) -> None:
    """An exit handler cannot set the status, and `os._exit` here would lose unflushed files.

    So the C library is asked to do it, once Python has shut down in full.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Windows has no such call.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)
        libc["__cxa_atexit"](libc["fflush"], None, None)


def _on_excepthook(original: Callable[..., None], kind: Any, error: Any, traceback: Any) -> None:
    _Ending.status, _Ending.error = 1, error
    on_uncaught(error)
    original(kind, error, traceback)


def _on_thread_excepthook(original: Callable[..., None], arguments: Any) -> None:
    on_uncaught(arguments.exc_value)
    original(arguments)


def _on_exit(original: Callable[..., None], code: object = None) -> None:
    if threading.current_thread() is threading.main_thread():
        _Ending.status = status_of(code)
    original(code)


def status_of(code: object) -> int:
    """The status with which `sys.exit(code)` ends a process."""
    return code if isinstance(code, int) else int(code is not None)


def _probe_exit() -> None:
    with contextlib.suppress(SystemExit):
        sys.exit()


def _probe_excepthook() -> None:
    with contextlib.redirect_stderr(None):
        sys.excepthook(SystemExit, SystemExit(), None)


def _probe_thread_excepthook() -> None:
    thread = threading.Thread(target=sys.exit)
    thread.start()
    thread.join()


INSTALL = Moment("`nanguard run` or `install` starts")
_UNCAUGHT = "An error that ends the run may come from a NaN."

PATCHES = table(
    Patch("sys:excepthook", _on_excepthook, INSTALL, _UNCAUGHT, _probe_excepthook),
    Patch(
        "threading:excepthook", _on_thread_excepthook, INSTALL, _UNCAUGHT, _probe_thread_excepthook
    ),
    Patch("sys:exit", _on_exit, INSTALL, "Exit handlers are not told the status.", _probe_exit),
)
