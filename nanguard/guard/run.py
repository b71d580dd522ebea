"""The settings of `nanguard run` or `nanguard.install`, which all guards under them follow."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from nanguard.core.incident import Incident
from nanguard.core.policy import Policy

Event = Literal["update", "stop"]


@dataclass(frozen=True, eq=False)
class RunSettings:
    policy: Policy | None = None
    out: str | None = None
    trace_from: int | None = None  # 0 for --trace
    command: str = ""  # what follows the options on the command line, shell-quoted
    scratch: str | None = None  # a folder in which each process leaves word of what happened
    on_incident: Callable[[Incident], object] | None = None  # for this process alone

    def to_json(self) -> str:
        policy = self.policy and asdict(self.policy)
        return json.dumps({**vars(self), "policy": policy, "on_incident": None})

    @staticmethod
    def from_json(text: str) -> RunSettings:
        values = json.loads(text)
        return RunSettings(**{**values, "policy": values["policy"] and Policy(**values["policy"])})


_events: set[Event] = set()
_current: RunSettings | None = None


def current() -> RunSettings | None:
    return _current


def activate(settings: RunSettings | None) -> None:
    global _current
    _current = settings


def note(event: Event) -> None:
    _events.add(event)
    if _current is not None and _current.scratch is not None:
        with contextlib.suppress(OSError):
            Path(_current.scratch, f"{event}.{os.getpid()}").touch()


def happened_here(event: Event) -> bool:
    return event in _events


def happened_in_a_worker(settings: RunSettings, event: Event) -> bool:
    notes = () if settings.scratch is None else Path(settings.scratch).glob(f"{event}.*")
    return any(each.suffix != f".{os.getpid()}" for each in notes)


def check_arguments(policy: object, on_incident: object) -> None:
    if not (policy is None or isinstance(policy, Policy)):
        raise TypeError(f"policy must be a nanguard.Policy, not {type(policy).__name__}")
    if not (on_incident is None or callable(on_incident)):
        raise TypeError(f"on_incident must be callable, not {type(on_incident).__name__}")
