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

from nanguard.backends.jax import _commit, _gate, _internals, _markers
from nanguard.backends.jax._gate import Devices, Outcome, Setting
from nanguard.backends.jax._graph import Node, Slot, Values
from nanguard.backends.jax._markers import Shapes
from nanguard.backends.jax._plan import Gate, Plan
from nanguard.backends.jax._station import Station
from nanguard.core import decision
from nanguard.core.journal import Journal, Layout


class Ledger(NamedTuple):
    """The guards' state on its way through a step."""

    journals: tuple[Journal, ...]  # one for each station
    verify: Any  # for each station, whether the host has asked to have the weights checked
    losses: Any  # for each kind of loss, the sum and the number of those that no update has taken
    scale: Any


def covers(loss: Shapes | None, station: Station) -> bool:
    """Whether a loss, known by the shapes of its gradients, can be the one behind an update."""
    return loss is None or not Counter(station.shapes) - Counter(loss)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    layouts: dict[Station, Layout]
    losses: list[Shapes | None]  # None comes first
    in_place: bool  # whether the state is donated, or carried by a loop
    devices: Devices = dataclasses.field(default_factory=Devices)

    def run(self, plan: Plan, ledger: Ledger, args: Sequence[Any]) -> tuple[Ledger, list[Any]]:
        graph = plan.graph
        values = Values().put(graph.ins, args)
        elsewhere = {node for gate in plan.gates.values() for node in (*gate.deferred, *gate.tail)}
        outcomes: dict[Node, Outcome] = {}
        done: set[Slot] = set()
        for node in graph.nodes:
            if node in plan.gates:
                ledger, outcomes[node] = self._judge(plan.gates[node], ledger, values)
                done.update(self._commit(plan, node, values, outcomes[node]))
            elif node not in elsewhere:
                ledger, results = self.apply(plan, node, ledger, values.of(node.ins))
                values.put(node.outs, results)
        results = values.of(graph.outs)
        for pair in plan.pairs if outcomes else ():
            if graph.outs[pair.new] not in done:
                results[pair.new] = _commit.put_back(
                    pair, args[pair.old], results[pair.new], outcomes
                )
        return ledger, results

    def apply(
        self, plan: Plan, node: Node, ledger: Ledger, operands: list[Any]
    ) -> tuple[Ledger, list[Any]]:
        """Any node but a gate."""
        if node in plan.bodies:
            return _CONTROL_FLOW[node.op](self, node, plan.bodies[node], ledger, operands)
        if node.kind is None:
            return ledger, node.bind(operands)
        tag = node.params["tag"]
        if node.kind == _markers.LOSS:
            loss = jnp.mean(jnp.real(operands[0]).astype(ledger.losses.dtype))
            row = (np.arange(len(self.losses)) == self.losses.index(tag))[:, None]
            ledger = ledger._replace(losses=ledger.losses + jnp.where(row, jnp.stack([loss, 1]), 0))
        elif node.kind == _markers.SCALE:
            scale = self.devices.largest(jnp.max(operands[0]).astype(jnp.float32))
            ledger = ledger._replace(scale=scale)
        elif node.kind == _markers.ENTER and tag.station in self.layouts and tag.station.prepares:
            setting = self._setting(tag.station, ledger)
            return ledger, _gate.prepare(operands, tag.station.policy, setting)
        return ledger, _markers.passed_on(operands, node.kind, tag)

    def _rows(self, station: Station) -> np.ndarray:
        return np.array([covers(loss, station) for loss in self.losses])[:, None]

    def _setting(self, station: Station, ledger: Ledger) -> Setting:
        at = list(self.layouts).index(station)
        journal = ledger.journals[at]
        verify = ledger.verify[at] | (journal.counters[0] % station.policy.snapshot_every == 0)
        # What `jax.grad` saw includes any loss scale; what the user showed does not.
        losses = ledger.losses.at[1:, 0].divide(jnp.where(ledger.scale > 0, ledger.scale, 1))
        loss = jnp.where(self._rows(station), losses, 0).sum(axis=0)
        return Setting(journal, self.layouts[station], verify, loss, ledger.scale, self.devices)

    def _judge(self, gate: Gate, ledger: Ledger, values: Values) -> tuple[Ledger, Outcome]:
        station = gate.tag.station
        written, outcome = _gate.judge(gate, values, self._setting(station, ledger))
        mine = [each is station for each in self.layouts]
        journals = tuple(written if m else j for m, j in zip(mine, ledger.journals, strict=True))
        losses = jnp.where(self._rows(station), 0, ledger.losses)
        return Ledger(journals, ledger.verify & ~np.array(mine), losses, ledger.scale), outcome

    def _commit(self, plan: Plan, node: Node, values: Values, outcome: Outcome) -> list[Slot]:
        gate, graph = plan.gates[node], plan.graph
        if not (gate.deferred and self.in_place):
            return _commit.by_selection(gate, values, outcome)
        owned = {graph.outs[p.new]: graph.ins[p.old] for p in plan.pairs if p.owner is node}
        return _commit.by_branching(gate, values, outcome, owned)

    def _scan(self, node: Node, plans: list[Plan], ledger: Ledger, operands: list[Any]) -> Any:
        consts, carry, xs = split_scan(node, operands)

        def body(state: Any, x: Any) -> Any:
            ledger, results = self.run(plans[0], state[0], [*consts, *state[1], *x])
            return (ledger, results[: len(carry)]), results[len(carry) :]

        options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
        (ledger, last), ys = lax.scan(body, (ledger, carry), xs, **options)
        return ledger, [*last, *ys]

    def _while(self, node: Node, plans: list[Plan], ledger: Ledger, operands: list[Any]) -> Any:
        tested, consts, carry = split_while(node, operands)

        def goes_on(state: Any) -> Any:
            wanted = jaxpr_as_fun(node.params["cond_jaxpr"])(*tested, *state[1])[0].any()
            # A loop that waits for the loss to fall would never end once its updates are frozen.
            for journal in state[0].journals:
                wanted &= decision.unflatten(list(journal.state)).halted <= 0
            return wanted

        def body(state: Any) -> Any:
            ledger, results = self.run(plans[0], state[0], [*consts, *state[1]])
            wanted = jaxpr_as_fun(node.params["cond_jaxpr"])(*tested, *state[1])[0]
            if wanted.ndim:  # under `vmap`, lanes that are done keep their values
                results = list(map(_markers.choose, [wanted] * len(carry), results, state[1]))
            return ledger, results

        return lax.while_loop(goes_on, body, (ledger, carry))

    def _cond(self, node: Node, plans: list[Plan], ledger: Ledger, operands: list[Any]) -> Any:
        def branch(plan: Plan) -> Callable[[], Any]:
            return lambda: self.run(plan, ledger, operands[1:])

        return lax.switch(operands[0], [branch(plan) for plan in plans])

    def _shard_map(self, node: Node, plans: list[Plan], ledger: Ledger, operands: list[Any]) -> Any:
        mesh, checked = node.params["mesh"], node.params["check_vma"]
        axes = tuple(name for name in mesh.axis_names if name in node.params["newly_manual_axes"])
        gated = bool(plans[0].all_gates())

        def body(outer: Ledger, *args: Any) -> Any:
            devices = Devices(self.devices.axes + axes, _rank(mesh, axes))
            losses = _internals.vary(outer.losses, axes) if checked else outer.losses
            inside = dataclasses.replace(self, devices=devices)
            ledger, results = inside.run(plans[0], outer._replace(losses=losses), args)
            losses = outer.losses * 0 if gated else lax.pmean(ledger.losses, axes)
            return ledger._replace(losses=losses), results

        return jax.shard_map(
            body,
            mesh=mesh,
            in_specs=(PartitionSpec(), *node.params["in_specs"]),
            out_specs=(PartitionSpec(), list(node.params["out_specs"])),
            axis_names=frozenset(axes),
            check_vma=checked,
        )(ledger, *operands)


_CONTROL_FLOW = {
    "scan": Rewriter._scan,
    "while": Rewriter._while,
    "cond": Rewriter._cond,
    "shard_map": Rewriter._shard_map,
}


def split_scan(node: Node, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry and what is scanned over."""
    consts, carried = _internals.scan_sizes(node.params)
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
