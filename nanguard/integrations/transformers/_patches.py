"""All that nanguard patches in transformers.

The patches leave a trainer alone that has no `GuardCallback`, except for the one that adds it.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from nanguard.backends.torch import _trainers
from nanguard.guard.supervisor import show_uncaught
from nanguard.integrations.transformers import _probes
from nanguard.integrations.transformers._callback import (
    CALLBACK,
    STATE_KEY,
    GuardCallback,
    callback_of,
)
from nanguard.patching.patches import Moment, Patch, shadowed, table

INSTALL = Moment("`nanguard.install` or `nanguard run` starts")

_WEIGHT_FILES = ("*.safetensors", "*model*.bin")


def _add_callback(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if callback_of(trainer) is None:
        callback = GuardCallback()
        callback._trainer_guard.make_automatic(functools.partial(trainer.pop_callback, callback))
        trainer.add_callback(callback)
    return original(trainer, *args, **kwargs)


def _on_train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    callback = callback_of(trainer)
    if callback is None:
        return original(trainer, *args, **kwargs)
    # On the instance, since subclasses override this method.
    step = functools.partial(_training_step, trainer.training_step)
    with shadowed(trainer, "training_step", step):
        try:
            return original(trainer, *args, **kwargs)
        except Exception as error:
            show_uncaught(error)
            raise


def _training_step(step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    _trainers.note_batch((inputs,), {})
    return step(model, inputs, *args, **kwargs)


def _on_prediction_step(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    if (callback := callback_of(trainer)) is not None:
        _trainers.note_metric(callback.guard, "eval_loss", result[0])
    return result


def _on_log(original: Any, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    callback = callback_of(trainer)
    if callback is not None and not {"loss", "train_loss"}.isdisjoint(logs):
        # A copy: the last one is also the metrics that `train` returns.
        logs = {**logs, **callback._trainer_guard.supervisor.counters()}
    if callback is not None and any(name.startswith("eval_") for name in logs):
        for name, value in logs.items():
            _trainers.note_metric(callback.guard, name, value)
    return original(trainer, logs, *args, **kwargs)


def _on_save_checkpoint(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    callback = callback_of(trainer)
    if callback is not None:
        if not callback._may_save(trainer.state):
            return
        trainer.state.stateful_callbacks[STATE_KEY] = callback.guard.state_dict()
    original(trainer, *args, **kwargs)


def _on_save_model(
    original: Any, trainer: Any, output_dir: Any = None, _internal_call: bool = False, **kwargs: Any
) -> Any:
    callback, folder = callback_of(trainer), Path(output_dir or trainer.args.output_dir)
    if callback is not None and not _internal_call and _holds_a_model(folder):
        aside = folder / "poisoned"
        outcome = f"the model in {folder} is kept as it was; this one goes to {aside}"
        # Scripts often save from the first rank alone, so the ranks must not confer.
        if not callback._trainer_guard.may_save(outcome, confer=False):
            output_dir = str(aside)
    return original(trainer, output_dir, _internal_call, **kwargs)


def _holds_a_model(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


PATCHES = table(
    Patch(
        "transformers.trainer:Trainer.train",
        _on_train,
        CALLBACK,
        "A callback is never shown its trainer, whose step has the batch to save.",
        _probes.train,
    ),
    Patch(
        "transformers.trainer:Trainer.prediction_step",
        _on_prediction_step,
        CALLBACK,
        "A callback sees the validation loss only as a mean, too late to explain it.",
        _probes.evaluate,
    ),
    Patch(
        "transformers.trainer:Trainer.log",
        _on_log,
        CALLBACK,
        "A callback hears of a log too late to add the counters to the history.",
        _probes.train,
    ),
    Patch(
        "transformers.trainer:Trainer.save_model",
        _on_save_model,
        CALLBACK,
        "A callback cannot keep a poisoned model from replacing a good one.",
        _probes.train,
    ),
    Patch(
        "transformers.trainer:Trainer._save_checkpoint",
        _on_save_checkpoint,
        CALLBACK,
        "All checkpoints pass here, and here the older ones are deleted.",
        _probes.train,
    ),
    Patch(
        "transformers.trainer:Trainer.train",
        _add_callback,
        INSTALL,
        "It adds the callback to a trainer that has none.",
        _probes.train,
    ),
)
