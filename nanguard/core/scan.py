"""Counts NaN and Inf in trees of arrays, of any framework and on any device."""

from __future__ import annotations

import cmath
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from nanguard.core.frameworks import Arrays
from nanguard.core.incident import NonFiniteError, printable
from nanguard.core.stats import ScanResult, Stats
from nanguard.core.tree import adapter_of, flatten, is_opaque
from nanguard.kernels import formats

Tree = TypeVar("Tree")

_MOST_NAMED = 10


def scan(tree: Any) -> ScanResult:
    """Count the NaN and Inf in a tree, and find the absmax and L2 norm of what is finite.

    A tree is an array, a model, or any nesting of dicts, lists, tuples and dataclasses of them.
    Integer arrays and other objects are passed over, but for a Python float that is NaN or Inf.
    A complex element counts as its two parts. An unsupported array type is a TypeError.
    """
    names, arrays = flatten(_collect(tree) if isinstance(tree, Iterator) else tree)
    if not names:
        _refuse_unknown_model(tree)
    elif names != [""] and not {float, complex}.isdisjoint(map(type, arrays)):
        # A learning rate beside the weights must not enter their norm.
        kept = [index for index, array in enumerate(arrays) if not _is_finite_number(array)]
        names, arrays = [names[index] for index in kept], [arrays[index] for index in kept]
    return scan_arrays(names, arrays)


def check(tree: Tree) -> Tree:
    """Return the tree if it is finite; otherwise raise `NonFiniteError`, naming the leaves."""
    if isinstance(tree, Iterator):
        contents = list(tree)  # The scan uses an iterator up, so the caller gets a new one.
        result, tree = scan(iter(contents)), iter(contents)  # type: ignore[assignment]
    else:
        result = scan(tree)
    if not result.finite:
        raise NonFiniteError(_describe(result))
    return tree


def scan_arrays(names: Sequence[str], arrays: Sequence[Any]) -> ScanResult:
    """Scan floating or complex arrays, with one call to each framework's adapter."""
    kinds = list(map(type, arrays))
    by_type = {kind: _require_adapter(arrays[kinds.index(kind)]) for kind in set(kinds)}
    adapters = set(by_type.values())
    if len(adapters) == 1:
        return adapters.pop().scan_tensors(names, arrays)
    rows = [Stats()] * len(arrays)
    for adapter in adapters:
        places = [index for index, kind in enumerate(kinds) if by_type[kind] is adapter]
        part = adapter.scan_tensors([names[at] for at in places], [arrays[at] for at in places])
        for place, (_, stats) in zip(places, part.items(), strict=True):
            rows[place] = stats
    return ScanResult(names, rows)


def measure(array: Any) -> Stats:
    """Scan one floating or complex array."""
    return _require_adapter(array).measure(array)


def to_numpy(array: Any) -> np.ndarray:
    """Any array's values on the host, perhaps as a view. bfloat16 and float8 become float32."""
    values = (
        np.asarray(array) if isinstance(array, int) else _require_adapter(array).to_numpy(array)
    )
    if formats.is_inexact(values.dtype) and not issubclass(values.dtype.type, np.inexact):
        return values.astype(np.complex64 if "complex" in values.dtype.name else np.float32)
    return values


def _require_adapter(array: Any) -> Arrays:
    adapter = adapter_of(array)
    if adapter is None:
        raise TypeError(f"{type(array).__qualname__} is not a supported array type")
    return adapter


def _collect(items: Iterator[Any]) -> Any:
    """The contents of `model.parameters()` and the like; by name if they come with names."""
    found = list(items)
    if all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in found):
        named = dict(found)
        if len(named) == len(found):
            return named
    return found


def _refuse_unknown_model(tree: Any) -> None:
    """A model of the user's own class must not be called finite for want of being opened."""
    attributes = getattr(tree, "__dict__", None)
    if not isinstance(attributes, dict) or isinstance(tree, type) or not is_opaque(tree):
        return
    if not all(map(_is_finite_number, flatten(attributes, strict=False)[1])):
        raise TypeError(
            f"cannot scan a {type(tree).__qualname__}, which is neither a container nor a model "
            "of a supported framework; pass its arrays, as vars(model) for instance"
        )


def _is_finite_number(leaf: Any) -> bool:
    return type(leaf) in (float, complex) and cmath.isfinite(leaf)


def _describe(result: ScanResult) -> str:
    items = result.items()
    bad = [(name, stats) for name, stats in items if not stats.finite]
    parts = [f"{printable(name) or 'the value'} has {_counts(stats)}" for name, stats in bad]
    if len(bad) > _MOST_NAMED:
        parts[_MOST_NAMED:] = [f"and {len(bad) - _MOST_NAMED} more"]
    heading = f"{len(bad)} of {len(items)} leaves are not finite: " if len(bad) > 1 else ""
    return heading + "; ".join(parts)


def _counts(stats: Stats) -> str:
    counts = {"NaN": stats.nan, "+inf": stats.posinf, "-inf": stats.neginf}
    return ", ".join(f"{count} {label}" for label, count in counts.items() if count)
