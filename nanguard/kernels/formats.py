"""How kernels are told what the bits of an element mean."""

from __future__ import annotations

import functools

import numpy as np

# The same numbers as in cpu_scan.h and scan.cl.
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = 1, 2, 3, 4
SWAPPED = 8  # added to one of the above for the other byte order

# One of the codes above or, for a one-byte type, the float32 values of its 256 bit patterns. The
# float8 types differ in bias and in what is NaN; a table made by their own library covers all.
Format = int | bytes

_CODES = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64}


def is_inexact(dtype: np.dtype) -> bool:
    """Whether the dtype is floating or complex, counting those that `ml_dtypes` adds."""
    return dtype.kind in "fc" or dtype.name.startswith(("float", "bfloat", "complex", "bcomplex"))


@functools.cache
def format_of(dtype: np.dtype) -> Format | None:
    """None for a dtype that no kernel reads: complex, long double, and all that is not a float."""
    if dtype.name in _CODES:
        return _CODES[dtype.name] + (0 if dtype.isnative else SWAPPED)
    if dtype.itemsize == 1 and is_inexact(dtype):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).tobytes()
    return None
