"""The TensorFlow adapter: Keras 3 and `compat.v1` optimizers, eagerly and in graphs."""

from nanguard.core.frameworks import require

require("tensorflow", "tensorflow")

from nanguard.backends.tensorflow._checks import check_numerics  # noqa: E402
from nanguard.backends.tensorflow._clip import clip_by_global_norm  # noqa: E402
from nanguard.backends.tensorflow._guard import Guard  # noqa: E402
from nanguard.core.policy import Policy  # noqa: E402

__all__ = ["Guard", "Policy", "check_numerics", "clip_by_global_norm"]
