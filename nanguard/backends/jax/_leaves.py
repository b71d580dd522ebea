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
    every = jax.tree_util.tree_leaves_with_path(tree)
    found = [each for each in every if (keep or is_inexact)(each[1])]
    paths = [".".join(map(key_name, path)) for path, _ in found]
    return [re.sub(r"\.(raw_)?value$", "", path) for path in paths], [leaf for _, leaf in found]


def key_name(key: Any) -> str:
    names = (getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
    return str(next(names, key))


def is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def is_deleted(value: Any) -> bool:
    """Whether the value is an array that has been donated to a compiled call."""
    return isinstance(value, jax.Array) and value.is_deleted()
