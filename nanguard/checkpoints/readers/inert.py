"""Reads the structure of a pickle without importing or calling anything that it names.

Every class and function that the pickle asks for is answered with a stand-in that only remembers
what it was given. So a checkpoint with a config object, or a whole pickled model, is read without
the code that made it, and a hostile one does nothing.
"""

from __future__ import annotations

import pickle
import pickletools
import sys
from _compat_pickle import IMPORT_MAPPING as PYTHON2_MODULES  # Protocol 2 writes the old names.
from collections.abc import Iterator
from typing import IO, Any, ClassVar

from nanguard.checkpoints.errors import UnreadableError

# Functions, and classes of the standard library, that pickles call to make plain data.
_DATA_MAKERS = (
    *(f"builtins.{name}" for name in ("set", "frozenset", "complex", "slice", "range", "byte")),
    *(f"builtins.{name}" for name in ("list", "dict", "tuple", "int", "float", "str", "type")),
    *("itertools.", "logging.getLogger", "random.Random", "zoneinfo."),
    *("collections.", "datetime.", "decimal.", "fractions.", "functools.partial", "uuid."),
    *("copyreg._reconstructor", "_codecs.encode", "re._compile", "types.SimpleNamespace"),
    "_operator.getitem",
    *("numpy.core.", "numpy._core.", "numpy.dtype", "numpy.random._pickle.", "numpy.random.bit_"),
    *("torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.serialization._get_layout"),
    "torch.device",
)


class StandIn:
    """Takes the place of an object. Its class takes the place of whatever would have made it."""

    maker: ClassVar[str] = ""
    calls: ClassVar[list[StandIn]]
    args: tuple[Any, ...]
    states: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> StandIn:
        self = super().__new__(cls)
        self.args, self.states, self.entries = args, [], list(kwargs.items())
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.calls.append(self)  # Pickle comes here for a call, but not for a plain instance.

    def __call__(self, *args: Any) -> StandIn:
        raise UnreadableError(f"its pickle calls a result of {self.maker}; nothing was run")

    def __setstate__(self, state: Any) -> None:
        self.states.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, value: Any) -> None:
        self.entries.append((len(self.entries), value))


class Reference(StandIn):
    """Something that is stored outside the pickle. `args` is its persistent id."""

    def __init__(self, *args: Any) -> None:
        """It is no call, so it is not noted as one."""


class Pickle(pickle.Unpickler):
    """The next pickle of a file: its `root`, its `references` and the `calls` that it asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.calls: list[StandIn] = []
        self.references: list[Reference] = []
        self._classes: dict[str, type[StandIn]] = {}
        start = file.tell()
        try:
            _check_opcodes(file)
            end = file.tell()
            file.seek(start)
            self.root = self.load()
        except (pickle.UnpicklingError, ValueError, EOFError) as error:
            raise UnreadableError(f"truncated or damaged: {error}") from error
        file.seek(end)

    def find_class(self, module: str, name: str) -> type[StandIn]:
        maker = f"{PYTHON2_MODULES.get(module, module)}.{name}"
        if maker not in self._classes:
            self._classes[maker] = type(
                "StandIn", (StandIn,), {"maker": maker, "calls": self.calls}
            )
        return self._classes[maker]

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # PyTorch's legacy files put a class's source text beside it.
            return pid[1]
        self.references.append(Reference(*pid))
        return self.references[-1]

    def code(self) -> list[str]:
        """What loading would run beyond making data. Its results, if any, cannot be known."""
        return sorted({call.maker for call in self.calls if not _makes_data(call)})


def _check_opcodes(file: IO[bytes]) -> None:
    """Refuse the two things that get past `find_class`: a registered code, and a vast memo."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.startswith("EXT"):
            raise ValueError("the pickle uses an extension code")
        if opcode.name.endswith("PUT") and (argument or 0) > count + 1:
            raise ValueError(f"the pickle's memo jumps to {argument}")


def _makes_data(call: StandIn) -> bool:
    name = call.maker.rpartition(".")[2]
    if call.maker == "builtins.getattr":  # A bound method. Calling it is refused above.
        return True
    if call.maker.startswith("pathlib."):
        return name.endswith("Path")
    if call.maker.startswith(_DATA_MAKERS):
        return True
    # A library's class, such as an enum: its arguments are all that the file says about it.
    return (
        call.maker.partition(".")[0] not in sys.stdlib_module_names
        and name.lstrip("_")[:1].isupper()
    )


def children(node: Any) -> Iterator[tuple[str | None, Any]]:
    """What a node holds, each under the key that belongs in its dotted name, if any."""
    if isinstance(node, StandIn):
        yield from ((_key(key), value) for key, value in node.entries)
        for state in node.states:
            # A pair is an object's __dict__ and its slots.
            yield from ((None, part) for part in (state if type(state) is tuple else [state]))
        yield from children(node.args) if len(node.args) > 1 else ((None, a) for a in node.args)
    elif isinstance(node, dict):
        yield from ((_key(key), value) for key, value in node.items())
    elif isinstance(node, list | tuple | set | frozenset):
        yield from ((str(index), value) for index, value in enumerate(node))


def _key(key: Any) -> str | None:
    if key in ("_modules", "_parameters", "_buffers"):  # Gives a module's state_dict names.
        return None
    return str(key) if isinstance(key, str | int | float) else "?"
