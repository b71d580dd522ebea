"""DyNet's text models. DyNet itself loads them only into a model of the same structure.

Each parameter is a line `#Parameter# /name {3,4} 193 ZERO_GRAD`, a line of values and, unless it
says ZERO_GRAD, a line of gradients. The byte count is ignored: it changes with line endings.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.tensors import Tensor
from nanguard.core.stats import Stats
from nanguard.reporting.text import open_text

_HEADER = re.compile(r"#(?:Lookup)?Parameter#\s+(.+?)\s+\{(\d+(?:,\d+)*)\}\s+\d+(?:\s+(\w+))?")
_WHOLE_NUMBER = re.compile(r"e[+-]\d\d|nan|inf", re.IGNORECASE)
_PIECE_CHARS = 1 << 20


def read(path: Path) -> Iterator[Tensor]:
    with open_text(path) as file:
        while line := _next_line(file):
            header = _HEADER.fullmatch(line.strip())
            if not header:
                raise UnreadableError(f"truncated or damaged: {line[:60]!r} is no parameter header")
            name, shape = header[1], tuple(map(int, header[2].split(",")))
            labels = [name] if header[3] == "ZERO_GRAD" else [name, f"{name} (gradient)"]
            for label in labels:
                yield Tensor(label, shape, combine(_measure_line(file, math.prod(shape), label)))


def _next_line(file: IO[str]) -> str:
    """The next line that is not blank, or the first piece of a long one."""
    while (line := file.readline(_PIECE_CHARS)).isspace():
        pass
    return line


def _measure_line(file: IO[str], expected: int, name: str) -> Iterator[Stats]:
    element, count = Element.named("float32"), 0
    text = _next_line(file)
    while text:
        words = text.split()
        more = "" if text.endswith("\n") else file.readline(_PIECE_CHARS)
        if more and not text[-1].isspace():
            more = words.pop() + more
        elif not text[-1].isspace() and not _WHOLE_NUMBER.search(words[-1]):
            raise UnreadableError(f"truncated: the file ends within a value of {name}")
        count += len(words)
        yield element.measure(_parse(words, name))
        text = more
    if count != expected:
        raise UnreadableError(
            f"truncated or damaged: the header claims {expected:,} values for {name}, "
            f"and the file holds {count:,}"
        )


def _parse(words: list[str], name: str) -> np.ndarray:
    try:
        # Windows' C library writes -nan(ind).
        values = np.array([float(word.partition("(")[0]) for word in words])
    except ValueError as error:
        raise UnreadableError(f"damaged: in {name}, {str(error)[:80]}") from error
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
