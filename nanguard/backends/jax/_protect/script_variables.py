"""Reads JAX's scalars among the script's own variables."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._leaves import is_inexact
from nanguard.guard.side_state.variables import VariableReader


class JaxReader(VariableReader):
    opaque = (*VariableReader.opaque, jax.Array, jax.core.Tracer)
    finite_test = "jnp.isfinite(loss)"

    def array(self, value: Any) -> Any:
        """None: carried state is found exactly, as a result that comes back as an argument."""

    def is_finite(self, value: Any) -> bool | None:
        if not issubclass(type(value), jax.Array) or isinstance(value, jax.core.Tracer):
            return super().is_finite(value)
        if value.ndim or not is_inexact(value) or value.is_deleted():
            return None
        with _versions.unrestricted():
            return bool(np.isfinite(np.asarray(value.addressable_data(0))))
