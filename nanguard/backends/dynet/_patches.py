"""All that nanguard patches in DyNet. A `Guard` patches nothing: it returns a proxy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import _dynet

from nanguard.backends.dynet._protect.wrappers import TrainerMixin
from nanguard.backends.dynet._supervisor import DyNetSupervisor, supervisors
from nanguard.guard import run
from nanguard.guard.automatic import automatic_supervisor
from nanguard.patching.patches import Hook, Moment, Patch, table
from nanguard.patching.tracebacks import hide_own_frames

INSTALL = Moment("`nanguard run` or `nanguard.install` starts")

# A notebook may have run `from dynet import *` before `install`.
_ALIASES = ("dynet", "__main__")
_TRAINERS = [
    each.__name__ for each in _dynet.Trainer.__subclasses__() if each.__module__ == "_dynet"
]


def _enrol(trainer: TrainerMixin) -> None:
    if run.current() is not None:
        automatic_supervisor(DyNetSupervisor).adopt(trainer, trainer.nanguard_model)


def _on_new_trainer(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trainer = create(*args, **kwargs)
    _enrol(trainer)
    return trainer


def _subclass(kind: Any, hook: Hook) -> type:
    def create(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        trainer = kind.__new__(cls, *args, **kwargs)
        trainer.nanguard_model = args[0] if args else kwargs["m"]
        return trainer

    members = {
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
        # Not `__init__`: DyNet has none, so the script's subclasses do not call it.
        "__new__": staticmethod(functools.partial(hook, create)),
        "nanguard_enrol": _enrol,
    }
    return type(kind.__name__, (TrainerMixin, kind), members)


def _on_renewal(renew_cg: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    automatic_supervisor(DyNetSupervisor)  # follows a graph that is built before its trainer
    current = list(supervisors)
    for supervisor in current:
        supervisor.leave_graph()
    result = renew_cg(*args, **kwargs)
    for supervisor in current:
        supervisor.follow_lines()
    return result


def _unless_updated(renew_cg: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """Most graphs end in an update, which has done all that the hook would."""

    @functools.wraps(renew_cg)
    def renew(*args: Any, **kwargs: Any) -> Any:
        try:
            if DyNetSupervisor.updated_graph == _dynet.cg_version():
                return renew_cg(*args, **kwargs)
            return hook(renew_cg, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error, renew_cg)
            raise

    return renew


def _make_trainer(name: str) -> None:
    import dynet  # This initialises the library, so it must wait for the probe.

    getattr(dynet, name)(dynet.ParameterCollection())


def _renew_twice() -> None:
    import dynet

    dynet.renew_cg()
    dynet.renew_cg()


PATCHES = table(
    *(
        Patch(
            f"_dynet:{name}",
            _on_new_trainer,
            INSTALL,
            "The methods of a trainer cannot be replaced, so a subclass guards `update`.",
            functools.partial(_make_trainer, name),
            _subclass,
            _ALIASES,
        )
        for name in _TRAINERS
    ),
    Patch(
        "_dynet:renew_cg",
        _on_renewal,
        INSTALL,
        "A graph whose gradients go into a later update can be read only until it is renewed.",
        _renew_twice,
        _unless_updated,
        _ALIASES,
    ),
)
