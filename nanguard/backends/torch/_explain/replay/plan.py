"""Chooses the entries that some goals depend on. The rest of the log is never played."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.recording import Facts, Flight
from nanguard.backends.torch._protect.snapshot import Pairs
from nanguard.guard.replay.log import Entry, Outside, Result, leaves_in, references_in

Reference = Result | Outside
GRADIENTS = "gradients"  # stands for the memory of all `.grad`

_MOST_GUESSES = 8
_NOTES_TO_AUTOGRAD = frozenset({"requires_grad_", "requires_grad", "retain_grad", "register_hook"})


@dataclass
class Setting:
    """The state that a replay starts from."""

    flight: Flight
    models: Sequence[torch.nn.Module] = ()
    trained: Sequence[torch.Tensor] = ()  # whose gradients matter; if none, all do
    earlier: Pairs = ()  # what tensors held during the step, where they have changed since
    together: bool = False  # all ranks replay, as a sharded model needs


class Plan:
    """`since` is the log's count at the last update of the weights in question.

    `weights` are taken as they are, even if a logged update by hand has made them.
    """

    def __init__(
        self,
        log: Sequence[Entry],
        goals: Iterable[Entry],
        since: int,
        weights: Iterable[torch.Tensor] = (),
    ) -> None:
        self._weights = {
            id(it): Outside(it, False, Facts(_internals.version(it), it.requires_grad, False), None)
            for it in weights
        }
        self.goals = list(goals)
        self.outside: dict[Outside, int] = {}  # with the number of the first entry that uses it
        self.doubt: str | None = None  # why the replay may differ from the step
        self.whole = True  # whether all that it needs is still there
        self.lost_writes: dict[Outside, Entry] = {}  # the last that cannot be played
        self.state: set[Outside] = set()  # written after a backward pass, as momentum is
        self._log = [each for each in log if each.function is not None]
        self._since = since
        self._writers: dict[Hashable, list[Entry]] = defaultdict(list)
        self._playable: dict[Hashable, list[Entry]] = {}
        self._passes = [each for each in self._log if each.kind == kinds.BACKWARD]
        for entry in self._log:
            for root in self.written_by(entry):
                self._writers[root].append(entry)
        self.entries = self._collect()

    def origin(self, reference: Reference) -> Reference:
        """The entry's result behind a tensor of the older generation, if it is to be made again."""
        if type(reference) is Result:
            return self._weights.get(id(reference.array()), reference)
        if type(reference) is Outside and (earlier := reference.earlier) is not None:
            is_current = reference.facts.computed or earlier.entry.number >= self._since
            if is_current and earlier.entry.function is not None:
                return earlier
        return reference

    def is_forgotten(self, outside: Outside) -> bool:
        """Whether this step has made it, in a call that the log no longer holds."""
        return outside.earlier is not None and outside.earlier.entry.number >= self._since

    def root(self, reference: Reference) -> Hashable:
        """Stands for a tensor's memory, which its views share."""
        while type(reference := self.origin(reference)) is Result:
            entry = reference.entry
            if entry.kind == kinds.GRADIENT:
                return GRADIENTS
            source = entry.args[0] if entry.kind & kinds.VIEW and entry.args else None
            if type(source) not in (Result, Outside):
                return entry, reference.place
            reference = source  # type: ignore[assignment]
        return reference

    def written_by(self, entry: Entry) -> set[Hashable]:
        if not entry.kind & kinds.WRITES or entry.function is None:
            return set()
        if entry.kind & kinds.GRADIENT:
            return {GRADIENTS}
        target = (entry.kwargs or {}).get("out") or entry.args[:1] or entry.kwargs
        return set(map(self.root, references_in(target)))

    def writers_of_gradients(self) -> list[Entry]:
        return self._writers_to_play(GRADIENTS)

    def modules(self) -> list[torch.nn.Module]:
        found = (function_of(each) for each in self.entries if each.kind == kinds.MODULE)
        return list({id(each): each for each in found if each is not None}.values())

    def _collect(self) -> list[Entry]:
        chosen, pending = set(self.goals), list(self.goals)
        taken: dict[Hashable, int] = defaultdict(int)  # how many of a root's writers
        while pending:
            entry = pending.pop()
            if entry.function is None or function_of(entry) is None:
                self.whole = False
                continue
            for needed in self._needs(entry, taken):
                if needed not in chosen:
                    chosen.add(needed)
                    pending.append(needed)
        return sorted(chosen, key=lambda each: each.number)

    def _needs(self, entry: Entry, taken: dict[Hashable, int]) -> Iterable[Entry]:
        for reference in map(self.origin, entry.references()):
            if type(reference) is Result:
                yield reference.entry
            elif type(reference) is Outside:
                yield from self._meet(reference, entry)
            root = self.root(reference)
            writers = self._writers_to_play(root)
            while taken[root] < len(writers) and writers[taken[root]].number < entry.number:
                taken[root] += 1
                yield writers[taken[root] - 1]
        if entry.kind == kinds.GRADIENT:
            yield from (it for it in self._passes if self._since <= it.number < entry.number)
        if any(map(is_bad_number, leaves_in([entry.args, entry.kwargs]))):  # through `item`
            reads = (it for it in self._before(entry) if it.kind & kinds.READS)
            yield from [each for each in reads if is_bad_number(each.note)][-1:]

    def _meet(self, outside: Outside, user: Entry) -> Iterable[Entry]:
        self.outside[outside] = min(self.outside.get(outside, user.number), user.number)
        tensor = outside.array()
        if tensor is None:
            self.whole = False
        elif outside not in self._writers and _internals.version(tensor) != outside.facts.version:
            self.doubt = "whose input had been changed in place since"
        if outside.facts.computed:  # A module may have left it in an attribute, or given it a hook.
            last = max((it.number for it in self._passes if it.number < user.number), default=-1)
            makers = [it for it in self._before(user) if it.kind & kinds.OPAQUE and it.state.grad]
            yield from [it for it in makers if it.number > last][-_MOST_GUESSES:] or makers[-1:]

    def _before(self, entry: Entry) -> Iterable[Entry]:
        return (each for each in self._log if each.number < entry.number)

    def _writers_to_play(self, root: Hashable) -> list[Entry]:
        if root not in self._playable:
            writers = self._writers.get(root, [])
            if root == GRADIENTS:
                numbers = (each.number for each in self._passes if each.number >= self._since)
                start = min(numbers, default=self._since)  # A replay begins with none to zero.
                writers = [each for each in writers if each.number >= start]
            elif type(root) is Outside and writers:
                writers = self._replayable_writes(root, writers)
            self._playable[root] = writers
        return self._playable[root]

    def _replayable_writes(self, outside: Outside, writers: list[Entry]) -> list[Entry]:
        """A tensor from outside holds what all writes left. Only some can be taken back."""
        tensor = outside.array()
        notes = [each for each in writers if kinds.name_of(each.function) in _NOTES_TO_AUTOGRAD]
        writes = [each for each in writers if not each.kind & kinds.RESHAPES]
        if tensor is None or (outside.facts.tracked and not outside.facts.computed):
            if writes and writes[-1].number > self.outside.get(outside, 0):
                self.doubt = "whose weights had been changed in place since"
            return []
        if any(self._since <= each.number < writes[0].number for each in self._passes if writes):
            self.state.add(outside)
        start = len(writes)
        for index, each in reversed(list(enumerate(writes))):
            if each.note is not None or each.kind & kinds.OVERWRITES:
                start = index
            elif kinds.name_of(each.function) != "__setitem__":
                break
        if tensor.requires_grad and not tensor.is_leaf:  # The writes carry the gradient.
            start = 0
        lost = [each for each in writes[:start] if kinds.name_of(each.function) != "__setitem__"]
        if lost:
            self.lost_writes[outside] = lost[-1]
            self.doubt = "whose input had been changed in place since"
        return sorted([*notes, *writes[start:]], key=lambda each: each.number)


def function_of(entry: Entry) -> Any:
    """None for a module that the script has deleted."""
    function = entry.function
    return function() if type(function) is weakref.ref else function


def is_bad_number(value: Any) -> bool:
    return type(value) is float and not math.isfinite(value)
