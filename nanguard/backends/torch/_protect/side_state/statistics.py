"""The running statistics of normalisation layers that no optimizer leads to, as in a teacher.

Only `nanguard.install` knows of such layers. They are held weakly, and copied only after they have
run, since a process may keep hundreds of models that are not in use.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._protect.parameters import holds_floats

_IDLE_AFTER, _IDLE_PERIOD = 8, 32  # in updates
_LARGE = 1 << 16

_lock = threading.RLock()
_layers: dict[int, _Layer] = {}
_busy: dict[int, _Layer] = {}  # those that are looked at after every update
_updates = 0


class _Layer:
    def __init__(self, module: nn.Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _: _forget(key))
        self.stamp: object = None
        self.copies: list[torch.Tensor] = []
        self.idle = 0


def register(module: nn.Module) -> None:
    if _internals.is_norm_layer(module):
        _layers[id(module)] = _busy[id(module)] = _Layer(module)


def follow(module: nn.Module) -> None:
    """Also keeps the small buffers of this module, which is no normalisation layer."""
    if id(module) not in _layers and _statistics(module):
        _layers[id(module)] = _busy[id(module)] = _Layer(module)


def refresh(covered: Container[int]) -> None:
    """Copies what has changed, except in the layers whose ids are `covered`."""
    global _updates
    if not _layers:
        return
    _updates += 1
    groups: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    with _lock:
        for key, layer in (_busy if _updates % _IDLE_PERIOD else _layers).copy().items():
            module = None if key in covered else layer.module()
            stamp = None if module is None else _stamp(module)
            if stamp == layer.stamp:
                layer.idle += 1
                if layer.idle > _IDLE_AFTER:
                    _busy.pop(key, None)
                continue
            layer.stamp, layer.idle, _busy[key] = stamp, 0, layer
            tensors = _statistics(module)
            if list(map(_kind, tensors)) != list(map(_kind, layer.copies)):
                with torch.inference_mode(False):
                    layer.copies = [each.clone() for each in tensors]
                continue
            for copy, tensor in zip(layer.copies, tensors, strict=True):
                copies, sources = groups.setdefault(_kind(tensor)[:2], ([], []))
                copies.append(copy)
                sources.append(tensor)
        for copies, sources in groups.values():
            _internals.copy_all(copies, sources)


def are_in_use() -> bool:
    """Whether any of the layers that are copied here has run lately."""
    return any(each.stamp is not None for each in _busy.copy().values())


def restore_spoiled(covered: Container[int]) -> None:
    """Puts back the statistics that are not finite."""
    with _lock:
        alive = [
            (each, each.module()) for key, each in _layers.copy().items() if key not in covered
        ]
        # Only a layer that has run since its copy was taken can have been spoiled.
        ran = [(layer, m) for layer, m in alive if m is not None and _stamp(m) != layer.stamp]
        if scan_tensors(*_unnamed([t for _, module in ran for t in _statistics(module)])).finite:
            return
        for layer, module in ran:
            is_norm, tensors = _internals.is_norm_layer(module), _statistics(module)
            now = scan_tensors(*_unnamed(tensors))
            if now.nan or (is_norm and not now.finite):  # Elsewhere, Inf may be a mask.
                _put_back(layer.copies, tensors, is_norm)


def _put_back(copies: list[torch.Tensor], tensors: list[torch.Tensor], is_norm: bool) -> None:
    fits = [each.shape for each in copies] == [each.shape for each in tensors]
    if fits and not scan_tensors(*_unnamed(copies)).nan:
        for tensor, values in zip(tensors, copies, strict=True):
            if not torch.equal(tensor, values.to(tensor)):  # A constant may not be writable.
                tensor.copy_(values)
    elif is_norm:  # as in a new layer
        for tensor, start in zip(tensors, (0.0, 1.0), strict=False):
            tensor.nan_to_num_(start, start, start)


def _statistics(module: nn.Module | None) -> list[torch.Tensor]:
    built = module is not None and _internals.is_built(module)
    found: list[Any] = list(_internals.own_buffers(module).values()) if built else []
    plain = (t for t in found if type(t) is torch.Tensor and t.layout == torch.strided)
    return [
        t.data for t in plain if holds_floats(t) and t.numel() <= _LARGE and not t.is_inference()
    ]


def _stamp(module: nn.Module) -> object:
    """Kernels leave the statistics' versions alone, but BatchNorm counts its batches."""
    if not _internals.is_built(module):
        return None
    count = dict(_internals.own_buffers(module).items()).get("num_batches_tracked")
    if count is not None and _internals.counts_batches(module):
        return id(count), _internals.version(count)
    return object() if _internals.own_buffers(module) and module.training else None


def _unnamed(tensors: list[torch.Tensor]) -> tuple[list[str], list[torch.Tensor]]:
    return [""] * len(tensors), tensors


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape


def _forget(key: int) -> None:
    _layers.pop(key, None)
    _busy.pop(key, None)
