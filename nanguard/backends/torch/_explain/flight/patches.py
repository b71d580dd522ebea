"""The flight recorder's rows of the adapter's patch table."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator

import torch

from nanguard.backends.torch._explain.flight import boundaries, loaders
from nanguard.backends.torch._internals import flight as internals
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._moments import RECORD, TRACING
from nanguard.backends.torch._thread import thread
from nanguard.patching.patches import Patch

_outermost = functools.partial(internals.outermost, thread=thread)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()


def _use_model() -> None:
    model = torch.nn.LayerNorm(1, device="cpu")
    model(_Identity.apply(torch.ones(1, device="cpu")))
    torch.func.functional_call(model, {}, torch.ones(1, device="cpu"))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.zero_grad()
    torch.optim.SGD(model.parameters(), 0.1).zero_grad()
    torch.utils.swap_tensors(torch.ones(1, device="cpu"), torch.ones(1, device="cpu"))


def _load() -> None:
    with torch.device("cpu"):
        list(torch.utils.data.DataLoader([0], generator=torch.Generator()))


def _warn() -> None:
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        warnings.warn("probe", stacklevel=1)


def _call_compiled() -> None:
    """A builtin would go through a frame that PyTorch's own modules share, and that would then be
    marked as having nothing to compile."""
    torch.compile(lambda: None, backend="eager")()


def rows() -> Iterator[Patch]:
    if not versions.CAN_TRACE:
        return
    yield Patch(
        "torch.nn:Module.__call__",
        boundaries.on_module,
        RECORD,
        "The flight recorder logs a model's call as one entry, and must stay out of it.",
        _use_model,
        _outermost,
        aliases=("torch",),  # The compiler takes a short cut where it finds the usual function.
    )
    yield Patch(
        "torch.nn.utils.stateless:_functional_call",
        boundaries.on_functional_call,
        RECORD,
        "It calls a model with other weights than its own.",
        _use_model,
        _outermost,
    )
    for moment, reason in (
        (RECORD, "A custom autograd function is one entry, so that a replay runs its derivative."),
        (TRACING, "From PyTorch 2.14 on, no frame of PyTorch's shows a custom function's call."),
    ):
        target, wrap = internals.CUSTOM_FUNCTION, internals.around_custom_function
        yield Patch(target, boundaries.on_custom_function, moment, reason, _use_model, wrap)
    yield Patch(
        internals.COMPILER_SWITCH,
        boundaries.on_compiler_switch,
        RECORD,
        "A compiled function is one entry, and would compile again if it saw the recorder.",
        _call_compiled,
        functools.partial(internals.around_compiler_switch, thread=thread),
    )
    for target in (
        "torch.nn:Module.zero_grad",
        "torch.optim:Optimizer.zero_grad",
        "torch.nn.utils:clip_grad_norm_",
    ):
        reason = "The flight recorder would slow its loop over the parameters."
        yield Patch(target, boundaries.unlogged, RECORD, reason, _use_model, _outermost)
    yield Patch(
        "torch.utils:swap_tensors",
        boundaries.on_swap,
        RECORD,
        "It refuses a tensor that the flight recorder's log refers to.",
        _use_model,
    )
    yield Patch(
        "warnings:_showwarnmsg",
        boundaries.on_warning,
        RECORD,
        "PyTorch's warnings would name the flight recorder's line, and not the script's.",
        _warn,
    )
    reason = "Nothing else tells which samples of the data set a batch holds."
    yield Patch(f"{internals.LOADER}.__next__", boundaries.on_next_batch, RECORD, reason, _load)
    yield Patch(f"{internals.LOADER}._next_index", loaders.on_next_index, RECORD, reason, _load)
