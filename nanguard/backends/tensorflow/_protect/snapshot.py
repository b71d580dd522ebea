"""Copies of a run's variables in host memory, for rollbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanguard.backends.tensorflow._step.passes import Buffer
from nanguard.backends.tensorflow._step.variables import Store, is_inexact
from nanguard.core.scan import measure

# By the variable's id. A v1 variable leads to its graph, which the snapshot must not keep alive.
Snapshot = dict[int, np.ndarray]


def restore(store: Store, variables: Sequence[Any], snapshot: Snapshot) -> None:
    saved = [each for each in variables if id(each) in snapshot]
    store.write(saved, [snapshot[id(each)] for each in saved])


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
    return dict(zip(map(id, variables), values, strict=True))


def _on_host(value: Any) -> np.ndarray:
    return np.array(value.numpy() if hasattr(value, "numpy") else value)
