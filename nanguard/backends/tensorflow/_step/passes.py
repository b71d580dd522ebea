"""What the hooks learn of a forward and backward pass, for the update that follows it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._internals import graphs_in_reach, kept_on, native
from nanguard.backends.tensorflow._step.variables import is_variable, key
from nanguard.backends.tensorflow._step.writes import Kind, Written
from nanguard.core.sites import Site
from nanguard.guard.losses import ObservedLosses
from nanguard.guard.step import StepCall

# Eagerly, what no update takes must not pile up.
_MOST_WAITING = 8


@dataclass(eq=False)
class Backward:
    losses: Sequence[Any]
    keys: frozenset[int]  # of the variables
    gradients: dict[int, Any]  # emptied when a later pass differentiates the same variables
    sample: Callable[[], Any]  # one gradient, weakly, by which an update can still be recognised
    origin: Any  # the line of its tape
    # For updates by hand: the variables, weakly; the gradients as the script has them; their line.
    sources: dict[int, Callable[[], Any]] = field(default_factory=dict)
    exposed: dict[int, Any] = field(default_factory=dict)
    site: Any = None
    outputs: dict[int, int] | None = None  # the place of each gradient among its graph's results

    def expose(self, sources: Sequence[Any], site: Any) -> None:
        variables = {key(each): native(each) for each in sources if is_variable(each)}
        self.sources = {k: weakref.ref(each) for k, each in variables.items() if k in self.keys}
        self.exposed, self.site = {k: self.gradients[k] for k in self.sources}, site

    def replace(self, new: dict[int, Any]) -> None:
        """Takes these for the gradients that were differentiated."""
        self.gradients = {**self.gradients, **new}
        self.exposed = {k: new.get(k, each) for k, each in self.exposed.items()}
        self.sample = weakref.ref(next(iter(self.gradients.values())))


class Rewired(NamedTuple):
    """A backward pass of a graph, whose gradients were taken to be applied by hand."""

    backward: Backward
    taps: dict[tf.Operation, tf.Tensor]  # by which the script gets them, and their first inputs
    supersede: Callable[[], None]


@dataclass(eq=False)
class Suspect:
    """Gradients that are not known to train anything. A raw operation shows only by its effect."""

    backward: Backward
    weights: list[Any]  # a few, or all if the step is bad
    values: list[tf.Tensor]


class Clip(NamedTuple):
    """A call of the overflow-proof clip."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    norm: Any
    site: Site | None


class Check(NamedTuple):
    """A user's `check_numerics`: eagerly one that failed, in a graph any."""

    name: str
    tensor: Any
    error: Exception | None = None  # eagerly: to raise, if no update answers for it
    armed: Any = None  # in a graph: while this is true, a failure raises
    counts: Any = None  # in a v1 graph: for the host to raise by, where it has disarmed the check


class Buffer(NamedTuple):
    written: Written
    before: tf.Tensor


class Pass:
    """There is one for each thread eagerly, and one for each replica of each graph."""

    def __init__(self, most: int | None = None) -> None:
        self.backwards: deque[Backward] = deque(maxlen=most)
        self.clips: deque[Clip] = deque(maxlen=most)
        self.checks: list[Check] = []
        self.buffers: dict[int, Buffer] = {}
        self.observed = ObservedLosses()  # per pass, since each graph and replica has its own
        self.scaled: tuple[Any, Any] = (None, None)  # a loss after and before a loss scaler
        self.tapes = 0  # that are recording
        self.tape: Callable[[], Any] = lambda: None  # the outermost, weakly
        self.graph: tf.Graph | None = None  # in which the outermost of them records
        self.origin: Any = None  # the line that opened it, until an update follows
        self.source: StepCall | None = None  # the compiled call that made it, and left the update
        # After an update: in a graph, whether it was bad; eagerly, what it was found bad in.
        self.reported: Any = None
        self.applied: Any = True  # whether the policy has let the updates run
        self.updating = False  # an optimizer or the guard is writing, and not the script
        self.judged: set[int] = set()  # weights whose update by hand has been judged
        self.rewired: list[Rewired] = []
        self.suspects: deque[Suspect] = deque(maxlen=most)
        self.unverified: list[Any] = []  # eager updates by hand that are under way
        self.mending = False  # it was bad, and what it makes non-finite is put back
        self.written_early: dict[int, tuple[Any, tf.Tensor]] = {}  # before it was recognised

    def open(self, origin: Any) -> None:
        """The outermost tape begins. Gradients that wait for an update are being accumulated."""
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        if self.origin is None or not self.backwards or graph is not self.graph:
            self.buffers = {}
        self.clips.clear()
        self.mending, self.written_early = False, {}
        self.graph, self.origin, self.reported, self.source = graph, origin, None, None

    def raise_unanswered_check(self) -> None:
        """For a check that failed in what seemed a training step, if no gradient has followed."""
        if self.checks and not self.backwards:
            error, self.checks, self.origin = self.checks[0].error, [], None
            assert error is not None
            raise error

    def note_backward(
        self, losses: Sequence[Any], sources: Sequence[Any], found: Any
    ) -> Backward | None:
        gradients = {
            key(source): gradient
            for source, gradient in zip(sources, found, strict=True)
            if gradient is not None
        }
        if not gradients:
            return None
        self.judged.difference_update(gradients)
        if tf.executing_eagerly():
            for earlier in self.backwards:
                if not earlier.keys.isdisjoint(gradients):
                    earlier.gradients, earlier.exposed = {}, {}
        sample = weakref.ref(next(iter(gradients.values())))
        backward = Backward(losses, frozenset(gradients), gradients, sample, self.origin)
        self.backwards.append(backward)
        return backward

    def replace_gradients(self, old: Sequence[Any], new: Sequence[Any]) -> None:
        """Takes each of `new` for the gradient that was differentiated, in place of `old`."""
        replaced = dict(zip(map(id, old), new, strict=True))
        for each in self.backwards:
            own = {k: replaced[id(g)] for k, g in each.gradients.items() if id(g) in replaced}
            if own:
                each.replace(own)

    def note_write(self, written: Written) -> None:
        """Keeps a buffer's value from before the forward pass. Call before the write."""
        variable = written.variable
        if (
            written.kind in (Kind.BUFFER, Kind.METRIC, Kind.WEIGHT)
            and id(variable) not in self.buffers
        ):
            # The write may be in a branch or a loop, whose tensors the update cannot reach.
            with tf.init_scope() if self.graph is None else self.graph.as_default():
                self.buffers[id(variable)] = Buffer(written, variable.read_value())


def new_eager_pass() -> Pass:
    return Pass(_MOST_WAITING)


def passes_of(graph: tf.Graph) -> dict[int, Pass]:
    """The graph's pass for each replica."""
    return kept_on(graph, "_nanguard_passes", dict)


def replica_id() -> int:
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy():
        return 0
    # Each replica is traced in a thread of its own, except where one trace serves them all.
    return int(tf.get_static_value(context.replica_id_in_sync_group) or 0)


def in_reach(tensor: Any) -> bool:
    """Whether the graph that is being built can use the tensor."""
    graph = getattr(getattr(tensor, "values", tensor), "graph", None)
    return graph is None or any(graph is each for each in graphs_in_reach())
