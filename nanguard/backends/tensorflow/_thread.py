"""What the adapter keeps for each thread."""

from __future__ import annotations

import threading

import tensorflow as tf

from nanguard.backends.tensorflow._internals import graphs_in_reach
from nanguard.backends.tensorflow._step.passes import Pass, new_eager_pass, passes_of, replica_id


class _Local(threading.local):
    def __init__(self) -> None:
        self.eager_pass = new_eager_pass()
        self.v1_branches = False  # whether `tf.cond` has to build the older kind of branch


local = _Local()


def current_pass() -> Pass:
    if tf.executing_eagerly():
        return local.eager_pass
    return passes_of(graphs_in_reach()[-1]).setdefault(replica_id(), Pass())
