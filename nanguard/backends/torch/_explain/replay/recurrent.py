"""Traces a long recurrent layer as one operation, as cuDNN runs it, and not step by step."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nanguard.backends.torch._explain.ops.call import tensors_in
from nanguard.backends.torch._explain.recorder import TorchRecorder
from nanguard.diagnosis.trace import Finding, Record

_LAYERS = frozenset({"gru", "lstm", "rnn_tanh", "rnn_relu"})
_LONG = 64


class WholeLayers(TorchFunctionMode):
    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _LAYERS or kwargs or _steps(args) < _LONG:
            return func(*args, **(kwargs or {}))
        given = tensors_in(args)
        results = _Layer.apply(self._recorder, func, lambda: args, sys._getframe(1), *given)
        return tuple(results)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *given: Any) -> Any:
        recorder, func, arguments, frame, *tensors = given
        with recorder.paused(), torch.set_grad_enabled(any(context.needs_input_grad)):
            inner = {id(it): it.detach().requires_grad_(it.requires_grad) for it in tensors}
            results = func(*_replaced(arguments(), inner))
            outputs = tuple(each.detach() for each in results)
        record = recorder.as_one(func.__name__, tensors, outputs, frame, None)
        _note_growth(record, "state", _steps(arguments()))
        inputs = [inner[id(each)] for each in tensors]
        context.kept = recorder, record, inputs, results, _steps(arguments())
        return outputs

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor) -> Any:
        recorder, forward, inputs, results, steps = context.kept
        wanted = [each for each in inputs if each.requires_grad]
        with recorder.paused():
            found = torch.autograd.grad(results, wanted, seeds, True, allow_unused=True)
        gradients = [each for each in found if each is not None]
        record = recorder.as_one(forward and forward.name, seeds, gradients, None, forward)
        _note_growth(record, "gradient", steps)
        by_id = dict(zip(map(id, wanted), found, strict=True))
        return (None,) * 4 + tuple(by_id.pop(id(each), None) for each in inputs)


def _note_growth(record: Record | None, what: str, steps: int) -> None:
    if record and not record.finite and all(each.marks is None for each in record.inputs):
        detail = f"the {what} of {record.name} overflows within its {steps} time steps"
        record.finding = Finding("overflow", detail)


def _steps(args: Any) -> int:
    """A packed sequence comes with the size of the batch at each step."""
    if isinstance(args[1], torch.Tensor) and not args[1].is_floating_point():
        return len(args[1])
    return int(args[0].shape[bool(args[-1])])


def _replaced(argument: Any, tensors: dict[int, torch.Tensor]) -> Any:
    if isinstance(argument, list | tuple):
        return [_replaced(each, tensors) for each in argument]
    return tensors.get(id(argument), argument)
