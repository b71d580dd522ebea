"""The public guard for DyNet's trainers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import _dynet

from nanguard.backends.dynet._supervisor import DyNetSupervisor
from nanguard.guard.base import BaseGuard, require_function


class Guard(BaseGuard[DyNetSupervisor]):
    """Protects DyNet trainers, and explains a bad step from its own computation graph."""

    _supervisor_type = DyNetSupervisor

    def protect(self, trainer: Any, model: Any) -> Any:
        """Returns the trainer to use from now on. `model` is the collection that it trains."""
        if not isinstance(trainer, _dynet.Trainer):
            raise TypeError(f"expected a DyNet Trainer, not {type(trainer).__name__}")
        if not isinstance(model, _dynet.ParameterCollection):
            raise TypeError(f"expected a DyNet ParameterCollection, not {type(model).__name__}")
        return self._supervisor.protect(trainer, model)

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, so that its incidents save their batch."""
        require_function(step)
        return self._supervisor.watch(step)

    def observe(self, loss: Any) -> Any:
        """Shows the guard a loss of the coming update, as an expression or a number; returns it.

        The guard sees the loss of the last graph by itself. Where an update sums the gradients of
        several graphs, observe each one's loss before renewing the graph.
        """
        self._supervisor.observe(loss)
        return loss
