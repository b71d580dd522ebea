"""All that differs between the supported releases of PyTorch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch._releases import RELEASES
from nanguard.patching.patches import shadowed

# Before 2.3, a dispatch mode that keeps tensors can crash the process in garbage collection.
CAN_TRACE = RELEASES.at_least(2, 3)
CANNOT_TRACE = (
    f"PyTorch {torch.__version__} is protected, but finding the line and the cause needs 2.3"
)

# With which the host can tell, without waiting, that the device has come so far.
HAS_EVENTS = RELEASES.at_least(2, 6)

SCALER_MODULE = "torch.amp" if RELEASES.at_least(2, 3) else "torch.cuda.amp"
GradScaler: Any = torch.amp.GradScaler if RELEASES.at_least(2, 3) else torch.cuda.amp.GradScaler

# The compiler knows these by name, so neither may be wrapped.
is_compiling: Callable[[], bool] = (
    torch.compiler.is_compiling if RELEASES.at_least(2, 3) else torch._utils.is_compiling
)


def note_step_called(optimizer: torch.optim.Optimizer) -> None:
    """Without this, a scheduler takes a skipped first step for a wrong order of calls."""
    optimizer._opt_called = True
    if vars(optimizer).get("_step_count") == 0:  # before 2.4
        optimizer._step_count = 1


def force_eager() -> contextlib.AbstractContextManager[object]:
    """Within it, compiled functions run uncompiled."""
    if RELEASES.at_least(2, 6):
        return torch.compiler.set_stance("force_eager")
    from torch._dynamo import eval_frame

    name = "_maybe_set_eval_frame"
    name = name if hasattr(eval_frame, name) else "set_eval_frame"
    switch = getattr(eval_frame, name)
    return shadowed(eval_frame, name, lambda callback: switch(None))


def autocast_state() -> list[tuple[str, torch.dtype]]:
    """Each kind of device on which autocast is on, with its dtype."""
    if RELEASES.at_least(2, 4):
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
        return [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
    cpu = [("cpu", torch.get_autocast_cpu_dtype())] if torch.is_autocast_cpu_enabled() else []
    return cpu + ([("cuda", torch.get_autocast_gpu_dtype())] if torch.is_autocast_enabled() else [])


def is_infra_mode(mode: Any) -> bool:
    """Whether a dispatch mode is one of PyTorch's own, which have slots below all others."""
    return bool(mode.is_infra_mode()) if RELEASES.at_least(2, 5) else hasattr(mode, "_mode_key")


def device_count(kind: str) -> int:
    """For "mps" and "xpu", which older releases lack or cannot count."""
    module = getattr(torch, kind, None)
    if hasattr(module, "device_count"):
        return int(module.device_count())  # type: ignore[union-attr]
    return int(kind == "mps" and torch.backends.mps.is_available())


def _norm_all_without_dtype(
    tensors: Sequence[torch.Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> Sequence[torch.Tensor]:
    if dtype is None and not math.isinf(order):
        return list(torch._foreach_norm(tensors, order))
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors]


# The one way to measure many tensors in a few launches.
norm_all: Callable[..., Sequence[torch.Tensor]] = (
    torch._foreach_norm if RELEASES.at_least(2, 4) else _norm_all_without_dtype
)
