"""Guards Keras's `fit`, on its TensorFlow, JAX and torch backends."""

from nanguard.core.frameworks import require

require("keras", "keras")

from nanguard.integrations.keras import _patches  # noqa: E402, F401  It fills the moments.
from nanguard.integrations.keras._callback import GuardCallback  # noqa: E402

__all__ = ["GuardCallback"]
