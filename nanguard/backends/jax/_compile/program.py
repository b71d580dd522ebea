"""A compiled function that holds markers, compiled again with its gates and their journals."""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format
from jax.extend.core import jaxpr_as_fun

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Node, markers_in, markers_of
from nanguard.backends.jax._compile.pairs import CARRY, WEIGHT, dotted
from nanguard.backends.jax._compile.plan import (
    JaxprPlan,
    checked_losses,
    plan_step,
    result_names,
    running_statistics,
)
from nanguard.backends.jax._compile.rewrite import GuardCarry, Rewriter
from nanguard.backends.jax._leaves import Shapes, is_deleted, is_inexact
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._protect.suspects import watched
from nanguard.backends.jax._protect.transform import is_model
from nanguard.backends.jax._protect.update import choose
from nanguard.core import decision, journal, rules
from nanguard.core.journal import Journal, Layout
from nanguard.core.measurements import Role

# Donated arguments that a skip does not give back are kept for the replay, up to this size.
_MOST_KEPT_BYTES = 64 << 20
_STATE = len(decision.flatten(decision.State()))


class RewriteError(Exception):
    """The guarded form of a function could not be traced. The call has not begun."""


class Record(NamedTuple):
    """What a call tells the host."""

    loss: float | None  # the mean of those that no update has taken
    scale: float
    journals: list[Journal]
    notes: list[list[int]]


class Program:
    """The guarded form of one compiled function, made from the parameters of its equation."""

    def __init__(self, parameters: dict[str, Any], holds_statistics: bool = False) -> None:
        """With `holds_statistics`, one that leaves its update to a later call returns the old
        running statistics if its loss is bad. That update will be skipped, and cannot reach them.
        """
        self.plan = plan = plan_step(parameters["jaxpr"])
        nodes, gates = list(plan.all_nodes()), plan.all_gates()
        self.updated = list(dict.fromkeys(gate.tag.optimizer for gate in gates))
        # Without `jit`, what comes before an update is a program of its own.
        entered = [node.params["tag"] for node in nodes if node.kind == markers.ENTER]
        optimizers = [*self.updated, *(tag.optimizer for tag in entered if not tag.tentative)]
        self.supervisors = list(dict.fromkeys(each.supervisor for each in optimizers))
        self._scaled = any(node.kind == markers.SCALE for node in nodes)
        self.layouts = {optimizer: self._layout(optimizer) for optimizer in optimizers}
        self.losses = list(dict.fromkeys(n.params["tag"] for n in nodes if n.kind == markers.LOSS))
        self.loops = any(
            node.op in ("scan", "while") and body.all_gates() for node, body in self._bodies()
        )
        self.differentiates = any(node.backward for node in nodes)
        self.state = [pair for pair in plan.pairs if pair.role != CARRY]
        # Whether the weights go in and out, so that the graph can make a skip whole by itself.
        self.carries_weights = any(pair.role == WEIGHT for pair in plan.pairs)
        self.weights = {each: self._weights(each) for each in self.updated}
        self.unpaired = self._unpaired_results()
        self.data = sorted(set(range(len(plan.graph.ins))) - {pair.old for pair in self.state})
        self.name, self.result_names = parameters["name"], result_names(parameters["jaxpr"])
        self.only_zeroes = not self.carries_weights and any(g.tag.hand_written for g in gates)
        self.has_run = False
        self.unguarded = False  # its guarded form could not be run
        self.evaluates = False  # a NaN among its scalar results is worth a warning
        self.loses_results = False  # the script donates them elsewhere before its next step
        # Where an update is, that no gate reaches.
        self.hidden_in = next(
            (n.op for p in plan.walk() for n in p.graph.nodes if _hides_update(n, p)), None
        )
        self.trains_refs = bool(self.losses) and not gates and any(map(_writes_floats, nodes))
        trains = holds_statistics and not gates and any(map(_is_of_a_model, self.losses))
        self._statistics = running_statistics(plan) if trains else []
        self.checked_losses = checked_losses(plan)
        self.may_raise = markers.CHECK in markers_in(parameters["jaxpr"])
        # Whether a skip returns the state as it came, which then need not be kept for a replay.
        self.skips_whole = not (
            self.loops or self.may_raise or any(gate.lanes for gate in gates)
        ) and all(each.policy.action in ("skip", "raise") for each in self.updated)
        steps = journal.STEP_ROWS if self.loops else max(len(gates), 1)
        self._blanks = [journal.blank(each, most_steps=steps) for each in self.layouts.values()]
        self._head = struct.Struct(f"={2 + _STATE * len(self.layouts)}f{2 * len(self.layouts)}i")
        self.donated = self._donated(parameters["donated_invars"])
        losses = list(dict.fromkeys([None, *self.losses]))
        self.rewriter = Rewriter(self.layouts, losses, self.loops or bool(self.donated))
        self.silent = dataclasses.replace(self.rewriter, silent=True)
        self._shardings = [_placement(None, each) for each in parameters["in_shardings"]]
        self._manual = any(node.op == "shard_map" for node in nodes)
        self.run, self.run_plain = self._compile(parameters)
        self._iterations: dict[JaxprPlan, Any] = {}

    def head(self, losses: Sequence[float]) -> np.ndarray:
        """The host's state as one array, which is one transfer. int32 travels as its bits."""
        total = (rules.mean_loss(losses) or 0.0) * len(losses) if losses else 0.0
        numbers = [total * math.inf if abs(total) > journal.LARGEST else total, len(losses)]
        counts: list[int] = []
        for optimizer in self.layouts:
            tracker = optimizer.tracker
            numbers += decision.flatten(tracker.state)
            counts += tracker.step, optimizer in self.updated and tracker.verification_due()
        return np.frombuffer(self._head.pack(*numbers, *counts), np.int32)

    def open(self, head: Any, earlier: Any = None) -> GuardCarry:
        """The host reads the journals between any two calls, so each call starts on blank ones.

        `earlier` is the record of a call that took the gradients, which need not have ended.
        """
        floats = jax.lax.bitcast_convert_type(head, jnp.float32)
        counts, journals = head[2 + _STATE * len(self.layouts) :], []
        for at, blank in enumerate(self._blanks):
            rings = [jnp.zeros(each.shape, each.dtype) for each in blank[2:]]
            counters = jnp.stack([counts[2 * at], jnp.int32(0)])
            journals.append(Journal(counters, floats[2 + _STATE * at :][:_STATE], *rings))
        loss = floats[:2]
        if earlier is not None:
            loss = jax.lax.bitcast_convert_type(earlier[:2], jnp.float32)
        losses = jnp.pad(loss[None], ((0, len(self.rewriter.losses) - 1), (0, 0))).astype(float)
        notes = np.zeros((len(journals), 2), bool)
        return GuardCarry(tuple(journals), counts[1::2] > 0, losses, jnp.float32(0), notes)

    def read(self, record: Any) -> Record:
        """Waits for a call, and takes apart the one array that it has made for the host."""
        flat = np.asarray(record)
        floats, journals, end = flat.view(np.float32), [], 3 + 2 * len(self._blanks)
        notes = flat[3:end].reshape(-1, 2).tolist()
        for blank in self._blanks:
            parts = []
            for each in blank:
                start, end = end, end + each.size
                parts.append(
                    (flat if each.dtype == np.int32 else floats)[start:end].reshape(each.shape)
                )
            journals.append(Journal(*parts))
        total, count, scale = floats[:3].tolist()
        return Record(total / count if count else None, scale, journals, notes)

    def note_late_read(self, results: Sequence[Any]) -> None:
        """A replay needs the state that a skip returns, so it cannot wait if that gets donated."""
        for pair in self.state[:1] + self.state[-1:]:
            self.loses_results |= is_deleted(results[pair.new])

    def splits(self, args: Sequence[Any]) -> list[tuple[Any, tuple[int, ...]]]:
        """The sharding and the shape of each argument that is data, and not on every device."""
        state = {pair.old for pair in self.state}
        found = [
            (pinned or getattr(each, "sharding", None), np.shape(each))
            for at, (pinned, each) in enumerate(zip(self._shardings, args, strict=True))
            if at not in state and each is not None and not self._manual
        ]
        return [each for each in found if each[0] and not each[0].is_fully_replicated]

    def iteration(self, body: JaxprPlan) -> Any:
        """One turn of a loop, compiled by itself, for a replay to find its way with."""
        if body not in self._iterations:
            self._iterations[body] = jax.jit(functools.partial(self.silent.run, body))
        return self._iterations[body]

    def _bodies(self) -> list[Any]:
        plans = self.plan.walk()
        return [
            (node, body) for plan in plans for node, each in plan.bodies.items() for body in each
        ]

    def _layout(self, optimizer: ProtectedOptimizer) -> Layout:
        gates = [gate for gate in self.plan.all_gates() if gate.tag.optimizer is optimizer]
        others = [(role, name) for gate in gates for role, name, *_ in watched(gate)]
        others += [(Role.SCALE, "loss scale")] if self._scaled else []
        site = gates[0].tag.site if gates else None
        return Layout(optimizer.names, list(dict.fromkeys(others)), site)

    def _weights(self, optimizer: ProtectedOptimizer) -> dict[str, int]:
        """The optimizer's weights by name, as places in `state`."""
        gates = [gate for gate in self.plan.all_gates() if gate.tag.optimizer is optimizer]
        owners, names, found = {gate.node for gate in gates}, dict[Any, str](), dict[str, int]()
        for gate in gates:
            names.update(zip(gate.given.params, gate.tag.update_names, strict=False))
        mine = [
            (at, p) for at, p in enumerate(self.state) if p.role == WEIGHT and p.owner in owners
        ]
        ins = self.plan.graph.ins
        # An average of the weights also takes the updates.
        for at, pair in [each for each in mine if ins[each[1].old] in names] or mine:
            name = names.get(ins[pair.old]) or dotted(ins[pair.old].name) or str(at)
            found[name + f".{at}" * (name in found)] = at
        return found

    def _unpaired_results(self) -> list[int]:
        """Results that may be a loss, or state that only the user's loop shows to be so."""
        paired = {pair.new for pair in self.plan.pairs}
        outs = enumerate(self.plan.graph.outs)
        return [at for at, slot in outs if at not in paired and is_inexact(slot.aval)]

    def _donated(self, wishes: Sequence[bool]) -> list[int]:
        wanted = [at for at, wish in enumerate(wishes) if wish]
        policies = [optimizer.policy for optimizer in self.updated]
        returned = {pair.old for pair in self.state} if self.skips_whole else set()
        lost = [self.plan.graph.ins[at].aval for at in wanted if at not in returned]
        size = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in lost)
        keep = size <= _MOST_KEPT_BYTES and any(each.replay for each in policies)
        return [at for at in wanted if at in returned or not keep]

    def _compile(self, parameters: dict[str, Any]) -> tuple[Any, Any]:
        """The function with its checks, and without them. Each compiles at its first call."""
        original: Any = weakref.ref(parameters["jaxpr"])  # This program ends when that does.

        def plain(head: None, earlier: None, *args: Any) -> Any:
            return *jaxpr_as_fun(original())(*args), None

        def guarded(head: Any, earlier: Any, *args: Any) -> Any:
            try:
                with _versions.on_mesh_of(args):
                    carry, results = self.rewriter.run(self.plan, self.open(head, earlier), args)
                    sound = jnp.isfinite(carry.losses).all() if self._statistics else None
                    for old, new, *_ in self._statistics:
                        results[new] = choose(sound, results[new], args[old])
                    return *results, _packed(carry)
            except Exception as error:
                raise RewriteError(repr(error)) from error

        def placements(side: str) -> list[Any]:
            given = zip(parameters[f"{side}_layouts"], parameters[f"{side}_shardings"], strict=True)
            return [_placement(layout, sharding) for layout, sharding in given]

        guarded.__name__ = guarded.__qualname__ = parameters["name"]
        jit = functools.partial(
            jax.jit,
            in_shardings=(None, None, *placements("in")),
            out_shardings=(*placements("out"), None),
            donate_argnums=[2 + at for at in self.donated],
            compiler_options=dict(parameters["compiler_options_kvs"]),
        )
        return jit(guarded), jit(plain)


def is_guarded_form(jaxpr: Any) -> bool:
    """Whether a `Program` has traced this. It keeps the markers that no gate reaches."""
    return __file__ in jaxpr.jaxpr.debug_info.func_src_info


def _packed(carry: GuardCarry) -> Any:
    totals = jnp.append(carry.losses.sum(axis=0), carry.scale).astype(jnp.float32)
    parts = [totals, jnp.int32(carry.notes), *jax.tree.leaves(carry.journals)]
    return jnp.concatenate([jax.lax.bitcast_convert_type(p, jnp.int32).ravel() for p in parts])


def _is_of_a_model(loss: Shapes | None) -> bool:
    return loss is not None and is_model(Counter(loss))


def _hides_update(node: Node, plan: JaxprPlan) -> bool:
    return not node.kind and node not in plan.bodies and markers.OPTIMIZER in markers_of(node.eqn)


def _writes_floats(node: Node) -> bool:
    return node.op in ("swap", "addupdate") and is_inexact(node.ins[1].aval)


def _placement(layout: Any, sharding: Any) -> Any:
    if not isinstance(sharding, jax.sharding.Sharding):
        return None
    return sharding if layout is None else Format(layout, sharding)
