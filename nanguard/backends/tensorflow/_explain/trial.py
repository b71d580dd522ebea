"""Has a replay run an edited source. It runs eagerly, so no graph or trace of the run sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder
from nanguard.remedies.trial import Trial


def edited(trial: Trial) -> contextlib.AbstractContextManager[None]:
    return trial.in_functions(_peek)


def _peek(value: Any, note: Callable[[Any], None]) -> Any:
    recorder = TensorFlowRecorder.current()
    with recorder.paused() if recorder else contextlib.nullcontext():
        note(value)
    return value
