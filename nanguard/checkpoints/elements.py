"""The element types that files name, and how values of each are measured."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from nanguard.checkpoints.errors import UnreadableError, require
from nanguard.core.scan import measure
from nanguard.core.stats import Stats
from nanguard.kernels import cpu, figures, formats

ByteOrder = Literal["<", ">", "=", "|"]

_SMALL_INTEGERS = ("int1", "int2", "int4", "uint1", "uint2", "uint4", "bits8", "float4_e2m1fn_x2")


class Element(NamedTuple):
    """A type's name, and the dtype to view its bytes as. They differ where NumPy lacks the type."""

    name: str
    dtype: np.dtype

    @classmethod
    def named(cls, name: str, byteorder: ByteOrder = "<") -> Element:
        if name == "bfloat16":
            return cls(name, np.dtype("u2").newbyteorder(byteorder))
        if name in _SMALL_INTEGERS:
            return cls(name, np.dtype("u1"))
        if name == "complex32":  # Two halves, which count apart anyway.
            return cls(name, np.dtype([("parts", f"{byteorder}f2", 2)]))
        if name.startswith(("float8", "float6", "float4")):
            require("ml_dtypes", f"{name} values")  # Importing it teaches NumPy the names.
        try:
            dtype = np.dtype(name)
        except TypeError as error:
            raise UnreadableError(f"it holds values of the unknown type {name}") from error
        return cls.of(dtype if dtype.itemsize == 1 else dtype.newbyteorder(byteorder))

    @classmethod
    def of(cls, dtype: np.dtype) -> Element:
        if dtype.type is np.void and not dtype.names:
            # NumPy and HDF5 store the types that they lack as plain bytes. JAX reads two of them
            # as bfloat16; one might be any of the float8 types.
            if dtype.itemsize == 2:
                return cls.named("bfloat16")
            raise UnreadableError(f"it holds values of an unrecorded type ({dtype.str})")
        return cls(dtype.name, dtype)

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def floating(self) -> bool:
        if self.dtype.names:
            return any(self._field(name).floating for name in self.dtype.names)
        return self.name == "bfloat16" or formats.is_inexact(self.dtype)

    def measure(self, values: np.ndarray) -> Stats:
        if not self.floating:
            return Stats()
        if self.dtype.names:
            fields = [(self._field(name), values[name]) for name in self.dtype.names]
            return combine(field.measure(part.view(field.dtype)) for field, part in fields)
        if self.name == "bfloat16":
            swapped = 0 if self.dtype.isnative else formats.SWAPPED
            return Stats._make(cpu.measure_bits(values, formats.BFLOAT16 + swapped))
        return measure(values)

    def _field(self, name: str) -> Element:
        return Element.of(self.dtype[name].base)


def combine(parts: Iterable[Stats]) -> Stats:
    """The figures of a tensor, from those of its pieces."""
    return Stats._make(figures.combine(list(parts)))
