"""Walks any nesting of containers and models, and names the arrays in it by their dotted paths."""

from __future__ import annotations

import array as stdlib_array
import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from itertools import compress
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from nanguard.core import frameworks
from nanguard.core.frameworks import SAME_NAME, Arrays

MAX_DEPTH = 500

_NEVER_ARRAYS = (str, bytes, bytearray, int, range, type, type(None), ModuleType)
_PLAIN = frozenset({dict, list, tuple, str, int, bool, type(None)})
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


def values(tree: Any) -> list[tuple[str, Any]]:
    """Like `arrays`, with Python's integers and booleans as well."""
    return list(zip(*_walk(tree, strict=True, also=(int,)), strict=True))


def adapter_of(node: Any) -> Arrays | None:
    """The adapter that reads this object, if it is an array."""
    kind = type(node)
    if kind not in _adapters and kind not in _PLAIN:
        # Other frameworks subclass these too, as JAX does for its literals.
        is_numpys = isinstance(node, np.ndarray | float | complex)
        framework = "numpy" if is_numpys else frameworks.framework_of(node)
        if framework and frameworks.adapter(framework).is_array(node):
            _adapters[kind] = frameworks.adapter(framework)
    return _adapters.get(kind)


def is_opaque(node: Any) -> bool:
    """Whether a walk passes over the object: it is neither an array, a container nor a model."""
    return adapter_of(node) is None and _children(node) is None


def flatten(
    tree: Any, *, inexact_only: bool = True, strict: bool = True
) -> tuple[list[str], list[Any]]:
    """The names and the arrays, as two lists."""
    names, found = _walk(tree, strict)
    if not inexact_only or _all_inexact(found):
        return names, found
    kept = [_is_inexact(name, array, strict) for name, array in zip(names, found, strict=True)]
    return list(compress(names, kept)), list(compress(found, kept))


def _walk(tree: Any, strict: bool, also: tuple[type, ...] = ()) -> tuple[list[str], list[Any]]:
    """Not recursive, so that the limit on depth does not depend on the caller's own."""
    names: list[str] = []
    found: list[Any] = []
    # Each open container, the prefix of its children's names, and those still to be seen.
    stack: list[tuple[Any, str, Children]] = [(None, "", iter([(SAME_NAME, tree)]))]
    while stack:
        _, prefix, remaining = stack[-1]
        for key, node in remaining:
            name = prefix[:-1] if key is SAME_NAME else f"{prefix}{key}"
            if type(node) in _adapters or adapter_of(node) or isinstance(node, also):
                names.append(name)
                found.append(node)
            elif (children := _open(name, node, strict)) is not None:
                _check_descent(name, node, [entry[0] for entry in stack])
                stack.append((node, prefix if key is SAME_NAME else f"{name}.", iter(children)))
                break
        else:
            stack.pop()
    return names, found


def _all_inexact(found: list[Any]) -> bool:
    """Asks about one array of each dtype: asking about all takes as long as a small scan."""
    try:
        samples = dict(zip(map(attrgetter("dtype"), found), found, strict=True)).values()
        return all(_adapters[type(sample)].is_inexact(sample) for sample in samples)
    except (AttributeError, TypeError):
        return False


def _is_inexact(name: str, array: Any, strict: bool) -> bool:
    try:
        return _adapters[type(array)].is_inexact(array)
    except TypeError as error:
        if strict:
            raise TypeError(f"cannot scan {_describe(name)}: {error}") from error
        return False


def _open(name: str, node: Any, strict: bool) -> Children | None:
    try:
        children = _children(node)
        if children is None and not isinstance(node, _NEVER_ARRAYS) and _looks_like_array(node):
            raise TypeError(
                f"{type(node).__module__}.{type(node).__qualname__} is not a supported array "
                "type; convert it first, with numpy.asarray for instance"
            )
    except TypeError as error:
        if strict:
            raise TypeError(f"cannot scan {_describe(name)}: {error}") from error
        return None
    return children


def _describe(name: str) -> str:
    return repr(name if len(name) <= 80 else f"{name[:77]}...") if name else "the value"


def _check_descent(name: str, node: Any, ancestors: list[Any]) -> None:
    if any(node is ancestor for ancestor in ancestors):
        raise ValueError(f"the tree is cyclic: {_describe(name)} contains itself")
    if len(ancestors) > MAX_DEPTH:
        raise ValueError(f"the tree is nested more than {MAX_DEPTH} deep, at {_describe(name)}")


def _children(node: Any) -> Children | None:
    """A container's keys and contents; None for any other object."""
    kind = type(node)
    if kind is dict:
        return node.items()
    if kind is list or kind is tuple:
        return enumerate(node)
    if isinstance(node, _NEVER_ARRAYS):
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
        return [(SAME_NAME, np.asarray(node))]
    if isinstance(node, Sequence | Set | ValuesView):
        return enumerate(node)
    return None


def _keras_children(node: Any) -> Children | None:
    """Keras 3 runs on three frameworks, so no one adapter can open its models."""
    if hasattr(node, "path") and hasattr(node, "value"):
        return [(SAME_NAME, node.value)]
    variables = getattr(node, "variables", None)
    if isinstance(variables, list):
        return [(getattr(each, "path", each.name).replace("/", "."), each) for each in variables]
    return None


def _looks_like_array(node: Any) -> bool:
    def has(name: str) -> bool:
        # Not `hasattr(node, name)`: a config object may answer to every name, or raise on any.
        return hasattr(type(node), name) or name in getattr(node, "__dict__", ())

    return (has("shape") and has("dtype")) or any(map(has, _ARRAY_PROTOCOLS))
