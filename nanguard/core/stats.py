"""The figures that a scan yields, for one array and for a tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nanguard.kernels import figures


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

    __slots__ = ("_index", "_names", "_rows", "absmax", "nan", "neginf", "norm", "posinf")

    def __init__(
        self,
        names: Sequence[str],
        leaves: Sequence[figures.Figures] | bytes,
        total: figures.Figures | None = None,
    ) -> None:
        """A kernel passes its leaves packed, with their total: most are never looked at."""
        self._names = names
        self._rows = leaves
        self._index: dict[str, list[Stats]] | None = None
        if total is None:
            total = figures.combine(figures.unpack(leaves))
        self.nan, self.posinf, self.neginf, self.absmax, self.norm = total

    @property
    def finite(self) -> bool:
        """Whether there is no NaN and no Inf."""
        return not (self.nan or self.posinf or self.neginf)

    @property
    def bad(self) -> list[str]:
        """The names of the leaves that hold NaN or Inf, in the tree's order."""
        return [] if self.finite else [name for name, leaf in self.items() if not leaf.finite]

    def items(self) -> list[tuple[str, Stats]]:
        """Each leaf's name and figures, in the tree's order."""
        return list(zip(self._names, map(Stats._make, figures.unpack(self._rows)), strict=True))

    def __getitem__(self, name: str) -> Stats:
        if self._index is None:
            self._index = {}
            for each, leaf in self.items():
                self._index.setdefault(each, []).append(leaf)
        # Keys such as 1 and "1" give two leaves one name, and neither may hide the other.
        return Stats._make(figures.combine(self._index[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    # Without this, `for leaf in result` would index with 0 and end in a baffling KeyError.
    __iter__ = None

    def __repr__(self) -> str:
        bad = self.bad
        shown = ", ".join([*map(repr, bad[:5]), *["..."] * (len(bad) > 5)])
        return (
            f"ScanResult(finite={self.finite}, nan={self.nan}, posinf={self.posinf}, "
            f"neginf={self.neginf}, absmax={self.absmax:g}, norm={self.norm:g}, bad=[{shown}])"
        )
