"""The callback, and the hooks for what a callback cannot reach: the step, the log, each save."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from nanguard.backends.torch._guard import Guard
from nanguard.backends.torch._internals import unrecorded
from nanguard.backends.torch._scene import keep_attributes
from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.integrations._escort import Escort
from nanguard.integrations._hooks import hook, overridden
from nanguard.integrations._rerun import Rerun, ignore, on_this_rank

# Not as an `ExportableState`: the Trainer restores one only on request, and by making a new
# callback, without its `on_incident`.
_KEY = "nanguard"
_WEIGHT_FILES = ("*.safetensors", "*model*.bin")


class GuardCallback(TrainerCallback):
    """Protects a `Trainer`'s optimizer, and explains a bad step by replaying `training_step`.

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
        self._escort = Escort(policy, out, on_incident)
        install()

    @property
    def guard(self) -> Guard:
        return self._escort.guard

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = state.stateful_callbacks.pop(_KEY, None)
        if saved is not None:
            self._escort.resume(saved)
        self.on_step_begin(args, state, control, **kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._escort.follow([optimizer], kwargs["model"], getattr(optimizer, "scaler", None))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Withdrawn here, other callbacks are not told of a checkpoint that does not exist.
        control.should_save = control.should_save and self._may_save(state)

    on_epoch_end = on_step_end

    def _may_save(self, state: Any) -> bool:
        return self._escort.may_save(
            f"no checkpoint is saved at step {state.global_step}; the earlier ones are kept"
        )


def callback_of(trainer: Any) -> GuardCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((each for each in callbacks if isinstance(each, GuardCallback)), None)


@functools.cache
def install() -> None:
    """Callbacks are never shown their trainer. Without the callback these hooks do nothing."""
    hook(Trainer, "train", _on_train)
    hook(Trainer, "log", _on_log)
    hook(Trainer, "save_model", _on_save_model)
    # Private, but the one place that all checkpoints pass, and that deletes the older ones.
    hook(Trainer, "_save_checkpoint", _on_save_checkpoint)


def _on_train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    callback = callback_of(trainer)
    if callback is None:
        return original(trainer, *args, **kwargs)
    # On the instance, since subclasses override this method.
    step = functools.partial(_training_step, callback, trainer, trainer.training_step)
    with overridden(trainer, "training_step", step):
        return original(trainer, *args, **kwargs)


def _training_step(
    callback: GuardCallback,
    trainer: Any,
    step: Any,
    model: Any,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def again(batch: Any) -> None:
        with contextlib.ExitStack() as undo:
            with unrecorded():
                keep_attributes(trainer, undo)
            with overridden(trainer, "log", ignore), on_this_rank(model):
                step(model, batch, *args, **kwargs)

    callback.guard._offer(Rerun(again, trainer.compute_loss), (inputs,), {})
    return step(model, inputs, *args, **kwargs)


def _on_log(original: Any, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    callback = callback_of(trainer)
    if callback is not None and not {"loss", "train_loss"}.isdisjoint(logs):
        # A copy: the last one is also the metrics that `train` returns.
        logs = {**logs, **callback.guard._counters()}
    return original(trainer, logs, *args, **kwargs)


def _on_save_checkpoint(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    callback = callback_of(trainer)
    if callback is not None:
        if not callback._may_save(trainer.state):
            return
        trainer.state.stateful_callbacks[_KEY] = callback.guard.state_dict()
    original(trainer, *args, **kwargs)


def _on_save_model(
    original: Any, trainer: Any, output_dir: Any = None, _internal_call: bool = False, **kwargs: Any
) -> Any:
    callback, folder = callback_of(trainer), Path(output_dir or trainer.args.output_dir)
    if callback is not None and not _internal_call and _holds_a_model(folder):
        aside = folder / "poisoned"
        outcome = f"the model in {folder} is kept as it was; this one goes to {aside}"
        # Scripts often save from the first rank alone, so the ranks must not confer.
        if not callback._escort.may_save(outcome, confer=False):
            output_dir = str(aside)
    return original(trainer, output_dir, _internal_call, **kwargs)


def _holds_a_model(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
