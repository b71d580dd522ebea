"""Plays the log with an edited source: modules run their edited Python, and in the script's own
lines the edited expressions take the place of the logged calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.replay.plan import Plan, Setting, function_of
from nanguard.backends.torch._explain.replay.traced import StepPlayer
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.log import Entry
from nanguard.remedies.logged import LoggedCall, LoggedEdits
from nanguard.remedies.trial import Trial
from nanguard.reporting.failures import WarnOnError


def rerun(trial: Trial, plan: Plan, setting: Setting, warn_on_error: WarnOnError) -> Trace | None:
    player = _TrialPlayer(plan, setting, {}, {})
    player.edits = LoggedEdits(trial, _logged_calls(plan))
    with trial.in_functions(player.peek):
        player.play(warn_on_error)
    return player.trace()


class _TrialPlayer(StepPlayer):
    edits: LoggedEdits

    def peek(self, value: Any, note: Callable[[Any], None]) -> Any:
        with self.recorder.paused() if self.recorder else contextlib.nullcontext():
            note(value)
        return value

    def _function_for(self, entry: Entry) -> Callable[..., Any]:
        return self.edits.wrap(entry, super()._function_for(entry))


def _logged_calls(plan: Plan) -> Iterator[LoggedCall]:
    for entry in plan.entries:
        if entry.frames:
            function = function_of(entry)
            name = None if entry.kind & kinds.OPAQUE else kinds.name_of(function)
            yield LoggedCall(entry, *entry.frames[-1], name, function)
