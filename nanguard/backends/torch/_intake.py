"""Sees each backward pass: its loss, and the gradients before the script has clipped them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch import _internals, _replay
from nanguard.backends.torch._deferred_scan import scan_later
from nanguard.backends.torch._parameters import Parameters, local
from nanguard.backends.torch._ranks import Ranks, find_ranks, in_process_group
from nanguard.backends.torch._tracing import tracer
from nanguard.diagnosis.replay import replaying

Scalar = Any  # a float, or a tensor of one element that has yet to leave its device
Scan = Any  # what `scan_later` gives

_MOST_PASSES = 1024  # a script may differentiate for ever without updating


class Pass(NamedTuple):
    losses: list[Scalar]
    gradients: Scan  # all that has accumulated so far
    call: _replay.Call | None
    own_gradients: list[Scan]  # on many ranks, this rank's before they were averaged


class _Thread(threading.local):
    def __init__(self) -> None:
        self.passes = 0
        self.unscaled: list[torch.Tensor] = []  # losses that went through a GradScaler


thread = _Thread()
_reached: dict[weakref.ref[Intake], int] = {}  # by a running pass, to the thread of its hook
_differentiating: set[int] = set()  # threads
_unstarted: set[weakref.ref[Intake]] = set()
_own_gradients: list[Scan] = []


class Intake:
    """What backward passes have delivered to one optimizer since its last update."""

    def __init__(self, parameters: Parameters) -> None:
        self.ranks: Ranks | None = None
        self._parameters = parameters
        self._passes: deque[Pass] = deque(maxlen=_MOST_PASSES)
        self._witness: Callable[[], torch.Tensor | None] = lambda: None
        self._started = False
        self._hooks: list[Any] = []
        self._rank_hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks, self._rank_hooks).atexit = False
        _unstarted.add(weakref.ref(self, _unstarted.discard))

    def listen(self) -> None:
        """Call when the optimizer's parameters have changed."""
        _remove(self._hooks)
        reference = weakref.ref(self)

        def mark(_: torch.Tensor) -> None:
            _reached[reference] = threading.get_ident()

        self._hooks += _hook_all(self._parameters.tensors, mark)

    def close(self) -> None:
        _remove(self._hooks, self._rank_hooks)
        _unstarted.discard(weakref.ref(self))

    def take(self) -> list[Pass]:
        if not self._started:
            self._start(())
        passes = list(self._passes)
        self._passes.clear()
        return passes

    def _start(self, leaves: Sequence[torch.Tensor]) -> None:
        """By the first backward pass, the model has been wrapped and the ranks have met."""
        _unstarted.discard(weakref.ref(self))
        self._started = True
        self.ranks = find_ranks(self._parameters.tensors)
        if self.ranks is not None:
            # FSDP's gradients arrive at gathered copies of the parameters, found in the graph.
            plain = [each for each in self._parameters.tensors if not hasattr(each, "to_local")]
            unique = {id(each): each for each in (*plain, *(leaves if self.ranks.sharded else ()))}
            self._rank_hooks += _hook_all(list(unique.values()), _scan_own_gradient)

    def _receive(self, losses: list[Scalar]) -> None:
        names, gradients = self._parameters.gradients()
        if not gradients:
            return
        if self._passes and self._witness() is None:
            self._passes.clear()  # The script threw those gradients away, and their losses too.
        self._witness = weakref.ref(gradients[0])
        scan = scan_later(names, gradients)
        self._passes.append(Pass(losses, scan, _replay.thread.call, _own_gradients.copy()))


def scalar(loss: torch.Tensor) -> Scalar:
    """The loss as it is now, without a host sync."""
    if loss.is_cpu and type(loss) is torch.Tensor and loss.numel() == 1:
        return loss.item()
    values = local(loss)
    return values.clone() if values.numel() == 1 else values.mean()


@functools.cache
def install() -> None:
    """Wraps `backward` for good. Passes that reach no protected optimizer are left alone."""
    torch.autograd.backward = _internals.intercept(
        torch.autograd.backward, _backward, compilable=False
    )


def _backward(backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if _internals.inside_backward() or replaying():
        return backward(tensors, *args, **kwargs)
    roots = tensors_among(tensors)
    losses, thread.unscaled = thread.unscaled or roots, []
    thread.passes += 1
    if _unstarted and in_process_group():
        leaves = list(_leaves_of(roots))
        for intake in filter(None, [reference() for reference in list(_unstarted)]):
            intake._start(leaves)
    if tracer.recorder is not None:
        tracer.before_backward()
    here = threading.get_ident()
    _differentiating.add(here)
    _own_gradients.clear()
    try:
        result = backward(tensors, *args, **kwargs)
    finally:
        _differentiating.discard(here)
    if _reached:
        tracer.unseen(_deliver, losses)
    return result


def tensors_among(given: Any) -> list[torch.Tensor]:
    """A tensor, or those in a list. Other iterables can be read only once."""
    if isinstance(given, torch.Tensor):
        return [given]
    several = given if isinstance(given, list | tuple) else ()
    return [each for each in several if isinstance(each, torch.Tensor)]


def _deliver(roots: list[torch.Tensor]) -> None:
    losses = []
    for root in roots:
        # A larger root is an activation with a gradient of its own, and may hold a mask's -inf.
        if root.numel() == 1 and root.is_floating_point():
            losses.append(scalar(root))
    for reference, hook_thread in list(_reached.items()):
        if hook_thread not in _differentiating and _reached.pop(reference, 0):
            intake = reference()
            if intake is not None:
                intake._receive(losses)


def forget_replay() -> None:
    _reached.clear()


def _scan_own_gradient(parameter: torch.Tensor) -> None:
    if parameter.grad is not None and not replaying():
        with _internals.unrecorded():
            _own_gradients.append(scan_later([""], [parameter.grad]))


def _leaves_of(roots: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.nn.Parameter) and not hasattr(leaf, "to_local"):
                yield leaf


def _hook_all(tensors: Sequence[torch.Tensor], hook: Callable[[torch.Tensor], None]) -> list[Any]:
    torch.utils.hooks.unserializable_hook(hook)
    # Frozen parameters take no hook. If they thaw, their neighbours' hooks announce the pass.
    return [
        each.register_post_accumulate_grad_hook(hook)
        for each in tensors
        if each.requires_grad and each.is_leaf and not torch.nn.parameter.is_lazy(each)
    ]


def _remove(*lists: list[Any]) -> None:
    for handles in lists:
        while handles:
            handles.pop().remove()
