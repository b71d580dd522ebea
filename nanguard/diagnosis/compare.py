"""Runs a computation against a reference, to find where and how reliably the two part."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nanguard.core import tree
from nanguard.core.incident import labelled, printable
from nanguard.core.scan import to_numpy

# The first name that a dtype's own contains gives its tolerance: room for the rounding of an
# ordinary computation, which is many times that of one operation.
_TOLERANCES = {
    "float8": 0.25,
    "bfloat16": 5e-2,
    "float16": 1e-2,
    "complex32": 1e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
}
_FLOAT64_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It is true if the two agreed on every run."""

    repeats: int
    output: str | None = None  # the first that differs
    detail: str | None = None  # how it differs
    times: int = 0  # on how many of the runs it does
    outputs: list[str] = field(default_factory=list)  # all that differ

    @property
    def agrees(self) -> bool:
        return self.output is None

    @property
    def every_time(self) -> bool:
        """Whether `output` differed on every run."""
        return self.times == self.repeats

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        if self.output is None:
            return f"agrees with the reference on {self.repeats} of {self.repeats} runs"
        subject = f"output {printable(self.output)}" if self.output else "the result"
        runs = f"{self.times} of {self.repeats} runs"
        if not self.every_time:
            runs += ", so it is intermittent: look for a race, uninitialised memory or randomness"
        elif self.repeats > 1:
            runs += ", every time"
        lines = [f"{subject} differs from the reference", labelled("found", self.detail or "")]
        lines.append(labelled("on", runs))
        if others := self.outputs[1:]:
            more = f" and {len(others) - 5} more" if len(others) > 5 else ""
            lines.append(labelled("also", ", ".join(others[:5]) + more))
        return "\n".join(lines)


class _Output(NamedTuple):
    values: np.ndarray
    tolerance: float


def compare(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    repeats: int = 5,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Run `reference(*args)` once and `fn(*args)` `repeats` times, and compare their outputs.

    Outputs are trees of any framework's arrays, matched by name. Each run gets its own copies of
    the arrays in `args`; if a function returns nothing, what it leaves in those is compared.
    Elements agree if `abs(value - expected) <= atol + rtol * abs(expected)`, or both are NaN. By
    default `rtol` suits the less precise side, and `atol` is `rtol` times the median magnitude.
    """
    if isinstance(repeats, bool) or not isinstance(repeats, int) or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {tolerance!r}")

    expected = _run(reference, args, "reference")
    order = dict.fromkeys(expected)
    differences: dict[str, list[str]] = {}
    for _ in range(repeats):
        found = _run(fn, args, "fn")
        order.update(dict.fromkeys(found))
        for name in {**expected, **found}:
            if detail := _difference(found.get(name), expected.get(name), rtol, atol):
                differences.setdefault(name, []).append(detail)
    if not differences:
        return Comparison(repeats)
    outputs = [name for name in order if name in differences]
    details = differences[outputs[0]]
    return Comparison(repeats, outputs[0], details[0], len(details), outputs)


def _run(function: Callable[..., Any], args: tuple[Any, ...], role: str) -> dict[str, _Output]:
    copies = _copy(args)
    result = function(*copies)
    named = tree.values({"args": copies} if result is None else result)
    if not named:
        raise ValueError(f"{role} gave no array or number to compare")
    outputs: dict[str, _Output] = {}
    for name, array in named:
        while name in outputs:  # Keys such as 1 and "1" give two outputs one name.
            name += "'"
        values = np.array(to_numpy(array))  # a copy: the next run may reuse the memory
        outputs[name] = _Output(values, _tolerance(getattr(array, "dtype", ""), values))
    return outputs


def _copy(node: Any) -> Any:
    if adapter := tree.adapter_of(node):
        return adapter.duplicate(node)
    if type(node) is dict:
        return {key: _copy(value) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(_copy, node))
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(map(_copy, node))
    return node


def _tolerance(dtype: Any, values: np.ndarray) -> float:
    if values.dtype.kind not in "fc":
        return 0.0
    for name, tolerance in _TOLERANCES.items():
        if name in str(dtype):
            return tolerance
    # A float32 result often arrives as float64, by `item()` for instance.
    with np.errstate(all="ignore"):
        is_widened = np.array_equal(values, values.real.astype(np.float32), equal_nan=True)
    return _TOLERANCES["float32"] if is_widened else _FLOAT64_TOLERANCE


def _difference(
    found: _Output | None, expected: _Output | None, rtol: float | None, atol: float | None
) -> str | None:
    if found is None or expected is None:
        return f"only {'fn' if expected is None else 'the reference'} returns it"
    values, wanted = found.values, expected.values
    if values.shape != wanted.shape:
        return f"its shape is {values.shape}, and the reference's is {wanted.shape}"
    if rtol is None:
        rtol = max(found.tolerance, expected.tolerance)
    wrong = _mismatches(values, wanted, rtol, atol)
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    detail = f"{values[index]!s} where the reference has {wanted[index]!s}"
    if not index:
        return detail
    return f"{np.count_nonzero(wrong)} of {wrong.size} elements; first, at {list(index)}, {detail}"


def _mismatches(
    values: np.ndarray, wanted: np.ndarray, rtol: float, atol: float | None
) -> np.ndarray:
    if not (rtol or atol) and not {values.dtype.kind, wanted.dtype.kind} & set("fc"):
        return np.asarray(values != wanted)  # exactly: float64 would round large integers
    wide = np.result_type(values, wanted, np.float64)
    values, wanted = values.astype(wide), wanted.astype(wide)
    with np.errstate(all="ignore"):
        if atol is None:
            # An element that is small by cancellation has the rounding error of its neighbours.
            sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
            atol = rtol * float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0
        return ~np.isclose(values, wanted, rtol=rtol, atol=atol, equal_nan=True)
