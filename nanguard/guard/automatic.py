"""The supervisors that `nanguard.install` makes for code that knows nothing of them."""

from __future__ import annotations

import contextlib
import threading
from typing import TypeVar, cast

from nanguard.guard.supervisor import Supervisor
from nanguard.patching.patches import release

S = TypeVar("S", bound=Supervisor)

_supervisors: dict[type[Supervisor], Supervisor] = {}
_lock = threading.RLock()
# What integrations have to undo for the automatic guards that they made themselves.
on_uninstall = contextlib.ExitStack()


def automatic_supervisor(kind: type[S]) -> S:
    """The one supervisor of this class that guards all that the script has not guarded itself."""
    with _lock:
        if kind not in _supervisors:
            _supervisors[kind] = kind(automatic=True)
        return cast(S, _supervisors[kind])


def dismiss_all() -> None:
    while _supervisors:
        supervisor = _supervisors.popitem()[1]
        supervisor.close()
        supervisor.dismiss()
        release(supervisor)
    on_uninstall.close()
