"""The private parts of PyOpenCL that tracing needs.

Every launch, by `Kernel.__call__` or by an array operation, ends in the extension module's
`enqueue_nd_range_kernel`. OpenCL cannot read a kernel's arguments back, so they are noted as set.
"""

from __future__ import annotations

import functools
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


class _NotedUserEvent(cl.UserEvent):
    """A subclass, since the extension's constructor cannot be patched."""

    def __init__(self, context: cl.Context) -> None:
        super().__init__(context)
        _user_events.append(self)


def arguments_of(kernel: cl.Kernel) -> dict[int, Argument]:
    return vars(kernel).setdefault("_nanguard_arguments", {})


def is_waiting_for_user() -> bool:
    """Whether a user event is open. Waiting on a queue could then deadlock the script."""
    _user_events[:] = [event for event in _user_events if event.command_execution_status > 0]
    return bool(_user_events)


def patch(enqueue: Enqueue) -> None:
    cl._cl.enqueue_nd_range_kernel = cl.enqueue_nd_range_kernel = enqueue
    for name, width in _SETTERS.items():
        setattr(cl.Kernel, name, _noting(name, width))
    set_arg, build = cl.Kernel.set_arg, cl.Program.build

    def set_and_note(kernel: cl.Kernel, index: int, value: Any) -> None:
        set_arg(kernel, index, value)
        arguments_of(kernel)[index] = Argument(value, "_set_arg_multi", (index,))

    @functools.wraps(build)
    def build_with_types(
        program: cl.Program, options: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(options, bytes):
            options = options.decode()
        given = shlex.split(options) if isinstance(options, str) else list(options or ())
        return build(program, [*given, "-cl-kernel-arg-info"], *args, **kwargs)

    cl.Kernel.set_arg, cl.Program.build = set_and_note, build_with_types
    cl.UserEvent = _NotedUserEvent
    cl._PYOPENCL_NO_CACHE = True  # A cached binary has neither its source nor its argument types.


def _noting(name: str, width: int) -> Callable[[cl.Kernel, tuple[Any, ...]], None]:
    original = getattr(cl.Kernel, name)

    def set_and_note(kernel: cl.Kernel, flat: tuple[Any, ...]) -> None:
        original(kernel, flat)
        for start in range(0, len(flat), width):
            *prefix, value = flat[start : start + width]
            arguments_of(kernel)[prefix[0]] = Argument(value, name, tuple(prefix))

    return set_and_note
