"""The private parts of DeepSpeed that protection relies on. It is never imported here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from nanguard.patching.patches import shadowed

MODULE = "deepspeed.runtime.engine"

_ZERO = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")
_SCALING = (*_ZERO, "FP16_Optimizer", "FP16_UnfusedOptimizer")
_BFLOAT16 = "BF16_Optimizer"


def why_unknown(engine: Any) -> str | None:
    """What this engine uses whose gradients cannot be found here, or whose step not be skipped."""
    wrapper = engine.optimizer
    if getattr(engine, "pipeline_parallelism", False):
        return "pipeline parallelism"
    if getattr(wrapper, "swap_optimizer", False):
        return "offloading to NVMe"
    scalers = ("torch_autocast_z0_gradscaler", "torch_autocast_gradscaler")
    if any(getattr(each, name, None) for each in (engine, wrapper) for name in scalers):
        return "float16 through torch_autocast"
    is_known = _kind(engine) in (*_SCALING, _BFLOAT16) or "param_groups" in vars(wrapper)
    return None if is_known else _kind(engine)


def splits_weights(engine: Any) -> bool:
    return _kind(engine) == _ZERO[1]


def partitions(engine: Any) -> int:
    """Over how many ranks the gradients of `gradients` are spread."""
    wrapper = engine.optimizer
    if _kind(engine) not in (*_ZERO, _BFLOAT16):
        return 1
    return int(torch.distributed.get_world_size(wrapper.dp_process_group))


def gradients(engine: Any) -> Iterator[tuple[Any, torch.Tensor | None]]:
    """This rank's share, before it is unscaled and clipped. Each comes with its parameter, or
    else with the number of its group."""
    wrapper, kind = engine.optimizer, _kind(engine)
    for name in ("_wait_for_offload_copies", "_fill_missing_grad_partitions"):
        getattr(wrapper, name, tuple)()  # `step` begins with these
    if kind == _BFLOAT16:
        yield from enumerate(wrapper.fp32_groups_gradient_flat_partition)
    elif kind not in _ZERO:
        yield from ((each, each.grad) for each in engine.module.parameters())
    elif kind == _ZERO[0] and wrapper.cpu_offload:
        yield from enumerate(each.grad for each in wrapper.single_partition_of_fp32_groups)
    elif kind == _ZERO[1] and wrapper.offload_optimizer:
        yield from enumerate(each.grad for each in wrapper.fp32_partitioned_groups_flat)
    else:
        groups = wrapper.params_in_partition if kind == _ZERO[0] else wrapper.fp16_groups
        for number, group in enumerate(groups):
            parts = wrapper.averaged_gradients.get(number) or ()
            parts = [each for each in parts if not hasattr(each, "_zero_padding")]
            owners = group if len(group) == len(parts) else [number] * len(parts)
            yield from zip(owners, parts, strict=True)


def master_weights(engine: Any) -> list[torch.Tensor]:
    """Stage 3 shows its optimizer these only during an update, and leaves the model's empty."""
    return list(getattr(engine.optimizer, "fp32_partitioned_groups_flat", ()))


def loss_scale(engine: Any) -> tuple[float, bool]:
    """The scale, and whether it falls after an overflow."""
    wrapper = engine.optimizer
    if _kind(engine) not in _SCALING:
        return 1.0, False
    holder = getattr(wrapper, "loss_scale_config", wrapper)
    return float(wrapper.loss_scale), bool(holder.dynamic_loss_scale)


@contextlib.contextmanager
def skipping(engine: Any, lower_scale: bool) -> Iterator[None]:
    """Has the engine take its coming update for an overflow, and so drop its gradients.

    Each release finds an overflow in its own way, and all of them then ask `overflow`.
    """
    wrapper = engine.optimizer
    kind: Any = type(wrapper)
    with contextlib.ExitStack() as stack:
        if kind.__name__ in _SCALING:
            stack.callback(setattr, wrapper, "overflow", True)
            stack.callback(setattr, wrapper, "__class__", kind)
            wrapper.__class__ = _overflowing(kind)
            if not lower_scale:
                stack.enter_context(shadowed(wrapper, "_update_scale", lambda *_, **__: None))
        else:
            stack.enter_context(
                shadowed(wrapper, "step", getattr(wrapper, "clear_hp_grads", tuple))
            )
            stack.enter_context(shadowed(wrapper, "overflow", True))
        yield


@functools.cache
def _overflowing(kind: type) -> type:
    return type(kind.__name__, (kind,), {"overflow": property(lambda _: True, lambda *_: None)})


def _kind(engine: Any) -> str:
    return type(engine.optimizer).__name__
