"""Averages and other copies of a model, which follow its weights as they diverge."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._protect.parameters import Parameters, holds_floats
from nanguard.backends.torch._protect.snapshot import copies_of, load
from nanguard.guard.step import replaying
from nanguard.reporting.failures import WarnOnError

Values = list[torch.Tensor]
Saved = dict[int, Values]  # by the id of an `AveragedModel`

_FAR = 2.0  # times the norm of the restored weights

_all: weakref.WeakSet[Averages] = weakref.WeakSet()


class Averages:
    """The `AveragedModel`s of one optimizer's weights, which a rollback restores with them."""

    def __init__(self, parameters: Parameters, warn_on_error: WarnOnError) -> None:
        self._parameters = parameters
        self._warn_on_error = warn_on_error
        self._found: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._at_first: Saved = {}  # for snapshots from before an average's first update
        _all.add(self)

    def meet(self, average: nn.Module, source: nn.Module) -> None:
        ours = set(map(id, self._parameters.tensors))
        if id(average) not in self._found and not ours.isdisjoint(map(id, source.parameters())):
            self._found[id(average)] = average
            self._at_first[id(average)] = []
            with self._warn_on_error("the snapshot for a rollback"):
                self._at_first[id(average)] = _values(average)

    def capture(self) -> Saved:
        return {key: _values(average) for key, average in self._found.items()}

    def restore(self, saved: Saved) -> None:
        for key, average in self._found.items():
            values = saved.get(key, self._at_first[key])
            load(list(zip(_tensors(average), values, strict=False)))


def on_update(update: Callable[..., Any], average: nn.Module, model: nn.Module) -> Any:
    if not replaying():
        for each in list(_all):
            each.meet(average, model)
    return update(average, model)


def spoiled_copies(parameters: Parameters) -> Iterator[str]:
    """After a rollback: the class of each copy of its model that is still far from the weights."""
    ours = set(map(id, parameters.tensors))
    for model in parameters.models:
        if ours.isdisjoint(map(id, model.parameters())):
            continue
        shapes, norm = _shapes(model), _norm(model)
        for other in [each for each in gc.get_objects() if type(each) is type(model)]:
            if _shapes(other) == shapes and not _norm(other) <= _FAR * norm:
                yield type(model).__name__


def _shapes(model: nn.Module) -> list[torch.Size]:
    return [each.shape for each in model.parameters() if holds_floats(each)]


def _norm(model: nn.Module) -> float:
    tensors = list(filter(holds_floats, model.parameters()))
    scan = scan_tensors([""] * len(tensors), tensors)
    return scan.norm if not scan.nan else float("nan")


def _tensors(average: nn.Module) -> Values:
    return [*average.parameters(), *average.buffers()]


def _values(average: nn.Module) -> Values:
    return [values for _, values in copies_of(_tensors(average), "cpu")]
