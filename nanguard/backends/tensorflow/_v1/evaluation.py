"""Notices a loss or metric that is not finite, in a `Session.run` that holds no update."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import notices
from nanguard.backends.tensorflow._explain.replay import leaves_of
from nanguard.backends.tensorflow._v1 import ancestry
from nanguard.backends.tensorflow._v1.plan import names_in
from nanguard.backends.tensorflow._v1.source import SessionReplay, batch_of
from nanguard.core.measurements import Measurements, Role, scalar_faults
from nanguard.diagnosis.trace import Trace
from nanguard.guard.step import thread
from nanguard.guard.supervisor import Supervisor


def check_results(session: Any, fetches: Any, feed: Any, result: Any) -> None:
    numbers = leaves_of(result)
    if not any(map(_is_bad_number, numbers)) or (supervisor := notices.addressee()) is None:
        return
    # The script may be asking for the loss of the batch that has just been skipped.
    if not (_has_just_skipped(supervisor) or thread.replaying):
        with supervisor.warn_on_error("the check of a value"):
            wanted = leaves_of(fetches)
            for fetch, number in zip(wanted, numbers, strict=False):
                if len(wanted) == len(numbers) and _is_bad_number(number):
                    _notice(
                        supervisor, session, session.graph.as_graph_element(fetch), feed, number
                    )
                    return


def on_nan_hook(original: Any, hook: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The hook that ends an `Estimator` on a NaN loss is not shown that of a skipped step."""
    supervisor = notices.addressee()
    if supervisor is not None and _has_just_skipped(supervisor):
        return None
    return original(hook, *args, **kwargs)


def _has_just_skipped(supervisor: Supervisor) -> bool:
    return any(each.skipped for each in list(supervisor.trackers.values()))


def _is_bad_number(value: Any) -> bool:
    return isinstance(value, np.floating) and not math.isfinite(value)


def _notice(supervisor: Supervisor, session: Any, tensor: Any, feed: Any, number: Any) -> None:
    """Once for each tensor."""
    known: set[str] = _internals.kept_on(session.graph, "_nanguard_noticed", set)
    if tensor.name in known:
        return
    known.add(tensor.name)
    behind = ancestry.ancestors([tensor], fed=names_in(session.graph, list(feed or ())))
    weights = session.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    if behind.isdisjoint(each.op for each in weights):
        return
    # A replay must draw no batch, and add nothing to a metric.
    pure = not any(ancestry.draws_data(op) or any(ancestry.may_write(op)) for op in behind)
    trace = functools.cache(functools.partial(_trace, session, feed, tensor, behind))
    source = SessionReplay(batch_of(feed or {}), trace if pure else None)
    if math.isnan(number) or (pure and not notices.is_mask(source)):
        faults = scalar_faults(Role.CHECK, tensor.op.name, float(number))
        supervisor.notice(notices.HEADLINE, Measurements(faults=faults), source)


def _trace(session: Any, feed: Any, tensor: tf.Tensor, behind: set[tf.Operation]) -> Trace:
    from nanguard.backends.tensorflow._explain.session import trace_session

    trace = trace_session(session, feed, [(Role.LOSS, tensor)])
    if any(map(ancestry.is_random, behind)):
        trace.inexact = trace.inexact or "which drew other random numbers"
    return trace
