"""The callback. What a callback cannot reach, the step and each save, is in `_patches.py`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from nanguard.backends.torch import Guard, _trainers
from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.guard.supervisor import show_uncaught
from nanguard.integrations._trainer_guard import TrainerGuard, restore_callback
from nanguard.integrations.lightning import _packages
from nanguard.integrations.lightning._moments import CALLBACK


class GuardCallback(*(each.Callback for each in _packages.imported())):  # type: ignore[misc]
    """Protects a `Trainer`'s optimizers, and explains a bad step or a bad validation loss.

    It logs the guard's counters, keeps the guard's state in checkpoints, and does not let a
    poisoned checkpoint replace a good one. The arguments are those of `Guard`.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__()
        self._trainer_guard = TrainerGuard(policy, out, on_incident)
        self._shown: dict[str, float] | None = None  # in `callback_metrics`
        self._sent: dict[str, float] | None = None  # to the loggers

    _computed_later: frozenset[str] = frozenset()  # the names of logged `Metric` objects
    __setstate__ = restore_callback

    @property
    def guard(self) -> Guard:
        return self._trainer_guard.guard

    @property
    def state_key(self) -> str:
        return "GuardCallback"

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trainer_guard.resume(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        CALLBACK[_packages.name_of(trainer)].apply(self._trainer_guard)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._shown = self._sent = None
        self._follow(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._follow(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        with self._trainer_guard.supervisor.warn_on_error("logging the counters"):
            counters, due = (
                self._trainer_guard.supervisor.counters(),
                trainer._logger_connector.should_update_logs,
            )
            if (due or counters != self._shown) and not trainer.barebones:
                pl_module.log_dict(counters, on_step=True, on_epoch=False, batch_size=1)
                self._shown = counters
            if due and not trainer.fit_loop._should_accumulate():
                self._sent = counters

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._send_the_rest(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        show_uncaught(exception)  # now, since the trainer goes on to move the model off its device
        if self._shown is not None:
            self._send_the_rest(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for name in sorted(self._computed_later):
            _trainers.note_metric(self.guard, name, trainer.callback_metrics.get(name))

    on_test_end = on_validation_end

    def _note_metric(self, name: str, value: Any) -> None:
        if hasattr(value, "compute"):
            self._computed_later |= {name}
        _trainers.note_metric(self.guard, name, value)

    def _follow(self, trainer: Any, module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._trainer_guard.follow(trainer.optimizers, module, scaler)

    def _send_the_rest(self, trainer: Any) -> None:
        """Loggers hear only of every so many steps, and the last steps matter most."""
        with self._trainer_guard.supervisor.warn_on_error("logging the counters"):
            counters = self._trainer_guard.supervisor.counters()
            for logger in trainer.loggers if counters != self._sent else ():
                logger.log_metrics(dict(counters), step=trainer.global_step)
                logger.save()
        self._shown = None


def callback_of(trainer: Any) -> GuardCallback | None:
    callbacks = getattr(trainer, "callbacks", ())
    return next((each for each in callbacks if isinstance(each, GuardCallback)), None)
