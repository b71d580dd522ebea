"""Finds the lines of a graph's nodes from like nodes of earlier graphs."""

from __future__ import annotations

from collections.abc import Sequence

from nanguard.backends.dynet._internals.graph import Node
from nanguard.core.sites import Site

_DEPTH = 4
_MOST_ENTRIES = 200_000


class SiteMatcher:
    """A node is known by its surroundings, in ever wider circles; the widest known one decides.

    Its operation alone is not enough: it may come from a branch that has never run before.
    """

    def __init__(self) -> None:
        self._sites: dict[int, Site | None] = {}  # None where several lines look alike

    def learn(self, nodes: Sequence[Node], sites: Sequence[Site | None]) -> None:
        if len(self._sites) > _MOST_ENTRIES:
            self._sites.clear()
        for circle in _signatures(nodes):
            for signature, site in zip(circle, sites, strict=True):
                if site is not None and self._sites.setdefault(signature, site) != site:
                    self._sites[signature] = None

    def match(self, nodes: Sequence[Node]) -> list[Site | None]:
        sites: list[Site | None] = [None] * len(nodes)
        for circle in _signatures(nodes) if self._sites else ():
            sites = [self._sites.get(each, site) for each, site in zip(circle, sites, strict=True)]
        return sites


def _signatures(nodes: Sequence[Node]) -> list[list[int]]:
    """Sets of neighbours, and no shapes: the length of a sentence must not matter."""
    users: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for arg in node.args:
            users[arg].append(index)
    known = [hash((node.kind, *node.storages)) for node in nodes]
    circles = []
    for depth in range(_DEPTH):
        get = known.__getitem__
        known = [
            hash(
                (
                    known[index],
                    frozenset(map(get, node.args)),
                    frozenset(map(get, users[index])),
                    known[index - 1] if depth and index else None,
                )
            )
            for index, node in enumerate(nodes)
        ]
        circles.append(known)
    return circles
