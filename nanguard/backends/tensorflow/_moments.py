"""When each group of patches is first needed. `_patches.py` has the patches."""

from __future__ import annotations

from nanguard.patching.patches import Moment

PROTECT = Moment("an optimizer is protected, or `install` is called")
CALLS = Moment("an optimizer is protected, or a check is left for the host to raise")
KERAS_OPTIMIZER = Moment("a Keras optimizer is protected, or a step is replayed")
V1_OPTIMIZER = Moment("a `compat.v1` optimizer is protected, or a step is replayed")
STRATEGY = Moment("an optimizer that may be distributed is protected, or a step is replayed")
SESSION = Moment("a guarded update is built into a v1 graph")
V1_BRANCHES = Moment("a guarded update is being built into a v1 graph")
INSTALL = Moment("`install` is called")
INSTALL_KERAS = Moment("`install` is called and Keras runs on TensorFlow")
REPLAY = Moment("a step is replayed")
TRACING = Moment("a step is traced")
TRACING_XLA = Moment("a step that ran under XLA is traced")
