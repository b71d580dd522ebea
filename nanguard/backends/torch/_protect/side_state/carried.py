"""Tells state that a script carries over from a bad step, as an RNN's, from a bad batch.

A skip cannot restore a variable. Every later step then starts from a non-finite tensor, which a
trace shows as bad input. It is carried state if the step before had computed it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._protect.parameters import holds_floats
from nanguard.backends.torch._protect.side_state.variables import visible_variables
from nanguard.core.incident import Diagnosis
from nanguard.diagnosis.trace import Trace

_FROM_OUTSIDE = ("bad-input", "bad-parameter")


class _Print(NamedTuple):
    """Enough of a non-finite tensor to know a copy or a view of it."""

    size: int
    bad: int


class _BadStep(NamedTuple):
    step: int
    sources: set[_Print]  # what was non-finite before it began
    results: dict[str, _Print]  # the script's other non-finite variables, at its update


class CarriedState:
    def __init__(self) -> None:
        self._last: _BadStep | None = None
        self._found: tuple[int, str, Diagnosis] | None = None  # step, variable

    def still_known(self, step: int) -> Diagnosis | None:
        """The diagnosis of the step before, if that variable is still not finite."""
        found, self._found = self._found, None
        if found is None or found[0] != step - 1 or found[1] not in _bad_variables(found[1]):
            return None
        self._found = step, *found[1:]
        return found[2]

    def review(self, step: int, trace: Trace, diagnosis: Diagnosis) -> Diagnosis:
        before, sources = self._last, _sources(trace)
        now = _bad_variables()
        results = {
            n: seen for n, (seen, computed) in now.items() if computed or seen not in sources
        }
        self._last = _BadStep(step, sources, results)
        if before is None or before.step != step - 1 or diagnosis.cause not in _FROM_OUTSIDE:
            return diagnosis
        # Where a batch would look the same, nothing is established.
        carried = {
            n: seen for n, seen in before.results.items() if seen in sources - before.sources
        }
        if not carried or not sources <= set(carried.values()):
            return diagnosis
        name = next((each for each in carried if each in (diagnosis.source or "")), min(carried))
        diagnosis = replace(
            diagnosis,
            cause="bad-parameter",
            rows=None,
            samples=None,
            detail=f"the state `{name}`, which the script carries from step to step, has not been "
            f"finite since step {before.step}; this batch is not at fault",
            fix=f"a skip cannot restore a variable: after each step, set {name} = "
            f"{name}.detach().nan_to_num(0, 0, 0)",
        )
        self._found = step, name, diagnosis
        return diagnosis


def _sources(trace: Trace) -> set[_Print]:
    inputs = (value for record in trace.records for value in record.inputs)
    leaves = (v for v in inputs if v.producer is None and v.role != "constant" and v.stats.nan)
    return {_Print(torch.Size(each.shape).numel(), int(each.stats.nan)) for each in leaves}


def _bad_variables(only: str | None = None) -> dict[str, tuple[_Print, bool]]:
    """Each tensor that holds NaN, and whether autograd has seen it computed."""
    tensors = {
        each.name: each.value
        for each in visible_variables()
        if type(each.value) is torch.Tensor and only in (None, each.name)
    }
    tensors = {name: each for name, each in tensors.items() if holds_floats(each)}
    scan = scan_tensors(list(tensors), list(tensors.values()))
    return {
        name: (_Print(tensors[name].numel(), int(stats.nan)), tensors[name].grad_fn is not None)
        for name, stats in scan.items()
        if stats.nan
    }
