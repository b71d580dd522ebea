"""Gathers the losses of an update: those that are observed, and what a step returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from nanguard.core.scan import to_numpy
from nanguard.core.tree import adapter_of

_MOST_LOSSES = 1024  # a script may observe for ever without updating


class ObservedLosses:
    """Losses for the coming update, and for any other that the same backward pass feeds.

    They are kept as the adapter gives them, perhaps still on a device. `rules.mean_loss` makes one
    number of them.
    """

    def __init__(self) -> None:
        self._losses: deque[Any] = deque(maxlen=_MOST_LOSSES)
        self._takers: set[int] = set()
        self._backward_pass: object = None

    def __bool__(self) -> bool:
        """Whether a loss is waiting that no update has taken."""
        return bool(self._losses) and not self._takers

    @property
    def is_empty(self) -> bool:
        return not self._losses

    def add(self, loss: Any) -> None:
        if self._takers:
            self.clear()
        self._losses.append(loss)

    def take(self, taker: object, backward_pass: object = None) -> list[Any]:
        """The losses for an update of `taker`. A further taker gets them too, if its
        `backward_pass` is the same and not None."""
        if not self._losses:
            return []
        shared = backward_pass is not None and backward_pass == self._backward_pass
        if self._takers and (id(taker) in self._takers or not shared):
            self.clear()
        else:
            self._takers.add(id(taker))
            self._backward_pass = backward_pass
        return list(self._losses)

    def clear(self) -> None:
        self._losses.clear()
        self._takers.clear()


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
