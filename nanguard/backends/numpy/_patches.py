"""All that nanguard patches in PyOpenCL. Nothing is patched in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl

from nanguard.backends.numpy import _internals
from nanguard.backends.numpy._opencl.tracer import on_launch
from nanguard.patching.patches import Hook, Moment, Patch, table

TRACING = Moment("`nanguard run --trace` starts")


def _launch(dtypes: Any = None, one_by_one: bool = False) -> None:
    context = cl.create_some_context(interactive=False)
    source = "kernel void probe(global float *x, float y) { *x = y; }"
    kernel = cl.Kernel(cl.Program(context, source).build(), "probe")
    arguments = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4), np.float32(1)
    if one_by_one:
        kernel.set_arg(0, arguments[0])
        return
    if dtypes:
        kernel.set_scalar_arg_dtypes(dtypes)
    kernel(cl.CommandQueue(context), (1,), None, *arguments).wait()


def _subclass(kind: type, hook: Hook) -> type:
    """The extension's constructors cannot be patched."""

    def set_up(self: Any, *args: Any, **kwargs: Any) -> None:
        hook(kind.__init__, self, *args, **kwargs)  # type: ignore[misc]

    return type(kind.__name__, (kind,), {"__init__": set_up})


def _switch(before: bool, hook: Hook) -> Any:
    return type("Switch", (), {"__bool__": lambda _: hook(lambda: before)})()


_ARGUMENTS = "OpenCL cannot read a kernel's arguments back, so they are noted as they are set."
_SETTER_PROBES: dict[str, Callable[[], None]] = {
    "_set_arg_multi": _launch,
    "_set_arg_buf_multi": functools.partial(_launch, [None, np.dtype("V4")]),
    "_set_arg_buf_pack_multi": functools.partial(_launch, [None, np.float32]),
}

PATCHES = table(
    Patch(
        "pyopencl:_cl.enqueue_nd_range_kernel",
        on_launch,
        TRACING,
        "Every launch, by a kernel or by an array operation, ends here.",
        _launch,
        aliases=("pyopencl",),
    ),
    *(
        Patch(f"pyopencl:Kernel.{name}", _internals.noting(name), TRACING, _ARGUMENTS, probe)
        for name, probe in _SETTER_PROBES.items()
    ),
    Patch(
        "pyopencl:Kernel.set_arg",
        _internals.on_set_arg,
        TRACING,
        _ARGUMENTS,
        functools.partial(_launch, one_by_one=True),
    ),
    Patch(
        "pyopencl:Program.build",
        _internals.on_build,
        TRACING,
        "A kernel tells the types of its arguments only if it was built to.",
        _launch,
    ),
    Patch(
        "pyopencl:UserEvent",
        _internals.on_user_event,
        TRACING,
        "Waiting on a queue while a user event is open could deadlock the script.",
        lambda: cl.UserEvent(cl.create_some_context(interactive=False)).set_status(0),
        _subclass,
    ),
    Patch(
        "pyopencl:_PYOPENCL_NO_CACHE",
        lambda _: True,
        TRACING,
        "A cached binary has neither its source nor the types of its arguments.",
        _launch,
        _switch,
    ),
)
