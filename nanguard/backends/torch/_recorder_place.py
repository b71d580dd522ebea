"""Where an operation runs: the user's line, the module, the phase, and the op it differentiates."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from nanguard.backends.torch import _recorder_internals as internals
from nanguard.core.sites import Site, current_site, site_among
from nanguard.diagnosis.trace import Record, Trace, Value

_TORCH = Path(torch.__file__).parent


class Place(NamedTuple):
    phase: str
    site: Site | None
    module: str | None
    forward: Record | None = None
    delivers: bool = False  # whether autograd is storing a finished gradient


class _Library(Enum):
    OPTIMIZER = auto()
    CHECKPOINT = auto()


@functools.cache
def _library_of(file: str) -> _Library | None:
    path = Path(file)
    if _TORCH / "optim" in path.parents:
        return _Library.OPTIMIZER
    if path == _TORCH / "utils" / "checkpoint.py":
        return _Library.CHECKPOINT
    return None


class Names:
    """The dotted paths of modules, parameters and buffers."""

    def __init__(self, roots: Iterable[torch.nn.Module]) -> None:
        self._paths: dict[int, str] = {}
        self._tensors: dict[int, tuple[str, str]] = {}
        self._alive: list[object] = []  # so that no id is reused
        for root in roots:
            self.add(root)

    def add(self, root: torch.nn.Module) -> None:
        for path, module in root.named_modules():
            self._paths.setdefault(id(module), _tidy(path))
            self._alive.append(module)
        for role, named in (("parameter", root.named_parameters), ("state", root.named_buffers)):
            for path, tensor in named():
                self._tensors.setdefault(id(tensor), (role, _tidy(path)))
                self._alive.append(tensor)

    def of_module(self, module: torch.nn.Module) -> str | None:
        if id(module) not in self._paths:
            self.add(module)
        return self._paths[id(module)] or None

    def of_tensor(self, tensor: torch.Tensor) -> tuple[str, str] | None:
        """Its role and its path."""
        return self._tensors.get(id(tensor))


def _tidy(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


class _Stack(NamedTuple):
    """The Python frames of an operation, as far as autograd's engine if that called it."""

    modules: list[FrameType]
    function: FrameType | None
    libraries: set[_Library | None]


def _read_stack(frame: FrameType | None) -> _Stack:
    modules, function, libraries = [], None, set()
    while frame is not None and (code := frame.f_code) is not internals.ENGINE_CALL:
        if code is internals.MODULE_CALL:
            modules.append(frame)
        elif code is internals.FUNCTION_APPLY:
            function = function or frame
        libraries.add(_library_of(code.co_filename))
        frame = frame.f_back
    return _Stack(modules, function, libraries)


class Locator:
    """Autograd numbers its nodes as it makes them, each just before its operation is seen here."""

    def __init__(self, trace: Trace, names: Names) -> None:
        self.passes = 0  # backward passes under way
        self._trace = trace
        self._names = names
        self._nodes: dict[int, Record] = {}
        self._counted = {threading.get_ident(): internals.next_node_number()}
        self._unclaimed: list[int] = []

    def locate(self, caller: FrameType | None) -> Place:
        stack = _read_stack(caller)
        module = self._module(stack.modules)
        node = internals.running_node()
        if node is None:
            updating = _Library.OPTIMIZER in stack.libraries and not torch.is_grad_enabled()
            phase = "update" if updating and not stack.modules else "forward"
            place = Place(phase, current_site(caller) if caller else None, module)
        else:
            forward = self._nodes.get(internals.node_number(node))
            site = _site_before_engine(caller) if stack.libraries else None
            if stack.modules or _Library.CHECKPOINT in stack.libraries:  # a recomputation
                place = Place("forward", site or (forward and forward.site), module)
            else:
                delivers = not stack.libraries and self._is_final(internals.receiver(node))
                place = Place("backward", site, forward and forward.module, forward, delivers)
        self._count_nodes(stack.function, place)
        return place

    def claim(self, record: Record, *, rebases: bool) -> None:
        """Links a differentiable op to its node. `rebases`: it works in place on a view."""
        if not self._unclaimed:
            return
        # A second derivative is blamed on the operation that the user wrote.
        origin = record.forward or record
        self._nodes[self._unclaimed.pop()] = origin
        if rebases:  # the next node wraps that one, and is the one that runs
            number = internals.next_node_number()
            self._nodes[number] = origin
            self._counted[threading.get_ident()] = number + 1

    def _is_final(self, receiver: torch.Tensor | None) -> bool:
        """Checkpointing runs a backward pass inside another, as far as copies of its inputs."""
        return receiver is not None and (
            self.passes < 2 or isinstance(receiver, torch.nn.Parameter)
        )

    def _count_nodes(self, function: FrameType | None, place: Place) -> None:
        thread, now = threading.get_ident(), internals.next_node_number()
        counted = self._counted.get(thread, max(now - 1, 0))
        if counted >= now:
            return
        self._counted[thread] = now
        # An operation in place may first clone its operand, which makes a second node.
        self._unclaimed = [*self._unclaimed[-1:], *range(max(counted, now - 2), now)]
        if function is not None and not torch.is_grad_enabled():
            self._nodes[self._unclaimed.pop()] = self._custom_function(function, place)

    def _custom_function(self, frame: FrameType, place: Place) -> Record:
        name, site = frame.f_locals["cls"].__name__, current_site(frame)
        return self._trace.record("other", [], [], [], name=name, site=site, module=place.module)

    def _module(self, calls: list[FrameType]) -> str | None:
        if len(calls) > 1:
            self._names.of_module(calls[-1].f_locals["self"])
        return self._names.of_module(calls[0].f_locals["self"]) if calls else None


def _site_before_engine(frame: FrameType | None) -> Site | None:
    """The user's line in a hand-written derivative or a hook; not the line that began backward."""
    entries = []
    while frame is not None and frame.f_code is not internals.ENGINE_CALL:
        entries.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return site_among(entries)


def follows_gradients(inputs: Sequence[Value]) -> bool:
    return any(value.producer and value.producer.phase != "forward" for value in inputs)
