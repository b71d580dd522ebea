"""`nanguard.install` and `nanguard.uninstall`. They import no framework, and not NumPy either."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.guard import progress, run
from nanguard.guard.run import RunSettings
from nanguard.patching import patches
from nanguard.patching.import_hooks import stop_waiting, when_imported
from nanguard.reporting import console
from nanguard.runner import ending

SETTINGS_VARIABLE = "NANGUARD_SESSION"

# A framework's module, and the package of ours whose `_auto.install` follows its import.
ADAPTERS = {
    "torch": "backends.torch",
    "jax": "backends.jax",
    "tensorflow": "backends.tensorflow",
    "_dynet": "backends.dynet",
    "pyopencl": "backends.numpy",
    "keras": "integrations.keras",
    "tf_keras": "integrations.keras",
    "lightning.pytorch": "integrations.lightning",
    "pytorch_lightning": "integrations.lightning",
    "transformers.trainer": "integrations.transformers",
}
_STARTUP = str(Path(__file__).with_name("startup"))

_undo = contextlib.ExitStack()


def install(
    policy: Policy | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    on_incident: Callable[[Incident], object] | None = None,
) -> None:
    """Guards all training that follows, as `nanguard run` does, here and in child processes.

    The arguments are those of `Guard`. A second call changes the ones that it is given.
    """
    run.check_arguments(policy, on_incident)
    before = run.current() or RunSettings()
    settings = dataclasses.replace(
        before,
        policy=policy or before.policy,
        out=before.out if out is None else str(Path(out).resolve()),
        on_incident=on_incident or before.on_incident,
        unset_limits=before.unset_limits if policy is None else (),
    )
    if vars(settings) != vars(before) or run.current() is None:
        start(settings)
        if settings.scratch is None:  # Otherwise `nanguard run` sees to it.
            _undo.enter_context(ending.own_exit_status())


def uninstall() -> None:
    """Undoes `install`, and removes every patch that no `Guard` of the script's still needs."""
    _undo.close()
    progress.reset()
    run.forget_events()
    if patches.applied():
        gc.collect()  # A guard that is garbage must not keep its patches.
        patches.remove_unheld()


def start(settings: RunSettings) -> None:
    """Follows `settings` in this process, and has every Python started from it do the same."""
    _undo.close()
    run.activate(settings)
    _undo.callback(_end, settings)
    console.insist(True)
    ending.INSTALL.apply(settings)
    os.environ[SETTINGS_VARIABLE] = settings.to_json()
    _set_python_path([_STARTUP])
    try:
        for module, package in ADAPTERS.items():
            _after_import(module, functools.partial(_install_adapter, module, package, settings))
    except Exception:
        _undo.close()
        raise


def _end(settings: RunSettings) -> None:
    if automatic := sys.modules.get("nanguard.guard.automatic"):
        automatic.dismiss_all()
    patches.release(settings)
    run.activate(None)
    console.insist(False)
    os.environ.pop(SETTINGS_VARIABLE, None)
    _set_python_path([])


def _set_python_path(own: list[str]) -> None:
    before = os.environ.pop("PYTHONPATH", None)
    entries = own + [each for each in (before or "").split(os.pathsep) if each != _STARTUP]
    if any(entries):
        os.environ["PYTHONPATH"] = os.pathsep.join(entries if before else own)


def _after_import(module: str, callback: Callable[[], None]) -> None:
    _undo.callback(stop_waiting, module, callback)
    when_imported(module, callback)


def _install_adapter(module: str, package: str, settings: RunSettings) -> None:
    if not _is_framework(module):
        return
    try:
        importlib.import_module(f"nanguard.{package}._auto").install(settings)
    except Exception as error:
        # These import JAX in passing. Its version must not stop a script that trains without it.
        if module == "jax" and not {"tensorflow", "keras"}.isdisjoint(sys.modules):
            _after_import("optax", functools.partial(_refuse, module, error))
        else:
            _refuse(module, error)


def _is_framework(module: str) -> bool:
    """A script may import a stub, or a folder of its own, under a framework's name."""
    found = sys.modules.get(module)
    return isinstance(found, ModuleType) and isinstance(vars(found).get("__file__"), str)


def _refuse(module: str, error: Exception) -> NoReturn:
    raise RuntimeError(
        f"nanguard could not install its guard in {module}, and will not let the script run "
        f"unprotected: {error!r}"
    ) from error
