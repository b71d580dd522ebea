"""Remembers which samples of a data set each batch of a `DataLoader` holds."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._internals import flight as internals
from nanguard.guard.replay.log import Log


class Fetched:
    """One batch. It holds none of its tensors."""

    def __init__(self, indices: Any, dataset: Any, collate: Any) -> None:
        self.indices = indices  # None where the data set has none
        self.dataset: Callable[[], Any] = _weakly(dataset)
        self.collate = collate  # None where the loader does not batch


class Tag(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    fetched: Fetched
    path: tuple[Any, ...]  # the keys that lead to the tensor in its batch


class Batches:
    """The tags outlive the log, since trainers fetch a batch before the last one's update."""

    def __init__(self) -> None:
        self.tags: dict[int, Tag] = {}
        self._sweep_at = 64

    def tag_of(self, tensor: Any) -> Tag | None:
        tag = self.tags.get(id(tensor))
        return tag if tag is not None and tag.tensor() is tensor else None

    def add(self, iterator: Any, batch: Any, log: Log) -> None:
        orders = _orders.get(iterator, {})
        indices = orders.pop(internals.loader_position(iterator, sending=False), None)
        dataset, collate = internals.loader_parts(iterator) or (None, None)
        fetched = Fetched(None if dataset is None else indices, dataset, collate)
        for path, tensor in log.paths_in(batch):
            self.tags[id(tensor)] = Tag(weakref.ref(tensor), fetched, path)
        if len(self.tags) > self._sweep_at:
            self.tags = {key: tag for key, tag in self.tags.items() if tag.tensor() is not None}
            self._sweep_at = 2 * len(self.tags) + 64

    def pass_on(self, source: Any, result: Any) -> None:
        if (tag := self.tag_of(source)) is not None and isinstance(result, torch.Tensor):
            self.tags[id(result)] = tag._replace(tensor=weakref.ref(result))


_orders: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def on_next_index(original: Callable[..., Any], iterator: Any) -> Any:
    indices = original(iterator)
    if internals.loader_parts(iterator) is not None:
        position = internals.loader_position(iterator, sending=True)
        # A sampler may fill the same list again for its next batch.
        _orders.setdefault(iterator, {})[position] = (
            indices.copy() if type(indices) is list else indices
        )
    return indices


def _weakly(dataset: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list
        return lambda: dataset
