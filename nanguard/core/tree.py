"""Walks any nesting of containers and models, and names the arrays in it by their dotted paths."""

from __future__ import annotations

import array as stdlib_array
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nanguard.core import frameworks
from nanguard.core.frameworks import Arrays

MAX_DEPTH = 500

_NEVER_ARRAYS = (str, bytes, bytearray, int, range, type, type(None), ModuleType)
_ARRAY_PROTOCOLS = (
    "__array__",
    "__array_interface__",
    "__array_namespace__",
    "__cuda_array_interface__",
    "__dlpack__",
)

# The adapter for each array type met so far. Python's numbers go with NumPy's.
_adapters: dict[type, Arrays] = {}

Children = Iterable[tuple[Any, Any]]


def leaves(tree: Any, *, strict: bool = True) -> list[tuple[str, Any]]:
    """The floating and complex arrays, and Python floats, with their names. The root's is "".

    An array of an unknown library is a TypeError, unless `strict` is off.
    """
    return list(zip(*flatten(tree, strict=strict), strict=True))


def arrays(tree: Any, *, strict: bool = True) -> list[tuple[str, Any]]:
    """Like `leaves`, with the arrays of all other dtypes as well."""
    return list(zip(*flatten(tree, inexact_only=False, strict=strict), strict=True))


def adapter_of(node: Any) -> Arrays | None:
    """The adapter that reads this object, if it is an array."""
    kind = type(node)
    if kind not in _adapters:
        framework = "numpy" if isinstance(node, float | complex) else frameworks.framework_of(node)
        if framework is None or not frameworks.adapter(framework).is_array(node):
            return None
        _adapters[kind] = frameworks.adapter(framework)
    return _adapters[kind]


def is_opaque(node: Any) -> bool:
    """Whether a walk passes over the object: it is neither an array, a container nor a model."""
    return adapter_of(node) is None and _children(node) is None


def flatten(
    tree: Any, *, inexact_only: bool = True, strict: bool = True
) -> tuple[list[str], list[Any]]:
    """The names and the arrays, as two lists."""
    names: list[str] = []
    found: list[Any] = []
    # Each open container with the prefix of its children's names and those still to be seen.
    stack: list[tuple[Any, str, Iterator[tuple[Any, Any]]]] = [(None, "", iter([("", tree)]))]
    while stack:
        _, prefix, remaining = stack[-1]
        for key, node in remaining:
            name = f"{prefix}{key}"
            try:
                adapter = _adapters.get(type(node))
                if adapter is None and (children := _children(node)) is not None:
                    _check_descent(node, name, [entry[0] for entry in stack])
                    stack.append((node, f"{name}." if key != "" else prefix, iter(children)))
                    break
                adapter = adapter or _leaf_adapter(node)
                if adapter and (not inexact_only or adapter.is_inexact(node)):
                    names.append(name if key != "" else prefix[:-1])
                    found.append(node)
            except TypeError as error:
                if strict:
                    raise TypeError(f"cannot scan {_describe(name)}: {error}") from error
        else:
            stack.pop()
    return names, found


def _describe(name: str) -> str:
    name = name.rstrip(".")
    return repr(name if len(name) <= 80 else f"{name[:77]}...") if name else "the tree's root"


def _check_descent(node: Any, name: str, ancestors: list[Any]) -> None:
    if any(node is ancestor for ancestor in ancestors):
        raise ValueError(f"the tree is cyclic: {_describe(name)} contains itself")
    if len(ancestors) > MAX_DEPTH:
        raise ValueError(f"the tree is nested more than {MAX_DEPTH} deep, at {_describe(name)}")


def _children(node: Any) -> Children | None:
    """A container's keys and contents. The key "" passes the container's name to its content."""
    kind = type(node)
    if kind is dict:
        return node.items()
    if kind is list or kind is tuple:
        return enumerate(node)
    if isinstance(node, _NEVER_ARRAYS) or adapter_of(node):
        return None
    if "keras" in frameworks.packages_of(kind) and (found := _keras_children(node)) is not None:
        return found
    framework = frameworks.framework_of(node)
    if framework and (found := frameworks.adapter(framework).children(node)) is not None:
        return found
    return _python_children(node)


def _python_children(node: Any) -> Children | None:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    if dataclasses.is_dataclass(node):
        return [(each.name, getattr(node, each.name, None)) for each in dataclasses.fields(node)]
    if isinstance(node, SimpleNamespace):
        return vars(node).items()
    if isinstance(node, stdlib_array.array | memoryview):
        return [("", np.asarray(node))]
    if isinstance(node, Sequence | Set | ValuesView):
        return enumerate(node)
    return None


def _keras_children(node: Any) -> Children | None:
    """Keras 3 runs on three frameworks, so no one adapter can open its models."""
    if hasattr(node, "path") and hasattr(node, "value"):
        return [("", node.value)]
    variables = getattr(node, "variables", None)
    if isinstance(variables, list):
        return [(getattr(each, "path", each.name).replace("/", "."), each) for each in variables]
    return None


def _leaf_adapter(node: Any) -> Arrays | None:
    if isinstance(node, _NEVER_ARRAYS):
        return None
    adapter = adapter_of(node)
    if adapter is None and _looks_like_array(node):
        kind = type(node)
        raise TypeError(
            f"{kind.__module__}.{kind.__qualname__} is not a supported array type; "
            "convert it first, with numpy.asarray for instance"
        )
    return adapter


def _looks_like_array(node: Any) -> bool:
    def has(name: str) -> bool:
        # Not `hasattr(node, name)`: a config object may answer to every name, or raise on any.
        return hasattr(type(node), name) or name in getattr(node, "__dict__", ())

    return (has("shape") and has("dtype")) or any(map(has, _ARRAY_PROTOCOLS))
