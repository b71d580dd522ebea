"""Names weights that a script keeps in plain tensors, as in `w = w - rate * gradient`.

No write tells their gradients from those of a saliency map, so they cannot be protected.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain import tracing
from nanguard.core.scan import measure
from nanguard.guard.supervisor import Supervisor

_FIRST_LOOKS, _LOOK_EVERY = 64, 16  # calls
_IN_A_ROW = 2  # One may be a bad sample.


@dataclass
class _History:
    calls: int = 0
    was_finite: bool = False
    streak: int = 0


_by_line: defaultdict[tuple[str, int], _History] = defaultdict(_History)


def look(supervisor: Supervisor, line: tuple[str, int], sources: Sequence[Any]) -> None:
    """Call when `line` has taken eager gradients with respect to no variable."""
    history = _by_line[line]
    history.calls += 1
    due = history.streak or history.calls <= _FIRST_LOOKS or not history.calls % _LOOK_EVERY
    if not (due and isinstance(sources[0], tf.Tensor)) or supervisor.has_said(line):
        return
    with supervisor.warn_on_error("the check of the weights"), tracing.log_paused():
        history.streak = history.streak + 1 if measure(sources[0]).nan else 0
    history.was_finite |= not history.streak
    if history.was_finite and history.streak >= _IN_A_ROW and not supervisor.trackers:
        supervisor.say_once(
            line,
            f"the tensor that {line[0]}:{line[1]} differentiates for was finite, and now keeps "
            "holding NaN. If it is a weight, the run has stopped learning. Weights are guarded "
            "only in a tf.Variable",
        )
