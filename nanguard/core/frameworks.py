"""Which framework an object belongs to, and the adapter module that reads its arrays.

An adapter is loaded only on meeting one of its framework's objects, by which time the user has
imported that framework. So the core imports none, and names the adapters only here.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels.selftest import ScanPath

# The top-level package that defines a class, or one of its bases, and that package's framework.
_FRAMEWORKS = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tensorflow",
    "_dynet": "dynet",
    "numpy": "numpy",
    "scipy": "numpy",
    "pyopencl": "numpy",
    "cupy": "numpy",
    "cupyx": "numpy",
}

# As a key from `children`: the content takes the name of its container, a mere box around it.
SAME_NAME = object()


class Device(NamedTuple):
    """How a device is scanned, and a function that puts a float32 NumPy array on it."""

    path: ScanPath
    upload: Callable[[np.ndarray], Any]


class Arrays(Protocol):
    """What each adapter's `_arrays` module offers."""

    def is_array(self, node: Any) -> bool:
        """Whether the object is one of the framework's arrays. Depends on its type alone."""

    def is_inexact(self, array: Any) -> bool:
        """Whether the array can hold NaN. Raises TypeError if that cannot be told."""

    def children(self, node: Any) -> Iterable[tuple[Any, Any]] | None:
        """The keys and contents of a model or container; None for any other object."""

    def scan_tensors(self, names: Sequence[str], tensors: Sequence[Any]) -> ScanResult:
        """Scan inexact arrays, each on the device that holds it."""

    def measure(self, array: Any) -> Stats:
        """Scan one inexact array."""

    def to_numpy(self, array: Any) -> np.ndarray:
        """The array's values on the host, dense."""

    def from_numpy(self, values: np.ndarray, dtype: str) -> Any:
        """The inverse of `to_numpy`. The dtype's name may come from a file, and is checked."""

    def duplicate(self, array: Any) -> Any:
        """A copy on the same device, or the array itself where nothing can change or delete it."""

    def devices(self) -> Iterable[Device]:
        """The devices that the framework can use here."""


def framework_of(node: object) -> str | None:
    """The adapter's name for an array or a model: torch, jax, tensorflow, dynet or numpy."""
    for package in packages_of(type(node)):
        if package in _FRAMEWORKS:
            return _FRAMEWORKS[package]
    # Any class may register itself as a pytree, as those of Flax and Equinox do.
    jax = sys.modules.get("jax")
    is_builtin = isinstance(node, dict | list | tuple | None)
    if jax is None or is_builtin or not hasattr(jax, "tree_util"):
        return None
    return None if jax.tree_util.all_leaves([node]) else "jax"


def packages_of(kind: type) -> list[str]:
    """The top-level packages that define a class and its bases, the class's own first."""
    return [str(base.__module__).partition(".")[0] for base in kind.__mro__]


@functools.cache
def adapter(framework: str) -> Arrays:
    return cast(Arrays, importlib.import_module(f"nanguard.backends.{framework}._arrays"))


def require(module: str, extra: str) -> ModuleType:
    """Import a framework, or say which of nanguard's extras installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The framework is there and lacks something itself: its own error says what.
        raise ModuleNotFoundError(
            f"this part of nanguard needs {module}, which is not installed. Install the extra "
            f'nanguard[{extra}]: in the clone of nanguard, run  pip install ".[{extra}]"',
            name=module,
        ) from error
