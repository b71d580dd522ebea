"""Traces one call, for `nanguard.explain`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain.batches import by_name
from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    recorder = TensorFlowRecorder(xla=internals.uses_xla(fn))
    if isinstance(fn, tf.types.experimental.PolymorphicFunction):
        args, kwargs = _as_tensors((args, kwargs))
    recorder.inputs(by_name(fn, args, kwargs))
    with recorder:
        recorder.target(Role.LOSS, fn(*args, **kwargs))
    return recorder.result()


def _as_tensors(arguments: Any) -> Any:
    """A `tf.function` turns NumPy arguments into tensors, except when it runs eagerly."""
    return tf.nest.map_structure(
        lambda each: tf.constant(each) if isinstance(each, np.ndarray | np.generic) else each,
        arguments,
    )
