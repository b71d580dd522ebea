"""The versions of JAX whose private API the guard knows. Scanning needs none of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax

# As in the `jax` extra: from the first, up to but not including the second.
_OLDEST, _TOO_NEW = (0, 10, 2), (0, 13)


@contextlib.contextmanager
def supported() -> Iterator[None]:
    """Around code that hooks into JAX: refuses an unknown version, and explains any failure."""
    if not _OLDEST <= jax.__version_info__ < _TOO_NEW:
        raise _refusal("it is outside the supported range")
    try:
        yield
    except Exception as error:
        raise _refusal(f"its private API has changed ({type(error).__name__}: {error})") from error


def _refusal(reason: str) -> RuntimeError:
    oldest, too_new = (".".join(map(str, each)) for each in (_OLDEST, _TOO_NEW))
    return RuntimeError(
        f"nanguard cannot guard or trace JAX {jax.__version__}: {reason}. "
        f"It supports jax>={oldest},<{too_new}; nanguard.scan works with other versions too"
    )
