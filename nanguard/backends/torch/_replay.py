"""Runs a bad step again under the recorder, and leaves no mark on the run."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanguard.backends.torch import _internals
from nanguard.backends.torch._parameters import Parameters, holds_data
from nanguard.backends.torch._snapshot import Pairs, Snapshot, copies_of, load
from nanguard.backends.torch._tracing import new_recorder, tracer
from nanguard.core.evidence import Role
from nanguard.core.losses import find_loss
from nanguard.core.shield import Shield
from nanguard.diagnosis.replay import Habits, ReplayEnd, reachable_from, rehearsal
from nanguard.diagnosis.trace import Trace

# These keep state of their own, and may come before the update at which a replay ends.
_MUTED = (
    (torch.amp.GradScaler, "unscale_"),
    (torch.amp.GradScaler, "update"),
    (torch.optim.lr_scheduler.LRScheduler, "step"),
)
_AFTER_UPDATES = "which came after the step's other updates"


class _Thread(threading.local):
    call: Call | None = None  # that is running, or that a trainer is about to run
    updates_to_pass = 0  # before the replay ends


thread = _Thread()


class Routine:
    """What is known of a step function from its code."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.habits = Habits(step)
        self.generators = [each for each in reachable_from(step) if type(each) is torch.Generator]


class Call:
    """One call of a step function, with what it takes to make the same call again."""

    def __init__(
        self,
        step: Callable[..., Any],
        routine: Routine,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.updates = 0  # attempted during the call
        self.leaves_backward = False  # to its caller, to whom it returns the loss
        self.batch = (tuple(map(_shallow, args)), {k: _shallow(v) for k, v in kwargs.items()})
        self._step = step
        self._routine = routine
        given = (*args, *kwargs.values())
        generators = [each for each in given if type(each) is torch.Generator]
        self._torch_state = _TorchRandomState(routine.generators + generators)
        self._other_state = routine.habits.random_state(args, kwargs)
        self._versions = [(x, _internals.version(x)) for x in given if type(x) is torch.Tensor]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ]

    @property
    def replayable(self) -> bool:
        return not self._routine.habits.draws_data(*self.batch)

    @property
    def inexact(self) -> str | None:
        if any(_internals.version(tensor) != version for tensor, version in self._versions):
            return "whose batch the step had already changed in place"
        return _AFTER_UPDATES if self.updates > 1 else None

    def repeat(self, announce: Callable[..., None]) -> None:
        args, kwargs = _private_copy(self.batch)
        announce(args, kwargs)
        now = _TorchRandomState(self._torch_state.generators)
        with contextlib.ExitStack() as stack:
            stack.callback(now.restore)
            self._torch_state.restore()
            for kind, dtype in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            with rehearsal(self._other_state), torch.enable_grad():
                result = self._step(*args, **kwargs)
                if self.leaves_backward and (loss := open_loss(result)) is not None:
                    loss.sum().backward()


def open_loss(result: Any) -> torch.Tensor | None:
    """The loss in what a step returned, if it can be differentiated."""
    loss = find_loss(result)
    return loss if isinstance(loss, torch.Tensor) and loss.requires_grad else None


class _TorchRandomState:
    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        devices = torch.cuda.default_generators  # empty until CUDA is in use
        self.generators = generators
        self._saved = [(g, g.get_state()) for g in (torch.default_generator, *devices, *generators)]

    def restore(self) -> None:
        for generator, state in self._saved:
            generator.set_state(state)


def reach_update(closure: Callable[[], Any] | None) -> Any:
    """Takes the place of a protected update during a replay."""
    loss = None if closure is None else closure()
    thread.updates_to_pass -= 1
    if thread.updates_to_pass < 0:
        raise ReplayEnd
    return loss


def replay(
    calls: Sequence[Call], update: int, parameters: Parameters, stage: Pairs, shield: Shield
) -> Trace | None:
    """Traces `calls`, as far as the last one's update number `update`.

    `stage` holds what tensors held during the bad step, where they have changed since.
    """
    tracer.stop()
    recorder = new_recorder(parameters.models, shield)
    scene = _Scene(parameters)
    with scene.preserved(), _muted():
        load(stage)
        with recorder or contextlib.nullcontext():
            for call in calls:
                thread.updates_to_pass = update if call is calls[-1] else call.updates
                call.repeat(recorder.inputs if recorder else lambda *_: None)
        if recorder is None:
            return None
        for gradient in parameters.gradients()[1]:  # The step may spoil them after `backward`.
            recorder.target(Role.GRADIENT, gradient)
        for buffer in scene.spoiled_buffers():
            recorder.target(Role.BUFFER, buffer)
    doubts = [recorder.trace.inexact, scene.inexact, *(call.inexact for call in calls)]
    recorder.trace.inexact = next(filter(None, doubts), None)
    return recorder.trace


class _Scene:
    """The weights, gradients and buffers of the model, and of other modules that the step calls."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.inexact: str | None = None
        self._seen: set[int] = set()
        self._snapshots: list[tuple[torch.optim.Optimizer, Snapshot]] = []
        self._values: Pairs = []
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._modules: list[tuple[nn.Module, bool, dict[str, torch.Tensor | None]]] = []

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        hook = register_optimizer_step_pre_hook(self._meet_optimizer)
        _internals.set_forward_hook("replay", self._meet)
        _internals.allow_forward_hook()
        try:
            self._hold(self._parameters.tensors)
            for model in self._parameters.models:
                self._meet(model)
            yield
        finally:
            hook.remove()
            _internals.set_forward_hook("replay", None)
            self._put_back()

    def spoiled_buffers(self) -> Iterator[torch.Tensor]:
        before = {id(tensor): values for tensor, values in self._values}
        for module, _, table in self._modules:
            for key, tensor in _internals.own_buffers(module).items():
                old = before.get(id(table.get(key)))
                if tensor is not None and old is not None and old.isfinite().all():
                    yield tensor

    def _meet(self, root: nn.Module, args: Any = None) -> None:
        if id(root) in self._seen:
            return
        with _internals.unrecorded():
            for module in root.modules():
                if id(module) not in self._seen:
                    self._seen.add(id(module))
                    table = dict(_internals.own_buffers(module))
                    self._modules.append((module, module.training, table))
                    self._hold([*module.parameters(recurse=False), *table.values()])

    def _meet_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """One that no guard protects. Its update has to run, and is undone."""
        self.inexact = _AFTER_UPDATES
        parameters = Parameters(())
        parameters.follow(optimizer)
        with _internals.unrecorded():
            self._snapshots.append((optimizer, Snapshot(optimizer, parameters, "cpu")))

    def _hold(self, tensors: Sequence[torch.Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is None or id(tensor) in self._seen or not holds_data(tensor):
                continue
            self._seen.add(id(tensor))
            if tensor.layout == torch.strided and not (tensor.is_inference() or _is_spread(tensor)):
                self._values += copies_of([tensor], "cpu")
            if tensor.is_leaf:
                self._gradients.append((tensor, tensor.grad))
                tensor.grad = None

    def _put_back(self) -> None:
        for optimizer, snapshot in reversed(self._snapshots):
            snapshot.restore(optimizer)
        load(self._values)
        for tensor, gradient in self._gradients:
            tensor.grad = gradient
        for module, training, table in self._modules:
            module.training = training
            for key, tensor in table.items():
                _internals.own_buffers(module)[key] = tensor


def _is_spread(tensor: torch.Tensor) -> bool:
    """Whether it is an expanded view, which cannot be written."""
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name in _MUTED:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, lambda *_, **__: None)
        yield


def _shallow(argument: Any) -> Any:
    """Steps often take their labels out of the batch, with `pop`."""
    return copy.copy(argument) if isinstance(argument, dict | list | UserDict) else argument


def _private_copy(node: Any) -> Any:
    """The step may change its arguments in place, or differentiate through them."""
    if type(node) is torch.Tensor:
        return node.detach().clone().requires_grad_(node.requires_grad)
    if type(node) in (list, tuple):
        return type(node)(map(_private_copy, node))
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(map(_private_copy, node))
    if type(node) is dict:
        return {key: _private_copy(value) for key, value in node.items()}
    return _shallow(node)
