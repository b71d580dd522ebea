"""safetensors. The library checks the header; the values are read in pieces, not mapped."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path

from nanguard.checkpoints.elements import Element
from nanguard.checkpoints.errors import UnreadableError, require, truncated
from nanguard.checkpoints.tensors import Tensor, measure_stream

_FLOATS = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_ALWAYS_FINITE = ("I", "U", "BOOL", "F4", "F6_")


def read(path: Path) -> Iterator[Tensor]:
    library = require("safetensors", "safetensors files")
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if (missing := start - path.stat().st_size) > 0:
            raise truncated("itself", missing)
        try:
            with library.safe_open(path, framework="numpy") as opened:
                names = opened.offset_keys()
        except library.SafetensorError as error:
            raise UnreadableError(f"truncated or damaged: {error}") from error
        header = json.loads(file.read(start - 8))
        for name in names:
            dtype, shape = header[name]["dtype"], tuple(header[name]["shape"])
            if not dtype.startswith(_ALWAYS_FINITE):
                element = Element.named(_FLOATS.get(dtype, dtype))
                file.seek(start + header[name]["data_offsets"][0])
                yield Tensor(name, shape, measure_stream(file, element, math.prod(shape), name))
