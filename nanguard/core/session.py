"""The settings of `nanguard run`, which every guard in its processes follows."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from nanguard.core.policy import Policy

Event = Literal["update", "stop"]


@dataclass(frozen=True)
class Session:
    policy: Policy
    out: str | None = None
    trace_from: int | None = None  # 0 for --trace
    command: str = ""  # what follows the options on the command line, shell-quoted
    scratch: str | None = None  # a folder in which workers leave word of what happened

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Session:
        values = json.loads(text)
        return Session(**{**values, "policy": Policy(**values["policy"])})

    def note(self, event: Event) -> None:
        _events.add(event)
        if self.scratch is not None:
            with contextlib.suppress(OSError):
                Path(self.scratch, event).touch()

    def happened(self, event: Event) -> bool:
        """In this process or in any of its workers."""
        return event in _events or (self.scratch is not None and Path(self.scratch, event).exists())


_events: set[Event] = set()
_current: Session | None = None


def current() -> Session | None:
    return _current


def activate(session: Session | None) -> None:
    global _current
    _current = session
