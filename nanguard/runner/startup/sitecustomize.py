"""Guards a Python process that was started under `nanguard run` or `nanguard.install`."""

import contextlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    # The script may well start some other Python, which is too old or has another nanguard.
    if sys.version_info[:2] >= (3, 10) and "NANGUARD_SESSION" in os.environ:
        _import_package(here.parents[1])
        from nanguard.guard.run import RunSettings
        from nanguard.runner import install

        install.start(RunSettings.from_json(os.environ["NANGUARD_SESSION"]))
    # This module hides the installation's own of the same name, which must run as well.
    own = sys.modules.pop("sitecustomize")
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)


def _import_package(folder: Path) -> None:
    """By its place, since putting that on the path would bring its neighbours along."""
    spec = importlib.util.spec_from_file_location("nanguard", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["nanguard"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
