"""The callback. The step, the log and each save are out of its reach: see `_patches.py`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import TrainerCallback

from nanguard.backends.torch import Guard
from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.integrations._trainer_guard import TrainerGuard, restore_callback
from nanguard.patching.patches import Moment

# Not as an `ExportableState`: the Trainer restores one only on request, and by making a new
# callback, without its `on_incident`.
STATE_KEY = "nanguard"

CALLBACK = Moment("a `GuardCallback` is made")


class GuardCallback(TrainerCallback):
    """Protects a `Trainer`'s optimizer, and explains a bad step or a bad validation loss.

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
        self._trainer_guard = TrainerGuard(policy, out, on_incident)
        CALLBACK.apply(self._trainer_guard)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_callback(self, state)
        CALLBACK.apply(self._trainer_guard)

    @property
    def guard(self) -> Guard:
        return self._trainer_guard.guard

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = state.stateful_callbacks.pop(STATE_KEY, None)
        if saved is not None:
            self._trainer_guard.resume(saved)
        self.on_step_begin(args, state, control, **kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._trainer_guard.follow([optimizer], kwargs["model"], getattr(optimizer, "scaler", None))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Withdrawn here, other callbacks are not told of a checkpoint that does not exist.
        control.should_save = control.should_save and self._may_save(state)

    on_epoch_end = on_step_end

    def _may_save(self, state: Any) -> bool:
        return self._trainer_guard.may_save(
            f"no checkpoint is saved at step {state.global_step}; the earlier ones are kept"
        )


def callback_of(trainer: Any) -> GuardCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((each for each in callbacks if isinstance(each, GuardCallback)), None)
