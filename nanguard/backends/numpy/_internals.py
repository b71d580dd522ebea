"""The private parts of PyOpenCL that tracing needs.

Every launch, by `Kernel.__call__` or by an array operation, ends in the extension module's
`enqueue_nd_range_kernel`. OpenCL cannot read a kernel's arguments back, so they are noted as set.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import pyopencl as cl

Enqueue = Callable[..., cl.Event]

enqueue_unseen: Enqueue = cl._cl.enqueue_nd_range_kernel

# Each takes one flat tuple: an index, perhaps a type code, and a value, again and again.
_SETTERS = {"_set_arg_multi": 2, "_set_arg_buf_multi": 2, "_set_arg_buf_pack_multi": 3}
_user_events: list[cl.UserEvent] = []


class Argument(NamedTuple):
    value: Any
    setter: str
    prefix: tuple[Any, ...]

    def set_on(self, kernel: cl.Kernel, value: Any) -> None:
        getattr(kernel, self.setter)((*self.prefix, value))


def arguments_of(kernel: cl.Kernel) -> dict[int, Argument]:
    return vars(kernel).setdefault("_nanguard_arguments", {})


def is_waiting_for_user() -> bool:
    """Whether a user event is open. Waiting on a queue could then deadlock the script."""
    _user_events[:] = [event for event in _user_events if event.command_execution_status > 0]
    return bool(_user_events)


def on_user_event(set_up: Callable[..., None], event: cl.UserEvent, context: cl.Context) -> None:
    set_up(event, context)
    _user_events.append(event)


def on_set_arg(set_arg: Callable[..., None], kernel: cl.Kernel, index: int, value: Any) -> None:
    set_arg(kernel, index, value)
    arguments_of(kernel)[index] = Argument(value, "_set_arg_multi", (index,))


def on_build(
    build: Callable[..., Any], program: cl.Program, options: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(options, bytes):
        options = options.decode()
    given = shlex.split(options) if isinstance(options, str) else list(options or ())
    return build(program, [*given, "-cl-kernel-arg-info"], *args, **kwargs)


def noting(setter: str) -> Callable[..., None]:
    """The hook for one of the private setters."""
    width = _SETTERS[setter]

    def set_and_note(original: Callable[..., None], kernel: cl.Kernel, flat: Any) -> None:
        original(kernel, flat)
        for start in range(0, len(flat), width):
            *prefix, value = flat[start : start + width]
            arguments_of(kernel)[prefix[0]] = Argument(value, setter, tuple(prefix))

    return set_and_note
