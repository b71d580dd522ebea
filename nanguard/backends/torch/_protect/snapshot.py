"""Copies of weights and optimizer state, to undo one update or to roll back many."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._device.copies import Copier
from nanguard.backends.torch._protect.parameters import Named, Parameters, holds_floats, local
from nanguard.core.measurements import Fault, Role, faults_in
from nanguard.guard import memory

Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]  # live tensors, and values for them

# Schedulers own these. In the other entries of its groups, an optimizer may keep state.
_SCHEDULED = frozenset({"params", "lr", "initial_lr", "momentum", "betas", "weight_decay"})


class _Held(NamedTuple):
    values: torch.Tensor
    home: torch.device


class Snapshot:
    """`device` is where the copies go; by default, beside their originals."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Parameters, device: str | None = None
    ) -> None:
        copier = Copier(device)

        def hold(tensor: torch.Tensor) -> _Held:
            return _Held(copier.copy(tensor.detach()), tensor.device)

        self._parameters = parameters
        named = zip(parameters.names, parameters.tensors, strict=True)
        trained = [(name, each) for name, each in named if holds_floats(each)]
        self._names = [name for name, _ in trained]
        copied = [*(each for _, each in trained), *state_tensors(optimizer, parameters)[1]]
        # Beside the originals, it must leave room for the update's new state and temporaries.
        _require_room(copied, device, times=1 if device else 3)
        self._foreign = is_foreign(optimizer)
        self._groups = [
            _map(hold, {key: value for key, value in group.items() if key not in _SCHEDULED})
            for group in (optimizer.param_groups if self._foreign else ())
        ]
        self.weights: Pairs = [(each, copier.copy(local(each))) for _, each in trained]
        self._states = [_map(hold, dict(state)) for state in _states_of(optimizer)]
        copier.finish()

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        load(self.weights)
        for state, saved in zip(_states_of(optimizer), self._states, strict=False):
            state.clear()
            state.update(_map(_release, saved))
        for group, saved in zip(optimizer.param_groups, self._groups, strict=False):
            for key in group.keys() - saved.keys() - _SCHEDULED:
                del group[key]
            group.update(_map(_release, saved))

    def spoiled_since(self, optimizer: torch.optim.Optimizer) -> list[Fault]:
        """The weights and state that have gone bad since the copy was taken."""
        names, tensors = state_tensors(optimizer, self._parameters)
        now = scan_tensors([*self._names, *names], [*(each for each, _ in self.weights), *tensors])
        if now.finite:
            return []
        names, tensors = _named(self._states, self._parameters)
        saved = [*(values for _, values in self.weights), *tensors]
        before = scan_tensors([*self._names, *names], saved)
        faults = faults_in(Role.RESULT, now, before)
        # An unknown optimizer may start its state at Inf, as for a running minimum.
        return [f for f in faults if f.stats.nan or f.name in before or not self._foreign]


def is_foreign(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its update is written outside PyTorch, so that sound gradients prove nothing."""
    definer = next(each for each in type(optimizer).__mro__ if _defines_step(each))
    return definer.__module__.partition(".")[0] not in ("torch", "nanguard")


def _defines_step(kind: type) -> bool:
    """PyTorch and nanguard both put a wrapper of the inherited `step` on each class."""
    step = inspect.unwrap(vars(kind).get("step"))  # type: ignore[arg-type]
    inherited = (inspect.unwrap(getattr(each, "step", None)) for each in kind.__bases__)  # type: ignore[arg-type]
    return step is not None and all(step is not each for each in inherited)


def _require_room(tensors: Sequence[torch.Tensor], device: str | None, times: int = 1) -> None:
    sizes: Counter[torch.device] = Counter()
    for each in tensors:
        if each.layout == torch.strided:
            sizes[torch.device(device) if device else each.device] += local(each).nbytes * times
    for place, size in sizes.items():
        if place.type == "cpu":
            memory.require_room(size)
        elif place.type == "cuda":
            memory.require_room(size, functools.partial(_free_on_gpu, place))


def _free_on_gpu(place: torch.device) -> float:
    cached = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
    return float(torch.cuda.mem_get_info(place)[0] + cached)


def _release(held: _Held) -> torch.Tensor:
    return held.values.to(held.home, copy=True)


def copies_of(tensors: Iterable[torch.Tensor], device: str | None = None) -> Pairs:
    tensors = list(tensors)
    _require_room(tensors, device)
    return [(each, local(each).to(device, copy=True)) for each in tensors]


def load(pairs: Pairs) -> None:
    for tensor, values in pairs:
        target = local(tensor)
        if target.shape == values.shape:
            target.copy_(values)


def state_tensors(optimizer: torch.optim.Optimizer, parameters: Parameters) -> Named:
    return _named(_states_of(optimizer), parameters)


def _states_of(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    """Wrappers such as ZeroRedundancyOptimizer leave their state to an optimizer inside."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    states = {id(each.state): each.state for each in (optimizer, *inner)}
    return list(states.values())


def _named(states: list[dict[Any, Any]], parameters: Parameters) -> Named:
    owners = dict(zip(map(id, parameters.tensors), parameters.names, strict=True))
    found: dict[str, torch.Tensor] = {}
    for state in states:
        for owner, entries in state.items():
            for key, entry in entries.items() if isinstance(entries, dict) else ():
                tensor = entry.values if isinstance(entry, _Held) else entry
                # A step count cannot go bad, and lives on the host whatever the device.
                if key != "step" and isinstance(tensor, torch.Tensor) and holds_floats(tensor):
                    found[f"{owners.get(id(owner), 'optimizer')}.{key}"] = tensor
    return list(found), list(found.values())


def _map(convert: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, torch.Tensor | _Held):
        return convert(node)
    if type(node) is dict:
        return {key: _map(convert, value) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_map(convert, value) for value in node)
    return copy.deepcopy(node)
