"""Picks from the flight recorder's log the operations that lead to some goals, and runs them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.flight.log import Entry, FlightLog, ids_in
from nanguard.backends.tensorflow._explain.values import arrays_in
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.limits import current_limit


class TensorId(int):
    """A goal that is in the log, and that nothing holds any longer."""


def key_of(goal: Any) -> int | None:
    return goal if type(goal) is TensorId else internals.tensor_id(goal)


class Selection:
    """`goals` are tensors, variables, `TensorId`s, or structures of them."""

    def __init__(self, log: FlightLog, goals: Iterable[tuple[Role, Any]]) -> None:
        self.goals = [
            (role, each)
            for role, structure in goals
            for part in tf.nest.flatten(structure)
            for each in ([part] if type(part) is TensorId else arrays_in(part))
        ]
        self._stretches = [(each, len(each.entries)) for each in log.stretches()]

    def uses_weights(self) -> bool:
        callers = (each.caller for each in self._behind(self.goals))
        return any(each.trainable for caller in callers for each in caller.variables.values())

    def is_evaluation(self) -> bool:
        """Whether the goals come from weights, and from no operation under a tape."""
        taped = (it.caller.taping or it.caller.stack.backward for it in self._behind(self.goals))
        return not any(taped) and self.uses_weights()

    @functools.cached_property
    def logged(self) -> list[Entry]:
        return [entry for each, count in self._stretches for entry in each.entries[:count]]

    @functools.cached_property
    def held(self) -> dict[int, Any]:
        return {key: it for each, _ in self._stretches for key, it in each.held.items()}

    @functools.cached_property
    def all_goals(self) -> list[tuple[Role, Any]]:
        """With the loss of each pass whose gradients went into them, as by accumulation."""
        made = {key for entry in self._behind(self.goals) for key in entry.outputs}
        passes = (pair for each, _ in self._stretches for pair in each.passes)
        losses = [key for own, found in passes if not made.isdisjoint(found) for key in own]
        if not any(role is Role.GRADIENT for role, _ in self.goals):
            return self.goals
        # One within a forward pass, as for a penalty, is no loss.
        inner = {key for entry in self._behind(self._losses(losses[-1:])) for key in entry.inputs}
        given = set(ids_in([each for _, each in self.goals]))
        return [*self._losses([it for it in losses if it not in inner | given]), *self.goals]

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """Those that lead to the goals. A bad value that came by way of NumPy may be from any."""
        entries = self._behind(self.all_goals)
        made = {key for entry in entries for key in entry.outputs}
        outside = [self.held[it] for e in entries for it in e.inputs if it not in made and it]
        outside += [it for _, it in self.goals if _is_unknown(it, made)]
        wanted = {_likeness(each) for each in outside if not is_finite(each)}
        if not wanted:
            return self._without_preparation(entries)
        originals = []
        for entry, _, outputs in self._run(self.logged):
            for key, array in zip(entry.outputs, outputs, strict=True):
                if key not in made and not is_finite(array) and _likeness(array) in wanted:
                    originals.append(key)
        goals = [*self.all_goals, *self._losses(originals)]
        return self._without_preparation(self._behind(goals))

    def _without_preparation(self, entries: list[Entry]) -> list[Entry]:
        """What was made of data before the pass is data too, unless it is not finite."""
        early, late = [], set[int | None]()
        for entry in entries:
            caller = entry.caller
            in_pass = caller.taping or caller.stack.backward or caller.variables
            if in_pass or not late.isdisjoint(entry.inputs):
                late.update(entry.outputs)
            else:
                early.append(entry)
        dropped = {id(each) for each in early}
        used = {key for each in entries if id(each) not in dropped for key in each.inputs}
        for entry, inputs, outputs in self._run(early):
            if is_finite(list(outputs)):
                self.held.update(
                    it for it in zip(entry.outputs, outputs, strict=True) if it[0] in used
                )
            else:
                dropped.remove(id(entry))
                self.held.update((k, it) for k, it in zip(entry.inputs, inputs, strict=True) if k)
        return [each for each in entries if id(each) not in dropped]

    @functools.cached_property
    def data(self) -> dict[int, Any]:
        """The arrays that came into the forward pass from outside, by their first ids."""
        made = {key for entry in self.entries for key in entry.outputs}
        forward = (each for each in self.entries if not each.caller.stack.backward)
        found = {
            it: self.held[it] for each in forward for it in each.inputs if it and it not in made
        }
        given = ((internals.tensor_id(each), each) for _, each in self.goals)
        found.update((key, each) for key, each in given if key and key not in made)
        return {
            k: it for k, it in found.items() if internals.rank_of(it) and it.dtype is not tf.string
        }

    def _run(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, list[Any], Sequence[Any]]]:
        """Each entry with its inputs and outputs, which are freed after their last use."""
        last_use = {key: entry for entry in entries for key in entry.inputs}
        tensors: dict[int | None, Any] = dict(self.held.items())
        for entry in entries:
            current_limit().check()
            inputs = [tensors.get(key) for key in entry.inputs]
            if internals.is_pure(entry.op_type):
                count = len(entry.outputs)
                outputs = internals.repeat_op(entry.op_type, inputs, entry.attributes, count)
            else:
                outputs = [self.held[key] for key in entry.outputs]
            yield entry, inputs, outputs
            tensors.update(
                it for it in zip(entry.outputs, outputs, strict=True) if it[0] in last_use
            )
            for key in entry.inputs:
                if last_use[key] is entry:
                    tensors.pop(key, None)

    @staticmethod
    def _losses(keys: Iterable[int]) -> list[tuple[Role, Any]]:
        return [(Role.LOSS, TensorId(key)) for key in keys]

    def _behind(self, goals: Sequence[tuple[Role, Any]]) -> list[Entry]:
        """A variable's writes count only if it is not finite. Otherwise it is just a weight."""
        needed = {key_of(it) for _, it in goals}
        written = {id(internals.as_variable(each)) for _, each in goals}
        derivatives: set[int | None] = set()
        found = []
        for entry in reversed(self.logged):
            caller = entry.caller
            variables = [id(each) for each in caller.variables.values()]
            if entry.outputs:
                own = {id(entry.attributes), caller.custom and caller.custom[1]}
                if needed.isdisjoint(entry.outputs) and derivatives.isdisjoint(own):
                    continue
                if entry.op_type == "ReadVariableOp" and not is_finite(self.held[entry.outputs[0]]):
                    written.update(variables)
            elif written.isdisjoint(variables):
                continue
            elif entry.op_type == "AssignVariableOp":
                written.difference_update(variables)
            if caller.stack.derivative is not None and entry.attributes:
                derivatives.add(caller.stack.derivative)
            needed.update(filter(None, entry.inputs))
            found.append(entry)
        return found[::-1]


def _is_unknown(goal: Any, made: set[int]) -> bool:
    plain = type(goal) is not TensorId and internals.as_variable(goal) is None
    return plain and internals.tensor_id(goal) not in made


def is_finite(array: Any) -> bool:
    return all(measure(each).finite for each in arrays_in(array))


def _likeness(array: Any) -> Hashable:
    """The same for a bad array and its copy, in whichever precision."""
    return tuple(getattr(array, "shape", ())), measure(array)[:3]
