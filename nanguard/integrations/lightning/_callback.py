"""The callback, and the hooks for what a callback cannot reach: the step, and each save."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable
from types import ModuleType
from typing import Any

import fsspec

from nanguard.backends.torch._guard import Guard
from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.guard.sandbox import replaying
from nanguard.integrations._escort import Escort
from nanguard.integrations._hooks import hook
from nanguard.integrations.lightning import _packages, _step


class GuardCallback(*(each.Callback for each in _packages.imported())):  # type: ignore[misc]
    """Protects a `Trainer`'s optimizers, and explains a bad step by replaying `training_step`.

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
        self._escort = Escort(policy, out, on_incident)
        self._shown: dict[str, float] | None = None  # in `callback_metrics`
        self._sent: dict[str, float] | None = None  # to the loggers

    @property
    def guard(self) -> Guard:
        return self._escort.guard

    @property
    def state_key(self) -> str:
        return "GuardCallback"

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._escort.resume(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _install(_packages.package_of(trainer))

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
        with self.guard._shield("logging the counters"):
            counters, due = self.guard._counters(), trainer._logger_connector.should_update_logs
            if (due or counters != self._shown) and not trainer.barebones:
                pl_module.log_dict(counters, on_step=True, on_epoch=False, batch_size=1)
                self._shown = counters
            if due and not trainer.fit_loop._should_accumulate():
                self._sent = counters

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._send_the_rest(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._shown is not None:
            self._send_the_rest(trainer)

    def _follow(self, trainer: Any, module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._escort.follow(trainer.optimizers, module, scaler)

    def _send_the_rest(self, trainer: Any) -> None:
        """Loggers hear only of every so many steps, and the last steps matter most."""
        with self.guard._shield("logging the counters"):
            counters = self.guard._counters()
            for logger in trainer.loggers if counters != self._sent else ():
                logger.log_metrics(dict(counters), step=trainer.global_step)
                logger.save()
        self._shown = None


def callback_of(trainer: Any) -> GuardCallback | None:
    callbacks = getattr(trainer, "callbacks", ())
    return next((each for each in callbacks if isinstance(each, GuardCallback)), None)


@functools.cache
def _install(package: ModuleType) -> None:
    """On the classes, so that trainers stay picklable. Without the callback they do nothing."""
    hook(package.strategies.Strategy, "training_step", _on_training_step)
    hook(package.Trainer, "save_checkpoint", _on_save_checkpoint)
    # Private, but these also delete the older checkpoints.
    for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
        hook(package.callbacks.ModelCheckpoint, name, _on_rotation)


def _on_training_step(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    callback = callback_of(strategy.lightning_module._trainer)
    if callback is None or replaying():
        return original(strategy, *args, **kwargs)
    step = functools.partial(original, strategy)
    return _step.run(callback.guard, strategy.lightning_module, step, args, kwargs)


def _on_rotation(original: Any, saver: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    callback = callback_of(trainer)
    wanted = saver.save_last if "last" in original.__name__ else saver.save_top_k
    outcome = f"no checkpoint is saved at step {trainer.global_step}; the earlier ones are kept"
    if callback is None or not wanted or callback._escort.may_save(outcome):
        original(saver, trainer, *args, **kwargs)


def _on_save_checkpoint(
    original: Any, trainer: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    callback = callback_of(trainer)
    if callback is not None and trainer.model is not None and _exists(trainer, filepath):
        folder, name = posixpath.split(os.fspath(filepath).replace(os.sep, "/"))
        aside = posixpath.join(folder, f"poisoned-{name}")
        if not callback._escort.may_save(f"{filepath} is kept as it was; this goes to {aside}"):
            filepath = aside
    return original(trainer, filepath, *args, **kwargs)


def _exists(trainer: Any, filepath: Any) -> bool:
    """The same answer on all ranks, of which the first does the writing."""
    filesystem, path = fsspec.core.url_to_fs(os.fspath(filepath))
    return bool(trainer.strategy.broadcast(filesystem.exists(path)))
