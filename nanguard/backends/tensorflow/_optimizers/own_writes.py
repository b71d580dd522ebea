"""What a script writes itself, with no optimizer to answer for it, and what of that is put back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._internals import keras2
from nanguard.backends.tensorflow._optimizers import by_hand, dispatch, verifying
from nanguard.backends.tensorflow._protect import side_state
from nanguard.backends.tensorflow._protect.repair import restore_buffers
from nanguard.backends.tensorflow._step.passes import Pass, passes_of
from nanguard.backends.tensorflow._step.variables import is_inexact, key
from nanguard.backends.tensorflow._step.writes import Kind, Written, is_statistic
from nanguard.backends.tensorflow._thread import local
from nanguard.guard import run
from nanguard.patching.patches import shadowed

_HUGE = 1e16  # An update by hand that writes more has overflowed: the square would not fit.

_Kept = tuple[Any, tf.Tensor, float | None]  # a variable, its value before, and a bound


def before_writes(found: Pass, variables: Iterable[Any]) -> list[_Kept]:
    """Sees to the script's own writes. Returns the variables that `mend` has to look at."""
    automatic = by_hand.enabled()
    kept: list[_Kept] = []
    if not (automatic or found.backwards):
        return []
    for variable in filter(is_inexact, map(_internals.native, variables)):
        if automatic and found.backwards:
            by_hand.before_write(found, variable)
        if tf.distribute.has_strategy() or running_replay() is not None:
            continue
        verifying.note_write(found, variable)
        if found.mending:
            kept.append((variable, variable.read_value(), _HUGE))
        elif any(key(variable) in each.keys for each in found.backwards):
            _note_moved_weight(found, variable)
        elif automatic and _is_untaped_statistic(found, variable):
            kept.append((variable, variable.read_value(), None))
        elif automatic and found.backwards and tf.executing_eagerly():
            found.written_early.setdefault(id(variable), (variable, variable.read_value()))
    if found.mending:
        kept += [(*each, _HUGE) for each in found.written_early.values()]
        found.written_early = {}
    return kept


def mend(found: Pass, kept: Iterable[_Kept]) -> None:
    with shadowed(found, "updating", True), tracing.log_paused():
        for each in kept:
            side_state.put_back_bad_elements(*each)
    verifying.verify(found, all_done=False)


def _note_moved_weight(found: Pass, variable: Any) -> None:
    """A step such as SAM's moves the weights before its update, and a skip has to undo that."""
    if dispatch.protected and found.origin is not None and not _internals.exporting():
        found.note_write(Written(variable, "", Kind.WEIGHT))


def _is_untaped_statistic(found: Pass, variable: Any) -> bool:
    """A teacher's, say. No update answers for a forward pass outside every tape."""
    is_weight = variable.trainable and not keras2.loaded()  # whose RNN states count as trainable
    if found.tapes or local.eager_pass.tapes or is_weight or _only_warns():
        return False
    graphs = [] if tf.executing_eagerly() else _internals.enclosing_functions()
    taped = any(each.tapes for graph in graphs for each in passes_of(graph).values())
    return not taped and not _internals.exporting() and is_statistic(variable)


def forget_dropped_batch(found: Pass) -> None:
    """Restores what an eager pass has spoiled, if the script went on without an update."""
    if found.unverified or found.suspects:
        by_hand.end_of_writes(found)
    if found.origin is not None and found.buffers:
        policies = [each.supervisor.policy for _, each in dispatch.protections()]
        expected = by_hand.enabled() or dispatch.update_expected(found)
        if expected and not _only_warns() and all(each.action != "warn" for each in policies):
            with shadowed(found, "updating", True), tracing.log_paused():
                restore_buffers(side_state.dropped_buffers(found))


def _only_warns() -> bool:
    settings = run.current()
    return settings is not None and settings.policy is not None and settings.policy.action == "warn"
