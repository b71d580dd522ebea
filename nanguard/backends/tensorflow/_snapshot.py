"""Copies of a run's variables in host memory, for rollbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nanguard.backends.tensorflow._passes import Buffer
from nanguard.backends.tensorflow._variables import Store, is_inexact
from nanguard.core.scan import measure


class Snapshot(NamedTuple):
    variables: Sequence[Any]
    values: Sequence[np.ndarray]

    def restore(self, store: Store) -> None:
        store.write(self.variables, self.values)


def capture(store: Store, variables: Sequence[Any], buffers: Sequence[Buffer]) -> Snapshot | None:
    """None if any holds NaN. `buffers` have the values from before a forward pass that has run."""
    earlier = {id(each.written.variable): each.before for each in buffers}
    variables = list({id(each): each for each in variables}.values())
    values = [
        _on_host(earlier.get(id(variable), value))
        for variable, value in zip(variables, store.read(variables), strict=True)
    ]
    pairs = zip(variables, values, strict=True)
    if any(is_inexact(variable) and measure(value).nan for variable, value in pairs):
        return None
    return Snapshot(variables, values)


def _on_host(value: Any) -> np.ndarray:
    return np.array(value.numpy() if hasattr(value, "numpy") else value)
