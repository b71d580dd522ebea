"""nanguard for PyTorch."""

from nanguard.core.frameworks import require
from nanguard.core.policy import Policy

require("torch", "torch")

from nanguard.backends.torch._releases import RELEASES as _RELEASES  # noqa: E402

with _RELEASES.supported():
    from nanguard.backends.torch import _patches  # noqa: F401  (It fills the moments.)
    from nanguard.backends.torch._clip import clip_by_global_norm
    from nanguard.backends.torch._guard import Guard

__all__ = ["Guard", "Policy", "clip_by_global_norm"]
