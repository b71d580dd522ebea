"""The guard's state in Keras's checkpoints, and no poisoned checkpoint in place of a good one.

The state is an attribute of an HDF5 file or a member of a `.keras` archive. Keras passes over both.
"""

from __future__ import annotations

import json
import os
import zipfile
from pathlib import Path
from typing import Any

from nanguard.core.incident import printable
from nanguard.core.measurements import Fault, Role, WeightBaseline, faults_in
from nanguard.core.scan import scan
from nanguard.core.stats import ScanResult
from nanguard.guard.base import supervisor_of
from nanguard.integrations.keras._link import link_of
from nanguard.integrations.keras._optimizers import optimizers_of
from nanguard.integrations.keras._variables import by_name
from nanguard.integrations.keras._versions import ops_for, value_of, variables_of, weights_of
from nanguard.reporting.console import say
from nanguard.reporting.failures import WarnOnError

VERSION = 1
_KEY = "nanguard.json"

_warn_on_error = WarnOnError()


def begin_fit(model: Any) -> None:
    """Notes the state of the variables, and resumes the guard if the model was loaded."""
    link = link_of(model)
    text, link.loaded = link.loaded, None
    supervisor = supervisor_of(link.guard)
    with supervisor.warn_on_error("the check of the checkpoint"):
        link.at_start = _scan(_variables(model))
    if text is None or any(each.last_update for each in supervisor.trackers.values()):
        return
    with supervisor.warn_on_error("resuming from the checkpoint"):
        saved = json.loads(text)
        if saved["version"] > VERSION:
            raise ValueError("a newer nanguard wrote its state; upgrade nanguard")
        # With another optimizer, the weights begin a new run, as in fine-tuning.
        if saved["iterations"] == _iterations(model):
            link.guard.load_state_dict(saved["guard"])


def on_save(original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    link, path = link_of(model), _local_path(filepath)
    if link.guard is None or path is None:
        return original(model, filepath, *args, **kwargs)
    if link.at_start is not None and path.is_file():
        with supervisor_of(link.guard).warn_on_error("the check of the checkpoint"):
            faults = _poison(model, link.at_start)
            if faults:
                path = _set_aside(path, faults[0])
                filepath = str(path)
    result = original(model, filepath, *args, **kwargs)
    with supervisor_of(link.guard).warn_on_error("saving the guard's state"):
        state = link.guard.state_dict()
        saved = {"version": VERSION, "iterations": _iterations(model), "guard": state}
        _write(path, json.dumps(saved))
    return result


def on_load_weights(original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, filepath, *args, **kwargs)
    _remember(model, filepath)
    return result


def on_load_model(original: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(filepath, *args, **kwargs)
    _remember(model, filepath)
    return model


def _remember(model: Any, filepath: Any) -> None:
    path = _local_path(filepath)
    with _warn_on_error("reading the guard's state"):
        link_of(model).loaded = None if path is None else _read(path)


def _poison(model: Any, at_start: ScanResult) -> list[Fault]:
    """Inf that was there from the start is deliberate, and so is NaN outside trainable weights."""
    variables = _variables(model)
    trained = _scan({name: each for name, each in variables.items() if each.trainable})
    baseline = WeightBaseline()
    baseline.dead_weights(at_start)
    return baseline.dead_weights(trained) + faults_in(Role.BUFFER, _scan(variables), at_start)


def _set_aside(path: Path, fault: Fault) -> Path:
    aside = path.with_name(f"poisoned-{path.name}")
    message = f"{fault.name} is not finite, so {path} is kept; this model goes to {aside}"
    say(printable(message))
    return aside


def _variables(model: Any) -> dict[str, Any]:
    state = [each for optimizer in optimizers_of(model) for each in variables_of(optimizer)]
    return by_name([*weights_of(model), *state])


def _scan(variables: dict[str, Any]) -> ScanResult:
    return scan({name: value_of(each) for name, each in variables.items()})


def _iterations(model: Any) -> list[int]:
    ops = ops_for(model)
    return [int(ops.convert_to_numpy(ops.copy(each.iterations))) for each in optimizers_of(model)]


def _local_path(filepath: Any) -> Path | None:
    is_path = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
    return Path(filepath) if is_path else None


def _write(path: Path, text: str) -> None:
    if path.suffix == ".keras" and path.is_file():
        with zipfile.ZipFile(path, "a") as archive:
            if _KEY not in archive.namelist():  # as it is where the user declined to overwrite
                archive.writestr(_KEY, text)
    elif path.suffix == ".h5" and path.is_file():
        import h5py

        with h5py.File(path, "r+") as file:
            file.attrs.setdefault(_KEY, text)


def _read(path: Path) -> str | None:
    if path.suffix == ".keras" and path.is_file():
        with zipfile.ZipFile(path) as archive:
            return archive.read(_KEY).decode() if _KEY in archive.namelist() else None
    if path.suffix == ".h5" and path.is_file():
        import h5py

        with h5py.File(path, "r") as file:
            return file.attrs.get(_KEY)
    return None
