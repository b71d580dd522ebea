"""Guards the `Trainer` of transformers."""

from nanguard.core.frameworks import require

require("transformers", "transformers")

from nanguard.integrations.transformers import _patches  # noqa: E402, F401  (It fills the moments.)
from nanguard.integrations.transformers._callback import GuardCallback  # noqa: E402

__all__ = ["GuardCallback"]
