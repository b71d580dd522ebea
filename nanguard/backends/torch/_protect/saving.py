"""Writes the last good weights of a run that the guard has stopped."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._protect.parameters import Parameters, holds_floats, local
from nanguard.backends.torch._protect.snapshot import Pairs
from nanguard.guard.interfaces import SavedWeights
from nanguard.reporting.atomic import replacing


def save_weights(
    stem: Path, parameters: Parameters, earlier: Pairs = (), shard: int | None = None
) -> SavedWeights | None:
    """`earlier` holds values to write in place of the present ones. None if they hold NaN.

    With `shard`, this rank writes its own part of each DTensor to a file of its own.
    """
    values = {id(tensor): _shaped_like(tensor, each) for tensor, each in earlier}
    ours = set(map(id, parameters.tensors))
    models = [each for each in parameters.models if not ours.isdisjoint(map(id, each.parameters()))]
    held = {id(each) for model in models for each in model.parameters()}
    states = [model.state_dict(keep_vars=True) for model in models]
    if not ours <= held:
        states = [dict(zip(parameters.names, parameters.tensors, strict=True))]
    for state in states:
        for name, tensor in state.items():
            if isinstance(tensor, torch.Tensor):
                state[name] = values.get(id(tensor), tensor).detach()
    tensors = [t for state in states for t in state.values() if torch.is_tensor(t)]
    floats = list(filter(holds_floats, tensors))
    if scan_tensors([""] * len(floats), floats).nan:
        return None
    path = stem.with_name(f"{stem.name}.pt" if shard is None else f"{stem.name}-rank{shard}.pt")
    contents: Any = states[0] if len(states) == 1 else states
    with replacing(path) as file:
        torch.save(contents, file)
    load = f"torch.load({str(path)!r}, weights_only=True)"
    if shard is not None:
        start, rest = f"{stem}-rank", "f'{torch.distributed.get_rank()}.pt'"
        load = f"torch.load({start!r} + {rest}, weights_only=True)"
    if not ours <= held:
        load += ", a dict in the order of the optimizer's parameters"
    elif len(states) == 1:
        load = f"model.load_state_dict({load})"
    else:
        load += f", a list of the state dicts of {', '.join(type(it).__name__ for it in models)}"
    return SavedWeights(path, load)


def _shaped_like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A snapshot holds only this rank's part of a DTensor."""
    if not hasattr(tensor, "to_local"):
        return values
    spread = tensor.detach().clone()
    local(spread).copy_(values)
    return spread
