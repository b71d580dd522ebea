"""Reads the structure of a pickle without importing or calling anything that it names.

Every call that the pickle asks for is answered with a stand-in that only remembers what it was
given. So a checkpoint with a config object, or a whole pickled model, is read without the code that
made it, and a hostile one does nothing. Python's unpickler is not used even with stand-ins: it
hashes keys, which can overflow the C stack, it cannot be stopped, and it copies every array.
"""

from __future__ import annotations

import codecs
import pickle
import re
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING  # Protocol 2 writes the old names.
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

from nanguard.checkpoints.archives import size_of
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.errors import UnreadableError, truncated
from nanguard.checkpoints.readers.nodes import REFERENCE, Blob, Global, Pairs, StandIn, as_text

_SHORT = 1024  # Longer strings stay in the file.
_LONGEST_INTEGER = 16  # In bytes. Longer ones are no sizes, and arithmetic on them is slow.
_BATCH = 1000  # Python writes a list's items in batches of this many.
_FRAME = rb"(?:\x95.{8})?"
_NUMBERS = re.compile(
    rb"%b\((?:%b(?:G.{8}|J.{4}|M..|K.)){%d}%be" % (_FRAME, _FRAME, _BATCH, _FRAME), re.DOTALL
)


class Pickle:
    """The next pickle of a file: its `root`, and the `calls` that it asked for."""

    def __init__(self, file: IO[bytes], budget: Budget) -> None:
        self.calls: list[StandIn] = []
        self._file, self._read, self._size, self._budget = file, file.read, size_of(file), budget
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        budget.spend_steps(16)
        try:
            self.root = self._run()
        except (LookupError, ValueError, TypeError, AttributeError, struct.error) as error:
            where = f"at byte {file.tell():,} of {self._size:,}"
            raise UnreadableError(f"truncated or damaged: its pickle fails {where}") from error

    def _run(self) -> Any:
        read, budget, actions, stop = self._read, self._budget, _ACTIONS, pickle.STOP
        while True:
            for done in range(_BATCH):
                if (opcode := read(1)) == stop:
                    budget.spend_steps(done)
                    return self._stack.pop()
                actions[opcode](self)
            budget.spend_steps(_BATCH)

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        self._budget.spend_steps(1)
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _last(self, count: int) -> list[Any]:
        if len(items := self._stack[-count:]) < count:
            raise ValueError
        del self._stack[-count:]
        return items

    def _count(self, width: int) -> int:
        return int.from_bytes(self._read(width), "little")

    def _line(self) -> str:
        self._budget.spend_steps(2)
        line = self._file.readline(_SHORT)
        if not line.endswith(b"\n"):
            raise ValueError
        return line[:-1].decode()

    def _put(self, index: int) -> None:
        if not 0 <= index < 1 << 32:  # Larger numbers can be chosen so that their hashes collide.
            raise ValueError
        self._memo[index] = self._stack[-1]

    def _string(self, size: int, codec: str | None, is_text: bool) -> None:
        if size <= _SHORT:
            data = self._read(size)
            self._push(data.decode(codec or "latin1", "surrogatepass") if is_text else data)
            return
        start = self._file.tell()
        if start + size > self._size:
            raise truncated("a string of its pickle", start + size - self._size)
        self._budget.spend_steps(8)
        self._file.seek(start + size)
        self._push(Blob(self._file, start, size, codec, is_text and codec is not None))

    def _escaped(self, codec: str, quotes: int) -> None:
        """Protocol 0 writes a string as one line."""
        self._budget.spend_steps(4)
        line = self._file.readline(_SHORT)
        if line.endswith(b"\n"):
            self._push(codecs.decode(line[quotes : -1 - quotes], codec))
            return
        start = self._file.tell() - len(line) + quotes
        while line and not line.endswith(b"\n"):
            line = self._file.readline(1 << 20)
        self._push(Blob(self._file, start, self._file.tell() - start - 1 - quotes, codec, True))

    def _long(self, size: int) -> None:
        if size > _LONGEST_INTEGER:
            self._file.seek(size, 1)
            self._push(None)
        else:
            self._push(int.from_bytes(self._read(size), "little", signed=True))

    def _decimal(self) -> None:
        digits = self._line().removesuffix("L")
        self._push(int(digits) if len(digits) <= 2 * _LONGEST_INTEGER else None)

    def _global(self, module: Any, name: Any) -> Global:
        self._budget.spend_steps(4)
        module, name = as_text(module), as_text(name)
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        if module == "joblib.numpy_pickle":  # Its arrays lie between the opcodes.
            raise UnreadableError("a joblib file, which is not read; save with pickle to scan it")
        return Global(f"{module}.{name}")

    def _make(self, maker: Any, args: Any, keywords: Any = None) -> StandIn:
        if type(args) is not tuple:
            raise TypeError
        self._budget.spend_steps(2)
        if isinstance(maker, Global):
            return StandIn(maker.name, args, None if keywords is None else [keywords])
        return StandIn(_result_of(maker), args, [maker, keywords])

    def _call(self, maker: Any, args: Any) -> None:
        made = self._make(maker, args)
        if made.maker == "_codecs.encode" and len(args) == 2 and args[1] == "latin1":
            text = args[0]  # This is how protocols 0 to 2 write bytes.
            self._budget.spend_steps(4)
            is_long = isinstance(text, Blob)
            self._push(replace(text, is_text=False) if is_long else text.encode("latin1"))
        else:
            self.calls.append(made)
            self._push(made)

    def _instance(self, maker: Any, *args: Any) -> None:
        self._call(maker, args)

    def _reference(self, key: Any) -> None:
        key = key if type(key) is tuple else (key,)
        if key[0] == "module":  # PyTorch's legacy files put a class's source text beside it.
            self._push(key[1])
        else:
            self._call(Global(REFERENCE), key)

    def _build(self) -> None:
        state, target = self._stack.pop(), self._stack[-1]
        if target.states is None:
            target.states = []
        target.states.append(state)

    def _set_items(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, StandIn):
            target.entries = target.entries or Pairs()
            target = target.entries
        if type(target) is not Pairs or len(items) % 2:
            raise TypeError
        target += items

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is list:
            target += items
            if len(items) == _BATCH and type(items[-1]) in (int, float):
                self._skip_numbers(target)
        else:
            self._budget.spend_steps(3)
            numbered = enumerate(items, len(target.entries or ()) // 2)
            self._set_items([part for pair in numbered for part in pair])

    def _skip_numbers(self, target: list[Any]) -> None:
        """Plain numbers are not judged, and a history of losses can hold millions."""
        while True:
            start = self._file.tell()
            batch = _NUMBERS.match(self._read(10 * _BATCH))
            self._file.seek(start + (batch.end() if batch else 0))
            if not batch:
                return
            self._budget.spend_steps(_BATCH // 4)
            target += [None] * _BATCH

    def _refuse(self, what: str) -> None:
        raise UnreadableError(f"its pickle uses {what}, which is not in the file")


def _result_of(maker: StandIn) -> str:
    """The name of what is called when the pickle calls an object that it has made."""
    if maker.maker == "functools.partial" and maker.states:
        function = maker.states[-1][0]
        if isinstance(function, Global):
            return function.name
    return f"a result of {maker.maker.removeprefix('a result of ')}"


def _members(items: list[Any]) -> Pairs:
    pairs = Pairs([None] * (2 * len(items)))
    pairs[::2] = items
    return pairs


_INT, _FLOAT = struct.Struct("<i").unpack, struct.Struct(">d").unpack

# A short read needs no check of its own: the next opcode is then missing.
_ACTIONS: dict[bytes, Callable[[Pickle], object]] = {
    pickle.PROTO: lambda p: p._read(1),
    pickle.FRAME: lambda p: p._read(8),
    pickle.MARK: Pickle._mark,
    pickle.POP: lambda p: p._stack.pop() if p._stack else p._marked(),
    pickle.POP_MARK: Pickle._marked,
    pickle.DUP: lambda p: p._stack.append(p._stack[-1]),
    pickle.PUT: lambda p: p._put(int(p._line())),
    pickle.BINPUT: lambda p: p._memo.__setitem__(p._read(1)[0], p._stack[-1]),
    pickle.LONG_BINPUT: lambda p: p._memo.__setitem__(_INT(p._read(4))[0], p._stack[-1]),
    pickle.MEMOIZE: lambda p: p._memo.__setitem__(len(p._memo), p._stack[-1]),
    pickle.GET: lambda p: p._stack.append(p._memo[int(p._line())]),
    pickle.BINGET: lambda p: p._stack.append(p._memo[p._read(1)[0]]),
    pickle.LONG_BINGET: lambda p: p._stack.append(p._memo[_INT(p._read(4))[0]]),
    pickle.NONE: lambda p: p._stack.append(None),
    pickle.NEWTRUE: lambda p: p._stack.append(True),
    pickle.NEWFALSE: lambda p: p._stack.append(False),
    pickle.INT: Pickle._decimal,
    pickle.LONG: Pickle._decimal,
    pickle.BININT: lambda p: p._stack.append(_INT(p._read(4))[0]),
    pickle.BININT1: lambda p: p._stack.append(p._read(1)[0]),
    pickle.BININT2: lambda p: p._stack.append(p._count(2)),
    pickle.LONG1: lambda p: p._long(p._count(1)),
    pickle.LONG4: lambda p: p._long(p._count(4)),
    pickle.FLOAT: lambda p: p._stack.append(float(p._line())),
    pickle.BINFLOAT: lambda p: p._stack.append(_FLOAT(p._read(8))[0]),
    pickle.STRING: lambda p: p._escaped("unicode-escape", 1),
    pickle.UNICODE: lambda p: p._escaped("raw-unicode-escape", 0),
    pickle.SHORT_BINSTRING: lambda p: p._string(p._count(1), None, True),
    pickle.BINSTRING: lambda p: p._string(p._count(4), None, True),
    pickle.SHORT_BINUNICODE: lambda p: p._string(p._count(1), "utf-8", True),
    pickle.BINUNICODE: lambda p: p._string(p._count(4), "utf-8", True),
    pickle.BINUNICODE8: lambda p: p._string(p._count(8), "utf-8", True),
    pickle.SHORT_BINBYTES: lambda p: p._string(p._count(1), None, False),
    pickle.BINBYTES: lambda p: p._string(p._count(4), None, False),
    pickle.BINBYTES8: lambda p: p._string(p._count(8), None, False),
    pickle.BYTEARRAY8: lambda p: p._string(p._count(8), None, False),
    pickle.EMPTY_TUPLE: lambda p: p._stack.append(()),
    pickle.TUPLE1: lambda p: p._stack.append((p._stack.pop(),)),
    pickle.TUPLE2: lambda p: p._stack.append(tuple(p._last(2))),
    pickle.TUPLE3: lambda p: p._stack.append(tuple(p._last(3))),
    pickle.TUPLE: lambda p: p._push(tuple(p._marked())),
    pickle.EMPTY_LIST: lambda p: p._stack.append([]),
    pickle.LIST: lambda p: p._push(p._marked()),
    pickle.APPEND: lambda p: p._append([p._stack.pop()]),
    pickle.APPENDS: lambda p: p._append(p._marked()),
    pickle.EMPTY_DICT: lambda p: p._stack.append(Pairs()),
    pickle.DICT: lambda p: p._push(Pairs(p._marked())),
    pickle.SETITEM: lambda p: p._set_items(p._last(2)),
    pickle.SETITEMS: lambda p: p._set_items(p._marked()),
    pickle.EMPTY_SET: lambda p: p._stack.append(Pairs()),
    pickle.ADDITEMS: lambda p: p._set_items(_members(p._marked())),
    pickle.FROZENSET: lambda p: p._push(_members(p._marked())),
    pickle.GLOBAL: lambda p: p._push(p._global(p._line(), p._line())),
    pickle.STACK_GLOBAL: lambda p: p._push(p._global(*p._last(2))),
    pickle.REDUCE: lambda p: p._call(*p._last(2)),
    pickle.INST: lambda p: p._instance(p._global(p._line(), p._line()), *p._marked()),
    pickle.OBJ: lambda p: p._instance(*p._marked()),
    pickle.NEWOBJ: lambda p: p._push(p._make(*p._last(2))),
    pickle.NEWOBJ_EX: lambda p: p._push(p._make(*p._last(3))),
    pickle.BUILD: Pickle._build,
    pickle.PERSID: lambda p: p._reference(p._line()),
    pickle.BINPERSID: lambda p: p._reference(p._stack.pop()),
    pickle.NEXT_BUFFER: lambda p: p._refuse("an out-of-band buffer"),
    **dict.fromkeys(
        (pickle.EXT1, pickle.EXT2, pickle.EXT4), lambda p: p._refuse("a registered extension")
    ),
}
