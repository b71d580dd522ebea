"""The settings of `nanguard run`, which every guard in its processes follows."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from nanguard.core.policy import Policy


@dataclass(frozen=True)
class Session:
    policy: Policy
    out: str | None = None
    trace_from: int | None = None  # 0 for --trace
    command: str = ""  # what follows the options on the command line, shell-quoted
    marker: str | None = None  # a file that any process creates on its first update

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Session:
        values = json.loads(text)
        return Session(**{**values, "policy": Policy(**values["policy"])})

    def saw_update(self) -> None:
        if self.marker:
            with contextlib.suppress(OSError):
                Path(self.marker).touch()


_current: Session | None = None


def current() -> Session | None:
    return _current


def activate(session: Session | None) -> None:
    global _current
    _current = session
