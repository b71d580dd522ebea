"""Names for Keras's variables."""

from __future__ import annotations

from collections.abc import Iterable

import keras


def by_name(variables: Iterable[keras.Variable]) -> dict[str, keras.Variable]:
    """By their paths, numbered where several share one."""
    named: dict[str, keras.Variable] = {}
    for position, variable in enumerate(variables):
        named[f"{variable.path}#{position}" if variable.path in named else variable.path] = variable
    return named
