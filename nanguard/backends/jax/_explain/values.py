"""What the interpreter passes from one primitive to the next."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanguard.backends.jax._compile.graph import Node
from nanguard.diagnosis.trace import Value


@dataclass(eq=False)
class TracedArray:
    """An array, and its place in the trace."""

    array: Any
    value: Value
    parts: Sequence[TracedArray] = ()  # the iterations that a `scan` stacked


class Place(NamedTuple):
    context: str | None = None  # such as "in iteration 3 of scan"
    sharded: bool = False  # on one device's part of a `shard_map`

    def within(self, context: str) -> Place:
        return self._replace(context=", ".join(filter(None, (context, self.context))))


# One device's run, which pauses at each collective until the others have come as far.
Run = Generator[tuple[Node, list[TracedArray]], list[TracedArray], list[TracedArray]]
