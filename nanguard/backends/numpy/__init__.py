"""The adapter for hand-written training steps on NumPy, PyOpenCL or CuPy arrays."""

from nanguard.backends.numpy._clip import clip_by_global_norm
from nanguard.backends.numpy._guard import Guard
from nanguard.core.policy import Policy

__all__ = ["Guard", "Policy", "clip_by_global_norm"]
