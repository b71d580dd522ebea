"""Tells a file's format from its content."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nanguard.checkpoints.archives import open_archive
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers import (
    distributed,
    dynet,
    flax,
    keras,
    npy,
    orbax,
    pickles,
    safetensors,
    tensorflow,
)
from nanguard.checkpoints.signatures import HEAD_BYTES, signature_of
from nanguard.checkpoints.tensors import Tensor
from nanguard.reporting.batches import MANIFEST
from nanguard.reporting.text import encoding_of, open_text


class Format(NamedTuple):
    name: str
    read: Callable[[Path], Iterator[Tensor]]


class UnknownFormatError(UnreadableError):
    """The file may well be something other than a checkpoint."""


ORBAX = Format("orbax", orbax.read)
TENSORFLOW = Format("tensorflow", tensorflow.read)
SAVED_BATCH = Format("saved batch", npy.read_npz)
PICKLE = Format("pickle", pickles.read)

_LARGEST_INDEX = 256 << 20
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends TensorFlow's index.
_READERS = {
    "npy": npy.read_npy,
    "hdf5": keras.read_hdf5,
    "torch legacy": pickles.read,
    "safetensors": safetensors.read,
    "flax": flax.read,
}


def identify(path: Path) -> Format:
    if path.is_dir():
        return ORBAX if orbax.is_checkpoint(path) else Format("torch distributed", distributed.read)
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        file.seek(max(file.seek(0, 2) - len(_TABLE_MAGIC), 0))
        tail = file.read()
    if not head:
        raise UnknownFormatError("the file is empty")
    kind = signature_of(head)
    if kind == "zip":
        return _identify_archive(path)
    if tail == _TABLE_MAGIC:
        return TENSORFLOW
    if kind == "pickle" or (kind in pickles.COMPRESSIONS and _holds_pickle(path, kind)):
        return PICKLE
    if kind in _READERS:
        return Format(kind, _READERS[kind])
    text = head.decode(encoding_of(head), errors="replace").lstrip()
    if text.startswith(("#Parameter#", "#LookupParameter#")):
        return Format("dynet", dynet.read)
    raise UnknownFormatError(_describe_unknown(head))


def _holds_pickle(path: Path, compression: str) -> bool:
    try:
        with path.open("rb") as file, pickles.open_compressed(file, compression) as stream:
            return signature_of(stream.read(HEAD_BYTES)) in ("pickle", "torch legacy")
    except Exception as error:  # Each library has its own. The file may be a log, still open.
        raise UnknownFormatError(f"truncated or damaged {compression} file: {error}") from error


def _identify_archive(path: Path) -> Format:
    with open_archive(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    if any(name.endswith("/data.pkl") for name in names):
        return Format("torch", pickles.read)
    if keras.WEIGHTS in names:
        return Format("keras", keras.read_archive)
    if f"{MANIFEST}.npy" in names:
        return SAVED_BATCH
    if any(name.endswith(".npy") for name in names):
        return Format("npz", npy.read_npz)
    raise UnknownFormatError("unknown format: a zip archive, but not PyTorch's, Keras's or NumPy's")


def _describe_unknown(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file itself; run `git lfs pull`"
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return "unknown format: a compressed file; unpack it first"
    if not head.strip(b"\0"):
        return "damaged: it starts with nothing but zeros, as a crash during a save can leave"
    return "unknown format: not a kind of checkpoint that nanguard reads"


def listed_shards(path: Path) -> list[Path] | None:
    """The files that a sharded checkpoint's JSON index names; None if the file is no index."""
    if path.stat().st_size > _LARGEST_INDEX:
        return None
    with open_text(path) as file:
        start = file.read(HEAD_BYTES)
        if not start.lstrip().startswith("{"):
            return None
        text = start + file.read() if '"weight_map"' in start or '"metadata"' in start else ""
    if '"weight_map"' not in text:
        return None
    try:
        places = json.loads(text)["weight_map"].values()
        names = {
            name for place in places for name in ([place] if isinstance(place, str) else place)
        }
        shards = [path.parent / name for name in sorted(names)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnreadableError(f"truncated or damaged: an index of shards: {error}") from error
    if not shards:
        raise UnreadableError("an index of shards that names none")
    return shards
