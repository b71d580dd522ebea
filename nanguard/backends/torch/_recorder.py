"""Traces what PyTorch runs, forward and backward, without changing it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from nanguard.backends.torch import _recorder_internals as internals
from nanguard.backends.torch._recorder_call import tensors_in
from nanguard.backends.torch._recorder_place import Names
from nanguard.backends.torch._recorder_tape import Tape
from nanguard.core.measurements import Role
from nanguard.core.tree import arrays, leaves
from nanguard.diagnosis.trace import Trace
from nanguard.guard.reachable import ReachableNames
from nanguard.reporting.failures import WarnOnError

_PART = "the tracer"
# Between two updates a script may prepare its data or evaluate for hours. The trace then starts
# afresh: soon while autograd has nothing to differentiate, and otherwise as a last resort.
_MOST_IDLE_RECORDS, _MOST_RECORDS = 20_000, 300_000


class Recorder:
    """Records the operations of this thread, and of the backward passes that it starts.

    What `backward` is called on is marked as a loss, and each gradient as autograd delivers it.
    `modules` give names to the modules, parameters and buffers in the trace.
    """

    def __init__(
        self, modules: Iterable[torch.nn.Module] = (), shield: WarnOnError | None = None
    ) -> None:
        self._shield = shield or WarnOnError()
        self._names = Names(modules)
        self._tape = Tape(self._names)
        self._interceptor = internals.Interceptor(self._intercept)
        self._patches: contextlib.ExitStack | None = None
        self._pauses = 0
        self._one_call = False

    @property
    def trace(self) -> Trace:
        return self._tape.trace

    def start(self) -> None:
        if self._patches is not None:
            return
        self._patches = contextlib.ExitStack()
        with self._shield(_PART):
            # Compiled kernels are opaque, and code first called under a mode is never compiled.
            self._patches.enter_context(torch.compiler.set_stance("force_eager"))
            self._patches.enter_context(internals.around_backward(self._differentiate))
            self._interceptor.attach()

    def stop(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            self._interceptor.detach()
            with self._shield(_PART):
                patches.close()

    def __enter__(self) -> Recorder:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps nanguard's own operations out of the trace."""
        attached = self._interceptor.detach()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if attached and self._patches is not None:
                self._interceptor.detach()  # the body may have stopped and started it
                self._interceptor.attach()

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Declares the step's arguments before it runs, so that rows are counted in them."""
        self._one_call = True
        with self._own_work():
            given = {f"argument {index}": each for index, each in enumerate(args)} | kwargs
            named = [pair for pair in arrays(given, strict=False) if torch.is_tensor(pair[1])]
            sizes = {each.shape[:1] for _, each in named if _is_plain_batch(each)}
            for name, tensor in named:
                # Weights may be plain arguments too: in a container, or of other sizes.
                batched = name in given and (not sizes or tensor.shape[:1] in sizes)
                self._tape.operands.declare(internals.underlying(tensor), name, surely_data=batched)

    def outputs(self, result: Any) -> None:
        """Marks all that the step has returned as losses."""
        for _, leaf in leaves(result, strict=False):
            if isinstance(leaf, torch.Tensor):
                self.target(Role.LOSS, leaf)
            else:
                self._tape.result(leaf)

    def target(self, role: Role, tensor: torch.Tensor) -> None:
        """Marks what the tensor holds now as something that has to be finite."""
        with self._own_work():
            self._tape.target(role, internals.underlying(tensor))

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        with self.paused(), self._shield(_PART), internals.without_transforms():
            yield

    def _intercept(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._pauses or self._patches is None or (types and any(map(internals.is_fake, types))):
            return func(*args, **kwargs)
        if types and any(map(_dispatches, types)):
            return NotImplemented  # a subclass such as DTensor comes back as plain operations
        finish = None
        try:
            self._bound_memory()
            finish = self._tape.begin(func, args, kwargs, _caller())
        except Exception as error:
            self._shield.warn(_PART, error)
        result = func(*args, **kwargs)
        if finish is not None:
            try:
                finish(result)
            except Exception as error:
                self._shield.warn(_PART, error)
        return result

    def _differentiate(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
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
            self.target(Role.GRADIENT, gradient)
        return gradients

    def _bound_memory(self) -> None:
        in_step = self._one_call or self._tape.differentiable
        if len(self.trace.records) > (_MOST_RECORDS if in_step else _MOST_IDLE_RECORDS):
            self._tape = Tape(self._names)


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_plain_batch(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and not (tensor.requires_grad or tensor.is_nested)


def _caller() -> FrameType | None:
    """The frame that ran the operation being intercepted; None on a thread of autograd's own."""
    frame: FrameType | None = sys._getframe(3)  # past `_intercept` and the mode's method
    while frame is not None and internals.is_plumbing(frame):
        frame = frame.f_back
    return frame


def trace_call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    within_reach = [
        fn,
        getattr(fn, "__self__", None),
        *args,
        *kwargs.values(),
        *ReachableNames(fn).values(),
    ]
    recorder = Recorder(each for each in within_reach if isinstance(each, torch.nn.Module))
    recorder.inputs(args, kwargs)
    with recorder:
        result = fn(*args, **kwargs)
    recorder.outputs(result)
    return recorder.trace
