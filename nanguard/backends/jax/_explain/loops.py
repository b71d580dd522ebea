"""Finds the iteration of a compiled loop that holds a bad step, and what that was given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from nanguard.backends.jax._compile.graph import Graph, Node, Slot, Values, ancestors, silenced
from nanguard.backends.jax._compile.plan import JaxprPlan
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._compile.rewrite import GuardCarry, split_scan, split_while
from nanguard.backends.jax._explain.interpreter import Interpreter
from nanguard.backends.jax._explain.values import Place, TracedArray
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._versions import plain
from nanguard.core.scan import measure
from nanguard.diagnosis.limits import current_limit


class Level(NamedTuple):
    """The whole call, or one iteration of a loop in the level before."""

    plan: JaxprPlan
    args: Sequence[Any]
    place: Place
    values: Values  # as far as the level has been run
    loop: Node | None = None
    position: int = 0  # in what the loop scans over
    is_first: bool = True


class Seeker:
    """Runs compiled loops forward to one step, with their prints and logging left out."""

    def __init__(self, program: Program, optimizer: ProtectedOptimizer, step: int) -> None:
        self._program, self._step = program, step
        self._journal = list(program.layouts).index(optimizer)

    def seek(self, head: Any, args: Sequence[Any]) -> list[Level]:
        """The levels around the step, outermost first."""
        levels = [Level(self._program.plan, args, Place(), Values())]
        carry = self._program.open(jax.numpy.asarray(head)) if self._program.loops else None
        while carry is not None:
            carry = self._descend(levels, carry)
        return levels

    def _descend(self, levels: list[Level], guard_carry: GuardCarry) -> GuardCarry | None:
        """Adds the level below the last, if any, and returns the guards' state at its start."""
        plan, args, place, values, *_ = levels[-1]
        values.put(plan.graph.ins, args)
        for node in () if plan.gates else plan.graph.nodes:
            current_limit().check()
            operands = values.of(node.ins)
            if node.op in ("scan", "while") and node in plan.bodies:
                body = plan.bodies[node][0]
                for count, (at, before, given, after) in enumerate(
                    self._iterate(node, body, guard_carry, operands)
                ):
                    if self._passed(after):
                        within = place.within(f"in iteration {count} of the training loop")
                        levels.append(Level(body, given, within, Values(), node, at, not count))
                        return before
            guard_carry, results = self._program.silent.apply(plan, node, guard_carry, operands)
            if self._passed(guard_carry):
                break
            values.put(node.outs, results)
        return None

    def _passed(self, guard_carry: GuardCarry) -> bool:
        return np.asarray(guard_carry.journals[self._journal].counters)[0] > self._step

    def _iterate(
        self, node: Node, body: JaxprPlan, guard_carry: GuardCarry, operands: Any
    ) -> Iterator[Any]:
        """Each iteration's index, the guards' state, its arguments, and that state after it."""
        if not body.all_gates():
            return
        advance = self._program.iteration(body)
        if node.op == "scan":
            consts, carry, xs = split_scan(node, operands)
            order = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
            items: Any = ((at, [each[at] for each in xs]) for at in order)
        else:
            tested, consts, carry = split_while(node, operands)
            test = jax.jit(jaxpr_as_fun(silenced(node.params["cond_jaxpr"])))
            items = iter(lambda: (0, []) if test(*tested, *carry)[0].any() else None, None)
        for at, item in items:
            current_limit().check()
            given = [*consts, *carry, *item]
            after, results = advance(guard_carry, given)
            yield at, guard_carry, given, after
            guard_carry, carry = after, results[: len(carry)]


def entering(
    interpreter: Interpreter, outer: Level, leaves: list[TracedArray], inner: Level
) -> list[Any]:
    """Traces what has made the non-finite arguments of `inner`. The others are None."""
    loop = inner.loop
    assert loop is not None
    slots = loop.ins[len(loop.ins) - len(inner.args) :]
    scanned = len(split_scan(loop, loop.ins)[2]) if loop.op == "scan" else 0
    carried = {pair.old for pair in inner.plan.pairs}

    def comes_from_outside(at: int) -> bool:
        """What the loop carries may have become bad in an earlier iteration."""
        before, now = plain(outer.values[slots[at]]), plain(inner.args[at])
        same = inner.is_first or at not in carried or measure(before)[:3] == measure(now)[:3]
        return same and not measure(before).finite

    bad = [
        at
        for at, each in enumerate(inner.args)
        if is_inexact(each) and not measure(plain(each)).finite and comes_from_outside(at)
    ]
    graph = outer.plan.graph
    found: list[Any] = [None] * len(inner.args)
    needed = _made_since_last_update(outer, [slots[at] for at in bad])
    nodes = [node for node in graph.nodes if not needed.isdisjoint(node.outs)]
    given = dict(zip(graph.ins, leaves, strict=True))
    for slot in {*(s for node in nodes for s in node.ins), *(slots[at] for at in bad)} - needed:
        if slot not in given and not slot.constant:
            given[slot] = interpreter.leaf(outer.values[slot], "state", "an earlier loop's result")
    part = Graph(list(given), nodes, [slots[at] for at in bad])
    results = interpreter.evaluate(part, list(given.values()), outer.place)
    for at, whole in zip(bad, results, strict=True):
        if at < len(slots) - scanned:
            found[at] = whole
        elif whole.value.producer is not None:  # Plain data is best named by itself, as a batch.
            found[at] = interpreter.item(loop, whole, inner.position, inner.place)
    return found


def _made_since_last_update(level: Level, slots: list[Slot]) -> set[Slot]:
    """The slots' ancestors that are computed, short of any loop that updates."""
    stops = {s for node, b in level.plan.bodies.items() if b[0].all_gates() for s in node.outs}
    return {slot for slot in ancestors(slots, stops) if slot.maker} - stops
