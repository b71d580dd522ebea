"""The private parts of PyTorch that the flight recorder needs. Imported on every release."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._device import DeviceContext

from nanguard.backends.torch._internals import set_eval_frame, versions
from nanguard.patching.patches import Hook
from nanguard.patching.tracebacks import hide_own_frames

_mode_count: Callable[[], int] = torch._C._len_torch_function_stack
_mode_at: Callable[[int], Any] = torch._C._get_function_stack_at
_pop_mode: Callable[[], Any] = torch._C._pop_torch_function_stack
_push_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
# Later releases keep the default device's mode at the bottom, and check that it is there.
_DEVICE_IS_LOWEST = "_len_torch_function_stack" in DeviceContext.__enter__.__code__.co_names

_is_tracing = getattr(torch.compiler, "is_dynamo_compiling", versions.is_compiling)
_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction

# Where a compiled function switches the compiler on. The first is the name in newer releases.
COMPILER_SWITCH = "torch._dynamo.eval_frame:" + (
    "_maybe_set_eval_frame" if versions.RELEASES.at_least(2, 5) else "set_eval_frame"
)
# From PyTorch 2.14 on, `Function.apply` is C++, and nothing lies below it.
_APPLY_IS_PYTHON = hasattr(torch.autograd.Function.apply, "__func__")
CUSTOM_FUNCTION = "torch.autograd.function:" + (
    "_SingleLevelFunction.apply" if _APPLY_IS_PYTHON else "Function.apply"
)
LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"


def place_mode(mode: Any) -> None:
    """Puts it below the script's own modes, whose `with` blocks need not nest with it."""
    if not _mode_count():
        _push_mode(mode)
        return
    modes = _pop_modes()
    modes.insert(_must_stay_lowest(modes[0]), mode)
    for each in modes:
        _push_mode(each)


def _must_stay_lowest(mode: Any) -> bool:
    """Only `__enter__` sets `old_device`. In some releases `with torch.device(...)` goes round it:
    it pushes its mode, and in the end pops whichever is on top."""
    return _DEVICE_IS_LOWEST and isinstance(mode, DeviceContext) and hasattr(mode, "old_device")


def remove_mode(mode: Any) -> bool:
    """False if it is not on the stack, as while it handles a call."""
    count = _mode_count()
    if count and _mode_at(count - 1) is mode:
        _pop_mode()
        return True
    modes = _pop_modes()
    for each in modes:
        if each is not mode:
            _push_mode(each)
    return mode in modes


def _pop_modes() -> list[Any]:
    return [_pop_mode() for _ in range(_mode_count())][::-1]


def outermost(original: Callable[..., Any], hook: Hook, thread: Any) -> Callable[..., Any]:
    """A stand-in that calls `hook` unless `thread.flight` is inside another call already.

    The compiler reads straight through it, and never compiles its frame, which all modules share.
    """

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if _is_tracing() or thread.flight.inside:
            return original(*args, **kwargs)
        try:
            return hook(original, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error, original)
            raise

    _never_compiled.append(stand_in.__code__)
    return functools.update_wrapper(stand_in, original)


_never_compiled: list[Any] = []


def _apply_in_torch(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return super(_FUNCTION_BASE, cls).apply(*args, **kwargs)


# The frame that shows a custom function's class and arguments to the tracer.
FUNCTION_APPLY = (
    inspect.unwrap(torch.autograd.Function.apply) if _APPLY_IS_PYTHON else _apply_in_torch
).__code__


def around_custom_function(original: Any, hook: Hook) -> Any:
    """Below `Function.apply` where that can be, since scripts keep it under other names."""

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        compiler = set_eval_frame(None)
        if compiler is None:
            return hook(_apply_in_torch, cls, *args, **kwargs)
        set_eval_frame(compiler)
        return super(_FUNCTION_BASE, cls).apply(*args, **kwargs)

    _never_compiled.append(apply.__code__)
    return classmethod(apply)


def around_compiler_switch(original: Any, hook: Hook, thread: Any) -> Any:
    """`hook(original, callback, frame)` returns the callback that is to be set."""
    from torch._dynamo.eval_frame import skip_code

    def switch(callback: Any) -> Any:
        before = set_eval_frame(None)
        if callback is None and thread.flight.compiled is None:  # as in every `zero_grad`
            return before
        while _never_compiled:
            skip_code(_never_compiled.pop())
        original(hook(_unchanged, callback, sys._getframe(1)))
        return before

    skip_code(switch.__code__)
    return switch


def _unchanged(callback: Any, frame: FrameType) -> Any:
    return callback


def runs_compiled_function(frame: FrameType) -> bool:
    return "cleanups" in frame.f_code.co_varnames


def compiled_call(frame: FrameType) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    variables = frame.f_locals
    return variables["fn"], variables["args"], variables["kwargs"]


def compiled_result(frame: FrameType) -> Any:
    """None in the releases that return it without naming it."""
    return frame.f_locals.get("result")


def excuse_uncompiled(frame: FrameType) -> None:
    """With `fullgraph`, newer releases raise an error if a call has compiled nothing."""
    count = frame.f_globals.get("set_fullgraph_compiled_frame_count")
    if count is not None and count(-1) >= 0:  # It takes a new number only while it is off.
        count(1)


def is_copy(result: Any, args: Any) -> bool:
    """Indexing and `reshape` give a view only where they can."""
    return isinstance(result, torch.Tensor) and result._base is None and result is not args[0]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_weights(module: torch.nn.Module) -> bool:
    return bool(module._parameters or module._modules)


def is_ddp_sink(function: Any) -> bool:
    """DDP passes its outputs through it, to hear of the backward pass."""
    return getattr(function, "__name__", "") == "_DDPSink"


def loader_position(iterator: Any, sending: bool) -> int:
    """The number of the batch that is being ordered, or that has just been delivered."""
    if hasattr(iterator, "_send_idx"):
        return int(iterator._send_idx if sending else iterator._rcvd_idx - 1)
    return 0


def loader_parts(iterator: Any) -> tuple[Any, Any] | None:
    """Its data set and its collating function, if indices tell which samples a batch holds."""
    in_order = getattr(iterator, "_in_order", True) or not hasattr(iterator, "_send_idx")
    if iterator._dataset_kind != torch.utils.data._DatasetKind.Map or not in_order:
        return None
    return iterator._dataset, iterator._collate_fn if iterator._auto_collation else None


def finished_work() -> Any:
    """What a collective operator returns beside its tensors, when it has nothing left to do."""
    future: Any = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()
