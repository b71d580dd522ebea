"""The public guard for steps that change their parameters in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard.backends.numpy._supervisor import NumpySupervisor
from nanguard.guard.base import BaseGuard, require_function


class Guard(BaseGuard[NumpySupervisor]):
    """Guards hand-written training steps on NumPy, PyOpenCL or CuPy arrays."""

    _supervisor_type = NumpySupervisor

    def protect(self, step: Callable[..., Any], params: Any) -> Callable[..., Any]:
        """Wraps `step`, which changes `params` in place and may return the loss.

        Only what is in `params` is undone, so put momenta and counters there too.
        """
        require_function(step)
        return self._supervisor.protect(step, params)

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that calls a protected step, to check its loss and replay all of it."""
        require_function(step)
        return self._supervisor.watch(step)

    def observe(self, loss: Any) -> Any:
        self._supervisor.observe(loss)
        return loss
