"""Traces one call, for `nanguard.explain`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nanguard.backends.numpy._explain.hook import traced
from nanguard.backends.numpy._explain.recorder import NumpyRecorder
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    with NumpyRecorder([]) as recorder, np.errstate(all="ignore"):
        recorder.values.name_inputs((args, kwargs))
        recorder.target(Role.LOSS, traced(fn)(*args, **kwargs))
    return recorder.result()
