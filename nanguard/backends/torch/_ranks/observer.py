"""Tells at each update whether the other ranks make it too. Asking those that do not would hang."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch._arrays.deferred import Scan
from nanguard.backends.torch._internals import distributed
from nanguard.backends.torch._protect.parameters import Parameters, leaves_of
from nanguard.backends.torch._protect.ranks import Ranks, find_ranks, in_process_group, wrappers
from nanguard.backends.torch._ranks.origin import OwnGradients

_observers: weakref.WeakSet[RankObserver] = weakref.WeakSet()
_wrappers_made = 0


class RankObserver:
    """Shards always update together. Replicas do if a collective has run since their gradients
    began to accumulate: not under `no_sync`, nor when the model is called without its wrapper.

    Where no known engine holds the parameters, the first update shows how they are tied:
    not at all, `by_hand` (averaged between backward and the update), or in some `unknown` way.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.by_hand = self.unknown = False
        self.has_been_alone = False  # since the ranks last conferred
        self.own: OwnGradients | None = None
        self._parameters = parameters
        self.engine: Ranks | None = None
        self._searched = -1  # `_wrappers_made` at that time
        self._together = True  # at the last update
        self._count: int | None = None  # of collectives, before the first pass of this update
        self._judged = self._spoiled = False
        self._in_backward = False  # whether collectives ran there
        self._leaves: set[int] = set()
        self._all_counts: int | None = None
        _observers.add(self)

    @property
    def ranks(self) -> Ranks | None:
        """Those that make the present update together, or else made the last one."""
        return self.engine if self._together else None

    def tie(self, ranks: Ranks | None, tensors: Sequence[torch.Tensor]) -> None:
        """For an engine that takes all updates through a gate of its own."""
        self.engine, self._searched, self._judged = ranks, 1 << 62, True
        self.own = OwnGradients(tensors, on_arrival=True) if ranks else None

    def before_pass(self, roots: Sequence[torch.Tensor], is_first: bool, scanned: bool) -> None:
        """`is_first` until a pass has delivered gradients for the coming update."""
        if not in_process_group():
            return
        self._search(roots)
        engine = self.engine
        if engine is None:
            if not self._judged:
                self._leaves.update(map(id, leaves_of(roots, torch.nn.Parameter)))
                self._all_counts = distributed.all_collectives()
            return
        if self._spoiled:  # Not at the skip, since the replay after it spoils the hook again.
            self._spoiled = False
            distributed.reset_compression(engine.wrapper())
        if (is_first or self._count is None) and not engine.sharded:
            self._count = engine.collectives()
        if self.own is not None:
            self.own.take()
            # After a pass that is averaged, all ranks hold its NaN, and none can tell whose it is.
            self.own.wanted = scanned or distributed.averages_next_pass(engine.wrapper())

    def after_pass(self) -> list[Scan] | None:
        """This rank's own gradients, if the pass has delivered any under a known engine."""
        if self._all_counts is not None and not self._judged:
            self._in_backward |= distributed.all_collectives() != self._all_counts
        return None if self.own is None else self.own.take()

    def before_update(self, had_passes: bool) -> None:
        if not in_process_group():
            self.has_been_alone = True
            return
        self._search(())
        engine, count, self._count = self.engine, self._count, None
        if engine is not None and not engine.sharded:
            now = engine.collectives()
            self._together = now is None or (had_passes and count is not None and now != count)
            self._together &= engine.wrapper() is not None
        elif engine is None and not self._judged:
            self._judge(had_passes)
        self.has_been_alone |= self.ranks is None

    def after_update(self, ran: bool) -> None:
        """An optimizer that communicates in `step` would wait for ever for a rank that skips."""
        if ran and self.engine is None and not self._judged and self._all_counts is not None:
            self._judged = True
            self.unknown |= distributed.all_collectives() != self._all_counts

    def after_fault(self) -> None:
        self._spoiled = self.ranks is not None

    def _search(self, roots: Sequence[torch.Tensor]) -> None:
        """Trainers wrap the model late, and a script may train it for a while before it does."""
        if self._searched >= _wrappers_made:
            return
        self._searched, self._count = _wrappers_made, None
        self.engine = engine = find_ranks(self._parameters.tensors)
        if engine is not None:
            self.by_hand = False
            # FSDP's gradients arrive at gathered copies of the parameters, found in the graph.
            tensors = (
                list(leaves_of(roots, torch.nn.Parameter))
                if engine.sharded
                else self._parameters.tensors
            )
            self.own = OwnGradients(tensors)

    def _judge(self, had_passes: bool) -> None:
        before, self._all_counts = self._all_counts, distributed.all_collectives()
        if before is None or not (self._in_backward or before != self._all_counts):
            return
        if wrappers():  # The collectives are theirs, and these parameters are on the side.
            return
        trained = {id(tensor) for each in _observers for tensor in each._parameters.tensors}
        self.by_hand = had_passes and not self._in_backward and self._leaves <= trained
        self.unknown = not self.by_hand


def on_new_wrapper(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global _wrappers_made
    original(*args, **kwargs)
    _wrappers_made += 1
