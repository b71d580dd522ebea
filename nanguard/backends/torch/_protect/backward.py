"""Sees each backward pass: its loss, and the gradients before the script has clipped them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.deferred import Scan, scan_later
from nanguard.backends.torch._arrays.device import Detail
from nanguard.backends.torch._device.schedule import UNSEEN, Schedule
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.parameters import Parameters, holds_data, leaves_of, local
from nanguard.backends.torch._protect.ranks import Ranks, in_process_group
from nanguard.backends.torch._ranks.observer import RankObserver
from nanguard.backends.torch._thread import inside_backward, thread
from nanguard.guard.step import replaying

Scalar = Any  # a float, or a tensor of one element that has yet to leave its device

_MOST_PASSES = 1024  # a script may differentiate for ever without updating
_MOST_MISSED = 8


@dataclass(slots=True)
class Pass:
    losses: list[Scalar]
    gradients: Scan  # all that has accumulated so far, or `UNSEEN`
    call: explain.Mark | None
    own_gradients: list[Scan]  # on many ranks, this rank's before they were averaged


_active: set[weakref.ref[BackwardObserver]] = set()
# The threads that are in a backward pass, each with whether another thread's has overlapped it.
_passing: dict[int, list[bool]] = {}


class ByHand:
    # Set by `install`. It gives what follows this thread's weights that no optimizer holds.
    passes: Callable[[], Any] | None = None


class BackwardObserver:
    """What backward passes have delivered to one optimizer since its last update.

    It compares the gradients' identities and versions around each pass, since a hook on each
    parameter costs as much as the scan. An observer whose parameters get no gradient from
    several passes in a row is suspended until a hook on them fires. Otherwise every pass would pay
    for every optimizer alive.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.others = RankObserver(parameters)
        self.schedule = Schedule()
        self.has_discarded = False
        self.on_scan: Callable[[Scan], None] | None = None  # of the gradients after each pass
        self._parameters = parameters
        self.passes: list[Pass] = []
        self._first_gradient: Callable[[], torch.Tensor | None] = lambda: None
        self._left: list[int] = []  # the stamp after the last pass, if that was not read
        self.training_thread: int | None = None  # of the last pass or update
        self._stamp: list[int] = []
        self._missed = 0
        self._wake_hooks: list[Any] = []
        self._reference = weakref.ref(self, _active.discard)
        _active.add(self._reference)
        weakref.finalize(self, _remove, self._wake_hooks).atexit = False

    @property
    def ranks(self) -> Ranks | None:
        return self.others.ranks

    def close(self) -> None:
        """Sees no more passes."""
        _active.discard(self._reference)
        _remove(self._wake_hooks)

    def take(self) -> list[Pass]:
        self.others.before_update(bool(self.passes))
        self.schedule.after_update(len(self.passes))
        if self._wake_hooks:
            _active.add(self._reference)
        self.training_thread = threading.get_ident()
        passes, self.passes = self.passes, []
        thread.updates += 1
        if not passes:
            thread.unfed_updates += 1
        return passes

    def before_pass(self, roots: Sequence[torch.Tensor]) -> None:
        gradients = self._parameters.gradients()[1]
        self._stamp = _internals.stamp(gradients) if gradients else []
        if self.passes and self._first_gradient() is None and not self._are_kept(gradients):
            self.passes.clear()  # The script threw those gradients away, and their losses too.
            self.has_discarded = True
        elif self.passes and self._left and self._left != self._stamp and not self.others.own:
            self.schedule.be_thorough()
        if in_process_group():
            number = len(self.passes) + 1
            self.others.before_pass(roots, number == 1, self.schedule.may_be_last(number))

    def after_pass(self, roots: Sequence[torch.Tensor], call: explain.Mark | None) -> None:
        if self._wake_hooks:
            _remove(self._wake_hooks)
        names, gradients = self._parameters.gradients()
        own = self.others.after_pass()
        untouched = self._stamp and self._stamp == _internals.stamp(gradients)
        # FSDP accumulates inside its DTensors, whose versions do not show it.
        if own is None and (untouched or not gradients):
            self._missed += 1
            if self._missed >= _MOST_MISSED and self.others.own is None:
                self._suspend()
            return
        self._missed, thread.fed_pass = 0, thread.passes
        self.training_thread = threading.get_ident()
        if len(self.passes) == _MOST_PASSES:
            del self.passes[0]
        if gradients:  # FSDP has none before it reduces them, nor for an empty shard.
            self._first_gradient = weakref.ref(gradients[0])
        # A larger root is an activation with a gradient of its own, and may hold a mask's -inf.
        losses = [scalar(each) for each in roots if each.numel() == 1 and each.is_floating_point()]
        if gradients and (gradients[0].is_cpu or self.schedule.wants(len(self.passes) + 1)):
            scan, self._left = scan_later(names, gradients, Detail.NORM), []
        else:
            scan, self._left = UNSEEN, _internals.stamp(gradients)
        self.passes.append(Pass(losses, scan, call, own or []))
        if self.on_scan is not None:
            self.on_scan(scan)

    def has_any(self, tensor_ids: set[int]) -> bool:
        return not tensor_ids.isdisjoint(map(id, self._parameters.tensors))

    def _are_kept(self, gradients: Sequence[torch.Tensor]) -> bool:
        """Engines replace gradients with views of their buckets, or hold them out of sight."""
        hidden = self.passes[-1].gradients is UNSEEN and not self._left
        return self.others.engine is not None and (bool(gradients) or hidden)

    def _suspend(self) -> None:
        reference, self._stamp, self._missed = self._reference, [], 0
        self._wake_hooks += _hook(self._parameters.tensors, lambda _: _active.add(reference))
        if self._wake_hooks:
            _active.discard(reference)


def scalar(loss: torch.Tensor) -> Scalar:
    """The loss as it is now, without a host sync."""
    if loss.is_cpu and type(loss) is torch.Tensor and loss.numel() == 1:
        return loss.item()
    values = local(loss)
    return values.clone() if values.numel() == 1 else values.mean()


def tensors_among(given: Any) -> list[torch.Tensor]:
    """A tensor, or those in a list. Other iterables can be read only once."""
    if isinstance(given, torch.Tensor):
        return [given]
    several = given if isinstance(given, list | tuple) else ()
    return [each for each in several if isinstance(each, torch.Tensor)]


def on_backward(backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows a pass to the observers. One that reaches no protected optimizer is left alone."""
    if inside_backward():
        return backward(tensors, *args, **kwargs)
    run = explain.replay_backward if replaying() else _observe_pass
    return explain.unlogged(run, backward, tensors, *args, **kwargs)


def _observe_pass(backward: Callable[..., Any], tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    roots = tensors_among(tensors)
    losses, thread.unscaled = thread.unscaled or roots, []
    thread.passes += 1
    call = explain.before_backward(tensors, args, kwargs)
    here = threading.get_ident()
    overlapped = _passing[here] = [False]
    try:
        if len(_passing) > 1:
            for each in list(_passing.values()):
                each[0] = True
        observers, active = _observers(roots, overlapped[0]), _active.copy()
        for observer in observers:
            observer.before_pass(roots)
        by_hand = ByHand.passes and ByHand.passes()
        stamps = by_hand and by_hand.before_backward()
        result = backward(tensors, *args, **kwargs)
        if _active != active or overlapped[0]:  # A hook may have woken one.
            observers = _observers(roots, overlapped[0])
        for observer in observers:
            try:
                if thread.recorder is None:
                    observer.after_pass(losses, call)
                else:
                    explain.call_paused(observer.after_pass, losses, call)
            except (TypeError, RuntimeError):
                if not any(map(_internals.is_stand_in, roots)):  # A dry run has nothing to scan.
                    raise
    finally:
        _passing.pop(here, None)
    if by_hand:
        by_hand.after_backward(stamps, roots, losses)
    return result


def _observers(roots: Sequence[torch.Tensor], overlapped: bool) -> list[BackwardObserver]:
    """Those that this thread's pass may feed.

    Changed gradients prove nothing where another thread may have changed them, and a pass that
    was counted for the wrong optimizer would be replayed while its own thread trains on. The
    graph tells then. It is not asked otherwise, since it is slow and checkpointing hides weights.
    """
    found, unsure, here = [], [], threading.get_ident()
    for reference in list(_active):
        if (observer := reference()) is not None:
            owner = observer.training_thread
            if owner == here or (owner is None and not overlapped):
                found.append(observer)
            elif owner not in _passing:
                unsure.append(observer)
    if unsure:
        reached = set(map(id, leaves_of(roots)))
        found += [each for each in unsure if each.has_any(reached)]
    return found


def _hook(parameters: Sequence[torch.Tensor], hook: Callable[[torch.Tensor], None]) -> list[Any]:
    trained = (each for each in parameters if each.requires_grad and holds_data(each))
    return [each.register_post_accumulate_grad_hook(hook) for each in trained]


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
