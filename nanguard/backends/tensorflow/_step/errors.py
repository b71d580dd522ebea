"""The error of a failed `check_numerics`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from nanguard.core.incident import NonFiniteError, printable

KINDS = ("NaN", "+inf", "-inf")


class CheckFailed(NonFiniteError, tf.errors.InvalidArgumentError):
    """Both what nanguard raises, and what code written for TensorFlow's own check catches."""

    def __init__(self, label: str, counts: Iterable[int]) -> None:
        self._label, self._counts = label, [int(each) for each in counts]
        found = ", ".join(f"{n} {kind}" for n, kind in zip(self._counts, KINDS, strict=True) if n)
        message = f"{printable(label)}: the tensor has {found}"
        tf.errors.InvalidArgumentError.__init__(self, None, None, message)
        self.incident = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._label, self._counts)
