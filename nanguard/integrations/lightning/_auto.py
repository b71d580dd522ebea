"""What `nanguard run` does to a script that has imported Lightning."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from nanguard.integrations._hooks import hook
from nanguard.integrations.lightning import _packages
from nanguard.integrations.lightning._callback import GuardCallback, callback_of


def install() -> None:
    for package in _packages.imported():
        _install(package)


@functools.cache
def _install(package: ModuleType) -> None:
    # Private, but only after it are the model's own callbacks known, of which ours may be one.
    connector = package.trainer.connectors.callback_connector._CallbackConnector
    hook(connector, "_attach_model_callbacks", _attach)


def _attach(original: Any, connector: Any) -> None:
    original(connector)
    trainer = connector.trainer
    if trainer.state.fn == "fit" and callback_of(trainer) is None:
        callback = GuardCallback()
        callback._escort.modest = True
        trainer.callbacks = connector._reorder_callbacks([*trainer.callbacks, callback])
