"""Which releases of a framework an adapter works with. One newer than any tested is probed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nanguard.patching.patches import Patch


class Releases(NamedTuple):
    framework: str
    installed: str
    oldest: tuple[int, ...]
    newest_tested: tuple[int, ...]

    def at_least(self, *release: int) -> bool:
        return self._numbers() >= release

    @property
    def untested(self) -> bool:
        return self._numbers()[: len(self.newest_tested)] > self.newest_tested

    @contextlib.contextmanager
    def supported(self) -> Iterator[None]:
        """Around code that hooks into the framework: a failure gives an error with the versions."""
        if not self.at_least(*self.oldest):
            raise self._refusal("it is too old")
        try:
            yield
        except Exception as error:
            raise self._refusal(f"{type(error).__name__}: {error}") from error

    def probe(self, patches: Iterable[Patch]) -> None:
        """Refuses an untested release whose public API no longer passes through `patches`."""
        with self.supported():
            for patch in patches if self.untested else ():
                if patch.fires() is False:
                    raise RuntimeError(f"{patch.target.replace(':', '.')} is no longer called")

    def _numbers(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.installed)[:3]))

    def _refusal(self, reason: str) -> RuntimeError:
        oldest, newest = (".".join(map(str, each)) for each in (self.oldest, self.newest_tested))
        return RuntimeError(
            f"nanguard cannot guard {self.framework} {self.installed} ({reason}). It supports "
            f"{self.framework} {oldest} to {newest}, and later releases that pass its probes"
        )
