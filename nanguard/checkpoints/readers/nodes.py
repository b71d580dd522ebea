"""What a pickle's objects are read as, and the walk over them.

Numbers, short strings, lists and tuples are themselves. Nothing is ever hashed or compared, since
a small tuple that holds itself many times over can take years to hash.
"""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from nanguard.checkpoints.archives import open_window
from nanguard.checkpoints.budget import MOST_KEY_PARTS, MOST_LEVELS, Budget, LimitError
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.signatures import HEAD_BYTES

REFERENCE = "a persistent id"

_LONGEST_NAME = 400
_MOST_AXES = 64
# Left out of names, so that a pickled module's are those of its state_dict.
_SILENT_KEYS = ("_modules", "_parameters", "_buffers", "_mapping", "_raw_value")

Children = Iterator[tuple[str | None, Any]]


@dataclass(slots=True, eq=False)
class Global:
    """A class or function that the pickle names."""

    name: str


class Pairs(list):
    """A dict, as key, value, key, value. A set is a dict whose values are None."""

    __slots__ = ()


@dataclass(slots=True, eq=False, repr=False)
class StandIn:
    """Takes the place of the object that `maker(*args)` would have made."""

    maker: str
    args: tuple[Any, ...]
    states: list[Any] | None = None
    entries: Pairs | None = None


@dataclass(slots=True, eq=False)
class Blob:
    """A long string of bytes or text, left in its file. Old protocols write bytes as text."""

    file: IO[bytes]
    start: int
    size: int
    codec: str | None = None
    is_text: bool = False

    def head(self) -> bytes:
        self.file.seek(self.start)
        return self._decoded(self.file.read(min(self.size, HEAD_BYTES)), "ignore")

    def open(self, budget: Budget) -> IO[bytes]:
        window = open_window(self.file, self.start, self.size, "a string")
        if self.codec is None:
            return window
        budget.spend_bytes(self.size * 2)
        return io.BytesIO(self._decoded(window.read(), "strict"))

    def _decoded(self, data: bytes, errors: str) -> bytes:
        return (
            codecs.decode(data, self.codec, errors).encode("latin1", errors) if self.codec else data
        )


def open_bytes(data: Any, budget: Budget) -> IO[bytes]:
    if isinstance(data, Blob):
        return data.open(budget)
    if isinstance(data, StandIn) and data.maker == "builtins.bytes" and not data.args:
        return io.BytesIO()  # Protocols 0 to 2 write empty bytes as a call.
    if not isinstance(data, str | bytes):
        raise UnreadableError("damaged: an array's values are not bytes")
    return io.BytesIO(data.encode("latin1") if isinstance(data, str) else data)


def as_sizes(node: Any) -> tuple[int, ...]:
    """A shape, strides or offsets."""
    if isinstance(node, StandIn) and node.maker == "torch.Size":
        node = node.args[0]
    is_short = isinstance(node, tuple | list) and len(node) <= _MOST_AXES
    if not is_short or not all(type(size) is int and size >= 0 for size in node):
        raise UnreadableError("damaged: a size, stride or offset is negative or no number")
    return tuple(node)


def as_text(node: Any) -> str:
    if not isinstance(node, str):
        raise UnreadableError("damaged: a name in its pickle is not a short string")
    return node


def as_dict(node: Any) -> dict[str, Any]:
    """A dict whose keys are strings, or the attributes of an object."""
    if isinstance(node, StandIn):
        node = node.states[0] if node.states else node.entries or Pairs()
    if not isinstance(node, Pairs):
        raise UnreadableError("damaged: its pickle lacks a dict where one belongs")
    return dict(zip(map(as_text, node[::2]), node[1::2], strict=True))


class Walk:
    """Reaches each node once, under the first name that leads to it.

    `below` gives what a stand-in holds, or None for one that is wanted whole. Bytes are wanted too.
    """

    def __init__(self, budget: Budget, below: Callable[[StandIn], Children | None]) -> None:
        self._budget, self._below = budget, below
        self._seen: dict[int, Any] = {}
        self._keys: list[Any] = []

    def leaves(self, root: Any, name: str) -> Iterator[tuple[str, StandIn | Blob | bytes]]:
        yield from self._from(root, name)
        while self._keys:
            keys, self._keys = self._keys, []
            yield from self._from(keys, "(unnamed)")

    def _from(self, root: Any, name: str) -> Iterator[tuple[str, StandIn | Blob | bytes]]:
        stack: list[tuple[str, Children]] = [(name, iter([(None, root)]))]
        while stack:
            above, children = stack[-1]
            for key, node in children:
                if id(node) in self._seen:
                    continue
                self._seen[id(node)] = node
                self._budget.spend_steps(4)
                name = f"{above}.{key}"[-_LONGEST_NAME:] if above and key else key or above
                if (below := self._children(node)) is None:
                    yield name, node
                    continue
                if len(stack) > MOST_LEVELS:
                    raise LimitError(f"its pickle is nested more than {MOST_LEVELS:,} levels deep")
                stack.append((name, below))
                break
            else:
                stack.pop()

    def _children(self, node: Any) -> Children | None:
        if isinstance(node, Pairs):
            return self._values(node)
        if isinstance(node, list | tuple):
            return ((str(at), item) for at, item in enumerate(node) if type(item) in _HOLDERS)
        if isinstance(node, StandIn):
            below = self._below(node)
            return below and (pair for pair in below if type(pair[1]) in _HOLDERS)
        return None if isinstance(node, Blob | bytes) else iter(())

    def _values(self, pairs: Pairs) -> Children:
        items = iter(pairs)
        for key, value in zip(items, items, strict=True):
            if type(key) in _HOLDERS:
                self._check_key(key)
                self._keys.append(key)
            if type(value) in _HOLDERS:
                label = str(key) if isinstance(key, str | int | float) else "?"
                yield None if label in _SILENT_KEYS else label, value

    def _check_key(self, key: Any) -> None:
        """Whoever loads the file hashes the key, which takes each part as often as it comes."""
        parts = [key]
        for part in parts:
            if type(part) is tuple:
                parts += part
                if len(parts) > MOST_KEY_PARTS:
                    raise LimitError(f"a key in its pickle has more than {MOST_KEY_PARTS:,} parts")
        self._budget.spend_steps(len(parts))


_HOLDERS = frozenset((list, tuple, Pairs, StandIn, Blob, bytes))


def contents(node: StandIn) -> Children:
    """What any object holds. Only what tells its parts apart goes into their names."""
    yield None, node.entries
    for state in node.states or ():
        is_dict_and_slots = type(state) is tuple and len(state) == 2
        yield from ((None, part) for part in (state if is_dict_and_slots else [state]))
    # Protocols 0 and 1 give a class and its base before the content.
    is_alone = len(node.args) == (3 if node.maker == "copyreg._reconstructor" else 1)
    yield None, node.args[-1] if is_alone else node.args
