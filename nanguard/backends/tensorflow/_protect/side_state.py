"""State that a bad batch reaches without passing an optimizer, and how it is put back."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._step.passes import Buffer, Pass
from nanguard.backends.tensorflow._step.update import CheckedTensors
from nanguard.core.measurements import Role, faults_in
from nanguard.core.scan import scan_arrays

_averages: weakref.WeakSet[tf.train.ExponentialMovingAverage] = weakref.WeakSet()


def put_back_bad_elements(variable: Any, before: tf.Tensor, bound: float | None = None) -> None:
    """Those that have newly become NaN or Inf, or have passed `bound`. It waits for no device."""
    now = variable.read_value()
    if not (now.shape.is_fully_defined() and now.shape == before.shape):
        return  # It has just been initialised, or has no fixed shape.
    largest = float(now.dtype.real_dtype.max)
    bound = largest if bound is None else min(bound, largest)
    variable.assign(tf.where((abs(now) <= bound) | ~(abs(before) <= bound), now, before))


def dropped_buffers(found: Pass) -> list[Buffer]:
    """The buffers that an eager pass has made worse than they were."""
    buffers = CheckedTensors([], buffers=list(found.buffers.values())).judged_buffers
    if not buffers:
        return []
    places = [str(at) for at in range(len(buffers))]
    now = scan_arrays(places, [each.written.variable for each in buffers])
    if now.finite:
        return []
    before = scan_arrays(places, [each.before for each in buffers])
    return [buffers[int(fault.name)] for fault in faults_in(Role.BUFFER, now, before)]


def mend_outside_branch(checked: CheckedTensors) -> None:
    """For an update in a branch, which the script does not take if it drops the batch itself."""
    here = tf.compat.v1.get_default_graph()
    for (variable, _, _), before in checked.judged_buffers:
        if getattr(before, "graph", here) is not here:
            with before.graph.as_default():
                checked.mended[id(variable)] = variable.read_value()
                put_back_bad_elements(variable, before)


def on_average(original: Any, average: Any, *args: Any, **kwargs: Any) -> Any:
    _averages.add(average)
    return original(average, *args, **kwargs)


def restart_averages(weights: Iterable[Any]) -> None:
    """After a rollback, an average of the weights that were given up starts from the good ones."""
    for weight in (each for each in weights if isinstance(each, tf.Variable)):
        for average in list(_averages):
            if (shadow := average.average(weight)) is not None:
                shadow.assign(weight)
