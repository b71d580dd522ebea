"""Shows a part of the flight recorder's log to the diagnosis."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from nanguard.backends.torch._explain import names
from nanguard.backends.torch._explain.replay.plan import Plan, Setting
from nanguard.core.incident import Diagnosis, short_path
from nanguard.core.measurements import Role
from nanguard.core.sites import site_among
from nanguard.diagnosis.diagnose import diagnose
from nanguard.diagnosis.fixes import fix_for
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.log import Entry
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Batch

if TYPE_CHECKING:  # The tracer is imported only to trace, so that it cannot stop protection.
    from nanguard.backends.torch._explain.replay.traced import StepPlayer


class LogReplay(Replayable):
    """`goals` are the entries to explain, and `since` is the log's count at the last update."""

    def __init__(
        self,
        setting: Setting,
        log: Sequence[Entry],
        goals: Sequence[Entry],
        since: int,
        warn_on_error: WarnOnError,
    ) -> None:
        self.setting = setting
        self.goals = goals
        self.arguments: Batch | None = None  # of a watched step, or a trainer's
        self.frames: Iterable[FrameType] = ()  # beside the running ones, to name the inputs
        self.player: StepPlayer | None = None  # of the first traced replay
        self._log, self._since = log, since
        self._warn_on_error = warn_on_error

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self._log, self.goals, self._since, self.setting.trained)

    def can_replay(self) -> bool:
        if not self.goals:
            return False
        with self._warn_on_error("the flight recorder"):
            alone = not (self.setting.together or any(map(_is_sharded, self.plan.modules())))
            return self.plan.whole and (alone or self.setting.together)
        return False

    def replay(self) -> Trace | None:
        player = self.traced()
        self.player = self.player or player
        return player.trace()

    def traced(self) -> StepPlayer:
        """Plays the log under the tracer."""
        player = self.new_player(self.plan, self.setting, self._variables, self._arguments)
        player.play(self._warn_on_error)
        return player

    def new_player(self, *args: Any) -> StepPlayer:
        from nanguard.backends.torch._explain.replay.traced import StepPlayer

        return StepPlayer(*args)

    def batch(self) -> Batch | None:
        if self.arguments is not None and any(self.arguments):
            return self.arguments
        with self._warn_on_error("the flight recorder"):
            return self._loaded_batch() or self._data()
        return None

    def complete(self, diagnosis: Diagnosis) -> Diagnosis:
        player = self.player
        if player is None or (trace := player.trace()) is None:
            return diagnosis
        from nanguard.backends.torch._explain.replay.traced import UNSEEN
        from nanguard.backends.torch._explain.samples import with_samples

        if (diagnosis.detail or "").startswith(UNSEEN):
            earlier = _born_before(trace, player.first_nan)
            if earlier is None or (earlier.detail or UNSEEN).startswith(UNSEEN):
                return _born_unseen(diagnosis)
            diagnosis = earlier
        detail = diagnosis.detail or ""
        if diagnosis.cause == "unknown" and player.unseen and not diagnosis.file:
            diagnosis = replace(diagnosis, fix=fix_for("torch", "unseen"))
        name = detail.partition(" held ")[0] if diagnosis.cause == "bad-input" else None
        culprit = player.inputs.get(name) if name else None
        write = culprit and self.plan.lost_writes.get(culprit.outside)
        if write and (site := site_among(write.lines())):
            where = f"{short_path(site.short_file)}:{site.line}"
            detail = detail.replace("before the step began", f"once {where} had written to it")
            diagnosis = replace(diagnosis, detail=detail)
        return with_samples(diagnosis, trace, list(player.inputs.values()), culprit)

    @functools.cached_property
    def _variables(self) -> dict[int, str]:
        frames = [*self.frames, *names.outward(sys._getframe())]
        named = self._arguments.keys() | self.setting.flight.batches.tags.keys()
        others = names.library_variables(frames).items()
        return {key: name for key, name in others if key not in named} | names.variables(frames)

    @functools.cached_property
    def _arguments(self) -> dict[int, str]:
        args, kwargs = self.arguments or ((), {})
        given = {f"argument {index}": each for index, each in enumerate(args)} | kwargs
        if len(given) == len(args) == 1 and not isinstance(args[0], torch.Tensor):
            given = {"batch": args[0]}
        flight = self.setting.flight
        return {
            id(tensor): names.at_path(name, path)
            for name, value in given.items()
            for path, tensor in flight.log.paths_in(value)
            if flight.batches.tag_of(tensor) is None
        }

    def _loaded_batch(self) -> Batch | None:
        """What the step used of a `DataLoader`'s batch."""
        tensors = [each.array() for each in self.plan.outside] if self.goals else []
        tags = [(tag, it) for it in tensors if (tag := self.setting.flight.batches.tag_of(it))]
        parts = {tag.path: tensor for tag, tensor in tags if tag.fetched is tags[0][0].fetched}
        if any(isinstance(key, str) for path in parts for key in path):
            keys = (".".join(map(str, names.public(path))) for path in parts)
            return (dict(zip(keys, parts.values(), strict=True)),), {}
        return (tuple(parts[path] for path in sorted(parts)), {}) if parts else None

    def _data(self) -> Batch | None:
        data = tuple(self.player.data.values()) if self.player else ()
        return (data, {}) if data else None


def _born_before(trace: Trace, value: Value | None) -> Diagnosis | None:
    """Where a model has returned NaN, code that was not seen has most likely only passed it on."""
    if value is None:
        return None
    trace.targets[:] = [(Role.LOSS, value)]
    found = diagnose(trace)
    guess = "it is a guess that this NaN reached the loss, through code that was not recorded"
    return found and replace(found, detail=f"{found.detail}; {guess}")


def _born_unseen(diagnosis: Diagnosis) -> Diagnosis:
    """The trace takes that tensor for an input or a weight, and blames the first line to use it."""
    detail = (diagnosis.detail or "").replace(" before the step began", "")
    if diagnosis.file:
        detail += f"; it is first used at {short_path(diagnosis.file)}:{diagnosis.line}"
    return Diagnosis(cause="unknown", detail=detail, fix=fix_for("torch", "unseen"))


def _is_sharded(module: torch.nn.Module) -> bool:
    """Its forward pass gathers its weights, which one rank cannot do alone."""
    marks = ("to_local", "ds_id", "_is_flat_param", "_fsdp_flattened")
    return any(hasattr(each, mark) for each in module.parameters() for mark in marks)
