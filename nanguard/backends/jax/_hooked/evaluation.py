"""Under `install`, sees a NaN in the compiled calls that evaluate a model, without waiting."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import markers_in
from nanguard.backends.jax._compile.pairs import dotted
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._explain.failure import EvaluationReplay, explain_failure
from nanguard.backends.jax._hooked.calls import Unread
from nanguard.backends.jax._leaves import is_deleted, is_inexact
from nanguard.backends.jax._protect.optimizer import Model
from nanguard.backends.jax._thread import own_calls
from nanguard.core.measurements import Measurements, Role, scalar_faults
from nanguard.guard.supervisor import Supervisor

_NAMES = re.compile(r"(^|_)(eval(uate|uation)?|val(id(ate|ation)?)?|test)(_|$)")
_OF_RESULTS = re.compile(f"{_NAMES.pattern}|loss|metric")
_IN_KERAS = re.compile(r"[/\\](keras[/\\]src|integrations[/\\]keras)[/\\]")
_OF_WEIGHTS = re.compile(r"(^|[._])(params?|parameters|model|net|weights|variables)\b")


def is_evaluation(parameters: dict[str, Any], args: Sequence[Any]) -> bool:
    """Whether a function holds a check, or sums up a model: by its name, or as it takes weights
    that have just been trained. Any other keeps JAX's fast dispatch."""
    jaxpr = parameters["jaxpr"]
    if markers.CHECK in markers_in(jaxpr):
        return True
    if len(args) < 2 or not any(is_inexact(each) and not each.shape for each in jaxpr.out_avals):
        return False
    if _IN_KERAS.search(jaxpr.jaxpr.debug_info.func_src_info):  # whose integration sees its logs
        return False
    name = parameters["name"]
    return bool(_NAMES.search(name) or (_OF_RESULTS.search(name) and Model.known(args)))


class Evaluation(Unread):
    def __init__(
        self, supervisor: Supervisor, program: Program, args: list[Any], results: list[Any]
    ) -> None:
        self.program, self.supervisors = program, [supervisor]
        self._args = args
        self._scalars = {
            at: each for at, each in enumerate(results) if is_inexact(each) and not each.shape
        }
        self._last = results[-1:]

    def finish(self) -> None:
        supervisor, plan = self.supervisors[0], self.program.plan
        alive = {at: each for at, each in self._scalars.items() if not is_deleted(each)}
        try:
            jax.block_until_ready([each for each in self._last if not is_deleted(each)])
            with _versions.transfers_allowed():
                values = {
                    at: float(np.asarray(each.addressable_data(0)).real)
                    for at, each in alive.items()
                }
        except Exception as error:  # The script gets it from its own results.
            explain_failure(supervisor, plan, self._args, error)
            return
        names = {at: dotted(self.program.result_names[at]).partition(".")[2] for at in values}
        # An infinite metric may be meant, as the best value so far is at first.
        bad = [
            at
            for at, value in values.items()
            if np.isnan(value) or (np.isinf(value) and (len(values) == 1 or "loss" in names[at]))
        ]
        if bad and supervisor.trackers and _OF_RESULTS.search(self.program.name):
            faults = [
                fault
                for at in bad
                for fault in scalar_faults(Role.CHECK, names[at] or "its result", values[at])
            ]
            source = EvaluationReplay(plan, self._args, bad, self._weights())
            with own_calls(), jax.transfer_guard("allow"), _versions.outside_any_trace():
                headline = f"the result of {self.program.name} is not finite"
                supervisor.notice(headline, Measurements(faults=faults), source)

    def _weights(self) -> list[int]:
        """By their names, or else as the first argument."""
        names = [each.name for each in self.program.plan.graph.ins]
        named = [at for at, name in enumerate(names) if _OF_WEIGHTS.search(dotted(name))]
        firsts = [re.findall(r"^\w*", name) for name in names]
        leading = [at for at, each in enumerate(firsts) if each == firsts[0]]
        return named or (leading if len(leading) < len(names) else [])
