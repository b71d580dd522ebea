"""DyNet's C++ functions, and ways to read its memory. Assumes the 64-bit Itanium C++ ABI."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _dynet
import numpy as np

WORD = 8
# A Cython object's own fields follow the object header and the table of its C methods.
FIRST_FIELD = object.__basicsize__ + WORD
# All of memory, for `struct` to read trusted addresses: far quicker than making ctypes objects.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(0))


class LayoutError(RuntimeError):
    """This build of DyNet is not laid out as expected."""


class Dim(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_uint * 7), ("rank", ctypes.c_uint), ("batch", ctypes.c_uint))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dim", Dim),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_void_p),
        ("pool", ctypes.c_int),
    )


def expect(holds: object, what: str) -> None:
    if not holds:
        raise LayoutError(f"{what} is not where it was expected")


@functools.cache
def _library() -> ctypes.PyDLL:
    expect(os.name == "posix" and ctypes.sizeof(ctypes.c_void_p) == WORD, "the C++ library")
    return ctypes.PyDLL(_dynet.__file__)  # the lookup goes on into libdynet


def exports(symbol: str) -> bool:
    return hasattr(_library(), symbol)


@functools.cache
def function(symbol: str, result: Any = None, arguments: int = 1) -> Callable[..., Any]:
    """A C++ method by its mangled name. All arguments are pointers or unsigned integers."""
    expect(exports(symbol), symbol)
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_void_p] * arguments)((symbol, _library()))


@functools.cache
def clipping_hangs() -> bool:
    """In dynet38's wheel for Linux on Arm, the allocator's `free` calls itself for ever.

    A trainer frees memory whenever it takes the norm for its clipping.
    """
    from_the_wheel = Path(_dynet.__file__).with_name("dyNET38.libs").is_dir()
    return from_the_wheel and platform.machine() == "aarch64"


def global_pointer(symbol: str) -> int:
    expect(exports(symbol), symbol)
    return ctypes.c_void_p.in_dll(_library(), symbol).value or 0


def peek(address: int, size: int) -> bytes:
    """Reads by way of a pipe, so that a wrong address is an error and not a crash."""
    expect(address > 0, "an object")
    reader, writer = os.pipe()
    try:
        expect(os.write(writer, (ctypes.c_char * size).from_address(address)) == size, "an object")
        return os.read(reader, size)
    except OSError as error:
        raise LayoutError("an object is not where it was expected") from error
    finally:
        os.close(reader)
        os.close(writer)


def peek_words(address: int, count: int = 1) -> tuple[int, ...]:
    return struct.unpack(f"{count}Q", peek(address, count * WORD))


def class_name(vtable: int) -> str:
    """The name of a class in namespace dynet, from its run-time type information."""
    (type_info,) = peek_words(vtable - WORD)
    (name,) = peek_words(type_info + WORD)
    found = re.match(rb"N5dynet\d+(\w+)E\0", peek(name, 64))
    expect(found, "a class's name")
    return found[1].decode()  # type: ignore[index]


def word_at(address: int) -> int:
    return struct.unpack_from("Q", MEMORY, address)[0]


def floats_at(address: int, count: int) -> np.ndarray:
    """A writable view."""
    return np.frombuffer(
        memoryview((ctypes.c_char * (4 * count)).from_address(address)), np.float32
    )
