"""Writes the last good weights of a run that the guard has stopped."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._protect.parameters import Parameters, holds_floats
from nanguard.backends.torch._protect.snapshot import Pairs
from nanguard.guard.interfaces import SavedWeights
from nanguard.reporting.atomic import replacing


def save_weights(stem: Path, parameters: Parameters, earlier: Pairs = ()) -> SavedWeights | None:
    """`earlier` holds values to write in place of the present ones. None if they hold NaN."""
    values = {id(tensor): each for tensor, each in earlier}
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
    path = stem.with_name(f"{stem.name}.pt")
    contents: Any = states[0] if len(states) == 1 else states
    with replacing(path) as file:
        torch.save(contents, file)
    load = f"torch.load({str(path)!r}, weights_only=True)"
    if not ours <= held:
        return SavedWeights(path, f"{load}, a dict in the order of the optimizer's parameters")
    if len(states) == 1:
        return SavedWeights(path, f"model.load_state_dict({load})")
    kinds = ", ".join(type(each).__name__ for each in models)
    return SavedWeights(path, f"{load}, a list of the state dicts of {kinds}")
