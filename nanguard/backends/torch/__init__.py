"""nanguard for PyTorch."""

from nanguard.core.frameworks import require

require("torch", "torch")

from nanguard.backends.torch import _patches  # noqa: E402, F401  (It fills the moments.)
from nanguard.backends.torch._clip import clip_by_global_norm  # noqa: E402
from nanguard.backends.torch._guard import Guard  # noqa: E402
from nanguard.core.policy import Policy  # noqa: E402

__all__ = ["Guard", "Policy", "clip_by_global_norm"]
