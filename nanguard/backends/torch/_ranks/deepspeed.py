"""Takes the updates of a DeepSpeed engine through a gate.

The engine keeps the gradients, and calls the optimizer once for each group of them. So its own
update is judged, and skipped in the way that it skips an overflow.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nanguard.backends.torch._device.schedule import UNSEEN
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._internals import deepspeed as internals
from nanguard.backends.torch._internals import intercept
from nanguard.backends.torch._moments import DEEPSPEED
from nanguard.backends.torch._protect.backward import Pass, scalar
from nanguard.backends.torch._protect.gate import TorchGate
from nanguard.backends.torch._protect.measure import MeasuredStep, Reading, StepMeter
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer, protected_of
from nanguard.backends.torch._protect.parameters import Named, Parameters, inner_optimizer
from nanguard.backends.torch._protect.ranks import Ranks, in_process_group, rank
from nanguard.backends.torch._protect.step import finish
from nanguard.backends.torch._ranks import engines
from nanguard.backends.torch._thread import thread
from nanguard.core import rules
from nanguard.core.pending import PendingIncident
from nanguard.guard.step import replaying
from nanguard.patching.patches import Patch, table

_MOST_PASSES = 1024
_NO_ROLLBACKS = "under DeepSpeed the run cannot be rolled back; it stops instead"


class _Shards(Parameters):
    """What the engine holds on this rank, and the losses that it was given since its update."""

    def __init__(self, engine: Any) -> None:
        super().__init__([engine.module])
        self.passes: deque[Pass] = deque(maxlen=_MOST_PASSES)
        self._engine = weakref.ref(engine)
        named = [(name, each) for name, each in self._of_models() if each.requires_grad]
        self.names, self.tensors = [name for name, _ in named], [each for _, each in named]
        self._names = {id(each): name for name, each in named}

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer holds flat copies, which have no names."""

    def gradients(self) -> Named:
        found = [pair for pair in internals.gradients(self._engine()) if pair[1] is not None]
        names = [self._names.get(id(owner)) or f"group{owner}" for owner, _ in found]
        return names, [gradient for _, gradient in found]

    def weights(self) -> Named:
        names, weights = super().weights()
        masters = internals.master_weights(self._engine())
        return [*names, *(f"group{at}" for at in range(len(masters)))], [*weights, *masters]


class _EngineGate(TorchGate):
    def __init__(self, protected: ProtectedOptimizer, optimizer: Any, engine: Any) -> None:
        super().__init__(protected, optimizer)
        self._engine = engine

    @property
    def excused(self) -> bool:
        """Whether the loss scale is to blame, and not the batch."""
        return self._attempt.measurements.excused

    def finish(self) -> PendingIncident | None:
        pending = super().finish()
        if pending is not None and internals.splits_weights(self._engine):
            # A replay would gather and free them behind the engine's back.
            pending.policy = dataclasses.replace(pending.policy, replay=False)
        return pending

    def bad_update(self) -> explain.BadUpdate:
        """Each rank has all weights, and so replays alone as a replica does."""
        update = super().bad_update()
        if (ranks := copy.copy(update.ranks)) is not None:
            ranks.sharded = False
        return update._replace(ranks=ranks)

    def _start_reading(self, verify_weights: bool) -> MeasuredStep | Reading:
        protected, shards = self.protected, self.protected.parameters
        assert isinstance(shards, _Shards)
        passes = [shards.passes.popleft() for _ in range(len(shards.passes))]
        if passes and (own := protected.backward.others.own) is not None:
            passes[-1].own_gradients = own.take() or []
        stated = protected.supervisor.observed.take(protected, thread.passes)
        buffers = protected.buffers
        return protected.meter.start(self.optimizer, passes, stated, buffers, None, verify_weights)

    def _read(
        self, reading: MeasuredStep | Reading, beside: torch.Tensor | None = None
    ) -> tuple[MeasuredStep, list[float]]:
        step = super()._read(reading)[0]
        found, (step.scale, is_dynamic) = step.measurements, internals.loss_scale(self._engine)
        found.gradients = step.applied = rules.unscaled(step.applied, step.scale)
        found.norm_now = found.gradients.norm
        found.scaler_overflow = is_dynamic and not found.gradients.finite
        # Its weights are float32 and cannot be copied, and it has other copies of the gradients.
        found.doubtful, found.unfixable = False, True
        return step, []


def on_loss(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    """The hook on `backward` and `scale`, which see the loss before it is scaled."""
    protected = None if replaying() else _adopt(engine)
    if protected is not None and isinstance(loss, torch.Tensor) and loss.numel() == 1:
        assert isinstance(protected.parameters, _Shards)
        # A replay differentiates this loss, and leaves out what the engine does to it.
        mark = explain.before_backward(loss, (), {})
        losses = [explain.call_paused(scalar, loss)]
        protected.parameters.passes.append(Pass(losses, UNSEEN, mark, []))
    return original(engine, loss, *args, **kwargs)


def on_update(update: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if replaying():
        return explain.reach_update(None)
    protected = _adopt(engine)
    if protected is None:
        return update(engine, *args, **kwargs)
    gate = _EngineGate(protected, protected.optimizer(), engine)
    applies = explain.call_paused(gate.admit)
    with contextlib.nullcontext() if applies else internals.skipping(engine, gate.excused):
        result = update(engine, *args, **kwargs)
    finish(gate)
    return result


def _adopt(engine: Any) -> ProtectedOptimizer | None:
    """None if no guard protects the engine's optimizer, or none can."""
    try:
        protected = protected_of(inner_optimizer(engine.optimizer)[0])
    except TypeError:  # an engine for inference
        return None
    if protected is None or isinstance(protected.parameters, _Shards):
        return protected
    if (unknown := internals.why_unknown(engine)) is not None:
        engines.stand_aside(protected, f"DeepSpeed with {unknown}")
        return None
    protected.backward.close()
    others = [each for each in protected.parameters.models if each is not engine.module]
    protected.attach(protected.optimizer(), [engine.module, *others])
    protected.backward.close()
    protected.aside, protected.foreign = True, False
    protected.parameters = protected.explainer.parameters = shards = _Shards(engine)
    protected.meter = StepMeter(shards, protected.tracker.baseline, protected.backward.schedule)
    protected.backward.others.tie(_ranks_of(engine), shards.tensors)
    protected.tracker.drop_snapshots()
    if protected.tracker.policy.rollbacks and not rank():
        protected.supervisor.say_once(_NO_ROLLBACKS, _NO_ROLLBACKS)
    return protected


def _ranks_of(engine: Any) -> Ranks | None:
    if not in_process_group():
        return None
    replicas = dist.get_world_size() // internals.partitions(engine)
    ranks = Ranks([dist.group.WORLD], torch.device(engine.device), replicas)
    ranks.confers_early = False  # The loss scale is divided out on the host.
    return ranks


def _call(name: str) -> None:
    """A real engine would need a process group."""
    with contextlib.suppress(TypeError):
        getattr(sys.modules[internals.MODULE].DeepSpeedEngine, name)()


_LOSS = "It shows the loss before it is scaled."

# Not in `_patches.py`, since probing that table must not import DeepSpeed.
PATCHES = table(
    *(
        Patch(
            f"{internals.MODULE}:DeepSpeedEngine.{name}",
            functools.partial(explain.unlogged, hook),
            DEEPSPEED,
            reason,
            functools.partial(_call, name),
            functools.partial(intercept, compilable=False),
            optional=name == "scale",
        )
        for name, hook, reason in (
            ("backward", on_loss, _LOSS),
            ("scale", on_loss, _LOSS),
            ("_take_model_step", on_update, "All ranks must skip its update together."),
        )
    )
)
