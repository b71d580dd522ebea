"""The functions of PyTorch that nanguard replaces.

Two things are not rows here, since they replace no shared function: `protect` wraps the `step` of
the optimizer that it is given, and `_internals.set_forward_hook` sets a hook before all modules.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from nanguard.backends.torch import _auto, _internals
from nanguard.backends.torch._auto import on_new_module, on_new_optimizer
from nanguard.backends.torch._device import graphs
from nanguard.backends.torch._explain.flight import boundaries
from nanguard.backends.torch._explain.flight import patches as flight
from nanguard.backends.torch._explain.tracing import on_engine_call
from nanguard.backends.torch._internals import intercept, versions
from nanguard.backends.torch._internals.flight import outermost
from nanguard.backends.torch._moments import (
    BUFFERS,
    GRAPHS,
    INSTALL,
    OPTIMIZER_CLASS,
    PROTECT,
    RECORD,
    REPLAY,
    ROLLBACKS,
    SCALER_METHODS,
    TRACING,
)
from nanguard.backends.torch._protect import scaler
from nanguard.backends.torch._protect.backward import on_backward
from nanguard.backends.torch._protect.buffers import on_use
from nanguard.backends.torch._protect.side_state import averages
from nanguard.backends.torch._protect.side_state.scheduler import on_plateau_step
from nanguard.backends.torch._protect.step import guarded_step
from nanguard.backends.torch._ranks import deepspeed  # noqa: F401  (It has a table of its own.)
from nanguard.backends.torch._ranks.observer import on_new_wrapper
from nanguard.backends.torch._thread import thread
from nanguard.guard.replay.sandbox import unless_replaying
from nanguard.patching.patches import Hook, Patch, around, table


def _unless_compiling(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """For methods that a compiled function may call. The compiler reads only the first branch."""

    def call_hook(*args: Any, **kwargs: Any) -> Any:  # It cannot hold `hook`, a bound method.
        return hook(original, *args, **kwargs)

    def choose(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if versions.is_compiling() else call_hook(*args, **kwargs)

    return around(original, choose)


def _without_plain_references(original: Callable[..., list[Any]], tensor: Any) -> list[Any]:
    """Ours stand for the Python object, which a swap keeps. The keys of weak tables still count."""
    return [each for each in original(tensor) if type(each) is not weakref.ref]


def _around_listing(module: Any, hook: Hook) -> Any:
    return SimpleNamespace(**vars(module) | {"getweakrefs": around(module.getweakrefs, hook)})


def _swap() -> None:
    torch.utils.swap_tensors(torch.ones(1, device="cpu"), torch.ones(1, device="cpu"))


def _model() -> torch.nn.Module:
    """Probes may run inside a script, whose random state they must leave alone."""
    return torch.nn.LayerNorm(1, device="cpu")


@torch.inference_mode(False)
def _train() -> None:
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    amp = versions.GradScaler(enabled=False)
    amp.scale(model(torch.ones(1, device="cpu")).sum()).backward()
    amp.unscale_(optimizer)
    amp.step(optimizer)
    amp.update()
    scheduler.step()


def _end_epoch() -> None:
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step(1.0)
    torch.optim.swa_utils.AveragedModel(model).update_parameters(model)
    model.eval().state_dict()


def _copy() -> None:
    model = _model()
    copy.deepcopy([model, torch.optim.SGD(model.parameters(), 0.1)])


def _step_of_base_class() -> None:
    class Subclass(torch.optim.Optimizer):
        def step(self) -> None:
            with contextlib.suppress(NotImplementedError):
                super().step()

    Subclass([torch.zeros(1)], {}).step()


@torch.inference_mode(False)
def _transform() -> None:
    torch.func.vmap(torch.sin)(torch.ones(1, device="cpu"))
    torch.func.grad(torch.sin)(torch.ones((), device="cpu"))


def _wrap_for_ranks() -> None:
    with contextlib.suppress(TypeError):
        torch.nn.parallel.DistributedDataParallel()


def _call_graph(name: str) -> None:
    with contextlib.suppress(TypeError):
        getattr(torch.cuda.CUDAGraph, name)()


# `__setstate__` makes copies and loads pickles.
_CONSTRUCTORS: dict[str, Callable[[], None]] = {"__init__": _train, "__setstate__": _copy}

PATCHES = table(
    Patch(
        "torch.autograd:backward",
        on_backward,
        PROTECT,
        "It shows the loss, and the gradients before the script clips them.",
        _train,
        functools.partial(intercept, compilable=False),
    ),
    Patch(
        "torch.nn.parallel:DistributedDataParallel.__init__",
        on_new_wrapper,
        PROTECT,
        "A model that is wrapped after some updates must from then on be judged by all ranks.",
        _wrap_for_ranks,
    ),
    *(
        Patch(
            f"torch.cuda:CUDAGraph.{name}",
            hook,
            GRAPHS,
            "A graph's replay runs no Python of the step's, and its bad steps must be reported.",
            functools.partial(_call_graph, name),
        )
        for name, hook in (
            ("capture_begin", graphs.on_capture_begin),
            ("capture_end", graphs.on_capture_end),
            ("replay", graphs.on_replay),
        )
    ),
    Patch(
        "torch.utils:weakref",
        _without_plain_references,
        PROTECT,
        "`swap_tensors`, by which `Module.to` moves a DTensor, refuses the weights that we follow.",
        _swap,
        _around_listing,
        optional=True,
    ),
    # On the class, since a wrapper on a scaler would be pickled along with it.
    Patch(
        f"{versions.SCALER_MODULE}:GradScaler.scale",
        scaler.on_scale,
        SCALER_METHODS["scale"],
        "It shows the loss before it is scaled.",
        _train,
        intercept,
    ),
    Patch(
        f"{versions.SCALER_MODULE}:GradScaler.step",
        scaler.on_step,
        SCALER_METHODS["step"],
        "After an overflow it skips the update without calling the optimizer.",
        _train,
        intercept,
    ),
    Patch(
        "torch.optim.lr_scheduler:ReduceLROnPlateau.step",
        on_plateau_step,
        PROTECT,
        "A skipped batch's loss makes it cut the rate, which the user must be told.",
        _end_epoch,
    ),
    Patch(
        "torch.optim.swa_utils:AveragedModel.update_parameters",
        averages.on_update,
        ROLLBACKS,
        "Nothing else leads from a model to its average, which a rollback must restore.",
        _end_epoch,
    ),
    *(
        Patch(
            f"torch.nn:Module.{name}",
            on_use,
            BUFFERS,
            "A batch that the script has dropped may have left NaN in the buffers.",
            _end_epoch,
            _unless_compiling,
        )
        for name in ("train", "state_dict")
    ),
    *(
        Patch(
            f"torch.nn:Module.{name}",
            on_new_module,
            INSTALL,
            "Nothing leads from an optimizer to its model, whose buffers a skip must restore.",
            probe,
            _unless_compiling,
        )
        for name, probe in _CONSTRUCTORS.items()
    ),
    *(
        Patch(
            f"torch.optim:Optimizer.{name}",
            on_new_optimizer,
            INSTALL,
            "An optimizer must be known before its first forward pass.",
            probe,
        )
        for name, probe in _CONSTRUCTORS.items()
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        _auto.on_engine_call,
        INSTALL,
        "The gradients of `autograd.grad` may train weights that no optimizer holds.",
        _train,
        functools.partial(intercept, compilable=False),
        optional=True,
    ),
    Patch(
        _internals.FUNCTIONAL_GRAD,
        _auto.on_functional_grad,
        INSTALL,
        "So may those of `torch.func.grad`.",
        _transform,
        _unless_compiling,
        optional=True,
    ),
    Patch(
        "torch.optim:Optimizer.step",
        guarded_step,
        OPTIMIZER_CLASS,
        "That class's own `step` is wrapped, since a step hook cannot withhold an update.",
        _step_of_base_class,
        intercept,
    ),
    *flight.rows(),
    *(
        Patch(
            target,
            boundaries.on_functional_call,
            RECORD,
            "The flight recorder cannot log inside a transform, so it logs its call as one entry.",
            _transform,
            functools.partial(outermost, thread=thread),
        )
        for target in (_internals.FUNCTIONAL_GRAD, _internals.VMAP)
        if versions.CAN_TRACE
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        on_engine_call,
        TRACING,
        "Both `backward` and `grad` end here, however the script has imported them.",
        _train,
        optional=not versions.CAN_TRACE,
    ),
    *(
        Patch(
            target,
            unless_replaying,
            REPLAY,
            "It keeps state of its own, and may come before the update at which a replay ends.",
            _train,
        )
        for target in (
            f"{versions.SCALER_MODULE}:GradScaler.unscale_",
            f"{versions.SCALER_MODULE}:GradScaler.update",
            "torch.optim.lr_scheduler:LRScheduler.step",
        )
    ),
)
