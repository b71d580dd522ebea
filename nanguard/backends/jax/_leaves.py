"""Names the leaves of a pytree, and tells their kinds apart."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Shapes = tuple[tuple[int, ...], ...]


def named_leaves(
    tree: Any, keep: Callable[[Any], bool] | None = None
) -> tuple[list[str], list[Any]]:
    """The dotted paths and the leaves that `keep` accepts: by default, the inexact arrays."""
    found = [each for each in jax.tree.leaves_with_path(tree) if (keep or is_inexact)(each[1])]
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in found]
    return [re.sub(r"\.(raw_)?value$", "", path) for path in paths], [leaf for _, leaf in found]


def is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def is_deleted(value: Any) -> bool:
    """Whether the value is an array that has been donated to a compiled call."""
    return isinstance(value, jax.Array) and value.is_deleted()
