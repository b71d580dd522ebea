"""Tells state that a script carries over from a bad step, as an RNN's, from a bad batch.

A skip cannot restore a variable. Every later step then starts from a non-finite tensor, which a
trace shows as bad input. It is carried state if the step before had computed it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from nanguard.core.incident import Diagnosis
from nanguard.core.scan import scan_arrays
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.side_state.variables import Variable, VariableReader

_LARGEST = 1 << 24  # A larger tensor is a data set.
_FROM_OUTSIDE = ("bad-input", "bad-parameter")


class _Print(NamedTuple):
    """Enough of a non-finite tensor to know a copy or a view of it."""

    size: int
    bad: int


class _Held(NamedTuple):
    """What a variable holds, if that has NaN."""

    print: _Print
    computed: bool
    reset: str
    level: int


class _Start(NamedTuple):
    """The first of the bad steps in a row."""

    step: int
    variables: dict[str, _Held]  # at its update
    sources: set[_Print]  # what was non-finite before it began
    results: set[_Print]  # what it gave the script, which had no variable for that yet


class CarriedState:
    def __init__(self, reader: VariableReader) -> None:
        self._reader = reader
        self._start = _Start(-2, {}, set(), set())
        self._last_step = -2
        self._found: tuple[str, Diagnosis] | None = None  # with the variable's name

    def on_bad_step(self, step: int, results: Iterable[Any]) -> Diagnosis | None:
        """Returns the diagnosis of the step before, if that variable is still not finite."""
        follows, self._last_step = step == self._last_step + 1, step
        if follows and self._found and self._bad_arrays(self._variables(self._found[0])):
            return self._found[1]
        if not follows or self._found:
            variables = self._bad_arrays(self._variables())
            # Until a trace knows better, all that the model did not compute may be the batch.
            sources = {each.print for each in variables.values() if not each.computed}
            given = self._bad_arrays(Variable(str(at), it, "", 0) for at, it in enumerate(results))
            self._start = _Start(step, variables, sources, {it.print for it in given.values()})
            self._found = None
        return None

    def review(self, step: int, trace: Trace, diagnosis: Diagnosis, all_given: bool) -> Diagnosis:
        """With `all_given`, the script can read any value of the trace after the update."""
        inputs = [value for record in trace.records for value in record.inputs]
        before = self._start
        sources = _prints(it for it in inputs if it.producer is None and it.role != "constant")
        if step == before.step:
            made = _prints(it for it in inputs if all_given and it.learned and it.producer)
            self._start = before._replace(sources=sources, results=before.results | made)
        if step == before.step or diagnosis.cause not in _FROM_OUTSIDE:
            return diagnosis
        # Where a batch would look the same, nothing is established.
        new = sources - before.sources
        carried = {name: held for name, held in before.variables.items() if held.print in new}
        if made := (new & before.results) | {each.print for each in carried.values()}:
            now = self._bad_arrays(self._variables())
            carried |= {name: held for name, held in now.items() if held.print in made}
        if not carried or not sources <= {each.print for each in carried.values()}:
            return diagnosis
        # The variables of a function that the loop calls do not last until the next step.
        line = diagnosis.source or ""
        name = min(carried, key=lambda each: (-carried[each].level, each not in line, each))
        diagnosis = replace(
            diagnosis,
            cause="bad-parameter",
            rows=None,
            samples=None,
            detail=f"the state `{name}`, which the script carries from step to step, has not been "
            f"finite since step {before.step}; this batch is not at fault",
            fix=f"a skip cannot restore a variable: after each step, {carried[name].reset}",
        )
        self._found = name, diagnosis
        return diagnosis

    def _variables(self, only: str | None = None) -> list[Variable]:
        return [it for it in self._reader.visible() if only in (None, it.name)]

    def _bad_arrays(self, variables: Iterable[Variable]) -> dict[str, _Held]:
        reader, named = self._reader, {each.name: each for each in variables}
        arrays = {
            name: array
            for name, it in named.items()
            if (array := reader.array(it.value)) is not None and math.prod(array.shape) <= _LARGEST
        }
        return {
            name: _Held(
                _Print(math.prod(arrays[name].shape), int(stats.nan)),
                reader.is_computed(named[name].value),
                reader.reset(name, named[name].value),
                named[name].level,
            )
            for name, stats in scan_arrays(list(arrays), list(arrays.values())).items()
            if stats.nan
        }


def _prints(values: Iterable[Value]) -> set[_Print]:
    return {_Print(math.prod(it.shape), int(it.stats.nan)) for it in values if it.stats.nan}
