"""Trainers whose `update` is guarded. DyNet's own cannot be patched, class or instance."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard.guard.supervisor import Supervisor
from nanguard.patching.tracebacks import hide_own_frames


class TrainerProxy:
    """Stands in for an existing trainer."""

    __slots__ = ("__weakref__", "_trainer", "update")

    def __init__(self, trainer: Any, update: Callable[[], None]) -> None:
        object.__setattr__(self, "_trainer", trainer)
        object.__setattr__(self, "update", update)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._trainer)  # for isinstance

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_trainer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._trainer)

    def __repr__(self) -> str:
        return f"<protected {self._trainer!r}>"


class TrainerMixin:
    """The first base of the classes that `nanguard.install` puts in the place of DyNet's.

    The names have a prefix because scripts subclass those classes in turn.
    """

    nanguard_model: Any
    nanguard_supervisor: Supervisor | None = None
    nanguard_update: Callable[[], None] | None = None
    # Asks for the automatic supervisor. A trainer can outlive the `install` that it was made under.
    nanguard_enrol: Callable[[], None]

    def update(self) -> None:
        try:
            if self.nanguard_update is None:
                self.nanguard_enrol()
            (self.nanguard_update or self.nanguard_plain_update())()
        except BaseException as error:
            hide_own_frames(error)
            raise

    def nanguard_plain_update(self) -> Callable[[], None]:
        return super().update  # type: ignore[misc]
