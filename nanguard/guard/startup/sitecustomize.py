"""Guards a Python process that a script under `nanguard run` has started."""

import contextlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    # The script may well start some other Python, which has no nanguard.
    if importlib.util.find_spec("nanguard") is not None:
        from nanguard.guard import install
        from nanguard.guard.run import RunSettings

        if install.SETTINGS_VARIABLE in os.environ:
            install.start(RunSettings.from_json(os.environ[install.SETTINGS_VARIABLE]))
    # This module hides the installation's own of the same name, which must run as well.
    own = sys.modules.pop("sitecustomize")
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    _start()
