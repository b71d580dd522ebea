"""The guard for DyNet's trainers."""

from nanguard.core.frameworks import require

# Not `dynet`: importing that initialises the library, ahead of the user's settings.
require("_dynet", "dynet")

from nanguard.backends.dynet._clip import clip_by_global_norm  # noqa: E402
from nanguard.backends.dynet._guard import Guard  # noqa: E402
from nanguard.core.policy import Policy  # noqa: E402

__all__ = ["Guard", "Policy", "clip_by_global_norm"]
