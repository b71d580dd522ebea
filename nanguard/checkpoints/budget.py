"""Limits on the work that one file may ask for. A few bytes of pickle can ask for any amount."""

from __future__ import annotations

from nanguard.checkpoints.errors import UnreadableError

MOST_LEVELS = 1000  # Python's own pickler gives up at about half of this.
MOST_FILES_WITHIN = 4
MOST_KEY_PARTS = 10_000
STEPS, BYTES_FOR_A_STEP = 3_000_000, 256
BYTES, BYTES_FOR_A_BYTE = 256 << 20, 16


class LimitError(UnreadableError):
    def __init__(self, what: str) -> None:
        super().__init__(f"past a limit: {what}")


class Budget:
    """What is left for a checkpoint of `size` bytes. A large one may be intricate in proportion."""

    def __init__(self, size: int) -> None:
        self._steps = self._most_steps = STEPS + size // BYTES_FOR_A_STEP
        self._bytes = self._most_bytes = BYTES + size * BYTES_FOR_A_BYTE

    def allow_steps(self, count: int) -> None:
        self._steps += count
        self._most_steps += count

    def spend_steps(self, count: int) -> None:
        self._steps -= count
        if self._steps < 0:
            raise LimitError(f"its structure takes more than {self._most_steps:,} steps to read")

    def spend_bytes(self, count: int) -> None:
        self._bytes -= count
        if self._bytes < 0:
            raise LimitError(f"it expands to more than {self._most_bytes >> 20:,} MiB of values")
