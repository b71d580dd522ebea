"""The TensorFlow adapter: Keras and `compat.v1` optimizers, eagerly and in graphs."""

from nanguard.core.frameworks import require

require("tensorflow", "tensorflow")

from nanguard.backends.tensorflow._moments import RELEASES as _RELEASES  # noqa: E402
from nanguard.core.policy import Policy  # noqa: E402

with _RELEASES.supported():
    from nanguard.backends.tensorflow._checks import check_numerics
    from nanguard.backends.tensorflow._clip import clip_by_global_norm
    from nanguard.backends.tensorflow._guard import Guard

__all__ = ["Guard", "Policy", "check_numerics", "clip_by_global_norm"]
