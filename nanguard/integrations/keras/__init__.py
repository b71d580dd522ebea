"""Guards Keras's `fit`, on its TensorFlow, JAX and torch backends."""

from typing import TYPE_CHECKING

from nanguard.integrations.keras import _patches  # noqa: F401  It fills the moments.
from nanguard.integrations.keras._moments import LOADING

if TYPE_CHECKING:
    from nanguard.integrations.keras._callback import GuardCallback

__all__ = ["GuardCallback"]


def __getattr__(name: str) -> object:
    """A checkpoint is often loaded before the callback is made, so its import starts the watch.

    That of this package must not, since `install` imports it too and has to come off again.
    """
    if name != "GuardCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nanguard.integrations.keras._callback import GuardCallback

    LOADING.apply(GuardCallback)
    return GuardCallback
