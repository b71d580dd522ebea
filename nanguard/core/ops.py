"""The few operations that the decision needs beyond Python's operators.

The decision's code runs on Python floats for eager frameworks and on float32 scalars inside a
graph. So it has no `if` on a value, no `==` (TensorFlow 1 compares identity) and no `~`.
`flag is False` and `flag is True` hold only on the host, where they spare a healthy step some work.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

Scalar = Any
Flag = Any


class Ops(NamedTuple):
    where: Callable[[Flag, Scalar, Scalar], Scalar]
    not_: Callable[[Flag], Flag]
    maximum: Callable[[Scalar, Scalar], Scalar]
    sqrt: Callable[[Scalar], Scalar]


HOST = Ops(lambda flag, yes, no: yes if flag else no, operator.not_, max, math.sqrt)
