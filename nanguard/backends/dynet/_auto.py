"""What `nanguard.install` does once DyNet is imported."""

from __future__ import annotations

import sys

import _dynet

from nanguard.backends.dynet._patches import INSTALL
from nanguard.backends.dynet._protect.wrappers import TrainerMixin
from nanguard.guard.run import RunSettings
from nanguard.reporting.console import say


def install(settings: RunSettings) -> None:
    """Touches none of DyNet's settings, and does not initialise it."""
    INSTALL.apply(settings)
    for name, value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).items()):
        kind = type(value)
        if issubclass(kind, _dynet.Trainer) and not issubclass(kind, TrainerMixin):
            say(
                f"`{name}` is not guarded: DyNet's trainers cannot be changed once they exist. "
                f"Make it again, or write `{name} = Guard().protect({name}, model)`"
            )
