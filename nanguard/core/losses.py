"""Finding the loss in whatever a training step returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nanguard.core.scan import to_numpy
from nanguard.core.tree import adapter_of


def find_loss(result: Any) -> Any | None:
    """The result itself, its "loss" entry or attribute, or its first item, if that is a float or
    an array of at most one axis. Anything larger is taken for predictions."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif hasattr(result, "loss"):
        result = result.loss
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    adapter = adapter_of(result)
    is_loss = adapter and adapter.is_inexact(result) and len(getattr(result, "shape", ())) <= 1
    return result if is_loss else None


def loss_value(loss: Any) -> float:
    """A number, or the mean of an array of losses, on the host."""
    if isinstance(loss, float | int):
        return float(loss)
    if adapter_of(loss) is None:
        raise TypeError(f"a loss is a number or an array, not {type(loss).__name__}")
    values = to_numpy(loss).real
    with np.errstate(all="ignore"):
        return float(values.sum(dtype=np.float64) / max(values.size, 1))
