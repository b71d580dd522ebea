"""Names variables, and reads and writes them from the host."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._internals import is_closed, native


def key(variable: Any) -> int:
    """The same for a variable however it is given: by Keras, as one replica's, as a v1 ref."""
    variable = native(variable)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return id(getattr(variable, "op", variable))
    if tf.distribute.has_strategy():
        variable = tf.distribute.get_strategy().extended.value_container(variable)
    return id(variable)


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name).partition(":")[0]


def names_of(variables: Iterable[Any]) -> list[str]:
    """Repeats are numbered as in a v1 graph: eagerly, every unnamed one is "Variable"."""
    seen: Counter[str] = Counter()
    names = []
    for name in map(name_of, variables):
        names.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names


def components(variable: Any) -> Sequence[tf.Variable]:
    """Each replica's copy of a distributed variable; any other, alone."""
    variable = native(variable)
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def is_variable(candidate: Any) -> bool:
    return isinstance(native(candidate), tf.Variable)


def variables_of(model: Any) -> list[Any]:
    """Keras 2 lists vocabularies too, and raises until the first batch has built the model."""
    try:
        found = getattr(model, "weights", None) or getattr(model, "variables", ())
    except ValueError:
        return []
    return list(filter(is_variable, found))


def is_inexact(array: Any) -> bool:
    return array.dtype.is_floating or array.dtype.is_complex


class Store:
    """Where variables have their values: in the eager runtime, unless this is a `SessionStore`."""

    def read(self, variables: Sequence[Any]) -> list[Any]:
        """Values that later writes leave alone: a write copies a buffer that is still in use."""
        return [variable.read_value() for variable in variables]

    def write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def is_open(self) -> bool:
        return True


class SessionStore(Store):
    """Adds nothing to the graph, which may be finalized. `run` is the unhooked `Session.run`."""

    def __init__(self, session: Any, run: Any) -> None:
        self._session = weakref.ref(session)
        self._run = run

    def read(self, variables: Sequence[Any]) -> list[Any]:
        return self._run(self._session(), list(variables)) if variables else []

    def write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        assignments = [variable.initializer for variable in variables]
        feed = {op.inputs[1]: value for op, value in zip(assignments, values, strict=True)}
        if feed:
            self._run(self._session(), assignments, feed)

    def is_open(self) -> bool:
        return self._session() is not None and not is_closed(self._session())


EAGER = Store()
