"""The arguments of a bad step, stored without pickle so that it can be run again later.

A batch is an `.npz` of arrays, with one JSON member that says how they were nested.
"""

from __future__ import annotations

import json
import os
import warnings
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nanguard.core import tree
from nanguard.core.scan import to_numpy
from nanguard.reporting.atomic import replacing
from nanguard.reporting.nesting import Encoded, decode, omitted

BATCH_VERSION = 1
MOST_BYTES = 64 << 20
MANIFEST = "nanguard_batch"


def save_batch(folder: Path, name: str, args: tuple, kwargs: dict) -> str | None:
    """Store a step's arguments as `batches/<name>.npz`, and return that relative path.

    Many steps take their model or its state beside the batch, so what is not data, or does not fit,
    is left out by itself. The result is None if that leaves no batch.
    """
    values = [*args, *kwargs.values()]
    parts = [Encoded(value, f"arg{index}", MOST_BYTES) for index, value in enumerate(values)]
    room = float(MOST_BYTES)
    for value, part in sorted(zip(values, parts, strict=True), key=lambda pair: pair[1].size):
        room -= part.size
        if room < 0:
            if tree.adapter_of(value):  # A bare array is the batch itself, and no model.
                return None
            part.node, part.arrays, part.whole = omitted(value), {}, False
    arrays = {member: array for part in parts for member, array in part.arrays.items()}
    if not values or not (arrays or all(part.whole for part in parts)):
        return None
    try:
        members: dict[str, Any] = {member: to_numpy(array) for member, array in arrays.items()}
    except (TypeError, RuntimeError):  # A symbolic tensor, or one that was donated.
        return None
    manifest = {
        "version": BATCH_VERSION,
        "args": [part.node for part in parts[: len(args)]],
        "kwargs": {key: part.node for key, part in zip(kwargs, parts[len(args) :], strict=True)},
    }
    members[MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    relative = f"batches/{name.removesuffix('.npz')}.npz"
    with replacing(folder / relative) as file:
        np.savez(file, **members)
    return relative


def load_batch(path: str | os.PathLike[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `(args, kwargs)` of a saved step, for `nanguard.explain(step, *args, **kwargs)`.

    Arrays come back in their own framework and dtype. What was not saved, such as a model, comes
    back as None, with a warning that says what it was.
    """
    missing: list[str] = []
    try:
        with zipfile.ZipFile(path) as archive:
            load = partial(_load_member, archive)
            manifest = json.loads(load(MANIFEST).tobytes())
            if manifest["version"] > BATCH_VERSION:
                raise ValueError(f"its version, {manifest['version']}, needs a newer nanguard")
            args = tuple(decode(node, load, missing) for node in manifest["args"])
            kwargs = {key: decode(node, load, missing) for key, node in manifest["kwargs"].items()}
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError, EOFError) as error:
        raise ValueError(f"{path} cannot be read as a saved batch: {error}") from error
    if missing:
        kinds = ", ".join(dict.fromkeys(missing))
        warnings.warn(f"{path} was saved without these, which are None: {kinds}", stacklevel=2)
    return args, kwargs


def _load_member(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(f"{member}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)
