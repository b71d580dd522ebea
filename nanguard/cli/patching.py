"""Patches each framework when the script imports it, here and in the processes it starts."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import NoReturn

from nanguard.core import session
from nanguard.core.import_hooks import when_imported
from nanguard.core.session import Session

SESSION_VARIABLE = "NANGUARD_SESSION"

_PATCHES = {
    "torch": "backends.torch._auto",
    "jax": "backends.jax._auto",
    "tensorflow": "backends.tensorflow._auto",
    "_dynet": "backends.dynet._auto",
    "keras": "integrations.keras._auto",
    "lightning.pytorch": "integrations.lightning._auto",
    "pytorch_lightning": "integrations.lightning._auto",
    "transformers.trainer": "integrations.transformers._auto",
}
_PATCHES_WHEN_TRACING = {"pyopencl": "backends.numpy._opencl_trace"}


def start(run: Session) -> None:
    """Follows `run` in this process, and has every Python started from it do the same."""
    follow(run)
    os.environ[SESSION_VARIABLE] = run.to_json()
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def follow(run: Session) -> None:
    session.activate(run)
    for module, patch in (
        _PATCHES | (_PATCHES_WHEN_TRACING if run.trace_from is not None else {})
    ).items():
        when_imported(module, functools.partial(_install, module, patch))


@functools.cache  # once, even where one `nanguard run` starts another
def _install(module: str, patch: str) -> None:
    try:
        importlib.import_module(f"nanguard.{patch}").install()
    except Exception as error:
        # These import JAX in passing. Its version must not stop a script that trains without it.
        if module == "jax" and not {"tensorflow", "keras"}.isdisjoint(sys.modules):
            when_imported("optax", functools.partial(_refuse, module, error))
        else:
            _refuse(module, error)


def _refuse(module: str, error: Exception) -> NoReturn:
    raise RuntimeError(
        f"nanguard could not install its guard in {module}, and will not let the script run "
        f"unprotected: {error!r}"
    ) from error
