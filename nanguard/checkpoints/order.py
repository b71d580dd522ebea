"""What names say about the order of checkpoints, and about which files belong together."""

from __future__ import annotations

import re
from pathlib import Path

_STEP = r"(?i:checkpoint|ckpt|step|epoch|iter|iteration|snapshot)[-_=. ]?\d"
_SAVE_FOLDER = re.compile(rf"\d+$|(global_?|model[-_.])?{_STEP}")
_NUMBER_OF_A_PART = re.compile(r"(rank|rng_state|random_states)_\d+|\d+-of-\d+|^__\d+_\d+")
_WHOLE_SAVE = re.compile(r"\d|best|last|final", re.IGNORECASE)


def natural_key(path: Path) -> tuple[list[list[str | int]], str]:
    """Sorts epoch 9 before epoch 10, in either case."""
    runs = (re.split(r"([0-9]+)", part.casefold()) for part in path.parts)
    parts = [[int(run) if at % 2 else run for at, run in enumerate(part)] for part in runs]
    return parts, str(path)


def is_numbered(name: str) -> bool:
    """Whether the name gives a point in training: `epoch=3.ckpt`, `checkpoint-500`."""
    return bool(re.search(_STEP, name))


def series_of(path: Path) -> str:
    """The name without its numbers."""
    return re.sub(r"\d+", "#", path.name.casefold())


def save_folder(path: Path, within: Path) -> Path | None:
    """The folder, such as `checkpoint-500`, if the file is one of several that make one save.

    A file with a number of its own stands alone, as the folder's may be that of a job or a seed.
    """
    if _WHOLE_SAVE.search(_NUMBER_OF_A_PART.sub("", path.name.removesuffix(".h5"))):
        return None
    folders = (folder for folder in path.parents[:2] if folder.is_relative_to(within))
    return next((folder for folder in folders if _SAVE_FOLDER.match(folder.name)), None)
