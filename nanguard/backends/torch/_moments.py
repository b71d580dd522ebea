"""When the patches of `_patches.py` are applied."""

import functools

from nanguard.backends.torch._releases import RELEASES
from nanguard.patching.patches import Moment

PROTECT = Moment("an optimizer is protected")
# One for each method, since a subclass of `GradScaler` may override either alone.
SCALER_METHODS = {name: Moment(PROTECT.description) for name in ("scale", "step")}
BUFFERS = Moment("a model with buffers is protected")
# Apart from `PROTECT`, whose probes may run inside a script and must import nothing large.
GRAPHS, DEEPSPEED = Moment(PROTECT.description), Moment(PROTECT.description)
ROLLBACKS = Moment("an optimizer is protected by a policy with rollbacks")
INSTALL = Moment("`nanguard.install` or `nanguard run` starts")
OPTIMIZER_CLASS = Moment("`nanguard.install` or `nanguard run` meets a class of optimizer")
RECORD = Moment("the flight recorder starts: at `protect` or `install`, unless replay is off")
TRACING = Moment("a step is traced")
REPLAY = Moment("a step is replayed")


@functools.cache
def probe_untested_release() -> None:
    """Raises an error if the patches that protection needs do not work on it."""
    moments = PROTECT, *SCALER_METHODS.values(), INSTALL
    RELEASES.probe(patch for moment in moments for patch in moment.patches)
