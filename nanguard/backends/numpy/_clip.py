"""Clipping by a global norm that cannot overflow."""

from __future__ import annotations

import copy
import math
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
    # `deepcopy` rebuilds any container, and takes the leaves from its memo.
    clipped = {id(array): _scaled(array, factor) for array in arrays}
    return copy.deepcopy(grads, clipped), scanned.norm


def _scaled(array: Any, factor: float) -> Any:
    if factor >= 1e-4:
        return array * factor
    root = math.sqrt(factor)  # the factor itself may be too small for the dtype
    return array * root * root
