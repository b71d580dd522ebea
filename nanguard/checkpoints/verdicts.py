"""Reads a checkpoint and says whether it is clean. Whatever goes wrong, it is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nanguard.checkpoints.deliberate import deliberate_use
from nanguard.checkpoints.discovery import Checkpoint
from nanguard.checkpoints.errors import UnreadableError, describe_error
from nanguard.checkpoints.formats import ORBAX, identify
from nanguard.checkpoints.order import natural_key
from nanguard.checkpoints.tensors import Tensor

CLEAN, NONFINITE, UNREADABLE = "clean", "nonfinite", "unreadable"


@dataclass
class Verdict:
    path: Path
    save: Path | None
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
    verdict = Verdict(checkpoint.path, checkpoint.save)
    if checkpoint.problem:
        verdict.problems.append(checkpoint.problem)
    for part in checkpoint.parts:
        try:
            if part.exists() and not (part.is_file() or part == checkpoint.path):
                raise UnreadableError("not a regular file")
            kind = ORBAX if part.is_dir() else identify(part)
            verdict.format = kind.name
            for tensor in kind.read(part):
                verdict.add(tensor)
                on_tensor(verdict.tensors)
        except Exception as error:  # Each library fails in its own ways on a damaged file.
            where = f"{part.name}: " if part != checkpoint.path else ""
            verdict.problems.append(where + describe_error(error))
    return verdict


def last_clean(verdicts: Sequence[Verdict]) -> Path | None:
    """The latest save that holds weights and of which every file is clean."""
    faulty = [each.path for each in verdicts if each.status != CLEAN]
    spoiled = {around for path in faulty for around in (path, *path.parents)}
    saves = {each.save or each.path for each in verdicts if each.tensors} - spoiled
    return max(saves, key=natural_key, default=None)
