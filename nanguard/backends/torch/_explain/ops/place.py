"""Where an operation runs: the user's line, the module, the phase, and the op it differentiates."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from nanguard.backends.torch._explain.ops.stack import EMPTY, Stack, read_stack
from nanguard.backends.torch._internals import tracing as internals
from nanguard.core.sites import Site
from nanguard.diagnosis.trace import Record, Trace, Value


class Place(NamedTuple):
    phase: str
    site: Site | None
    module: str | None
    forward: Record | None = None
    delivers: bool = False  # whether autograd is storing a finished gradient


class Names:
    """The dotted paths of modules, parameters and buffers."""

    def __init__(self, roots: Iterable[torch.nn.Module]) -> None:
        self.has_weights = False
        self._paths: dict[int, str] = {}
        self._tensors: dict[int, tuple[str, str]] = {}
        self._alive: list[object] = []  # so that no id is reused
        self._called = WeakIdKeyDictionary()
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
                self.has_weights |= role == "parameter"

    def call(self, tensor: torch.Tensor, name: str, role: str) -> None:
        self._called[tensor] = role, name

    def as_called(self, tensor: torch.Tensor) -> tuple[str, str]:
        """The role and the name of a tensor that is no part of a model."""
        return self._called.get(tensor, ("input", ""))

    def knows(self, module: torch.nn.Module) -> bool:
        return id(module) in self._paths

    def of_module(self, module: torch.nn.Module) -> str | None:
        if not self.knows(module):
            self.add(module)
        return self._paths[id(module)] or None

    def of_tensor(self, tensor: torch.Tensor) -> tuple[str, str] | None:
        """Its role and its path."""
        return self._tensors.get(id(tensor))


def _tidy(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


class Locator:
    """Autograd numbers its nodes as it makes them, each just before its operation is seen here."""

    def __init__(self, trace: Trace, names: Names, read: Callable[[torch.Tensor], Value]) -> None:
        self.outer: Sequence[tuple[str, int, str]] = ()  # see `read_stack`
        self.passes = 0  # backward passes under way
        self.made_node = False  # whether autograd did so for the operation last located
        self._trace = trace
        self._names = names
        self._read = read
        self._nodes: dict[int, Record] = {}
        self._home = threading.get_ident()
        self._counted = {threading.get_ident(): internals.next_node_number()}
        self._unclaimed: list[int] = []

    def locate(self, stack: Stack) -> Place:
        if stack.compiled:
            self._trace.inexact = "which ran without torch.compile"
        module = self._module(stack)
        node = internals.running_node()
        if node is None:
            updating = stack.optimizer and stack.module is None and not torch.is_grad_enabled()
            place = Place("update" if updating else "forward", stack.site, module)
        else:
            forward = self._nodes.get(internals.node_number(node))
            site, its_module = (forward.site, forward.module) if forward else (None, None)
            if stack.module is not None or stack.checkpoint:  # a recomputation
                place = Place("forward", stack.site or site, module)
            else:
                delivers = stack is EMPTY and self._is_final(internals.receiver(node))
                place = Place("backward", stack.site, its_module, forward, delivers)
        self._count_nodes(stack.function, place)
        return place

    def claim(self, record: Record, *, rebases: bool) -> None:
        """Links a differentiable op to its node. `rebases`: it works in place on a view."""
        if not self._unclaimed:
            return
        # A second derivative is blamed on the operation that the user wrote.
        origin = record.forward or record
        self._link(self._unclaimed.pop(), origin)
        if rebases:  # the next node wraps that one, and is the one that runs
            number = internals.next_node_number()
            self._link(number, origin)
            self._counted[threading.get_ident()] = number + 1

    def kernel(self, function: FrameType, place: Place) -> Callable[[Any], Value]:
        """Describes what a custom function computes outside PyTorch: in NumPy, C++ or Triton."""
        inputs = [*self._arguments(function), *(place.forward.inputs if place.forward else ())]
        name = function.f_locals["cls"].__name__ if "cls" in function.f_locals else "backward"
        details: dict[str, Any] = {
            "phase": place.phase,
            "module": place.module,
            "forward": place.forward,
        }
        site = None if place.forward else read_stack(function, self.outer).site

        def describe(result: Any) -> Value:
            operands = [None] * len(inputs)
            return self._trace.record(
                "other", inputs, operands, [result], name=name, site=site, **details
            ).outputs[0]

        return describe

    def _link(self, number: int, record: Record) -> None:
        """A device's thread numbers its nodes apart. Those of a recomputation seldom run."""
        if threading.get_ident() == self._home or number not in self._nodes:
            self._nodes[number] = record

    def _is_final(self, receiver: torch.Tensor | None) -> bool:
        """Checkpointing runs a backward pass inside another, as far as copies of its inputs."""
        return receiver is not None and (
            self.passes < 2 or isinstance(receiver, torch.nn.Parameter)
        )

    def _count_nodes(self, function: FrameType | None, place: Place) -> None:
        thread, now = threading.get_ident(), internals.next_node_number()
        counted = self._counted.get(thread, max(now - 1, 0))
        self.made_node = counted < now
        if counted >= now:
            return
        self._counted[thread] = now
        # An operation in place may first clone its operand, which makes a second node.
        self._unclaimed = [*self._unclaimed[-1:], *range(max(counted, now - 2), now)]
        if function is not None and not torch.is_grad_enabled():
            self._link(self._unclaimed.pop(), self._custom_function(function, place))

    def _custom_function(self, frame: FrameType, place: Place) -> Record:
        """Stands for the function as a whole. The operations inside it are recorded as usual."""
        inputs = self._arguments(frame)
        return self._trace.record(
            "other",
            inputs,
            [None] * len(inputs),
            [np.zeros((), bool)],
            name=frame.f_locals["cls"].__name__,
            site=read_stack(frame, self.outer).site,
            module=place.module,
        )

    def _arguments(self, frame: FrameType) -> list[Value]:
        given = frame.f_locals["args"]
        return [self._read(internals.underlying(each)) for each in given if torch.is_tensor(each)]

    def _module(self, stack: Stack) -> str | None:
        if stack.module is None or stack.root is None:
            return None
        module = stack.module.f_locals["self"]
        if vars(module).get("batch_first") is False:  # recurrent layers and attention
            self._note_batch(stack.module.f_locals["args"])
        if not self._names.knows(module):
            self._names.add(stack.root.f_locals["self"])
        return self._names.of_module(module)

    def _note_batch(self, args: tuple[object, ...]) -> None:
        first = args[0] if args else None
        if isinstance(first, torch.Tensor) and first.dim() == 3 and not first.is_nested:
            self._trace.batch_size = self._trace.batch_size or first.shape[1]


def follows_gradients(inputs: Sequence[Value]) -> bool:
    return any(value.producer and value.producer.phase != "forward" for value in inputs)
