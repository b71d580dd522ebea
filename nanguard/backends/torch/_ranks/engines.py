"""What a guard does where the ranks cannot confer, or where it does not know their engine."""

from __future__ import annotations

import dataclasses

from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer
from nanguard.backends.torch._protect.ranks import rank
from nanguard.backends.torch._ranks.observer import RankObserver
from nanguard.core.measurements import Measurements, Role
from nanguard.core.pending import PendingIncident
from nanguard.guard.tracker import Attempt

_BY_HAND = (
    "the ranks exchange data between backward and the update, without DDP or FSDP. Each rank skips "
    "by its gradients alone, taking them to be averaged; losses and buffers are not checked"
)
_UNKNOWN = (
    "{} is not protected: it runs under {}, and a rank that skipped alone could part the weights "
    "or hang the job. DDP, FSDP and DeepSpeed ZeRO are protected"
)
_GUESS = (
    "the rank named next is a guess, since on a GPU few gradients are read before they are "
    "averaged; from now on all are"
)


def judge_without_conferring(others: RankObserver, measurements: Measurements) -> None:
    """Leaves only what all ranks see alike: the averaged gradients, or else nothing."""
    others.has_been_alone = True
    measurements.loss = None
    measurements.faults = [fault for fault in measurements.faults if fault.role is not Role.BUFFER]
    if others.unknown:
        measurements.gradients, measurements.faults = None, ()
        measurements.doubtful = measurements.scaler_overflow = False


def after_update(protected: ProtectedOptimizer, attempt: Attempt) -> None:
    others = protected.backward.others
    ran = attempt.applies and not attempt.measurements.scaler_overflow
    others.after_update(ran)
    if not ran or attempt.decision.verdict.sanitize:
        others.after_fault()
    if others.unknown:
        stand_aside(protected, "a distributed engine that nanguard does not know")
    elif others.by_hand and not rank():
        protected.supervisor.say_once("by hand", _BY_HAND)


def stand_aside(protected: ProtectedOptimizer, engine: str) -> None:
    protected.aside, protected.buffers = True, []
    protected.backward.close()
    if not rank():
        name = type(protected.optimizer()).__name__
        protected.supervisor.say_once(("engine", name), _UNKNOWN.format(name, engine))


def doubt_origin(protected: ProtectedOptimizer, pending: PendingIncident) -> None:
    """Call when no rank has seen anything bad of its own."""
    own = protected.backward.others.own
    if own is not None and own.sampled:
        own.read_all()
        pending.policy = dataclasses.replace(pending.policy, replay=False)  # It would find nothing.
        if not rank():
            protected.supervisor.say_once("origin", _GUESS)
