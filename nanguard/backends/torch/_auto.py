"""What `nanguard.install` does once PyTorch is imported: it guards every optimizer."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._moments import (
    INSTALL,
    OPTIMIZER_CLASS,
    PROTECT,
    SCALER_METHODS,
    probe_untested_release,
)
from nanguard.backends.torch._protect.backward import ByHand, tensors_among
from nanguard.backends.torch._protect.by_hand.passes import Passes
from nanguard.backends.torch._protect.models import models_of, register
from nanguard.backends.torch._protect.optimizer import everyone, protected_of
from nanguard.backends.torch._protect.step import wrap_step
from nanguard.backends.torch._supervisor import TorchSupervisor
from nanguard.backends.torch._thread import thread
from nanguard.guard.automatic import automatic_supervisor
from nanguard.guard.run import RunSettings
from nanguard.guard.run import current as current_run
from nanguard.guard.step import replaying

_lock = threading.RLock()  # The trials of a sweep may make their optimizers at once.


def install(settings: RunSettings) -> None:
    probe_untested_release()
    supervisor = automatic_supervisor(TorchSupervisor)
    explain.record(supervisor, supervisor)  # First, or its probes' optimizers would be guarded.
    for moment in (PROTECT, *SCALER_METHODS.values(), INSTALL):
        moment.apply(settings)
    ByHand.passes = _passes
    # In a notebook, models and optimizers may be there already.
    if any(map(_is_unguarded, _instances(torch.optim.Optimizer))):
        gc.collect()  # so that none is guarded that the script has discarded
    for module in _instances(torch.nn.Module):
        register(module)
    for optimizer in filter(_is_unguarded, _instances(torch.optim.Optimizer)):
        _protect(optimizer)
        if "step" in vars(optimizer):  # A scheduler's wrapper calls the class's former `step`.
            wrap_step(optimizer)


def on_new_module(original: Callable[..., None], module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if not versions.is_compiling():
        register(module)


def on_new_optimizer(
    original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    is_real = not (versions.is_compiling() or _internals.inside_fake_mode())
    if is_real and _is_unguarded(optimizer):
        _protect(optimizer)


def on_engine_call(engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Takes the calls of `autograd.grad`."""
    if kwargs.get("accumulate_grad", True):
        return engine(*args, **kwargs)
    roots, seeds, _, create_graph, inputs, *_ = args
    run = functools.partial(engine, *args, **kwargs)
    nested = create_graph or _internals.inside_transform()
    if (nested and everyone()) or _internals.inside_backward() or replaying():
        return run()
    if versions.is_compiling() or any(map(_internals.is_stand_in, roots)):
        return run()
    if _internals.is_batched(seeds[0] if seeds else None) or not (passes := _passes()):
        return run()
    if nested:
        passes.before_nested_grad(tensors_among(inputs))
        return run()
    passes.before_grad()
    gradients = run()
    leaves = [each if torch.is_tensor(each) and each.is_leaf else None for each in inputs]
    judged = passes.after_grad(leaves, gradients, tensors_among(roots))
    return gradients if judged is None else tuple(judged)


def on_functional_grad(original: Callable[..., Any], /, *call: Any, **options: Any) -> Any:
    """Takes the outermost calls of `torch.func.grad`, in a script that has no optimizer."""
    nested = _internals.inside_backward() or _internals.inside_transform() or replaying()
    if nested or everyone() or not (passes := _passes()):
        return original(*call, **options)
    passes.before_grad()
    result = tree, value = original(*call, **options)
    _, argnums, has_aux, args, *_ = call
    loss = value[0] if has_aux else value
    if _internals.is_stand_in(loss):
        return result
    given = args[argnums] if isinstance(argnums, int) else [args[each] for each in argnums]
    gradients, layout = _internals.flatten(tree)
    judged = passes.after_grad(_internals.flatten(given)[0], gradients, [loss])
    return result if judged is None else (_internals.unflatten(judged, layout), value)


def _passes() -> Passes | None:
    passes, run = thread.by_hand, current_run()
    if run is None:  # after `uninstall`
        passes = thread.by_hand = ByHand.passes = None
    elif passes is None or passes.supervisor.run is not run:
        passes = thread.by_hand = Passes(automatic_supervisor(TorchSupervisor))
    return passes


def _instances(kind: type) -> list[Any]:
    # Not `isinstance`, which would wake every lazy proxy in the process.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _is_unguarded(optimizer: torch.optim.Optimizer) -> bool:
    """False also for a trainer's stand-in, which has no parameters of its own."""
    return protected_of(optimizer) is None and "param_groups" in vars(optimizer)


def _protect(optimizer: torch.optim.Optimizer) -> None:
    supervisor, models = automatic_supervisor(TorchSupervisor), models_of(optimizer)
    # On the class, as PyTorch does for its hooks. A wrapper on the instance would make a cycle,
    # and keep the state of a discarded optimizer until the garbage collector came by.
    with _lock:
        OPTIMIZER_CLASS.apply(supervisor, owner=type(optimizer))
        supervisor.adopt(optimizer, models)
