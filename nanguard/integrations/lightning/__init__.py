"""Guards Lightning's `Trainer`, from the `lightning` or the `pytorch_lightning` package."""

from nanguard.integrations.lightning import _packages

_packages.imported()  # first, so that the error names Lightning and not what it depends on

from nanguard.integrations.lightning import _patches  # noqa: E402, F401  (It fills the moments.)
from nanguard.integrations.lightning._callback import GuardCallback  # noqa: E402

__all__ = ["GuardCallback"]
