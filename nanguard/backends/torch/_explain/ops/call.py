"""One call of an operator, from its arguments to its record."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nanguard.backends.torch._explain.ops.place import Place
from nanguard.backends.torch._explain.ops.specs import Spec
from nanguard.backends.torch._internals.tracing import is_virtual_zero
from nanguard.diagnosis.trace import Record, Remap, Trace, Value

_OPERANDS = (torch.Tensor, int, float, complex)


@dataclass(slots=True)
class OpCall:
    trace: Trace
    func: Any
    spec: Spec
    arguments: dict[str, Any]
    place: Place
    names: list[str]  # the argument that each operand came from
    operands: list[Any]
    inputs: list[Value]
    tracked: bool  # by autograd

    def value(self, name: str) -> Value:
        return self.inputs[self.names.index(name)]

    def record(
        self,
        op: str,
        inputs: Sequence[Value],
        operands: Sequence[Any],
        outputs: Sequence[Any],
        *,
        axes: Sequence[int] | None = None,
        remap: Remap | None = None,
    ) -> Record:
        phase, site, module, forward, _ = self.place
        return self.trace.record(
            op,
            inputs,
            operands,
            [measurable(each) for each in outputs],
            name=self.spec.name,
            phase=phase,
            site=site,
            module=module,
            forward=forward,
            axes=axes,
            remap=remap,
        )

    def rerun(self) -> Remap:
        """This operator as a move of other arrays. It keeps indices and masks, but no floats."""
        func, names = self.func, self.names
        arguments = {
            name: _hollow(argument) if name in names else argument
            for name, argument in self.arguments.items()
        }
        scalars = [not isinstance(operand, torch.Tensor) for operand in self.operands]

        def remap(arrays: list[np.ndarray | None]) -> list[np.ndarray]:
            given = iter(zip(arrays, scalars, strict=True))
            filled = {name: _fill(arguments[name], given) for name in dict.fromkeys(names)}
            with torch.no_grad():
                result = func(**{**arguments, **filled})
            return [each.numpy() for each in tensors_in(result)]

        return remap


class _Unmeasured(NamedTuple):
    shape: tuple[int, ...] = ()
    dtype: None = None


def measurable(tensor: torch.Tensor) -> torch.Tensor | _Unmeasured:
    """The tensor, or a stand-in that counts as finite if it has no elements or shape to read."""
    if tensor.is_meta or tensor.is_nested or is_virtual_zero(tensor):
        return _Unmeasured()
    return tensor


def operands_in(argument: Any) -> list[Any]:
    """The tensors and numbers in an argument."""
    if isinstance(argument, _OPERANDS):
        return [argument]
    if isinstance(argument, (list, tuple)):
        return [each for item in argument for each in operands_in(item)]
    return []


def tensors_in(argument: Any) -> list[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        return [argument]
    found = []
    for item in argument if isinstance(argument, (list, tuple)) else ():
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found


def _hollow(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_hollow(each) for each in argument]
    if not isinstance(argument, torch.Tensor):
        return argument
    inexact = argument.is_floating_point() or argument.is_complex()
    return 0.0 if inexact else argument.detach().to("cpu", copy=True)


def _fill(argument: Any, given: Iterator[tuple[np.ndarray | None, bool]]) -> Any:
    if isinstance(argument, list):
        return [_fill(each, given) for each in argument]
    if argument is None:
        return None
    array, is_scalar = next(given)
    if array is None:
        return argument
    return float(array) if is_scalar else torch.tensor(array, device="cpu")
