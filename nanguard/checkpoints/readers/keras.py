"""Keras's `.keras` archives and `.weights.h5`, and any other HDF5 file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from nanguard.checkpoints.archives import open_archive, open_member
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import UnreadableError, require
from nanguard.checkpoints.tensors import Tensor, slabs

WEIGHTS = "model.weights.h5"


def read_archive(path: Path) -> Iterator[Tensor]:
    budget = Budget(path.stat().st_size)
    with open_archive(path) as archive, open_member(archive, WEIGHTS, budget) as weights:
        yield from read_hdf5(weights)


def read_hdf5(source: Path | IO[bytes]) -> Iterator[Tensor]:
    h5py = require("h5py", "Keras and HDF5 files")
    try:
        file = h5py.File(source, "r", locking=False)
    except OSError as error:
        raise UnreadableError(f"truncated or damaged: {error}") from error
    with file:
        links: list[tuple[str, Any]] = []
        file.visititems_links(lambda name, link: links.append((name, link)))
        for name, link in links:
            if isinstance(link, h5py.ExternalLink):
                raise UnreadableError(f"{name} is a link to another file, which is not followed")
            if isinstance(link, h5py.HardLink) and isinstance(item := file[name], h5py.Dataset):
                yield from _read_dataset(item, name)


def _read_dataset(dataset: Any, name: str) -> Iterator[Tensor]:
    if dataset.dtype.hasobject:
        _refuse_ragged_floats(dataset, name)
        return
    element = Element.of(dataset.dtype)
    if not element.floating or dataset.shape is None:
        return
    _check_stored(dataset, name)
    pieces = slabs(dataset.shape, element.size, dataset.chunks[0] if dataset.chunks else 1)
    stats = combine(element.measure(np.asarray(dataset[at]).view(element.dtype)) for at in pieces)
    yield Tensor(_with_layer_name(dataset, name), dataset.shape, stats)


def _refuse_ragged_floats(dataset: Any, name: str) -> None:
    item = (dataset.dtype.metadata or {}).get("vlen")
    if dataset.dtype.names or (isinstance(item, np.dtype) and item.kind in "fc"):
        raise UnreadableError(f"{name} has items of varying length, which are not read")


def _check_stored(dataset: Any, name: str) -> None:
    """HDF5 answers with zeros for values that were never written."""
    if dataset.external or dataset.is_virtual:
        raise UnreadableError(f"the values of {name} are in another file, which is not followed")
    if dataset.chunks:
        sizes = zip(dataset.shape, dataset.chunks, strict=True)
        whole = dataset.id.get_num_chunks() >= math.prod(-(-size // chunk) for size, chunk in sizes)
    else:
        whole = dataset.id.get_storage_size() >= dataset.nbytes
    if not whole:
        raise UnreadableError(f"the header claims values for {name} that were never written")


def _with_layer_name(dataset: Any, name: str) -> str:
    """Keras files a layer under its class, and keeps the name that the user gave on the side."""
    layer = dataset.parent.attrs.get("name")
    return f"{name} ({layer})" if isinstance(layer, str) and layer not in name.split("/") else name
