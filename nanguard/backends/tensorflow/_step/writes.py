"""What a variable that a step writes is to the run, told by who writes it."""

from __future__ import annotations

import sys
import traceback
import weakref
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._internals import keras2
from nanguard.backends.tensorflow._step.variables import is_inexact, name_of


class Kind(Enum):
    BUFFER = auto()  # a model's: judged, and restored on a skip
    METRIC = auto()  # a metric's, which may be NaN in a healthy run: only restored
    # A seed or the user's own step count. It moves on, or the same bad draw would come for ever.
    COUNTER = auto()
    # A weight that the script moves ahead of its update. Restored only if that has ruined it,
    # since the write may as well have been the loading of a checkpoint.
    WEIGHT = auto()
    OPTIMIZER = auto()  # the gate sees to these


class Written(NamedTuple):
    variable: tf.Variable
    name: str
    kind: Kind


_known: dict[int, tuple[str, Kind]] = {}
_statistics: dict[int, bool] = {}


def describe(variable: tf.Variable, named_as: Any) -> Written | None:
    """Call from inside a write. None while a layer is being built: that is no part of a step."""
    if id(variable) not in _known:
        kind = _kind_by_writer(variable, sys._getframe())
        if kind is None:
            return None
        _known[id(variable)] = name_of(named_as), kind
        weakref.finalize(variable, _known.pop, id(variable), None)
    return Written(variable, *_known[id(variable)])


def is_statistic(variable: tf.Variable) -> bool:
    """Call from inside a write. Whether a normalisation or a stateful RNN keeps it."""
    if id(variable) not in _statistics:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        calls = [each for each in frames if each.f_code.co_name in ("call", "__call__")]
        if not calls:  # Loading a checkpoint, say, tells nothing.
            return False
        layers = [type(each.f_locals.get("self")) for each in calls]
        names = [base.__name__ for each in layers for base in each.__mro__]
        _statistics[id(variable)] = any("Norm" in name or name == "RNN" for name in names)
        weakref.finalize(variable, _statistics.pop, id(variable), None)
    return _statistics[id(variable)]


def _writers() -> list[tuple[type, Kind]]:
    """The classes whose methods write each kind of variable."""
    writers = [
        (tf.compat.v1.train.Optimizer, Kind.OPTIMIZER),
        (tf.random.Generator, Kind.COUNTER),
        (tf.Module, Kind.BUFFER),
    ]
    for keras in keras2.loaded():  # Its layers and metrics are modules.
        writers[:0] = [
            (keras.optimizers.Optimizer, Kind.OPTIMIZER),
            (keras.optimizers.legacy.Optimizer, Kind.OPTIMIZER),
            (keras.metrics.Metric, Kind.METRIC),
        ]
    keras = sys.modules.get("keras")
    if keras is not None and "keras" not in keras2.PACKAGES:
        writers[:0] = [
            (keras.optimizers.Optimizer, Kind.OPTIMIZER),
            (keras.metrics.Metric, Kind.METRIC),
            (keras.random.SeedGenerator, Kind.COUNTER),
            (keras.layers.Layer, Kind.BUFFER),
        ]
    return writers


def _kind_by_writer(variable: tf.Variable, frame: FrameType | None) -> Kind | None:
    writers = _writers()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            writer = type(frame.f_locals.get("self"))
            for base, kind in writers:
                if issubclass(writer, base):
                    building = frame.f_code.co_name.endswith(("build", "__init__"))
                    return None if building else kind
        frame = frame.f_back
    return Kind.METRIC if is_inexact(variable) else Kind.COUNTER
