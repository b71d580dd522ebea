"""Looks at what an update would write, at a cost that does not grow with the number of tensors.

An optimizer does the same to every tensor. So the tensors are grouped by the expression that makes
them, and each expression is compiled once, for its tensors laid end to end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Node, Slot, Values
from nanguard.backends.jax._compile.plan import UpdatePlan
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.core.measurements import Role

# XLA holds the copies of all joined tensors at once. So only those up to a size are joined, and
# of those that one expression makes, only the smallest up to a total. Both are in elements.
_LARGEST_JOINED, _MOST_JOINED = 1 << 16, 1 << 22
# Below this many elements, checking a whole update costs next to nothing.
_LARGE = 1 << 14


class Suspect(NamedTuple):
    """A tensor whose bad elements are counted."""

    role: Role
    name: str
    new: Slot
    old: Slot | None = None  # what it was before; for a gradient, before any clipping
    added: bool = False  # `new` is an update, and `old` the weight that it is added to


def watched(gate: UpdatePlan) -> Iterator[Suspect]:
    """What a gate counts besides the loss and the gradients."""
    given, names = gate.given, gate.tag.update_names
    for name, old, new in gate.buffers:
        yield Suspect(Role.BUFFER, name, new, old)
    for name, new, old in zip(gate.tag.state_names, given.new_state, given.old_state, strict=True):
        if "hyperparams" in name and is_inexact(new.aval):
            yield Suspect(Role.RATE, name.rpartition(".")[2], new)
        elif is_inexact(new.aval) and (gate.tag.hand_written or len(new.shape) > gate.lanes):
            # An optimizer's scalars can be Inf by design, as in a line search.
            yield Suspect(Role.RESULT, name, new, old)
    for at, update in enumerate(() if gate.tag.hand_written else given.updates):
        weight = given.params[at] if given.params else None
        yield Suspect(Role.RESULT, names[at], update, weight, added=weight is not None)
    for name, weight in zip(names, given.params, strict=False):
        yield Suspect(Role.WEIGHT, name, weight)


def at_fault(suspect: Suspect, values: Values) -> tuple[Any, Any]:
    """The tensor, and which of its elements are at fault."""
    new, old = values[suspect.new], None if suspect.old is None else values[suspect.old]
    if suspect.role in (Role.WEIGHT, Role.RATE):
        return new, jnp.isnan(new)  # Inf can be deliberate: a forbidden transition, no clipping
    if suspect.role is Role.GRADIENT:  # with the NaN and Inf that clipping may have hidden
        new = new if old is None else jnp.where(jnp.isfinite(old), new, old)
        return new, measure.spoiled(new)
    if suspect.added:
        new = (old + new).astype(suspect.old.aval.dtype)  # type: ignore[union-attr]
    return new, measure.spoiled(new, old)


class _Member(NamedTuple):
    place: int  # among the suspects
    suspect: Suspect
    nodes: list[Node]  # the deferred ones that make it
    arrays: list[Slot]  # what those start from

    @property
    def size(self) -> int:
        return math.prod(self.suspect.new.shape)

    @property
    def can_join(self) -> bool:
        """A sharded tensor would have to be gathered."""
        split = any(_versions.is_split_by_type(each.aval) for each in self.arrays)
        return 0 < self.size <= _LARGEST_JOINED and not split

    @property
    def is_small(self) -> bool:
        return self.size < _LARGE and self.can_join


class Groups:
    """A gate's suspects, by the expression that makes them. Those of its gradients come first."""

    def __init__(self, gate: UpdatePlan) -> None:
        gradients = zip(gate.tag.optimizer.names, gate.given.gradients, gate.unclipped, strict=True)
        self.suspects = [
            *(Suspect(Role.GRADIENT, n, g, None if g is old else old) for n, g, old in gradients),
            *watched(gate),
        ]
        self._gate, self._deferred = gate, set(gate.deferred)
        self._stored = {*gate.given.old_state, *gate.given.params}
        self._join: dict[tuple[int, ...], Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._scalar = functools.cache(self._scalar_number)
        self._groups: dict[Hashable, list[_Member]] = {}
        for place, suspect in enumerate(self.suspects):
            member, seen = _Member(place, suspect, [], []), dict[Slot, int]()
            roots = [self._describe(each, member, seen) for each in suspect[2:4] if each]
            key = suspect.role, suspect.added, *roots
            self._groups.setdefault(key, []).append(member)

    def squares(self, values: Values, slots: Sequence[Slot]) -> Any:
        """Each tensor's sum of squares."""
        by_dtype: dict[Any, list[_Member]] = {}
        for place, slot in enumerate(slots):
            member = _Member(place, Suspect(Role.GRADIENT, "", slot), [], [slot])
            # On other devices a scatter adds in any order, so that replicas could disagree.
            if member.is_small and jax.default_backend() == "cpu":
                by_dtype.setdefault(slot.aval.dtype, []).append(member)
        sums, places = [], list[int]()
        for run in (_split(members)[0] for members in by_dtype.values()):
            blocks = _end_to_end(values, [each.arrays[0] for each in run], self._join)
            sums.append(jnp.square(measure.widen(blocks).reshape(-1, measure.BLOCK)).sum(axis=1))
            places += (each.place for each in run for _ in range(0, each.size, measure.BLOCK))
        if large := sorted(set(range(len(slots))) - set(places)):
            sums.append(jnp.stack([measure.sum_of_squares(values[slots[at]]) for at in large]))
        if not places:
            return sums[0]
        owners = np.array(places + large, np.int32)
        return jax.ops.segment_sum(jnp.concatenate(sums), owners, len(slots))

    def doubt(self, values: Values, norm: Any) -> Any:
        """Whether anything but the loss and the gradients calls for a closer look.

        Small tensors are checked in full. Reading a large deferred update would cost as much as
        making it, but it works element by element, and is at its worst for gradients of 0 and of
        the whole norm, with empty state. Those show a bad rate, a zero epsilon and an overflow.
        """
        faults = []
        for members in self._groups.values():
            if members[0].suspect.role in (Role.WEIGHT, Role.GRADIENT):
                continue
            small, rest = _split([each for each in members if each.is_small])
            faults += [self._joined(small, values, self._join)[1]] if small else []
            rest += [each for each in members if not each.is_small]
            if rest and rest[0].nodes:
                tried = self._evaluate(rest[0], values, self._extremes(rest, values, norm), 3)
                faults.append(measure.spoiled(tried[rest[0].suspect.new]))
            else:
                faults += [at_fault(each.suspect, values)[1].any() for each in rest]
        return measure.any_of(faults)

    def count(self, values: Values) -> Any:
        """The NaN, +inf and -inf at fault in each suspect, as a matrix."""
        join = dict(self._join)  # What a branch makes must not be seen outside it.
        joined: list[_Member] = []
        apart: list[_Member] = []
        kinds, rows = [], []
        for run, rest in map(_split, self._groups.values()):
            kinds += [measure.kinds(*self._joined(run, values, join))] if run else []
            joined += run
            apart += rest
            counters: dict[Hashable, Any] = {}  # so that tensors of one type are traced once
            for member in rest:
                types = member.suspect.new.aval, *(each.aval for each in member.arrays)
                if types not in counters:
                    counters[types] = jax.jit(functools.partial(_count_alone, member, values))
                rows.append(counters[types](*values.of(member.arrays)))
        if joined:
            sizes = [measure.padded(each.size) for each in joined]
            rows.append(measure.count_parts(jnp.concatenate(kinds), sizes))
        return jnp.concatenate(rows)[np.argsort([each.place for each in (*apart, *joined)])]

    def _joined(self, run: list[_Member], values: Values, known: dict[Any, Any]) -> tuple[Any, Any]:
        """`at_fault` for a run's tensors, end to end. `known` has the arrays joined so far."""
        columns = zip(*(each.arrays for each in run), strict=True)
        arrays, sizes = (
            [_end_to_end(values, each, known) for each in columns],
            [m.size for m in run],
        )
        joined = self._evaluate(run[0], values, arrays, sum(map(measure.padded, sizes)))
        tensor, mask = at_fault(run[0].suspect, joined)
        return tensor, measure.without_padding(mask, sizes)

    def _extremes(self, members: list[_Member], values: Values, norm: Any) -> list[Any]:
        found = []
        for column in zip(*(each.arrays for each in members), strict=True):
            kind, size = self._kind(column[0]), norm
            if kind == "other":
                size = jnp.sqrt(sum(measure.sum_of_squares(values[each]) for each in column))
            numbers = np.array([0, 1, -1], np.float32) * (0 if kind == "stored" else size)
            found.append(jnp.asarray(numbers).astype(column[0].aval.dtype))
        return found

    def _evaluate(self, member: _Member, values: Values, arrays: list[Any], size: int) -> Values:
        """The member's expression, on vectors in the place of its arrays."""
        inside = Values().put(member.arrays, arrays)
        for node in member.nodes:
            operands = [inside[each] if each.shape else values[each] for each in node.ins]
            inside[node.outs[0]] = _bind(node, operands, size)
        for slot in member.suspect[2:4]:
            if slot is not None and slot not in inside:
                inside[slot] = values[slot]
        return inside

    def _describe(self, slot: Slot, member: _Member, seen: dict[Slot, int]) -> int:
        """A number that stands for the slot's expression. It fills in `member` on its way."""
        if slot not in seen:
            node = slot.maker
            if node in self._deferred and node is not None:
                parts = [
                    self._describe(each, member, seen) if each.shape else self._scalar(each)
                    for each in node.ins
                ]
                key: Hashable = (_operation(node), *parts)
                member.nodes.append(node)
            else:
                key = len(member.arrays), slot.aval.dtype, self._kind(slot)
                member.arrays.append(slot)
            seen[slot] = self._numbers.setdefault(key, len(self._numbers))
        return seen[slot]

    def _scalar_number(self, slot: Slot, depth: int = 4) -> int:
        """The same for equal scalars, such as a rate that is converted anew for each tensor."""
        node = slot.maker
        key: Hashable = (
            (slot.aval.dtype, np.asarray(slot.value).tobytes()) if slot.constant else slot
        )
        if depth and node and len(node.outs) == 1 and not any(each.shape for each in node.ins):
            key = (_operation(node), *(self._scalar(each, depth - 1) for each in node.ins))
        return self._numbers.setdefault(key, len(self._numbers))

    def _kind(self, slot: Slot) -> str:
        if slot in self._stored:
            return "stored"
        return "gradient" if slot.maker and slot.maker.kind == markers.ENTER else "other"


def _operation(node: Node) -> Hashable:
    if node.op == "broadcast_in_dim":
        return node.op
    params = node.unsharded_params.items()
    return node.op, *((k, v if isinstance(v, Hashable) else id(v)) for k, v in params)


def _split(members: list[_Member]) -> tuple[list[_Member], list[_Member]]:
    """Those of a group that are joined, and the rest."""
    run, rest, total = list[_Member](), list[_Member](), 0
    for member in sorted(members, key=lambda each: each.size):
        total += member.size * member.can_join
        (run if member.can_join and total <= _MOST_JOINED else rest).append(member)
    return run, rest


def _count_alone(member: _Member, values: Values, *arrays: Any) -> Any:
    whole = Values(values).put(member.arrays, arrays).evaluate(member.nodes)
    return measure.count(measure.kinds(*at_fault(member.suspect, whole)))[None]


def _end_to_end(values: Values, slots: Sequence[Slot], known: dict[Any, Any]) -> Any:
    arrays = values.of(slots)
    key = tuple(map(id, arrays))  # A marker passes a gradient on under another slot.
    if key not in known:
        known[key] = measure.end_to_end(arrays)
    return known[key]


def _bind(node: Node, operands: list[Any], size: int) -> Any:
    if node.op == "broadcast_in_dim":
        return jnp.broadcast_to(operands[0], (size,))
    axes = frozenset().union(*(_versions.varying_axes(jax.typeof(each)) for each in operands))
    operands = [_versions.vary(each, axes) for each in operands]
    return node.eqn.primitive.bind(*operands, **node.unsharded_params)
