"""What a call depends on beside its arguments: the grad and autocast modes, and random state."""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nanguard.backends.torch._internals import versions
from nanguard.guard.replay.sandbox import RandomState, read_state

_OTHER_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class State(NamedTuple):
    grad: bool
    autocast: Sequence[tuple[str, torch.dtype]] = ()
    random: Sequence[tuple[Any, bytes]] = ()  # of each generator or device
    other_random: RandomState | None = None
    training: bool | None = None  # of a module


PLAIN = {True: State(True), False: State(False)}


class Survey(NamedTuple):
    """Where a module may draw random numbers from, beside the default generator of the CPU."""

    module: weakref.ref[torch.nn.Module]
    generators: list[torch.Generator]
    others: list[Any]


class RandomSources:
    """Reads random state without an operator or a sync on any device."""

    def __init__(self) -> None:
        self.devices: list[torch.device] = []  # the accelerators that have been seen in use
        self._surveys: dict[int, Survey] = {}
        self._last: list[tuple[Any, bytes]] = []

    def meet(self, values: Iterable[Any]) -> None:
        for each in values:
            if isinstance(each, torch.Tensor) and not each.is_cpu:
                self.meet_device(each.device)

    def meet_device(self, device: torch.device) -> None:
        if device not in self.devices and hasattr(_module_of(device), "get_rng_state"):
            self.devices.append(device)

    def is_capturing(self) -> bool:
        """Random state cannot be read while a CUDA graph is captured."""
        cuda = any(each.type == "cuda" for each in self.devices)
        return cuda and torch.cuda.is_current_stream_capturing()

    def read(self, generators: Iterable[torch.Generator] = ()) -> list[tuple[Any, bytes]]:
        """The same list while nothing is drawn, so that a long evaluation keeps just one."""
        found = []
        for source in (torch.default_generator, *generators, *self.devices):
            found.append((source, _get_state(source)))
        if found != self._last:
            self._last = found
        return self._last

    def survey(self, module: torch.nn.Module) -> Survey:
        found = self._surveys.get(id(module))
        if found is None or found.module() is not module:
            if len(self._surveys) > 4096:
                self._surveys.clear()
            found = self._surveys[id(module)] = _survey(module)
            self.meet(module.parameters())
        return found


@contextlib.contextmanager
def restored(state: State) -> Iterator[None]:
    """Runs its body as the call ran. The replay's sandbox puts Python's generators back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(state.grad))
        for kind, dtype in state.autocast:
            stack.enter_context(torch.autocast(kind, dtype))
        for source, saved in state.random:
            stack.callback(_set_state, source, _get_state(source))
            _set_state(source, saved)
        if state.other_random is not None:
            stack.callback(RandomState(state.other_random.generators).restore)
            state.other_random.restore()
        yield


@contextlib.contextmanager
def neutral(sources: RandomSources) -> Iterator[None]:
    """Leaves the modes that the incident came under, and puts the random state back after."""
    with contextlib.ExitStack() as stack:
        for source, saved in sources.read():
            stack.callback(_set_state, source, saved)
        for kind, _ in versions.autocast_state():
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        if torch.is_anomaly_enabled():
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # The script's own autocast region must neither lend its casts nor keep the replay's.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


def _survey(root: torch.nn.Module) -> Survey:
    generators, others = [], []
    kinds = set()
    for module in root.modules():
        kinds.add(type(module))
        for value in vars(module).values():
            if type(value) is torch.Generator:
                generators.append(value)
            elif issubclass(type(value), _OTHER_GENERATORS):
                others.append(value)
    # Reading these two costs more than a small module does, so only where its file names them.
    for name in {each.__module__ for each in kinds if not each.__module__.startswith("torch.")}:
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if value is random or value is np or value is np.random:
                others.append(random if value is random else np.random)
            elif issubclass(type(value), _OTHER_GENERATORS):
                others.append(value)
            elif type(value) is torch.Generator:
                generators.append(value)
    return Survey(weakref.ref(root), generators, list({id(it): it for it in others}.values()))


def _module_of(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def _get_state(source: Any) -> bytes:
    """As bytes, since small tensors that are kept between activations fragment the heap."""
    if type(source) is torch.device:
        state = read_state(_module_of(source).get_rng_state, source).cpu()
    else:
        state = read_state(source.get_state)
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _set_state(source: Any, saved: bytes) -> None:
    state = torch.frombuffer(bytearray(saved), dtype=torch.uint8)
    if type(source) is torch.device:
        _module_of(source).set_rng_state(state, source)
    else:
        source.set_state(state)
