"""All that the Keras integration uses of this adapter, beyond its public names."""

from __future__ import annotations

from typing import Any

from nanguard.backends.tensorflow._auto import install_for_keras
from nanguard.backends.tensorflow._guard import Guard
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._step.passes import in_reach
from nanguard.backends.tensorflow._supervisor import unwrapped
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.guard.base import guard_around

__all__ = ["guard_of", "install_for_keras", "take_applied"]


def guard_of(optimizer: Any) -> Guard | None:
    """A guard with the supervisor that protects this optimizer, if one does."""
    protection = dispatch.protection_of(unwrapped(optimizer))
    return None if protection is None else guard_around(Guard, protection.supervisor)


def take_applied() -> Any:
    """After a step's updates: whether the policy let them all run. In a graph, a tensor."""
    found = current_pass()
    applied, found.applied = found.applied, True
    return applied if in_reach(applied) else True
