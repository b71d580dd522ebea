"""Guards every trainer of an unmodified script."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import _dynet

from nanguard.backends.dynet._guard import Guard, guards
from nanguard.backends.dynet._trainers import Hooked


class _SharedGuard(Guard):
    def _guard_update(self, trainer: Any, model: Any, update: Callable[[], None]) -> Any:
        """Forgets the trainers that are gone: a search over settings makes many."""
        for monitor in self._monitors.keys() - {gate.started_monitor for gate in self._gates}:
            self._drop_monitor(monitor)
        return super()._guard_update(trainer, model, update)


@functools.cache
def install() -> None:
    """Touches none of DyNet's settings, and does not initialise it."""
    guard = _SharedGuard()
    trainers = [kind for kind in _dynet.Trainer.__subclasses__() if kind.__module__ == "_dynet"]
    replacements: dict[str, Any] = {kind.__name__: _hooked(kind, guard) for kind in trainers}
    replacements["renew_cg"] = _announcing(_dynet.renew_cg)
    for name, replacement in replacements.items():
        original = getattr(_dynet, name)
        for module in (sys.modules.get("dynet"), _dynet):
            if getattr(module, name, None) is original:
                setattr(module, name, replacement)
    guard._follow_lines()


def _hooked(kind: type, guard: Guard) -> type:
    members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_nanguard_default": guard}
    return type(kind.__name__, (Hooked, kind), members)


def _announcing(renew_cg: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(renew_cg)
    def renew(*args: Any, **kwargs: Any) -> Any:
        if Guard._updated_graph == _dynet.cg_version():  # its update has seen to all of this
            return renew_cg(*args, **kwargs)
        current = list(guards)
        for guard in current:
            try:
                guard._before_renewal()
            except Exception as error:
                guard._shield.warn("reading the graph", error)
        result = renew_cg(*args, **kwargs)
        for guard in current:
            guard._follow_lines()
        return result

    return renew
