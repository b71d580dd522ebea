from collections.abc import Mapping, Sequence
from typing import Any

from nanguard.kernels.figures import Figures
from nanguard.kernels.formats import Format

def scan(
    arrays: Sequence[Any],
    types: tuple[type, ...],
    formats: Mapping[Any, Format | None],
    max_threads: int,
    /,
) -> tuple[bytes, Figures] | None:
    """Each array's figures, packed, and their total; None if any array cannot be read in place.

    An array must be of exactly one of `types`, have a `dtype` that `formats` maps to a format, and
    offer either the buffer protocol or the methods of a strided torch tensor on the CPU.
    """

def select_instructions(allow_vector: bool, /) -> str:
    """Use the processor's vector instructions, if allowed and present, and name the choice."""
