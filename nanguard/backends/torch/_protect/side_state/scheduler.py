"""Warns when a skipped batch's loss reaches a scheduler that goes by the loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nanguard.backends.torch._protect.optimizer import protected_of
from nanguard.guard.step import replaying


def on_plateau_step(
    step: Callable[..., Any], scheduler: Any, metrics: Any, *args: Any, **kwargs: Any
) -> Any:
    result = step(scheduler, metrics, *args, **kwargs)
    optimizer = scheduler.optimizer
    protected = protected_of(optimizer) or protected_of(getattr(optimizer, "optimizer", optimizer))
    if protected is not None and not replaying() and not math.isfinite(value := float(metrics)):
        protected.supervisor.say_once(
            "plateau",
            f"the scheduler ReduceLROnPlateau was given {value}, which it takes for no progress, "
            "so it will cut the learning rate. Leave bad batches out of the metric: "
            "if math.isfinite(loss.item()): total += loss.item()",
        )
    return result
