"""What `nanguard run` does to a script that has imported the `Trainer` of transformers."""

from __future__ import annotations

import functools
from typing import Any

from transformers.trainer import Trainer

from nanguard.integrations._hooks import hook
from nanguard.integrations.transformers import _callback


@functools.cache
def install() -> None:
    _callback.install()  # first, so that its hook runs inside ours and finds the callback
    hook(Trainer, "train", _attach)


def _attach(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _callback.callback_of(trainer) is None:
        callback = _callback.GuardCallback()
        callback._escort.modest = True
        trainer.add_callback(callback)
    return original(trainer, *args, **kwargs)
