"""What `nanguard.install` does once `Trainer` is imported: each `train` gets the callback."""

from __future__ import annotations

from nanguard.guard.run import RunSettings
from nanguard.integrations.transformers._callback import CALLBACK
from nanguard.integrations.transformers._patches import INSTALL


def install(settings: RunSettings) -> None:
    CALLBACK.apply(settings)  # first, so that its hook runs inside the other and finds the callback
    INSTALL.apply(settings)
