"""The guard for JAX: optax, Flax, Equinox and hand-written updates."""

from nanguard.core import frameworks

frameworks.require("jax", "jax")

from nanguard.backends.jax._clip import clip_by_global_norm  # noqa: E402
from nanguard.backends.jax._guard import Guard  # noqa: E402
from nanguard.core.policy import Policy  # noqa: E402

__all__ = ["Guard", "Policy", "clip_by_global_norm"]
