"""A step's argument as JSON with its arrays on the side, and back.

Decoding looks up nothing that the JSON names, but for the adapter of a known framework.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import namedtuple
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from nanguard.core import frameworks, tree

Node = Any  # A plain JSON value, or an object whose "type" says how to rebuild it.

_FRAMEWORKS = ("torch", "jax", "tensorflow", "numpy")
_MOST_DEPTH = 50
_BYTES_PER_NODE = 16


class _TooLargeError(Exception):
    pass


class Encoded:
    """One argument. Its `arrays` are not copied yet; `size` is infinite if it passes `limit`."""

    def __init__(self, value: Any, prefix: str, limit: int) -> None:
        self.arrays: dict[str, Any] = {}
        self.size = 0.0
        self.whole = True
        self._prefix, self._limit = prefix, limit
        try:
            self.node = self._encode(value, 0)
        except _TooLargeError:
            self.node, self.size, self.whole = omitted(value), math.inf, False

    def _spend(self, size: int) -> None:
        self.size += size
        if self.size > self._limit:
            raise _TooLargeError

    def _encode(self, value: Any, depth: int) -> Node:
        self._spend(_BYTES_PER_NODE + (len(value) if isinstance(value, str | bytes) else 0))
        if depth > _MOST_DEPTH:
            raise _TooLargeError
        if _is_storable_array(value):
            return self._encode_array(value)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float | complex):
            kind = float if isinstance(value, float) else complex
            return {"type": kind.__name__, "text": repr(kind(value))}  # type: ignore[arg-type]
        if isinstance(value, bytes):
            return {"type": "bytes", "text": value.decode("latin1")}
        if container := _open_container(value):
            items = [self._encode(item, depth + 1) for item in container[1]]
            return {"type": container[0], "items": items}
        self.whole = False
        return omitted(value)

    def _encode_array(self, array: Any) -> Node:
        dtype = getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")
        widened = dtype.startswith(("bfloat16", "float8"))  # NumPy holds them as float32.
        itemsize = 4 if widened else getattr(array.dtype, "itemsize", None) or array.dtype.size
        self._spend(math.prod(array.shape) * itemsize)
        member = f"{self._prefix}_{len(self.arrays)}"
        self.arrays[member] = array
        framework = frameworks.framework_of(array)
        node = {"type": "array", "member": member, "framework": framework, "dtype": dtype}
        flags = {
            "scalar": isinstance(array, np.generic),
            "requires_grad": getattr(array, "requires_grad", False),
        }
        return node | {flag: True for flag, is_set in flags.items() if is_set}


def omitted(value: Any) -> Node:
    return {"type": "omitted", "was": type(value).__name__}


def _is_storable_array(value: Any) -> bool:
    if not tree.adapter_of(value) or frameworks.framework_of(value) not in _FRAMEWORKS:
        return False
    dtype = value.dtype
    holds_objects = getattr(dtype, "hasobject", False) or getattr(dtype, "name", "") == "string"
    return not holds_objects and all(
        isinstance(size, int) for size in getattr(value, "shape", [None])
    )


def _open_container(value: Any) -> tuple[str, list[Any]] | None:
    """The type under which it is stored, and its items: (key, value) pairs if it has keys."""
    if isinstance(value, Mapping):
        return "dict", list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", list(value)
    if isinstance(value, SimpleNamespace):
        return "namespace", list(vars(value).items())
    if dataclasses.is_dataclass(value) and not callable(value):  # A callable one is a model.
        names = [field.name for field in dataclasses.fields(value)]
        return "namespace", [(name, getattr(value, name, None)) for name in names]
    return None


def _make_namedtuple(pairs: list[tuple[str, Any]]) -> tuple[Any, ...]:
    return _namedtuple_class(tuple(name for name, _ in pairs))(*(value for _, value in pairs))


@functools.cache  # To JAX, two classes with the same fields are different structures.
def _namedtuple_class(fields: tuple[str, ...]) -> Any:
    return namedtuple("Saved", fields, rename=True)


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": lambda text: text.encode("latin1"),
}
_FROM_ITEMS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "namedtuple": _make_namedtuple,
    "namespace": lambda pairs: SimpleNamespace(**dict(pairs)),
}


def decode(node: Node, load: Callable[[str], np.ndarray], missing: list[str]) -> Any:
    """Rebuild a value. What was omitted becomes None, and its type is added to `missing`."""
    if not isinstance(node, dict):
        return node
    kind = node["type"]
    if kind == "array":
        return _decode_array(node, load(node["member"]))
    if kind == "omitted":
        missing.append(str(node["was"]))
        return None
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](node["text"])
    return _FROM_ITEMS[kind]([decode(item, load, missing) for item in node["items"]])


def _decode_array(node: Node, values: np.ndarray) -> Any:
    framework = node["framework"]
    if framework not in _FRAMEWORKS:
        raise ValueError(f"{framework!r} is not a framework that nanguard knows")
    frameworks.require(framework, framework)
    array = frameworks.adapter(framework).from_numpy(values, node["dtype"])
    if node.get("requires_grad") and framework == "torch":
        array.requires_grad_()
    return array[()] if node.get("scalar") else array
