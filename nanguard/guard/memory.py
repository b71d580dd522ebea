"""Whether a copy fits in host memory. Linux grants a request that does not, and kills later."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

_SMALL = 64 << 20  # bytes, below which asking costs more than it can save
_MARGIN = 1.25
_CGROUP = Path("/sys/fs/cgroup")


def require_room(size: int, room: Callable[[], float] | None = None) -> None:
    """Raises MemoryError unless `size` more bytes fit in `room`, by default the host's."""
    if size > _SMALL and size * _MARGIN > (free := (room or available)()):
        raise MemoryError(f"it needs {size / 2**20:.0f} MiB, and {free / 2**20:.0f} MiB are free")


def available() -> float:
    """The bytes that the machine and the container have left; Inf where that is not known."""
    free = math.inf
    with contextlib.suppress(OSError, ValueError):
        free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    with contextlib.suppress(OSError, ValueError):  # The limit may read "max".
        limit = int((_CGROUP / "memory.max").read_text())
        # Not `memory.current`, which counts cached files that the kernel would drop.
        used = sum(_field(_CGROUP / "memory.stat", name) for name in ("anon", "shmem"))
        free = min(free, limit - used)
    return free


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1] if found else "")
