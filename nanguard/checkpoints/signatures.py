"""The first bytes by which each binary format is known, in a file or inside a pickle."""

from __future__ import annotations

import re

HEAD_BYTES = 4096

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TORCH_STARTS = (re.escape(_TORCH_MAGIC.to_bytes(10, "little")), b"%d" % _TORCH_MAGIC)
# In order: a safetensors file starts with a length, which can look like any short mark.
_STARTS = {
    "zip": rb"PK\x03\x04",
    "npy": rb"\x93NUMPY",
    "hdf5": rb"\x89HDF\r\n\x1a\n",
    "torch legacy": rb".{0,16}(%b|%b)" % _TORCH_STARTS,
    "safetensors": rb'(?![\t\n\r -~]{8}).{8}\s*\{\s*["}]',
    # Protocols 0 and 1 have no mark, but soon number their first object for the memo.
    "pickle": rb"\x80[\x02-\x05]|(\(|[IFL][-+.\deL]+\n|K.|M..|J....|G.{8}|N){0,16}"
    rb"(\([dl]|[\]}]|c[\w.]+\n[\w.]+\n|[VS][^\n]*\n|[XU].{1,64}?(?=q))(p[01]\n|q[\x00\x01])",
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9]1AY",
    "lzma": rb"\xfd7zXZ",
    # A map or a list whose first key or item is of a kind that Flax writes, or a bare array.
    "flax": rb"([\x81-\x9f]|[\xdc\xde]..)[\x00\x01\xa1-\xbf\xd9\x81-\x8f\xc7-\xc9]"
    rb"|(\xc7.|\xc8..|\xc9....)\x01",
}
_PATTERNS = {name: re.compile(start, re.DOTALL) for name, start in _STARTS.items()}


def signature_of(head: bytes) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)
