"""Records a NumPy computation, by running a rewritten copy of the user's functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nanguard.backends.numpy._hook import traced
from nanguard.backends.numpy._recording import Recorder
from nanguard.core.evidence import Role
from nanguard.core.shield import Shield
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
    with Recorder([], Shield()) as recorder, np.errstate(all="ignore"):
        recorder.values.name_inputs((args, kwargs))
        for _, result in leaves(traced(fn)(*args, **kwargs), strict=False):
            recorder.target(Role.LOSS, result)
    if recorder.trace is None:
        raise RuntimeError("the NumPy recorder failed; the warning above says why")
    return recorder.trace
