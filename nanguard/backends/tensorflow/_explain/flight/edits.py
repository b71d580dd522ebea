"""Tries an edit of the user's source on a logged step, whose Python does not run again.

The forward operations are played under a tape, with the edited expression in place of those that
its text had run. The gradients are then taken anew.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.flight.log import Entry
from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder
from nanguard.backends.tensorflow._explain.trial import edited
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.backends.tensorflow._step.passes import new_eager_pass
from nanguard.backends.tensorflow._thread import local
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.sandbox import replay_sandbox
from nanguard.remedies.logged import LoggedCall, LoggedEdits
from nanguard.remedies.trial import Trial


def play_edited(
    entries: list[Entry], held: dict[int, Any], losses: list[int], recorder: Any, trial: Trial
) -> Trace | None:
    """`entries` lead to the `losses`. None where the derivative could not be taken as it was."""
    callers = [each.caller for each in entries]
    if not losses or any(it.custom or it.graph is not None or it.stack.backward for it in callers):
        return None
    player = _Player(held, recorder)
    with replay_sandbox(), _spare_pass(), edited(trial), recorder:
        with tf.GradientTape() as player.tape:
            player.play(entries, trial)
        player.tape.gradient([player.tensors[key] for key in losses], player.weights)
    return recorder.result()


class _Player:
    tape: tf.GradientTape

    def __init__(self, held: dict[int, Any], recorder: TensorFlowRecorder) -> None:
        self.tensors: dict[int | None, Any] = dict(held.items())
        self.weights: list[Any] = []
        self._recorder = recorder
        self._made: set[int | None] = set()

    def play(self, entries: list[Entry], trial: Trial) -> None:
        """What is held comes first, so that the operations of one expression follow each other."""
        pure = [each for each in entries if internals.is_pure(each.op_type)]
        self._made = {key for each in entries for key in each.outputs}
        for entry in entries:
            if not internals.is_pure(entry.op_type) and entry.outputs:
                self._take(entry)
        by_place = itertools.groupby(pure, lambda each: each.caller.stack.instruction)
        groups = [list(group) for _, group in by_place]
        calls = (_call(at, group[-1]) for at, group in enumerate(groups))
        edits = LoggedEdits(trial, filter(None, calls))
        for at, group in enumerate(groups):
            self._recorder.stack = group[-1].caller.stack
            function = edits.wrap(at, functools.partial(self._run, group))
            with contextlib.nullcontext() if group[-1].caller.taping else internals.untaped():
                self.tensors[group[-1].outputs[0]] = function(*self._operands(group))
        self._recorder.stack = None

    def _take(self, entry: Entry) -> None:
        outputs = [self.tensors[key] for key in entry.outputs]
        with self._recorder.paused():
            inputs = [self.tensors.get(key) for key in entry.inputs]
            if all(key is None or key in self.tensors for key in entry.inputs):
                self._recorder.log.add(
                    entry.op_type, inputs, entry.attributes, outputs, entry.caller
                )
        if entry.caller.taping and any(each.trainable for each in entry.caller.variables.values()):
            self.weights += [each for each in outputs if each.dtype.is_floating]
            self.tape.watch(self.weights[-1:])

    def _operands(self, group: list[Entry]) -> list[Any]:
        own = {key for each in group for key in each.outputs}
        keys = [key for each in group for key in each.inputs if key not in own]
        return [self._as_written(key) for key in (dict.fromkeys(keys) if group[1:] else keys)]

    def _as_written(self, key: int | None) -> Any:
        tensor = self.tensors[key]
        is_literal = key not in self._made and not internals.rank_of(tensor)
        return tensor.numpy().item() if is_literal and tensor.dtype is not tf.string else tensor

    def _run(self, group: list[Entry], *operands: Any) -> Any:
        for entry in group:
            inputs = [self.tensors[key] for key in entry.inputs]
            count = len(entry.outputs)
            outputs = internals.repeat_op_openly(entry.op_type, inputs, entry.attributes, count)
            with self._recorder.paused():
                self._recorder.log.add(
                    entry.op_type, inputs, entry.attributes, outputs, entry.caller
                )
            self.tensors.update(zip(entry.outputs, outputs, strict=True))
        return outputs[0]


def _call(key: int, entry: Entry) -> LoggedCall | None:
    stack = entry.caller.stack
    if stack.instruction is None or stack.site is None or len(entry.outputs) != 1:
        return None
    return LoggedCall(key, *stack.instruction, (stack.site.call or "").removesuffix("_v2"), None)


@contextlib.contextmanager
def _spare_pass() -> Iterator[None]:
    """The hooks must not take this tape for one of the run's."""
    before, local.eager_pass = local.eager_pass, new_eager_pass()
    try:
        yield
    finally:
        local.eager_pass = before
