"""Traces what PyTorch runs, forward and backward, without changing it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from nanguard.backends.torch._explain.ops.call import tensors_in
from nanguard.backends.torch._explain.ops.place import Names
from nanguard.backends.torch._explain.ops.tape import Tape
from nanguard.backends.torch._internals import tracing as internals
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._moments import TRACING
from nanguard.core.measurements import Role
from nanguard.core.tree import arrays, leaves
from nanguard.diagnosis.trace import Record, Value
from nanguard.guard.replay.recorder import Recorder
from nanguard.guard.step import replaying
from nanguard.reporting.failures import WarnOnError

# Between two updates a script may prepare its data or evaluate for hours. The trace then starts
# afresh: soon while autograd has nothing to differentiate, and otherwise as a last resort.
_MOST_IDLE_RECORDS, _MOST_RECORDS = 20_000, 300_000


class TorchRecorder(Recorder):
    """Records the operations of this thread, and of the backward passes that it starts.

    What `backward` is called on is marked as a loss, and each gradient as autograd delivers it.
    `modules` give names to the modules, parameters and buffers in the trace. `around` gets
    each operation first, after the function that records it.
    """

    def __init__(
        self,
        modules: Iterable[torch.nn.Module] = (),
        warn_on_error: WarnOnError | None = None,
        around: Callable[..., Any] | None = None,
    ) -> None:
        self._names = Names(modules)
        self._tape = Tape(self._names)
        self._interceptor = internals.Interceptor(
            self._intercept if around is None else functools.partial(around, self._intercept)
        )
        self._one_call = replaying()
        super().__init__(self._tape.trace, warn_on_error)

    def attach(self, undo: contextlib.ExitStack) -> None:
        # Compiled kernels are opaque, and code first called under a mode is never compiled.
        if not replaying():  # A replay sees to that in its own thread.
            undo.enter_context(versions.force_eager())
        undo.enter_context(TRACING.applied())
        undo.callback(self._interceptor.detach)
        self._interceptor.attach()

    def value_of(self, array: Any) -> Value | None:
        is_tensor = isinstance(array, torch.Tensor) and not internals.is_building_graph()
        return self._tape.as_target(internals.underlying(array)) if is_tensor else None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Also leaves the stack of modes, since any mode there slows each operation."""
        attached = self._interceptor.detach()
        try:
            with super().paused():
                yield
        finally:
            if attached and self._undo is not None:
                self._interceptor.detach()  # the body may have stopped and started it
                self._interceptor.attach()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        with super().own_work(), internals.without_transforms():
            yield

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Declares the step's arguments before it runs, so that rows are counted in them."""
        self._one_call = True
        with self.own_work():
            given = {f"argument {index}": each for index, each in enumerate(args)} | kwargs
            named = [pair for pair in arrays(given, strict=False) if torch.is_tensor(pair[1])]
            sizes = {each.shape[:1] for _, each in named if _is_plain_batch(each)}
            for name, tensor in named:
                # Weights may be plain arguments too: in a container, or of other sizes.
                batched = name in given and (not sizes or tensor.shape[:1] in sizes)
                self._tape.operands.declare(internals.underlying(tensor), name, surely_data=batched)

    def name(self, tensor: torch.Tensor, name: str, role: str = "input") -> None:
        """What to call a tensor, should the trace begin with it."""
        self._names.call(tensor, name, role)

    def declare(self, tensor: torch.Tensor, name: str) -> Value | None:
        """Notes a part of the batch, so that rows are counted in it."""
        with self.own_work():
            return self._tape.operands.declare(tensor, name, surely_data=not tensor.requires_grad)
        return None

    def forget(self, tensor: torch.Tensor) -> None:
        """Has the trace begin with this tensor, though it saw it made."""
        self._tape.operands.memory.forget(tensor)

    def expect_trouble(self) -> None:
        """Has an optimizer's operations recorded one by one, as they are after a bad gradient."""
        self._tape.troubled = True

    def called_from(self, lines: Sequence[tuple[str, int, str]]) -> None:
        """The frames that stand in for a replay's own."""
        self._tape.locator.outer = lines

    def as_one(self, *details: Any) -> Record | None:
        """Records a call that ran while this was paused. See `Tape.as_one`."""
        with self.own_work():
            return self._tape.as_one(*details)
        return None

    def outputs(self, result: Any) -> None:
        """Marks all that the step has returned as losses."""
        for _, leaf in leaves(result, strict=False):
            if isinstance(leaf, torch.Tensor):
                self.target(Role.LOSS, leaf)
            else:
                self._tape.result(leaf)

    def _intercept(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self.recording or (types and any(map(internals.is_fake, types))):
            return func(*args, **kwargs)
        if internals.is_building_graph():
            return func(*args, **kwargs)
        if types and any(map(dispatches, types)):
            return NotImplemented  # a subclass such as DTensor comes back as plain operations
        finish = None
        try:
            self._bound_memory()
            finish = self._tape.begin(func, args, kwargs, _caller())
        except Exception as error:
            self.fail(error)
        result = func(*args, **kwargs)
        if finish is not None:
            try:
                finish(result)
            except Exception as error:
                self.fail(error)
        return result

    def differentiate(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `run`, which starts autograd's engine, and marks its roots and its results."""
        # Checkpointing starts a backward pass inside another, from something that is no loss.
        outermost = internals.running_node() is None and not self._pauses
        for root in tensors_in(roots) if outermost else ():
            self.target(Role.LOSS, root)
        locator = self._tape.locator
        locator.passes += 1
        try:
            gradients = run(roots, *args, **kwargs)
        finally:
            locator.passes -= 1
        for gradient in tensors_in(gradients) if outermost else ():
            if gradient.layout is not torch.strided or any(gradient.stride() or (1,)):
                self.target(Role.GRADIENT, gradient)  # unless a hook has dropped it
        return gradients

    def _bound_memory(self) -> None:
        in_step = self._one_call or self._tape.differentiable
        if len(self.trace.records) > (_MOST_RECORDS if in_step else _MOST_IDLE_RECORDS):
            self._tape = Tape(self._names)
            self.trace = self._tape.trace


def dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_plain_batch(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and not (tensor.requires_grad or tensor.is_nested)


def _caller() -> FrameType | None:
    """The frame that ran the operation being intercepted; None on a thread of autograd's own."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and internals.is_plumbing(frame):
        frame = frame.f_back
    return frame
