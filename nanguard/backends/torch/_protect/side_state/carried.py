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

_LARGEST = 1 << 24  # A larger tensor is a data set.
_FROM_OUTSIDE = ("bad-input", "bad-parameter")


class _Print(NamedTuple):
    """Enough of a non-finite tensor to know a copy or a view of it."""

    size: int
    bad: int


class _Start(NamedTuple):
    """The first of the bad steps in a row."""

    step: int
    variables: dict[str, tuple[_Print, bool]]  # as `_bad_variables` gives them, at its update
    sources: set[_Print]  # what was non-finite before it began


class CarriedState:
    def __init__(self) -> None:
        self._start = _Start(-2, {}, set())
        self._last_step = -2
        self._found: tuple[str, Diagnosis] | None = None  # with the variable's name

    def on_bad_step(self, step: int) -> Diagnosis | None:
        """Returns the diagnosis of the step before, if that variable is still not finite."""
        follows, self._last_step = step == self._last_step + 1, step
        if follows and self._found and _bad_variables(self._found[0]):
            return self._found[1]
        if not follows or self._found:
            variables = _bad_variables()
            # Until a trace knows better, all that autograd did not compute may be the batch.
            sources = {seen for seen, computed in variables.values() if not computed}
            self._start, self._found = _Start(step, variables, sources), None
        return None

    def review(self, step: int, trace: Trace, diagnosis: Diagnosis) -> Diagnosis:
        before, sources = self._start, _sources(trace)
        if step == before.step:
            self._start = before._replace(sources=sources)
        if step == before.step or diagnosis.cause not in _FROM_OUTSIDE:
            return diagnosis
        # Where a batch would look the same, nothing is established.
        new = sources - before.sources
        carried = {name: seen for name, (seen, _) in before.variables.items() if seen in new}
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
        self._found = name, diagnosis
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
    tensors = {
        name: each
        for name, each in tensors.items()
        if holds_floats(each) and each.numel() <= _LARGEST
    }
    scan = scan_tensors(list(tensors), list(tensors.values()))
    return {
        name: (_Print(tensors[name].numel(), int(stats.nan)), tensors[name].grad_fn is not None)
        for name, stats in scan.items()
        if stats.nan
    }
