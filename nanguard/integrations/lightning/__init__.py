"""Guards Lightning's `Trainer`, from the `lightning` or the `pytorch_lightning` package."""

from nanguard.integrations.lightning._callback import GuardCallback

__all__ = ["GuardCallback"]
