"""The figures that a scan yields, for one array and for a tree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Stats(NamedTuple):
    """One array's counts; `absmax` and `norm` (L2) cover its finite elements."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    absmax: float = 0.0
    norm: float = 0.0

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)


class ScanResult:
    """A tree's figures. Index it with a leaf's dotted name for that leaf's own."""

    def __init__(self, names: Sequence[str], leaves: Sequence[Stats]) -> None:
        self._names = names
        self._leaves = leaves
        self.nan = sum(leaf.nan for leaf in leaves)
        self.posinf = sum(leaf.posinf for leaf in leaves)
        self.neginf = sum(leaf.neginf for leaf in leaves)
        self.absmax = max((leaf.absmax for leaf in leaves), default=0.0)
        self.norm = math.hypot(*(leaf.norm for leaf in leaves))

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)

    @property
    def bad(self) -> list[str]:
        return [name for name, leaf in self.items() if not leaf.finite]

    def items(self) -> list[tuple[str, Stats]]:
        return list(zip(self._names, self._leaves, strict=True))

    def __getitem__(self, name: str) -> Stats:
        return dict(self.items())[name]
