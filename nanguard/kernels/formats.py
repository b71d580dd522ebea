"""How kernels are told what the bits of an element mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

# The same numbers as in cpu_scan.h and scan.cl.
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = 1, 2, 3, 4
SWAPPED = 8  # added to one of the above for the other byte order

# One of the codes above or, for a one-byte type, the float32 values of its 256 bit patterns. The
# float8 types differ in bias and in what is NaN; a table made by their own library covers all.
Format = int | bytes

CODES = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64}
ITEM_SIZES = {FLOAT16: 2, BFLOAT16: 2, FLOAT32: 4, FLOAT64: 8}
MANTISSA_BITS = {FLOAT16: 10, BFLOAT16: 7, FLOAT32: 23, FLOAT64: 52}

_INEXACT_NAMES = ("float", "bfloat", "complex", "bcomplex")


class FormatTable(dict[Any, "Format | None"]):
    """Each dtype's format, worked out on first use. The C extension looks dtypes up in one."""

    def __init__(self, find: Callable[[Any], Format | None]) -> None:
        self._find = find

    def __missing__(self, dtype: Any) -> Format | None:
        self[dtype] = self._find(dtype)
        return self[dtype]


def is_inexact(dtype: np.dtype) -> bool:
    """Whether the dtype is floating or complex, counting those that `ml_dtypes` adds."""
    return dtype.kind in "fc" or dtype.type.__name__.startswith(_INEXACT_NAMES)


def _find_format(dtype: np.dtype) -> Format | None:
    """None for a dtype that no kernel reads: complex, long double, and all that is not a float."""
    if dtype.name in CODES:
        return CODES[dtype.name] + (0 if dtype.isnative else SWAPPED)
    if dtype.itemsize == 1 and is_inexact(dtype):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).tobytes()
    return None


OF_NUMPY = FormatTable(_find_format)
