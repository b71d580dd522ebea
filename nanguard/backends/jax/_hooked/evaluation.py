"""Under `install`, sees a NaN in the compiled calls that evaluate a model, without waiting."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile.graph import ancestors, inline
from nanguard.backends.jax._compile.pairs import dotted
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._explain.failure import EvaluationReplay, explain_failure
from nanguard.backends.jax._hooked.calls import Unread
from nanguard.backends.jax._leaves import is_deleted, is_inexact
from nanguard.backends.jax._protect.transform import is_model
from nanguard.backends.jax._thread import own_calls
from nanguard.core.measurements import Measurements, Role, scalar_faults
from nanguard.guard.supervisor import Supervisor

_NAMES = re.compile(r"(^|_)(eval(uate|uation)?|val(id(ate|ation)?)?|test)(_|$)")
# Keras's integration sees its logs. The others have no evaluations, only arithmetic.
_IN_LIBRARY = re.compile(r"[/\\](keras[/\\]src|integrations[/\\]keras|jax[/\\]_src|optax)[/\\]")
_SUMS = ("reduce_sum", "scan")
_OF_WEIGHTS = re.compile(r"(^|[._])(params?|parameters|model|net|weights|variables)\b")


def is_evaluation(parameters: dict[str, Any], args: Sequence[Any]) -> bool:
    """Whether a function is named as one, or sums up what a model makes of other data.

    Any other keeps JAX's fast dispatch.
    """
    jaxpr = parameters["jaxpr"]
    if len(args) < 2 or not any(is_inexact(each) and not each.shape for each in jaxpr.out_avals):
        return False
    if _IN_LIBRARY.search(jaxpr.jaxpr.debug_info.func_src_info):
        return False
    if _NAMES.search(parameters["name"]):
        return True
    taken, given = (
        Counter(each.shape for each in avals if is_inexact(each))
        for avals in (jaxpr.in_avals, jaxpr.out_avals)
    )
    # A function that returns the weights too is an update, or a step of an environment.
    if not is_model(taken) or is_model(given):
        return False
    graph = inline(jaxpr)
    sources = ancestors(slot for slot in graph.outs if is_inexact(slot.aval) and not slot.shape)
    return is_model(Counter(slot.shape for slot in graph.ins if slot in sources)) and any(
        node.op in _SUMS and any(math.prod(slot.shape) > 1 for slot in node.ins)
        for node in graph.nodes
        if not sources.isdisjoint(node.outs)
    )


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
            with _versions.unrestricted():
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
        if bad and supervisor.trackers and self.program.evaluates:
            shown = {at: names[at] if names[at].strip(".0123456789") else "a result" for at in bad}
            faults = [it for at in bad for it in scalar_faults(Role.CHECK, shown[at], values[at])]
            source = EvaluationReplay(plan, self._args, bad, self._weights())
            with own_calls(), _versions.unrestricted(), _versions.outside_any_trace():
                headline = f"the result of {self.program.name} is not finite"
                supervisor.notice(headline, Measurements(faults=faults), source)

    def _weights(self) -> list[int]:
        """By their names, or else as the first argument."""
        names = [each.name for each in self.program.plan.graph.ins]
        named = [at for at, name in enumerate(names) if _OF_WEIGHTS.search(dotted(name))]
        firsts = [re.findall(r"^\w*", name) for name in names]
        leading = [at for at, each in enumerate(firsts) if each == firsts[0]]
        return named or (leading if len(leading) < len(names) else [])
