"""Lightning is published twice, under two names, and a script may use either."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from nanguard.core.frameworks import require

NAMES = ("lightning.pytorch", "pytorch_lightning")


def imported() -> list[ModuleType]:
    """Those in use, or else the one that is installed."""
    found = [sys.modules[name] for name in NAMES if sys.modules.get(name)]
    if found:
        return found
    if importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec("lightning"):
        return [importlib.import_module("pytorch_lightning")]
    return [require("lightning.pytorch", "lightning")]


def name_of(trainer: Any) -> str:
    return next(each.__name__ for each in imported() if isinstance(trainer, each.Trainer))
