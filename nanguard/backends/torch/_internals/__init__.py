"""Every private part of PyTorch that scans and protection rely on, with the reason for each."""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch._internals import versions
from nanguard.patching.import_hooks import when_imported
from nanguard.patching.patches import Hook
from nanguard.patching.tracebacks import hide_own_frames

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
# The one way to copy, scale or measure many tensors in a few launches.
copy_all: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any] = torch._foreach_copy_
multiply_all: Callable[[Sequence[torch.Tensor], Any], Any] = torch._foreach_mul_
norm_all = versions.norm_all
note_step_called = versions.note_step_called
# The public `is_autocast_enabled` takes one call for each kind of device.
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
# Hides a hook's own operations from a recorder that it does not know of.
unrecorded = torch.utils._python_dispatch._disable_current_modes
# Within `vmap` and its like, a module's buffers are stand-ins.
inside_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
# The containers that `torch.func` knows, in its order.
flatten, unflatten = torch.utils._pytree.tree_flatten, torch.utils._pytree.tree_unflatten

# Every call of these transforms ends here, whenever it was set up and under whichever name.
FUNCTIONAL_GRAD = "torch._functorch.eager_transforms:grad_and_value_impl"
VMAP = "torch._functorch.apis:vmap_impl"

_COMPILER = "torch._dynamo.eval_frame"
_COMPLETE_WRAPPERS = ("torch.distributed.", "torch.nested.")
# The oldest releases lack these two. A batched tensor has no storage of its own.
_mode_for = getattr(torch._C, "_get_dispatch_mode", None)
_is_batched: Callable[[torch.Tensor], bool] = getattr(
    torch._C._functorch, "is_legacy_batchedtensor", lambda each: not torch._C._has_storage(each)
)
_VERSION = operator.attrgetter("_version")
_HOOK_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


def intercept(
    original: Callable[..., Any], handler: Hook, *, compilable: bool = True
) -> Callable[..., Any]:
    """A stand-in for `original` that calls `handler(original, ...)`.

    `torch.compile` passes over the handler and still compiles a `compilable` original. The
    public `torch.compiler.disable` skips either one frame or all that lie below it, and the
    handler has several frames above the original.
    """

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            if compiler is None or not compilable:
                return handler(original, *args, **kwargs)
            return handler(functools.partial(_compiled, compiler, original), *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error, original)
            raise
        finally:
            set_eval_frame(compiler)

    # The compiler is slow to import, and a script without an optimizer may never do it.
    when_imported(_COMPILER, lambda: sys.modules[_COMPILER].skip_code(stand_in.__code__))
    functools.update_wrapper(stand_in, original)
    vars(stand_in)["_torchdynamo_disable"] = True  # Code that calls it breaks its graph there.
    return stand_in


def _compiled(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(None)


def version(tensor: torch.Tensor) -> int:
    """Counts in-place edits, except those through `.data` and those of BatchNorm's kernels."""
    try:
        return 0 if tensor.is_inference() else int(tensor._version)
    except ValueError:  # the weight of a lazy module that has not run yet
        return 0


def stamp(gradients: Sequence[torch.Tensor]) -> list[int]:
    """Changes when autograd replaces any of the gradients, or adds to it."""
    return [*map(id, gradients), *map(_VERSION, gradients)]


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The live table: `named_buffers` is too slow for every step, and cannot be written."""
    return module._buffers


def set_forward_hook(key: str, hook: Callable[..., None] | None) -> None:
    """Sets or clears a hook before all modules.

    The public function takes a new key each time, which makes compiled functions compile again.
    """
    hooks = torch.nn.modules.module._global_forward_pre_hooks
    if hook is None:
        hooks.pop(f"nanguard.{key}", None)
    else:
        hooks[f"nanguard.{key}"] = hook


def allow_forward_hook() -> None:
    """Compiled modules warn that such a hook fires once more, which ours does not mind."""
    # Each change of the filters lets the script's own warnings repeat.
    if not any(getattr(each[1], "pattern", None) == _HOOK_WARNING for each in warnings.filters):
        warnings.filterwarnings("ignore", _HOOK_WARNING)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def inside_backward() -> bool:
    """Reentrant checkpointing starts backward passes within the real one."""
    return bool(torch._C._current_graph_task_id() != -1)


def rebind_step(wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
    """With a scaler, accelerate's wrapper keeps putting back the `step` that it first saw."""
    if "_optimizer_original_step_method" in vars(wrapper):
        from accelerate.optimizer import patch_optimizer_step

        wrapper._optimizer_original_step_method = optimizer.step
        wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, optimizer.step)


def scaler_state(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> list[Any]:
    """The scale, then for each device a flag: will the scaler skip this update and back off?

    All are live tensors. `get_scale` would cost a host sync, and nothing public has the flags.
    """
    flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return [scaler._scale, *flags.values()]


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """The public `values` refuses an uncoalesced tensor, and coalescing makes a copy."""
    return tensor._values()


def is_stand_in(tensor: object) -> bool:
    """A tensor that has no values, or whose operations are being traced into a graph."""
    if _mode_for is not None and _mode_for(torch._C._TorchDispatchModeKey.PROXY):
        return True
    return isinstance(tensor, torch._subclasses.FakeTensor) or getattr(tensor, "is_meta", False)


def inside_fake_mode() -> bool:
    """Real tensors cannot be read there."""
    return _mode_for is not None and bool(_mode_for(torch._C._TorchDispatchModeKey.FAKE))


def is_batched(tensor: object) -> bool:
    """Whether it stands for many, as under `is_grads_batched` and a vectorized `jacobian`."""
    return isinstance(tensor, torch.Tensor) and _is_batched(tensor)


def wrapped_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """What a wrapper holds, such as a quantized weight's codes and scales. None if it is no such
    wrapper, or one of PyTorch's that takes every operation."""
    kind = type(tensor)
    if not hasattr(kind, "__tensor_flatten__") or kind.__module__.startswith(_COMPLETE_WRAPPERS):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def own_parts(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Its parameters and its children. The public iterators fail if another thread adds one."""
    return list(module._parameters.values()), list(module._modules.values())


def is_norm_layer(module: torch.nn.Module) -> bool:
    """BatchNorm or InstanceNorm, of any dimension. They have no public base class."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def counts_batches(norm_layer: torch.nn.Module) -> bool:
    return isinstance(norm_layer, torch.nn.modules.batchnorm._BatchNorm)


def is_built(module: torch.nn.Module) -> bool:
    """False for the shell that TorchScript leaves while it assembles a module."""
    return vars(module).keys() >= {"_modules", "_parameters", "_buffers"}
