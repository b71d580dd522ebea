"""What stands around one update of an optimizer, and how its results are withheld."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.core import Tracer

from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._versions import typeof
from nanguard.core.sites import Site


class Operands(NamedTuple):
    """What a LEAVE marker takes. It returns the first two groups."""

    updates: Sequence[Any]
    new_state: Sequence[Any]
    old_state: Sequence[Any]
    gradients: Sequence[Any]
    unclipped: Sequence[Any]  # empty unless the gradients came from our `clip_by_global_norm`
    params: Sequence[Any]  # one for each update; empty if the optimizer was not given them


@dataclass(frozen=True)
class UpdateTag:
    """The tag of ENTER and LEAVE."""

    optimizer: ProtectedOptimizer
    sizes: tuple[int, ...] = ()  # of the groups of `Operands`; for ENTER, of the gradients alone
    update_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    site: Site | None = None
    hand_written: bool = False  # no optimizer: the updates are the gradients, for the user to apply
    tentative: bool = False  # counts only if the program turns out to apply them

    @property
    def may_replace_nan(self) -> bool:
        """Whether a finite update from NaN gradients shows that the script has removed the NaN.

        `optax.apply_if_finite` does not: it skips the step, which is then worth a report.
        """
        skips = any(name.endswith("notfinite_count") for name in self.state_names)
        shows_update = bool(self.state_names) or not self.hand_written
        return shows_update and not skips and self.optimizer.policy.action != "sanitize"

    def split(self, flat: Sequence[Any]) -> Operands:
        ends = list(itertools.accumulate(self.sizes))
        return Operands(*(flat[end - n : end] for n, end in zip(self.sizes, ends, strict=True)))


def select(apply: Any, updates: Any, new_state: Any, old_state: Any) -> list[Any]:
    """LEAVE's results: the new ones where `apply`, which has one flag for each lane of `vmap`."""
    # Adding -0.0 changes no weight, not even the sign of a zero.
    pairs = [(each, jnp.array(-0.0, each.dtype)) for each in updates]
    pairs += zip(new_state, old_state, strict=True)
    return [choose(apply, new, old) for new, old in pairs]


def choose(flag: Any, new: Any, old: Any) -> Any:
    if not flag.ndim and isinstance(old, Tracer) and typeof(new) == typeof(old):
        return lax.select(flag, new, old)  # which is traced several times as fast
    if jnp.shape(new)[: flag.ndim] != flag.shape:
        flag = flag.all()
    flag = flag.reshape(flag.shape + (1,) * (jnp.ndim(new) - flag.ndim))
    dtype = typeof(new).dtype
    # A needless cast would make a weak type strong, and so have the next call compile again.
    return jnp.where(flag, new, old if typeof(old).dtype == dtype else jnp.astype(old, dtype))
