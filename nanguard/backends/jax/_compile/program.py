"""A compiled function that holds markers, compiled again with its gates and their journals."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format

from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.pairs import CARRY, WEIGHT
from nanguard.backends.jax._compile.plan import JaxprPlan, plan_step
from nanguard.backends.jax._compile.rewrite import GuardCarry, Rewriter
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect.gate import watched
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.core import decision, journal, rules
from nanguard.core.journal import Layout
from nanguard.core.measurements import Role

# Donated arguments that a skip does not give back are kept for the replay, up to this size.
_MOST_KEPT_BYTES = 64 << 20


class Program:
    """The guarded form of one compiled function, made from the parameters of its equation."""

    def __init__(self, parameters: dict[str, Any]) -> None:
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
        self.unpaired = self._unpaired_results()
        self.donated = self._donated(parameters["donated_invars"])
        losses = list(dict.fromkeys([None, *self.losses]))
        self.rewriter = Rewriter(self.layouts, losses, self.loops or bool(self.donated))
        self._shardings = [_placement(None, each) for each in parameters["in_shardings"]]
        self._manual = any(node.op == "shard_map" for node in nodes)
        self.run = self._compile(parameters)
        self._iterations: dict[JaxprPlan, Any] = {}

    def head(self, losses: Sequence[float]) -> np.ndarray:
        """The host's state as one array, which is one transfer. int32 travels as its bits."""
        total = (rules.mean_loss(losses) or 0.0) * len(losses) if losses else 0.0
        parts = [np.array([total, len(losses)], np.float32).view(np.int32)]
        for optimizer in self.layouts:
            tracker = optimizer.tracker
            verify = optimizer in self.updated and tracker.verification_due()
            parts.append(np.array([tracker.step, verify], np.int32))
            parts.append(np.array(decision.flatten(tracker.state), np.float32).view(np.int32))
        return np.concatenate(parts)

    def open(self, head: Any) -> GuardCarry:
        """The host reads the journals after every call, so each call starts on blank ones."""
        floats = jax.lax.bitcast_convert_type(head, jnp.float32)
        width = 2 + len(decision.flatten(decision.State()))
        starts = range(2, len(head), width)
        journals = []
        for at, layout in zip(starts, self.layouts.values(), strict=True):
            rings = [jnp.zeros(each.shape, each.dtype) for each in journal.blank(layout)[2:]]
            counters = jnp.stack([head[at], jnp.int32(0)])
            journals.append(journal.Journal(counters, floats[at + 2 : at + width], *rings))
        losses = jnp.pad(floats[None, :2], ((0, len(self.rewriter.losses) - 1), (0, 0)))
        return GuardCarry(tuple(journals), head[3::width] > 0, losses.astype(float), jnp.float32(0))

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
            self._iterations[body] = jax.jit(functools.partial(self.rewriter.run, body))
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

    def _unpaired_results(self) -> list[int]:
        """Results that may be a loss, or state that only the user's loop shows to be so."""
        paired = {pair.new for pair in self.plan.pairs}
        outs = enumerate(self.plan.graph.outs)
        return [at for at, slot in outs if at not in paired and is_inexact(slot.aval)]

    def _donated(self, wishes: Sequence[bool]) -> list[int]:
        wanted = [at for at, wish in enumerate(wishes) if wish]
        policies = [optimizer.policy for optimizer in self.updated]
        skips = not self.loops and all(each.action in ("skip", "raise") for each in policies)
        returned = {pair.old for pair in self.state} if skips else set()
        lost = [self.plan.graph.ins[at].aval for at in wanted if at not in returned]
        size = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in lost)
        keep = size <= _MOST_KEPT_BYTES and any(each.replay for each in policies)
        return [at for at in wanted if at in returned or not keep]

    def _compile(self, parameters: dict[str, Any]) -> Any:
        def guarded(head: Any, *args: Any) -> Any:
            guard_carry, results = self.rewriter.run(self.plan, self.open(head), args)
            totals = jnp.append(guard_carry.losses.sum(axis=0), guard_carry.scale)
            return results, guard_carry.journals, totals

        def placements(side: str) -> list[Any]:
            given = zip(parameters[f"{side}_layouts"], parameters[f"{side}_shardings"], strict=True)
            return [_placement(layout, sharding) for layout, sharding in given]

        guarded.__name__ = guarded.__qualname__ = parameters["name"]
        return jax.jit(
            guarded,
            in_shardings=(None, *placements("in")),
            out_shardings=(placements("out"), None, None),
            donate_argnums=[1 + at for at in self.donated],
            compiler_options=dict(parameters["compiler_options_kvs"]),
        )


def _placement(layout: Any, sharding: Any) -> Any:
    if not isinstance(sharding, jax.sharding.Sharding):
        return None
    return sharding if layout is None else Format(layout, sharding)
