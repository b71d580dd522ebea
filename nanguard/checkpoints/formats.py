"""Tells a file's format from its content."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nanguard.checkpoints.archives import open_archive
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers import (
    dynet,
    flax,
    keras,
    npy,
    orbax,
    safetensors,
    tensorflow,
    torch,
)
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

_HEAD_BYTES = 4096
_LARGEST_INDEX = 256 << 20
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends TensorFlow's index.
_SAFETENSORS_START = re.compile(rb'(?![\t\n\r -~]{8}).{8}\s*\{\s*["}]', re.DOTALL)
# A map or a list whose first key or item is of a kind that Flax writes, or a bare array.
_MSGPACK_START = re.compile(
    rb"([\x81-\x9f]|[\xdc\xde]..)[\x00\x01\xa1-\xbf\xd9\x81-\x8f\xc7-\xc9]"
    rb"|(\xc7.|\xc8..|\xc9....)\x01",
    re.DOTALL,
)


def identify(path: Path) -> Format:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        file.seek(max(file.seek(0, 2) - len(_TABLE_MAGIC), 0))
        tail = file.read()
    if not head:
        raise UnknownFormatError("the file is empty")
    if head.startswith(b"PK\3\4"):
        return _identify_archive(path)
    if head.startswith(b"\x93NUMPY"):
        return Format("npy", npy.read_npy)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return Format("hdf5", keras.read_hdf5)
    if _TORCH_MAGIC.to_bytes(10, "little") in head[:32] or b"%d" % _TORCH_MAGIC in head[:32]:
        return Format("torch legacy", torch.read_legacy)
    if tail == _TABLE_MAGIC:
        return TENSORFLOW
    if _SAFETENSORS_START.match(head):
        return Format("safetensors", safetensors.read)
    text = head.decode(encoding_of(head), errors="replace").lstrip()
    if text.startswith(("#Parameter#", "#LookupParameter#")):
        return Format("dynet", dynet.read)
    if _MSGPACK_START.match(head):
        return Format("flax", flax.read)
    raise UnknownFormatError(_describe_unknown(head))


def _identify_archive(path: Path) -> Format:
    with open_archive(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    if any(name.endswith("/data.pkl") for name in names):
        return Format("torch", torch.read_zip)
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
    if re.match(rb"\x80[\x02-\x05]", head):
        return "unknown format: a plain pickle, which is never loaded"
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
        start = file.read(_HEAD_BYTES)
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
