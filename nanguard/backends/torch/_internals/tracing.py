"""The private parts of PyTorch that tracing needs. No public API sees backward operations.

This is imported only to trace, so that a change in one of them cannot stop protection.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nanguard.backends.torch._internals import versions

if not versions.CAN_TRACE:
    raise RuntimeError(versions.CANNOT_TRACE)

# Frames that tell where an operation runs. Hooks would tell too, but they make PyTorch leave its
# fast paths, which changes results.
MODULE_CALL = torch.nn.Module._call_impl.__code__
FUNCTION_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__

_PLUMBING = frozenset(
    {
        __name__,
        "nanguard.backends.torch._explain.recorder",
        "nanguard.backends.torch._explain.replay.screen",
        "torch._compile",
        "torch._dynamo.eval_frame",
    }
)

running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
without_transforms = torch._C._DisableFuncTorch


class Interceptor(TorchDispatchMode):
    """Hands every operation below autograd and autocast to `handler`.

    It enters at the bottom of the stack of modes, and leaves from wherever it is: a trace starts
    and ends with the updates, which need not nest with the user's own `with` blocks.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled during a trace, and hiding from the compiler costs time."""
        return False

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, types, args, kwargs or {})

    def attach(self) -> None:
        _push([self, *_pop_all()])

    def detach(self) -> bool:
        """False if it was not attached, as inside the handler or on another thread."""
        modes = _pop_all()
        _push([mode for mode in modes if mode is not self])
        return self in modes


def _pop_all() -> list[Any]:
    modes = []
    while torch._C._len_torch_dispatch_stack():
        mode = torch._C._get_dispatch_stack_at(torch._C._len_torch_dispatch_stack() - 1)
        if versions.is_infra_mode(mode):  # these have slots of their own, below all others
            break
        modes.append(torch._C._pop_torch_dispatch_stack(None))
    return modes[::-1]


def _push(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def receiver(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` this node sets, if it is that kind of node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def tables_of_parts(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The live tables of its parameters and its children."""
    return [module._parameters, module._modules]


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def is_virtual_zero(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for zeros, which has no memory."""
    return bool(tensor._is_zerotensor())


def is_fake(kind: type) -> bool:
    return issubclass(kind, torch._subclasses.FakeTensor)


def is_building_graph() -> bool:
    """Higher-order operators, such as `flex_attention`, trace their functions even when eager."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))


def storage_id(tensor: torch.Tensor) -> int:
    """0 for a tensor that has none of its own."""
    return int(torch._C._storage_address(tensor)) if torch._C._has_storage(tensor) else 0


def schema_of(func: Any) -> Any:
    """None for a higher-order operator, such as `cond`."""
    return getattr(func, "_schema", None)


def underlying(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that operations see, inside the wrappers of `torch.func` and of DTensor."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor, "_local_tensor", tensor)


def is_plumbing(frame: FrameType) -> bool:
    """Whether the frame only carries an operation to the handler, hiding that from the compiler."""
    return frame.f_globals.get("__name__") in _PLUMBING
