"""Sees each operation of a replay first: it notes what must be undone, and keeps ranks apart."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.ops.call import tensors_in
from nanguard.backends.torch._explain.recorder import dispatches
from nanguard.backends.torch._internals import tracing as internals
from nanguard.backends.torch._internals.flight import finished_work
from nanguard.backends.torch._protect.parameters import holds_data, local
from nanguard.diagnosis.limits import Abandoned, current_limit

Handler = Callable[[Any, Sequence[type], tuple[Any, ...], dict[str, Any]], Any]

_COLLECTIVES = frozenset(
    {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"}
)
_COPY = torch.ops.aten.copy_.default


class _Effects(NamedTuple):
    writes: Sequence[tuple[int, str]]  # the position and name of each argument
    allocates: bool
    collective: bool


class Screen:
    """Memory from before the replay is copied to the host only when an operation writes to it.

    `together`: all ranks replay, so collectives run, and only `protect`ed memory is put back.
    """

    def __init__(self, together: bool) -> None:
        self.skipped_collective = False
        self._together = together
        self._limit = current_limit()
        self._fresh: set[int] = set()
        self._protected: set[int] = set()
        self._saved: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def protect(self, tensor: torch.Tensor) -> None:
        self._protected.add(internals.storage_id(local(tensor)))

    def save(self, tensor: torch.Tensor) -> None:
        if tensor.layout is torch.strided and not tensor.is_nested and holds_data(tensor):
            storage = internals.storage_id(tensor)
            key = storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            if key not in self._saved:
                self._saved[key] = tensor.data, tensor.detach().to("cpu", copy=True)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """For code that is not traced."""
        interceptor = internals.Interceptor(functools.partial(self.handle, self._unrecorded))
        interceptor.attach()
        try:
            yield
        finally:
            interceptor.detach()

    def undo(self) -> None:
        with _internals.unrecorded(), torch.no_grad():
            while self._saved:  # The latest first, since they may overlap.
                tensor, values = self._saved.popitem()[1]
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(values)

    def handle(
        self, inner: Handler, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        writes, allocates, collective = _effects_of(func)
        if types or internals.is_building_graph():
            return inner(func, types, args, kwargs)
        if collective and not self._together:
            return self._alone(inner, func, args)
        for position, name in writes:
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                storage = internals.storage_id(tensor)
                if storage in self._protected if self._together else storage not in self._fresh:
                    self.save(tensor)
        result = inner(func, types, args, kwargs)
        if allocates:
            self._fresh.update(map(internals.storage_id, tensors_in(result)))
        return result

    def _unrecorded(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """The inner handler where nothing is traced."""
        self._limit.check()
        if types and not any(map(internals.is_fake, types)) and any(map(dispatches, types)):
            return NotImplemented
        return func(*args, **kwargs)

    def _alone(self, inner: Handler, func: Any, args: tuple[Any, ...]) -> Any:
        """Stands in for a collective, as if all ranks held this one's values."""
        name = func.__name__.partition(".")[0]
        if name == "allgather_":
            copies = [(out, own) for outs, own in zip(*args[:2], strict=True) for out in outs]
        elif name == "_allgather_base_":
            parts = args[0].view(-1, args[1].numel())
            copies = [(part.view(args[1].shape), args[1]) for part in parts]
        elif name in ("allreduce_", "broadcast_", "barrier"):
            copies = []
        else:
            raise Abandoned(f"a replay would have to enter the collective {name} alone")
        self.skipped_collective = True
        for pair in copies:
            self.handle(inner, _COPY, (), pair, {})
        return finished_work() if name == "barrier" else (args[0], finished_work())


@functools.cache
def _effects_of(func: Any) -> _Effects:
    schema = internals.schema_of(func)
    if schema is None:
        return _Effects((), True, False)
    writes = [
        (position, each.name)
        for position, each in enumerate(schema.arguments)
        # No schema says that normalisation writes to its running statistics.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]
    aliases = any(each.alias_info for each in schema.returns) or "_unsafe_" in schema.name
    return _Effects(writes, not aliases, func.namespace in _COLLECTIVES)
