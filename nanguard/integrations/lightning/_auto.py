"""What `nanguard.install` does once Lightning is imported: each `fit` gets the callback."""

from __future__ import annotations

from nanguard.guard.run import RunSettings
from nanguard.integrations.lightning import _packages
from nanguard.integrations.lightning._moments import INSTALL


def install(settings: RunSettings) -> None:
    for package in _packages.imported():
        INSTALL[package.__name__].apply(settings)
