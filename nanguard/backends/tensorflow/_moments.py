"""When each group of patches is first needed. `_patches.py` has the patches."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from nanguard.patching.patches import Moment
from nanguard.patching.versions import Releases

RELEASES = Releases("TensorFlow", tf.__version__, oldest=(2, 15), newest_tested=(2, 22))

PROTECT = Moment("an optimizer is protected, or `install` is called")
CALLS = Moment("an optimizer is protected, or a check is left for the host to raise")
KERAS_OPTIMIZER = Moment("a Keras optimizer is protected, or a step is replayed")
V1_OPTIMIZER = Moment("a `compat.v1` optimizer is protected, or a step is replayed")
STRATEGY = Moment("an optimizer that may be distributed is protected, or a step is replayed")
SESSION = Moment("a guarded update is built into a v1 graph, or `install` is called")
V1_BRANCHES = Moment("a guarded update is being built into a v1 graph")
INSTALL = Moment("`install` is called")
INSTALL_KERAS = Moment("`install` is called and Keras runs on TensorFlow")
REPLAY = Moment("a step is replayed")
TRACING = Moment("a step is traced")
TRACING_XLA = Moment("a step that ran under XLA is traced")


@functools.cache
def probe_untested_release() -> None:
    """Raises an error if the patches that protection needs do not work on it.

    Probes start TensorFlow's runtime, after which a script can no longer configure its devices.
    So call it at an update. Their own thread keeps them out of its graph, tapes and strategy.
    """
    if RELEASES.untested:
        if tf.compat.v1.executing_eagerly_outside_functions():
            patches = [each for each in PROTECT.patches if each.module.startswith("tensorflow")]
            patches += CALLS.patches
        else:
            patches = [each for each in SESSION.patches if each.target.endswith(".run")]
        with ThreadPoolExecutor(1) as pool:
            pool.submit(RELEASES.probe, patches).result()
