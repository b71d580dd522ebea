"""Keeps a copy of a model's buffers, which the forward pass changes before any step is judged."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._arrays.device import capturing
from nanguard.backends.torch._device.masks import Masks
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._protect.parameters import (
    Named,
    holds_data,
    is_readable,
    local,
    plain_name,
)
from nanguard.backends.torch._protect.side_state import statistics
from nanguard.core.measurements import Fault, Role, faults_in
from nanguard.core.stats import ScanResult
from nanguard.guard.step import replaying
from nanguard.reporting.failures import WarnOnError

# Masks and tables larger than this are copied again only when their version has changed. Until it
# has, their copy is in host memory.
_LARGE = 1 << 16

_by_model: weakref.WeakValueDictionary[int, Buffers] = weakref.WeakValueDictionary()
_by_owner: weakref.WeakValueDictionary[int, Buffers] = weakref.WeakValueDictionary()
_awaiting_forward: set[int] = set()  # keys of `_by_model`
_warn_on_error = WarnOnError()


class _Kept(NamedTuple):
    tensor: torch.Tensor
    version: int
    copy: torch.Tensor
    device: torch.device | None = None  # of the tensor then, since `Module.to` may move it in place


class Buffers:
    """The copy is taken after each update, and again before the next forward pass if the script
    has edited a buffer in between, as by loading a checkpoint: a skip must not undo that."""

    def __init__(self, model: nn.Module) -> None:
        self.masks = Masks()
        self._model = model
        self._owners: list[tuple[str, nn.Module]] = []
        self._kept: dict[str, _Kept] = {}
        self._accepted: ScanResult | None = None
        # Tells the user of a repair between updates. Without it, none is made.
        self.say_once: Callable[[str, str], None] | None = None
        self._looked = self._looked_before = False  # since the last update, and before that
        self.index()
        self.keep()

    @staticmethod
    def of(model: nn.Module) -> Buffers:
        """Optimizers that train one model share its copy, or one would undo the other's steps."""
        return _by_model.get(id(model)) or _by_model.setdefault(id(model), Buffers(model))

    @staticmethod
    def if_kept(model: nn.Module) -> Buffers | None:
        return _by_model.get(id(model))

    def index(self) -> bool:
        """Finds the modules that have buffers. False if there are none."""
        modules = self._model.named_modules()
        self._owners = [
            (plain_name(f"{path}.") if path else "", module)
            for path, module in modules
            if _internals.own_buffers(module)
        ]
        if self._owners:
            _internals.allow_forward_hook()
            _by_owner.update({id(module): self for _, module in self._owners})
        return bool(self._owners)

    @property
    def owners(self) -> list[tuple[str, nn.Module]]:
        """The modules that have buffers, each with its prefix."""
        return self._owners

    def current(self) -> Named:
        """Those that can hold NaN."""
        found = {name: each for name, _, _, each in self._slots() if _is_inexact(each)}
        return list(found), list(found.values())

    def faults(self, now: ScanResult) -> list[Fault]:
        """What the forward passes since the last update have spoiled."""
        if not faults_in(Role.BUFFER, now, self._accepted):
            self._accepted = now
            return []
        kept = {name: each.copy for name, each in self._kept.items() if _is_inexact(each.copy)}
        found = faults_in(Role.BUFFER, now, scan_tensors(list(kept), list(kept.values())))
        # A mask that the forward pass has just built, or rebuilt at a new size, is no fault.
        same = {name for name, _, _, each in self._slots() if self._fits(name, each)}
        found = [fault for fault in found if fault.stats.nan or fault.name in same]
        self._accepted = None if found else now
        return found

    def keep(self, only: Collection[str] | None = None) -> None:
        """Copies the buffers as they are."""
        groups: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for name, _, _, tensor in self._slots():
            if only is not None and name not in only:
                continue
            version, old = _internals.version(tensor), self._kept.get(name)
            untouched = old is not None and old.tensor is tensor and old.version == version
            if untouched and tensor.numel() > _LARGE:
                continue
            values = local(tensor)
            if old is not None and _alike(old.copy, values):
                copies, sources = groups.setdefault((values.device, values.dtype), ([], []))
                copies.append(old.copy)
                sources.append(values)
                if not untouched:
                    self._kept[name] = _Kept(tensor, version, old.copy, values.device)
            else:
                changes = old is not None and old.device == values.device and only is None
                on_host = values.numel() > _LARGE and not (changes or capturing())
                with torch.inference_mode(False):
                    copy = values.to("cpu" if on_host else values.device, copy=True)
                self._kept[name] = _Kept(tensor, version, copy, values.device)
        for copies, sources in groups.values():
            _internals.copy_all(copies, sources)
        if only is None and self._owners:
            self._looked, self._looked_before = False, self._looked
            _awaiting_forward.add(id(self._model))
            _internals.set_forward_hook("buffers", _before_forward)

    def restore(self, bad: Collection[str], *, whole: bool) -> None:
        """Puts back the `bad` ones, or with `whole` all that have kept their shape."""
        for name, module, key, tensor in list(self._slots()):
            if name in bad or (whole and self._fits(name, tensor) and self._moves(name, tensor)):
                if name in self._kept:
                    _put_back(module, key, self._kept[name])
                else:
                    _reset(module, tensor)

    def restore_if_spoiled(self) -> None:
        if faults := self.faults(scan_tensors(*self.current())):
            self.restore({fault.name for fault in faults}, whole=True)
            self.keep()

    def repair(self, names: Collection[str], *, whole: bool) -> None:
        """Removes the NaN of a forward pass that led to no update."""
        self.restore(names, whole=whole)
        restore_others()
        if self.say_once is not None:
            self.say_once(
                "repair",
                f"a forward pass that led to no update left NaN in {min(names)}; the buffers "
                "were restored",
            )

    def _before_use(self) -> None:
        """A script that switches modes within every step is not made to wait at each."""
        if not (self._looked or id(self._model) in _awaiting_forward):
            self._looked = True
            if not (self._looked_before or capturing()):
                self.repair_if_used()

    def repair_if_used(self) -> None:
        """Looks for NaN, if a forward pass has run since the last update."""
        if self.say_once is not None and id(self._model) not in _awaiting_forward:
            faults = self.faults(scan_tensors(*self.current()))
            if names := {fault.name for fault in faults if fault.stats.nan}:
                self.repair(names, whole=True)
                self._looked = False
                self.keep()

    def earlier(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each buffer, with what it held before this step's forward passes."""
        slots = (slot for slot in self._slots() if self._fits(slot[0], slot[3]))
        return [
            (t, self._kept[name].copy.clone()) for name, _, _, t in slots if self._moves(name, t)
        ]

    def beside_their_copies(self) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """The values that may have changed, each with its copy. None unless writing the copies
        into them, on their device, is all that `restore` would do."""
        pairs = []
        for name, _, _, tensor in self._slots():
            if self._moves(name, tensor):
                kept = self._kept.get(name)
                if kept is None or kept.tensor is not tensor or not _alike(kept.copy, tensor):
                    return None
                pairs.append((local(tensor), kept.copy))
        return pairs

    def saved(self) -> dict[str, torch.Tensor]:
        return {name: kept.copy.to("cpu", copy=True) for name, kept in self._kept.items()}

    def load(self, saved: dict[str, torch.Tensor]) -> None:
        for name, module, key, tensor in list(self._slots()):
            if name in saved and saved[name].shape == local(tensor).shape:
                _put_back(module, key, _Kept(tensor, 0, saved[name]))
        self.keep()

    def _take_up_edits(self) -> None:
        edited = {name: each for name, _, _, each in self._slots() if self._edited(name, each)}
        if edited and not capturing():
            floats = {name: each for name, each in edited.items() if _is_inexact(each)}
            scanned = scan_tensors(list(floats), list(floats.values()))
            self.keep(edited.keys() - {name for name, stats in scanned.items() if stats.nan})

    def _edited(self, name: str, tensor: torch.Tensor) -> bool:
        kept = self._kept.get(name)
        return not (kept and kept.tensor is tensor and kept.version == _internals.version(tensor))

    def _moves(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether it may differ from its copy. A small one may, whatever its version says."""
        return tensor.numel() <= _LARGE or self._edited(name, tensor)

    def _fits(self, name: str, tensor: torch.Tensor) -> bool:
        return name in self._kept and self._kept[name].copy.shape == local(tensor).shape

    def _slots(self) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
        for prefix, module in self._owners:
            for key, tensor in _internals.own_buffers(module).items():
                if tensor is not None and self._is_ordinary(prefix + key, tensor):
                    yield prefix + key, module, key, tensor

    def _is_ordinary(self, name: str, tensor: torch.Tensor) -> bool:
        kept = self._kept.get(name)
        if kept is not None and kept.tensor is tensor:
            return True
        is_dense = holds_data(tensor) and tensor.layout == torch.strided and is_readable(tensor)
        return is_dense and _internals.wrapped_tensors(local(tensor)) is None


def keep_others() -> None:
    """Copies the statistics of the layers outside all protected models."""
    try:
        statistics.refresh(_by_owner)
    except Exception as error:
        _warn_on_error.warn("copying the statistics of other models", error)


def restore_others() -> None:
    with _warn_on_error("restoring the statistics of other models"):
        statistics.restore_spoiled(_by_owner)


def on_use(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The hook on `train`, `eval` and `state_dict`, which show or store the buffers."""
    if not (versions.is_compiling() or _internals.inside_transform() or replaying()):
        buffers = _by_owner.get(id(module))
        if buffers is not None:
            with explain.paused(), _warn_on_error("checking the buffers"):
                buffers._before_use()
    return original(module, *args, **kwargs)


def take_up_edits() -> None:
    """Call when a step is about to begin."""
    if not _awaiting_forward:
        return
    _internals.set_forward_hook("buffers", None)
    with explain.paused(), _warn_on_error("copying the buffers"):
        for key in list(_awaiting_forward):
            _awaiting_forward.discard(key)
            if (buffers := _by_model.get(key)) is not None:
                buffers._take_up_edits()


def remove_unused_hook() -> None:
    """Takes the forward hook off if no model that is still protected waits for it."""
    _awaiting_forward.intersection_update(_by_model)
    if not _awaiting_forward:
        _internals.set_forward_hook("buffers", None)


def _before_forward(module: nn.Module, args: Any) -> None:
    # A hook on the model itself would be pickled, copied and scripted along with it.
    if versions.is_compiling() or _internals.inside_transform():
        return
    if torch.is_grad_enabled() or getattr(module, "training", False):  # `jit.freeze` removes it.
        take_up_edits()


def _put_back(module: nn.Module, key: str, kept: _Kept) -> None:
    table = _internals.own_buffers(module)
    tensor = table[key]
    assert tensor is not None
    values = local(tensor)
    copy = kept.copy.to(values.device, values.dtype)
    comparable = values.shape == copy.shape and values.dtype is not torch.complex32
    if comparable and torch.equal(values, copy):
        return  # A constant may be an expanded view, which cannot be written.
    if tensor is kept.tensor and values.shape == copy.shape and not tensor.is_inference():
        values.copy_(copy)
    else:  # What the forward pass assigned may share memory with the batch.
        table[key] = copy.clone()


def _reset(module: nn.Module, tensor: torch.Tensor) -> None:
    """For a buffer that the bad step itself created, as lazy modules do."""
    if hasattr(module, "reset_running_stats"):
        module.reset_running_stats()
    else:
        local(tensor).nan_to_num_(0.0, 0.0, 0.0)


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    same_kind = first.dtype is second.dtype and first.device == second.device
    return same_kind and first.shape == second.shape


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)
