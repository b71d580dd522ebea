"""Trainers whose `update` is guarded. DyNet's own cannot be patched, class or instance."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from nanguard.backends.dynet._guard import Guard


class Protected:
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


class Hooked:
    """Mixed into the classes that `nanguard run` puts in the place of DyNet's."""

    _nanguard_default: ClassVar[Guard]
    _nanguard_update: Callable[[], None]
    _nanguard_guard: Guard | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Not `__init__`: DyNet has none, so subclasses do not call it.
        self = super().__new__(cls, *args, **kwargs)
        self._nanguard_adopt(cls._nanguard_default, args[0] if args else kwargs["m"])
        return self

    def _nanguard_adopt(self, guard: Guard, model: Any) -> None:
        """The script's own guard, if it has one, takes over from that of `nanguard run`."""
        if self._nanguard_guard in (None, self._nanguard_default):
            self._nanguard_guard = guard
            self._nanguard_update = guard._guard_update(self, model, super().update)  # type: ignore[misc]

    def update(self) -> None:
        self._nanguard_update()
