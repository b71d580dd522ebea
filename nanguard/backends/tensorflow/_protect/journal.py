"""A gate's journal, kept in variables that only the guard knows of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._internals import private_variable
from nanguard.backends.tensorflow._step.variables import Store
from nanguard.core import journal
from nanguard.core.journal import ArrayOps, Journal, Layout
from nanguard.core.measurements import Role
from nanguard.core.ops import Ops
from nanguard.core.pending import PendingIncident
from nanguard.core.sites import Site
from nanguard.guard.journal_reader import JournalReader
from nanguard.guard.tracker import Tracker

Slot = tuple[Role, str]

OPS = Ops(tf.where, tf.logical_not, tf.maximum, tf.sqrt)
ARRAY_OPS = ArrayOps(
    floats=lambda scalars: tf.stack([tf.cast(each, tf.float32) for each in scalars]),
    integers=lambda scalars: tf.stack([tf.cast(each, tf.int32) for each in scalars]),
    concat=lambda arrays: tf.concat(list(arrays), 0),
    put_row=lambda matrix, at, row: tf.tensor_scatter_nd_update(matrix, [[at]], [row]),
)

# The journal's shape is fixed by the first trace, and a later one may have more to watch.
_SPARE_SLOTS = 16
_SPARE: Slot = (Role.CHECK, "(one of several)")


class HostFlags(NamedTuple):
    """What the host knows of the coming step, and the graph cannot see."""

    has_loss: Any = False
    loss: Any = 0.0
    faulty: Any = False
    fatal: Any = False

    def array(self) -> np.ndarray:
        return np.array(self, np.float32)


class GraphJournal:
    """The variables of one optimizer's journal, with the graph's and the host's use of them."""

    def __init__(self, tracker: Tracker, gradients: Sequence[str], others: Sequence[Slot]) -> None:
        self.in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        known = list(dict.fromkeys(others))
        self._others = known + [_SPARE] * _SPARE_SLOTS
        self._places = {slot: place for place, slot in enumerate(known)}
        self._reader = JournalReader(tracker, Layout(gradients, self._others))
        self._blank = [*_stored(journal.blank(self.layout)), HostFlags().array()]
        # A step in which the script replaced NaN: its number, the gradient's place, the count.
        self.replaced: list[int] | None = None
        self._variables = [private_variable(each, "journal") for each in self._blank]
        # What the variables are known to hold.
        self._store: Store | None = None
        self._step = self._incidents = 0
        self._flags = HostFlags()

    @property
    def layout(self) -> Layout:
        return self._reader.layout

    def set_site(self, site: Site | None) -> None:
        self._reader.layout = self.layout._replace(site=site)

    def row_of(self, slot: Slot) -> int:
        """The slot's place among `layout.slots`."""
        if slot not in self._places and len(self._places) < len(self._others) - 1:
            self._others[len(self._places)] = slot
            self._places[slot] = len(self._places)
        return 1 + len(self.layout.gradients) + self._places.get(slot, len(self._others) - 1)

    # In the graph.

    def load(self) -> tuple[Journal, HostFlags, tf.Tensor]:
        """The last is what `save` was given as `replaced`."""

        def read() -> list[tf.Tensor]:
            return [variable.read_value() for variable in self._variables]

        def blank() -> list[tf.Tensor]:
            return [tf.constant(each) for each in self._blank]

        if not self.in_session:
            values = read()
        else:  # a v1 graph may be exported, and run where no hook initialises the variables
            ready = tf.reduce_all([variable.is_initialized() for variable in self._variables[:4]])
            with tf.control_dependencies([self._ensure_flags()]):
                values = tf.cond(ready, read, blank)
        counters, state, steps, incidents, flags = values
        has_loss, loss, faulty, fatal = tf.unstack(flags)
        counters = tf.cast(counters, tf.int32)
        return (
            Journal(counters[:2], state, steps, tf.cast(incidents, tf.int32)),
            HostFlags(has_loss > 0.0, loss, faulty > 0.0, fatal > 0.0),
            counters[2:],
        )

    def counters(self) -> tf.Tensor:
        """Steps and incidents so far."""
        return self._variables[0].read_value()[:2]

    def _ensure_flags(self) -> tf.Tensor:
        flags = self._variables[4]
        return tf.cond(
            flags.is_initialized(),
            flags.read_value,
            lambda: tf.identity(flags.assign(self._blank[4])),
        )

    def save(self, contents: Journal, replaced: tf.Tensor) -> list[Any]:
        contents = contents._replace(counters=tf.concat([contents.counters, replaced], 0))
        return [
            variable.assign(tf.cast(value, variable.dtype), read_value=False)
            for variable, value in zip(self._variables, contents, strict=False)
        ]

    # On the host.

    def send(self, store: Store, flags: HostFlags) -> None:
        """Brings the variables up to date, before the graph runs."""
        tracker = self._reader.tracker
        if store is not self._store or tracker.changed or tracker.step != self._step:
            store.write(self._variables, [*_stored(self._reader.restart()), flags.array()])
            self._store, self._step, self._incidents = store, tracker.step, 0
        elif flags != self._flags:
            store.write(self._variables[4:], [flags.array()])
        self._flags = flags

    def receive(self, store: Store) -> list[PendingIncident] | None:
        """The incidents since the last call; None if the graph has not run."""
        counters, state, steps = map(np.asarray, store.read(self._variables[:3]))
        counters, replaced = counters[:2], counters[2:].tolist()
        self.replaced = replaced if replaced[-1] else None
        if counters[0] == self._step:
            return None
        incidents = self._blank[3]
        if counters[1] != self._incidents:
            incidents = np.asarray(store.read(self._variables[3:4])[0])
        self._step, self._incidents = counters.tolist()
        return self._reader.read(Journal(counters, state, steps, incidents))


def _stored(contents: Journal) -> list[np.ndarray]:
    # The counters carry `replaced` along, which spares the host a read at each step.
    contents = contents._replace(counters=np.pad(contents.counters, (0, 3)))
    # TensorFlow keeps int32 variables on the host, where XLA on another device cannot reach them.
    return [each.astype(np.int64) if each.dtype == np.int32 else each for each in contents]
