"""One protected optimizer, as the host sees it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

from nanguard.backends.jax._leaves import Shapes
from nanguard.backends.jax._protect.snapshot import Snapshot, save_weights
from nanguard.guard.interfaces import SavedWeights
from nanguard.guard.supervisor import Supervisor
from nanguard.guard.tracker import Tracker


class RunState(NamedTuple):
    """The arrays of a run after a step, in the order of its snapshots."""

    arrays: Sequence[Any]
    weights: Mapping[str, int]  # the place of each


class Model:
    """Stands for one model's weights, which are new arrays after every update."""

    _by_weight: ClassVar[weakref.WeakValueDictionary[int, Model]] = weakref.WeakValueDictionary()
    _weight: weakref.ref[Any] | None = None
    _id = 0

    def follow(self, weight: Any) -> None:
        """Takes one of the arrays that an update has returned."""
        if self._by_weight.get(self._id) is self:
            del self._by_weight[self._id]
        self._weight, self._id = weakref.ref(weight), id(weight)
        self._by_weight[self._id] = self

    @classmethod
    def known(cls, weights: Sequence[Any]) -> Model | None:
        """The model whose last update has returned one of these weights."""
        for weight in weights:
            found = cls._by_weight.get(id(weight))
            if found is not None and found._weight is not None and found._weight() is weight:
                return found
        return None


class ProtectedOptimizer:
    """A marker's tag names one of these. A transformation has one for each model it updates."""

    def __init__(
        self,
        supervisor: Supervisor,
        names: tuple[str, ...],
        shapes: Shapes,
        name: str = "",
        model: Model | None = None,
    ) -> None:
        self.supervisor = supervisor
        self.policy = supervisor.policy
        self.names = names  # of the gradients
        self.shapes = shapes
        self.model = model or Model()
        self.mends_gradients = self.policy.action == "sanitize" or self.policy.spike == "clip"
        self.has_run = False
        self.after_bad_step: RunState | None = None  # kept for as long as the steps are bad
        self._name = name
        self._restored: Snapshot | None = None

    @functools.cached_property
    def tracker(self) -> Tracker:
        """It is made at the first update, since a step may be traced and never run."""
        return self.supervisor.track(self, self.model, self._name)

    def restore(self, snapshot: object) -> None:
        """JAX's arrays cannot be written to, so the step returns the snapshot as its result."""
        self._restored = cast(Snapshot, snapshot)

    def take_restored(self) -> Snapshot | None:
        """The snapshot that the step must return, if it has just been rolled back."""
        snapshot, self._restored = self._restored, None
        return snapshot

    def save(self, stem: Path, snapshot: object | None, /) -> SavedWeights | None:
        if self.after_bad_step is None:
            return None
        arrays, places = self.after_bad_step
        saved = save_weights(stem, {name: arrays[at] for name, at in places.items()})
        if saved is None and snapshot is not None:
            arrays = cast(Snapshot, snapshot).replace(arrays)
            saved = save_weights(stem, {name: arrays[at] for name, at in places.items()})
        return saved

    def start_model(self, model: Model) -> None:
        """Forgets the usual loss and norm, unless they have just been loaded for a resume."""
        if self.has_run and not self.tracker.changed:
            self.tracker.forget_levels()
            self.tracker.changed = True
        if self.has_run and model is not self.model and self.tracker.progress is not None:
            self.tracker.progress = self.tracker.progress.for_model(model)
        self.model, self.after_bad_step = model, None

    def take_note(self, *, spared: bool, replaced: bool) -> None:
        """Takes what the journal has no room for, before the incidents are reported."""
        if spared:
            self.supervisor.say_once(
                "lanes", "under vmap, only the lanes that are bad skip a step; the others go on"
            )
            if self.tracker.progress is not None:
                self.tracker.progress.good_step()
        if replaced:
            self.supervisor.say_once(
                "replaced",
                "the gradients hold NaN, which the script keeps out of its update itself. "
                "Such an update runs, as long as nothing else in the step is bad",
            )

    def __repr__(self) -> str:
        return f"ProtectedOptimizer({len(self.names)} gradients)"
