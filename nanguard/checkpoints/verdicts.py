"""Reads a checkpoint and says whether it is clean. Whatever goes wrong, it is not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nanguard.checkpoints.deliberate import deliberate_use
from nanguard.checkpoints.discovery import Checkpoint
from nanguard.checkpoints.errors import UnreadableError, describe_error
from nanguard.checkpoints.formats import PICKLE, identify
from nanguard.checkpoints.tensors import Tensor

CLEAN, NONFINITE, UNREADABLE = "clean", "nonfinite", "unreadable"


@dataclass
class Verdict:
    path: Path
    format: str | None = None
    tensors: int = 0
    bad: list[Tensor] = field(default_factory=list)
    deliberate: list[tuple[Tensor, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return UNREADABLE if self.problems else NONFINITE if self.bad else CLEAN

    def add(self, tensor: Tensor) -> None:
        self.tensors += 1
        if tensor.stats.finite:
            return
        if use := deliberate_use(tensor):
            self.deliberate.append((tensor, use))
        else:
            self.bad.append(tensor)


def examine(checkpoint: Checkpoint, on_tensor: Callable[[int], None]) -> Verdict:
    """`on_tensor` is told how many have been read so far."""
    verdict = Verdict(checkpoint.path)
    if checkpoint.problem:
        verdict.problems.append(checkpoint.problem)
    for part in checkpoint.parts:
        try:
            if part.exists() and not (part.is_file() or part == checkpoint.path):
                raise UnreadableError("not a regular file")
            kind = identify(part)
            verdict.format = kind.name
            for tensor in kind.read(part):
                verdict.add(tensor)
                on_tensor(verdict.tensors)
        except Exception as error:  # Each library fails in its own ways on a damaged file.
            where = f"{part.name}: " if part != checkpoint.path else ""
            verdict.problems.append(where + describe_error(error))
    if checkpoint.must_hold_weights and verdict.format == PICKLE.name and not verdict.tensors:
        verdict.problems = verdict.problems or [
            "no array was found in this pickle, though its name and size suggest weights"
        ]
    return verdict
