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

# "message" is anything that nanguard has said; "learning" and "stalled" are from `progress`.
Event = Literal["update", "stop", "message", "learning", "stalled"]

LIMITS = ("patience", "max_bad_fraction")


@dataclass(frozen=True, eq=False)
class RunSettings:
    policy: Policy | None = None
    out: str | None = None
    trace_from: int | None = None  # 0 for --trace
    command: str = ""  # what follows the options on the command line, shell-quoted
    scratch: str | None = None  # a folder in which each process leaves word of what happened
    on_incident: Callable[[Incident], object] | None = None  # for this process alone
    unset_limits: tuple[str, ...] = LIMITS  # those that the user has not chosen

    def to_json(self) -> str:
        policy = self.policy and asdict(self.policy)
        return json.dumps({**vars(self), "policy": policy, "on_incident": None})

    @staticmethod
    def from_json(text: str) -> RunSettings:
        values = json.loads(text)
        values["policy"] = values["policy"] and Policy(**values["policy"])
        values["unset_limits"] = tuple(values["unset_limits"])
        return RunSettings(**values)


_events: set[Event] = set()
_current: RunSettings | None = None


def current() -> RunSettings | None:
    return _current


def activate(settings: RunSettings | None) -> None:
    global _current
    _current = settings


def note(event: Event, holds: bool = True) -> None:
    """Leaves word for the process that ends the run, or takes it back."""
    if holds == (event in _events):
        return
    (_events.add if holds else _events.discard)(event)
    if _current is not None and _current.scratch is not None:
        path = Path(_current.scratch, f"{event}.{os.getpid()}")
        with contextlib.suppress(OSError):
            (path.touch if holds else path.unlink)()


def forget_events() -> None:
    _events.difference_update({"stop", "learning", "stalled"})


def happened_here(event: Event) -> bool:
    return event in _events


def happened_in_a_worker(event: Event) -> bool:
    scratch = _current.scratch if _current else None
    notes = () if scratch is None else Path(scratch).glob(f"{event}.*")
    return any(each.suffix != f".{os.getpid()}" for each in notes)


def happened(event: Event) -> bool:
    return happened_here(event) or happened_in_a_worker(event)


def check_arguments(policy: object, on_incident: object) -> None:
    if not (policy is None or isinstance(policy, Policy)):
        raise TypeError(f"policy must be a nanguard.Policy, not {type(policy).__name__}")
    if not (on_incident is None or callable(on_incident)):
        raise TypeError(f"on_incident must be callable, not {type(on_incident).__name__}")


if hasattr(os, "register_at_fork"):  # A forked worker leaves word of its own.
    os.register_at_fork(after_in_child=_events.clear)
