"""Traces a planned step again with its gates in place, threading the journals through its loops."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import PartitionSpec

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Node, Slot, Values, is_output, silenced_params
from nanguard.backends.jax._compile.plan import JaxprPlan, UpdatePlan
from nanguard.backends.jax._leaves import Shapes
from nanguard.backends.jax._protect.commit import commit, put_back
from nanguard.backends.jax._protect.gate import Devices, GateContext, Outcome, judge, mend
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._protect.update import choose
from nanguard.core import decision
from nanguard.core.journal import Journal, Layout


class GuardCarry(NamedTuple):
    """The guards' state, which is threaded through a step and carried by its loops."""

    journals: tuple[Journal, ...]  # one for each optimizer
    verify: Any  # for each optimizer, whether the host has asked to have the weights checked
    losses: Any  # for each kind of loss, the sum and the number of those that no update has taken
    scale: Any
    notes: Any  # for each optimizer, `Outcome.notes` of any step so far


def covers(loss: Shapes | None, optimizer: ProtectedOptimizer) -> bool:
    """Whether a loss, known by the shapes of its gradients, can be the one behind an update."""
    return loss is None or not Counter(optimizer.shapes) - Counter(loss)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    layouts: dict[ProtectedOptimizer, Layout]
    losses: list[Shapes | None]  # None comes first
    in_place: bool  # whether the state is donated, or carried by a loop
    silent: bool = False  # for a replay: leaves out prints and logging
    devices: Devices = dataclasses.field(default_factory=Devices)

    def run(
        self, plan: JaxprPlan, guard_carry: GuardCarry, args: Sequence[Any]
    ) -> tuple[GuardCarry, list[Any]]:
        graph = plan.graph
        values = Values().put(graph.ins, args)
        elsewhere = {node for gate in plan.gates.values() for node in (*gate.deferred, *gate.tail)}
        outcomes: dict[Node, Outcome] = {}
        done: set[Slot] = set()
        for node in graph.nodes:
            if node in plan.gates:
                guard_carry, outcomes[node] = self._judge(plan.gates[node], guard_carry, values)
                done.update(self._commit(plan, node, values, outcomes[node]))
            elif node not in elsewhere:
                guard_carry, results = self.apply(plan, node, guard_carry, values.of(node.ins))
                values.put(node.outs, results)
        results = values.of(graph.outs)
        for pair in plan.pairs if outcomes else ():
            if graph.outs[pair.new] not in done:
                results[pair.new] = put_back(pair, args[pair.old], results[pair.new], outcomes)
        return guard_carry, results

    def apply(
        self, plan: JaxprPlan, node: Node, guard_carry: GuardCarry, operands: list[Any]
    ) -> tuple[GuardCarry, list[Any]]:
        """Any node but a gate."""
        if node in plan.bodies:
            return _CONTROL_FLOW[node.op](self, node, plan.bodies[node], guard_carry, operands)
        if self.silent and node.eqn.effects:
            quiet = dataclasses.replace(
                node, eqn=node.eqn.replace(params=silenced_params(node.eqn))
            )
            return guard_carry, [] if is_output(node.eqn) else quiet.bind(operands)
        if node.kind is None:
            return guard_carry, node.bind(operands)
        tag = node.params["tag"]
        if node.kind == markers.LOSS:
            loss = jnp.mean(jnp.real(operands[0]).astype(guard_carry.losses.dtype))
            row = (np.arange(len(self.losses)) == self.losses.index(tag))[:, None]
            guard_carry = guard_carry._replace(
                losses=guard_carry.losses + jnp.where(row, jnp.stack([loss, 1]), 0)
            )
        elif node.kind == markers.SCALE:
            scale = self.devices.largest(jnp.max(operands[0]).astype(jnp.float32))
            guard_carry = guard_carry._replace(scale=scale)
        elif (
            node.kind == markers.ENTER
            and tag.optimizer in self.layouts
            and tag.optimizer.mends_gradients
        ):
            context = self._context(tag.optimizer, guard_carry)
            gradients, unclipped = operands[: tag.sizes[0]], operands[tag.sizes[0] :]
            return guard_carry, mend(gradients, unclipped, tag.optimizer.policy, context)
        return guard_carry, markers.passed_on(operands, node.kind, tag)

    def _rows(self, optimizer: ProtectedOptimizer) -> np.ndarray:
        return np.array([covers(loss, optimizer) for loss in self.losses])[:, None]

    def _context(self, optimizer: ProtectedOptimizer, guard_carry: GuardCarry) -> GateContext:
        at = list(self.layouts).index(optimizer)
        journal = guard_carry.journals[at]
        verify = guard_carry.verify[at] | (
            journal.counters[0] % optimizer.policy.snapshot_every == 0
        )
        # What `jax.grad` saw includes any loss scale; what the user showed does not.
        losses = guard_carry.losses.at[1:, 0].divide(
            jnp.where(guard_carry.scale > 0, guard_carry.scale, 1)
        )
        seen = jnp.where(self._rows(optimizer), losses, 0)[1:].sum(axis=0)
        # Observed losses take the place of those that `jax.grad` saw, unless one of these is bad.
        loss = losses[0] + jnp.where((losses[0, 1] > 0) & jnp.isfinite(seen[0]), 0, seen)
        return GateContext(
            journal, self.layouts[optimizer], verify, loss, guard_carry.scale, self.devices
        )

    def _judge(
        self, gate: UpdatePlan, guard_carry: GuardCarry, values: Values
    ) -> tuple[GuardCarry, Outcome]:
        optimizer = gate.tag.optimizer
        written, outcome = judge(gate, values, self._context(optimizer, guard_carry))
        mine = [each is optimizer for each in self.layouts]
        journals = tuple(
            written if m else j for m, j in zip(mine, guard_carry.journals, strict=True)
        )
        losses = jnp.where(self._rows(optimizer), 0, guard_carry.losses)
        verify, notes = (
            guard_carry.verify & ~np.array(mine),
            np.array(mine)[:, None] & outcome.notes,
        )
        return GuardCarry(
            journals, verify, losses, guard_carry.scale, guard_carry.notes | notes
        ), outcome

    def _commit(self, plan: JaxprPlan, node: Node, values: Values, outcome: Outcome) -> list[Slot]:
        gate, graph = plan.gates[node], plan.graph
        owned = {graph.outs[p.new]: graph.ins[p.old] for p in plan.pairs if p.owner is node}
        return commit(gate, values, outcome, owned, self.in_place)

    def _scan(
        self, node: Node, plans: list[JaxprPlan], guard_carry: GuardCarry, operands: list[Any]
    ) -> Any:
        consts, carry, xs = split_scan(node, operands)

        def body(state: Any, x: Any) -> Any:
            guard_carry, results = self.run(plans[0], state[0], [*consts, *state[1], *x])
            return (guard_carry, results[: len(carry)]), results[len(carry) :]

        options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
        (guard_carry, last), ys = lax.scan(body, (guard_carry, carry), xs, **options)
        return guard_carry, [*last, *ys]

    def _while(
        self, node: Node, plans: list[JaxprPlan], guard_carry: GuardCarry, operands: list[Any]
    ) -> Any:
        tested, consts, carry = split_while(node, operands)

        def goes_on(state: Any) -> Any:
            wanted = jaxpr_as_fun(node.params["cond_jaxpr"])(*tested, *state[1])[0].any()
            # A loop that waits for the loss to fall would never end once its updates are frozen.
            for journal in state[0].journals:
                wanted &= decision.unflatten(list(journal.state)).halted <= 0
            return wanted

        def body(state: Any) -> Any:
            guard_carry, results = self.run(plans[0], state[0], [*consts, *state[1]])
            wanted = jaxpr_as_fun(node.params["cond_jaxpr"])(*tested, *state[1])[0]
            if wanted.ndim:  # under `vmap`, lanes that are done keep their values
                results = list(map(choose, [wanted] * len(carry), results, state[1]))
            return guard_carry, results

        return lax.while_loop(goes_on, body, (guard_carry, carry))

    def _cond(
        self, node: Node, plans: list[JaxprPlan], guard_carry: GuardCarry, operands: list[Any]
    ) -> Any:
        def branch(plan: JaxprPlan) -> Callable[[], Any]:
            return lambda: self.run(plan, guard_carry, operands[1:])

        return lax.switch(operands[0], [branch(plan) for plan in plans])

    def _shard_map(
        self, node: Node, plans: list[JaxprPlan], guard_carry: GuardCarry, operands: list[Any]
    ) -> Any:
        mesh, checked = node.params["mesh"], node.params["check_vma"]
        axes = _versions.manual_axes(node.params)
        gated = bool(plans[0].all_gates())

        def body(outer: GuardCarry, *args: Any) -> Any:
            devices = Devices(self.devices.axes + axes, _rank(mesh, axes))
            losses = _versions.vary(outer.losses, axes) if checked else outer.losses
            inside = dataclasses.replace(self, devices=devices)
            guard_carry, results = inside.run(plans[0], outer._replace(losses=losses), args)
            losses = outer.losses * 0 if gated else lax.pmean(guard_carry.losses, axes)
            return guard_carry._replace(losses=losses), results

        return jax.shard_map(
            body,
            mesh=mesh,
            in_specs=(PartitionSpec(), *node.params["in_specs"]),
            out_specs=(PartitionSpec(), list(node.params["out_specs"])),
            axis_names=frozenset(axes),
            check_vma=checked,
        )(guard_carry, *operands)


_CONTROL_FLOW = {
    "scan": Rewriter._scan,
    "while": Rewriter._while,
    "cond": Rewriter._cond,
    "shard_map": Rewriter._shard_map,
}


def split_scan(node: Node, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry and what is scanned over."""
    consts, carried = _versions.scan_sizes(node.params)
    return _split(operands, consts, consts + carried)


def split_while(node: Node, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The test's constants, the body's, and the carry."""
    first = node.params["cond_nconsts"]
    return _split(operands, first, first + node.params["body_nconsts"])


def _split(items: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(items[:first]), list(items[first:second]), list(items[second:])


def _rank(mesh: Any, axes: tuple[Any, ...]) -> Any:
    """This device's place in the mesh; among several processes, that of its process."""
    place = lax.axis_index(axes)
    if jax.process_count() == 1 or not isinstance(mesh, jax.sharding.Mesh):
        return place
    first = mesh.devices[tuple(slice(None) if name in axes else 0 for name in mesh.axis_names)]
    return jnp.array([device.process_index for device in first.flat])[place]
