"""A jaxpr with its `jit` calls inlined, in a form that is easy to analyse, reorder and run."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core, source_info_util

from nanguard.backends.jax import _internals, _versions
from nanguard.backends.jax._compile.markers import ACTIVE, CHECK, LEAVE, OPTIMIZER, marker

CALLBACKS = ("pure_callback", "io_callback", "debug_callback")
_UNSET: Any = object()


@dataclass(eq=False)
class Slot:
    """A variable, or a constant if it has a value."""

    aval: Any
    value: Any = _UNSET
    name: str = ""
    maker: Node | None = None
    label: str = ""  # for an argument, what the script calls it, where JAX does not know

    @property
    def constant(self) -> bool:
        return self.value is not _UNSET

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))


@dataclass(eq=False)
class Node:
    eqn: Any
    ins: list[Slot]
    callers: tuple[Any, ...]  # the equations that enclose this one, innermost first
    outs: list[Slot] = field(default_factory=list)

    @property
    def op(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def unsharded_params(self) -> dict[str, Any]:
        return {key: None if "sharding" in key else value for key, value in self.params.items()}

    @property
    def kind(self) -> str | None:
        """Which marker this is, if it is one."""
        return self.params["kind"] if self.eqn.primitive is marker else None

    @property
    def stack(self) -> Any:
        stack = self.eqn.source_info.name_stack
        for caller in self.callers:
            stack = caller.source_info.name_stack + stack
        return stack

    @property
    def backward(self) -> bool:
        return "transpose" in _internals.scopes_of(self.stack)[1]

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        primitive, traceback = self.eqn.primitive, self.eqn.source_info.traceback
        with source_info_util.user_context(traceback, name_stack=self.stack), self.eqn.ctx.manager:
            results = _versions.bind(primitive, operands, self.params)
        return list(results) if primitive.multiple_results else [results]


@dataclass(eq=False)
class Graph:
    ins: list[Slot]
    nodes: list[Node]
    outs: list[Slot]


class Values(dict[Slot, Any]):
    """What the slots hold during one evaluation."""

    def __missing__(self, slot: Slot) -> Any:
        if not slot.constant:
            raise KeyError(slot)
        return slot.value

    def of(self, slots: Iterable[Slot]) -> list[Any]:
        return [self[slot] for slot in slots]

    def put(self, slots: Iterable[Slot], values: Iterable[Any]) -> Values:
        self.update(zip(slots, values, strict=True))
        return self

    def evaluate(self, nodes: Iterable[Node]) -> Values:
        for node in nodes:
            self.put(node.outs, node.bind(self.of(node.ins)))
        return self


def inline(jaxpr: Any, callers: tuple[Any, ...] = ()) -> Graph:
    """Takes a jaxpr, closed or not."""
    bare = getattr(jaxpr, "jaxpr", jaxpr)
    names = fitting_names(bare.debug_info.arg_names, len(bare.invars))
    ins = [Slot(var.aval, name=name) for var, name in zip(bare.invars, names, strict=True)]
    nodes: list[Node] = []
    return Graph(ins, nodes, _splice(jaxpr, ins, callers, nodes))


def fitting_names(names: Sequence[str | None] | None, count: int) -> list[str]:
    """JAX's names can be out of step, as where a custom derivative has static arguments."""
    fits = isinstance(names, tuple) and len(names) == count
    return [each or "" for each in names or ()] if fits else [""] * count


def _splice(jaxpr: Any, ins: list[Slot], callers: tuple[Any, ...], nodes: list[Node]) -> list[Slot]:
    bare, consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    slots = dict(zip(bare.invars, ins, strict=True))
    slots.update((v, Slot(v.aval, const)) for v, const in zip(bare.constvars, consts, strict=True))

    def read(atom: Any) -> Slot:
        return Slot(atom.aval, atom.val) if isinstance(atom, core.Literal) else slots[atom]

    for eqn in bare.eqns:
        operands = [read(atom) for atom in eqn.invars]
        # No derivative follows, so a checkpoint only hides the markers in it.
        hides = eqn.primitive.name in _versions.CHECKPOINTS and markers_of(eqn) & ACTIVE
        if hides or (eqn.primitive.name in _versions.CALLS and not _pins_shardings(eqn)):
            results = _splice(bodies_of(eqn)[0], operands, (eqn, *callers), nodes)
        else:
            node = Node(eqn, operands, callers)
            results = node.outs = [Slot(var.aval, maker=node) for var in eqn.outvars]
            nodes.append(node)
        slots.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in bare.outvars]


def _pins_shardings(eqn: Any) -> bool:
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    pinned = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    return pinned and not is_marked(eqn)


def bodies_of(eqn: Any) -> list[Any]:
    """The jaxprs that an equation runs; for a `while`, its test and then its body."""
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    candidates = (each for value in eqn.params.values() for each in _spread(value))
    return [each for each in candidates if isinstance(each, core.Jaxpr | core.ClosedJaxpr)]


def _spread(value: Any) -> Iterator[Any]:
    return iter(value if type(value) in (tuple, list) else (value,))


_found: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def markers_in(jaxpr: Any) -> frozenset[str]:
    """The kinds of marker in a jaxpr, at any depth."""
    bare = getattr(jaxpr, "jaxpr", jaxpr)
    if bare not in _found:
        _found[bare] = frozenset().union(*map(markers_of, bare.eqns))
    return _found[bare]


def is_marked(eqn: Any) -> bool:
    return bool(markers_of(eqn) - {CHECK})


def markers_of(eqn: Any) -> frozenset[str]:
    if eqn.primitive is marker:
        kind = eqn.params["kind"]
        real = kind == LEAVE and not eqn.params["tag"].tentative
        return frozenset([kind, OPTIMIZER] if real else [kind])
    if eqn.primitive.name == "cond" and calls_back(eqn, ["pure_callback"]):
        return frozenset([CHECK]).union(*map(markers_in, bodies_of(eqn)))
    return frozenset().union(*map(markers_in, bodies_of(eqn)))


def calls_back(eqn: Any, kinds: Collection[str] = CALLBACKS) -> bool:
    inner = (each for body in bodies_of(eqn) for each in getattr(body, "jaxpr", body).eqns)
    return eqn.primitive.name in kinds or any(calls_back(each, kinds) for each in inner)


def is_output(eqn: Any) -> bool:
    """Whether the equation only prints or logs, which a replay must not do again."""
    return not eqn.outvars and eqn.primitive.name in (*CALLBACKS, "debug_print")


def writes(eqn: Any) -> bool:
    """Whether a replay would repeat an effect on the world, or on a `jax.Ref`."""
    if eqn.primitive.name in ("io_callback", "swap", "addupdate"):
        return not is_output(eqn)
    return any(
        writes(each) for body in bodies_of(eqn) for each in getattr(body, "jaxpr", body).eqns
    )


def silenced(value: Any) -> Any:
    """A jaxpr, or an equation's parameter, without the outputs in it."""
    if type(value) in (tuple, list):
        return type(value)(map(silenced, value))
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr) or not value.effects:
        return value
    if (bare := getattr(value, "jaxpr", value)) is not value:
        return core.ClosedJaxpr(silenced(bare), value.consts)
    kept = [eqn for eqn in value.eqns if not is_output(eqn)]
    return value.replace(eqns=[e.replace(params=silenced_params(e)) for e in kept])


def silenced_params(eqn: Any) -> dict[str, Any]:
    return {key: silenced(each) for key, each in eqn.params.items()} if eqn.effects else eqn.params


def ancestors(slots: Iterable[Slot], stops: Collection[Slot] = ()) -> set[Slot]:
    """These slots, and all that they are computed from, as far back as `stops`."""
    found, pending = set(), list(slots)
    while pending:
        slot = pending.pop()
        if slot not in found:
            found.add(slot)
            pending += slot.maker.ins if slot.maker and slot not in stops else ()
    return found
