"""All that nanguard patches in Lightning.

The patches are on classes, so that trainers stay picklable. They leave a trainer alone that has no
`GuardCallback`, except for the one that adds it.
"""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import fsspec

from nanguard.backends.torch import _trainers
from nanguard.integrations.lightning import _packages, _probes
from nanguard.integrations.lightning._callback import GuardCallback, callback_of
from nanguard.integrations.lightning._moments import CALLBACK, INSTALL
from nanguard.patching.patches import Patch, table


def _on_attach_callbacks(original: Any, connector: Any) -> None:
    original(connector)
    trainer = connector.trainer
    if trainer.state.fn == "fit" and callback_of(trainer) is None:
        callback = GuardCallback()
        callback._trainer_guard.make_automatic(functools.partial(_remove, trainer, callback))
        trainer.callbacks = connector._reorder_callbacks([*trainer.callbacks, callback])


def _remove(trainer: Any, callback: GuardCallback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def _on_training_step(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if callback_of(strategy.lightning_module._trainer) is not None:
        _trainers.note_batch(args, kwargs)
    return original(strategy, *args, **kwargs)


def _on_log(original: Any, module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    callback = callback_of(module._trainer)
    if callback is not None and not module._trainer.training:
        callback._note_metric(name, value)
    return _trainers.unlogged(original, module, name, value, *args, **kwargs)


def _on_rotation(original: Any, saver: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    callback = callback_of(trainer)
    wanted = saver.save_last if "last" in original.__name__ else saver.save_top_k
    outcome = f"no checkpoint is saved at step {trainer.global_step}; the earlier ones are kept"
    if callback is None or not wanted or callback._trainer_guard.may_save(outcome):
        original(saver, trainer, *args, **kwargs)


def _on_save_checkpoint(
    original: Any, trainer: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    callback = callback_of(trainer)
    if callback is not None and trainer.model is not None and _exists(trainer, filepath):
        folder, name = posixpath.split(os.fspath(filepath).replace(os.sep, "/"))
        aside = posixpath.join(folder, f"poisoned-{name}")
        if not callback._trainer_guard.may_save(
            f"{filepath} is kept as it was; this goes to {aside}"
        ):
            filepath = aside
    return original(trainer, filepath, *args, **kwargs)


def _exists(trainer: Any, filepath: Any) -> bool:
    """The same answer on all ranks, of which the first does the writing."""
    filesystem, path = fsspec.core.url_to_fs(os.fspath(filepath))
    return bool(trainer.strategy.broadcast(filesystem.exists(path)))


def _rows(package: str) -> Iterator[Patch]:
    probe = functools.partial(_probes.fit, package)
    yield Patch(
        f"{package}:strategies.Strategy.training_step",
        _on_training_step,
        CALLBACK[package],
        "A callback is not given the step's arguments, which are saved if it is bad.",
        probe,
    )
    yield Patch(
        f"{package}:LightningModule.log",
        _on_log,
        CALLBACK[package],
        "A callback sees a validation loss only as a mean, too late to explain it.",
        probe,
    )
    yield Patch(
        f"{package}:Trainer.save_checkpoint",
        _on_save_checkpoint,
        CALLBACK[package],
        "A callback cannot keep a poisoned checkpoint from replacing a good one.",
        probe,
    )
    for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
        yield Patch(
            f"{package}:callbacks.ModelCheckpoint.{name}",
            _on_rotation,
            CALLBACK[package],
            "It also deletes older checkpoints, which a poisoned run must keep.",
            probe,
        )
    yield Patch(
        f"{package}:trainer.connectors.callback_connector._CallbackConnector"
        "._attach_model_callbacks",
        _on_attach_callbacks,
        INSTALL[package],
        "Only after it are the model's own callbacks known, of which ours may be one.",
        probe,
    )


PATCHES = table(*(row for package in _packages.NAMES for row in _rows(package)))
