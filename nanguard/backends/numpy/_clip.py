"""Clipping by a global norm that cannot overflow."""

from __future__ import annotations

import copy
import dataclasses
import math
from types import SimpleNamespace
from typing import Any, TypeVar

from nanguard.core.rules import clip_factor
from nanguard.core.scan import scan_arrays
from nanguard.core.tree import flatten

Tree = TypeVar("Tree")


def clip_by_global_norm(grads: Tree, max_norm: float) -> tuple[Tree, float]:
    """A clipped copy of a tree of gradients, and their norm before.

    The norm covers the finite elements, so a NaN stays where it is and does not spread.
    """
    names, arrays = flatten(grads)
    scanned = scan_arrays(names, arrays)
    factor = clip_factor(scanned, max_norm)
    clipped = {id(array): _scaled(array, factor) for array in arrays}
    return _rebuilt(grads, clipped), scanned.norm


def _rebuilt(node: Any, leaves: dict[int, Any]) -> Any:
    """`deepcopy` takes arrays from its memo, but since Python 3.14 it does not look for floats."""
    if id(node) in leaves:
        return leaves[id(node)]
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))([_rebuilt(each, leaves) for each in node])
    if isinstance(node, dict | list):
        result = copy.copy(node)
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            result[key] = _rebuilt(child, leaves)
    elif dataclasses.is_dataclass(type(node)):
        result = copy.copy(node)
        for each in dataclasses.fields(node):
            object.__setattr__(result, each.name, _rebuilt(getattr(node, each.name), leaves))
    elif isinstance(node, SimpleNamespace):
        return SimpleNamespace(**_rebuilt(vars(node), leaves))
    else:
        return copy.deepcopy(node, leaves)
    return result


def _scaled(array: Any, factor: float) -> Any:
    if factor >= 1e-4:
        return array * factor
    root = math.sqrt(factor)  # the factor itself may be too small for the dtype
    return array * root * root
