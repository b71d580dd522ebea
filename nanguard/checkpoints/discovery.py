"""From the paths on the command line to the checkpoints in them, in natural order."""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nanguard.checkpoints.errors import describe_error
from nanguard.checkpoints.formats import (
    SAVED_BATCH,
    TENSORFLOW,
    UnknownFormatError,
    identify,
    listed_shards,
)
from nanguard.checkpoints.names import (
    has_checkpoint_suffix,
    holds_no_weights,
    is_named_like_checkpoint,
    is_nondescript,
    is_numbered,
    name_of,
    natural_key,
    save_folder,
    series_of,
    suggests_weights,
)
from nanguard.checkpoints.readers import distributed, orbax
from nanguard.checkpoints.signatures import HEAD_BYTES

_TENSORFLOW_PART = re.compile(r"(.+)\.(index|data-\d+-of-\d+)")
_SHARD = re.compile(r"(.*\D)(\d+)(-of-(\d{1,6})(?!\d).*)")


@dataclass(frozen=True)
class Checkpoint:
    """What gets one verdict: a file, a folder that is one format, or shards with their index."""

    path: Path
    parts: tuple[Path, ...] = ()
    problem: str | None = None
    within: Path | None = None  # The folder that was searched, unless the file itself was given.
    must_hold_weights: bool = False


class Discovery:
    """The `checkpoints` under some paths, and the other files, which were `passed_over`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.passed_over: list[Path] = []
        self._visited: set[Path] = set()
        found = [checkpoint for path in paths for checkpoint in self._in_argument(path)]
        shards = {part for each in found for part in each.parts if part != each.path}
        indexes = {each.path for each in found if set(each.parts) - {each.path}}
        covered = shards - indexes
        unique = {each.path: each for each in found if each.path not in covered}
        self.checkpoints = sorted(unique.values(), key=lambda each: natural_key(each.path))

    def _in_argument(self, path: Path) -> list[Checkpoint]:
        try:
            if not path.is_dir():
                return [_checkpoint_at(path)]
            self._visited.clear()
            before = len(self.passed_over)
            found = list(self._in_folder(path))
            found, self.passed_over[before:] = _weigh(found, self.passed_over[before:], path)
            found = [replace(each, within=path) for each in found]
        except Exception as error:  # zipfile fails in many ways on a damaged file.
            return [Checkpoint(path, problem=describe_error(error))]
        return found or [Checkpoint(path, problem="no checkpoint in this folder")]

    def _in_folder(self, folder: Path) -> Iterator[Checkpoint]:
        if folder.resolve() in self._visited:  # A link such as `latest`, or a loop.
            return
        self._visited.add(folder.resolve())
        try:
            if orbax.is_checkpoint(folder):
                yield Checkpoint(folder, (folder,))
                return
            entries = sorted(folder.iterdir(), key=lambda entry: (entry.is_symlink(), entry))
            folders = [entry for entry in entries if entry.is_dir()]
            files = set(entries) - set(folders)
            if parts := set(filter(distributed.is_part, files)):
                yield Checkpoint(folder, (folder,))
        except OSError as error:
            yield Checkpoint(folder, problem=describe_error(error))
            return
        yield from self._among_files(sorted(files - parts))
        for entry in folders:
            if not entry.name.startswith("."):
                yield from self._in_folder(entry)

    def _among_files(self, files: list[Path]) -> Iterator[Checkpoint]:
        known, unknown = [], []
        for path in files:
            try:
                checkpoint = _checkpoint_at(path)
                if checkpoint.parts == (path,) and identify(path) is SAVED_BATCH:
                    self.passed_over.append(path)
                else:
                    known.append(checkpoint)
            except UnknownFormatError as error:
                unknown.append(Checkpoint(path, problem=str(error)))
            except Exception as error:  # zipfile fails in many ways on a damaged file.
                known.append(Checkpoint(path, problem=describe_error(error)))
        series = {series_of(each.path) for each in known}
        for each in unknown:
            if series_of(each.path) in series or is_named_like_checkpoint(each.path):
                known.append(each)
            else:
                self.passed_over.append(each.path)
        yield from known
        yield from _missing_shards(files)


def _checkpoint_at(path: Path) -> Checkpoint:
    if (index := _tensorflow_index(path)) is not None:
        prefix = index.with_suffix("")
        if not index.exists():
            return Checkpoint(prefix, problem=f"{index.name} is missing: the save did not finish")
        return Checkpoint(prefix, (index,))
    path.stat()  # Raises with the cause if there is no such file.
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise UnknownFormatError("not a regular file")
    if distributed.is_part(path):
        return Checkpoint(path.parent, (path.parent,))
    try:
        identify(path)
    except UnknownFormatError:
        if shards := listed_shards(path):
            return Checkpoint(path, tuple(shards))
        raise
    return Checkpoint(path, (path,))


def _tensorflow_index(path: Path) -> Path | None:
    """TensorFlow names a checkpoint by a prefix. Its data files have no mark of their own."""
    part = _TENSORFLOW_PART.fullmatch(path.name)
    index = path.with_name(f"{part[1] if part else path.name}.index")
    if not part:
        return index if index.is_file() and not path.exists() else None
    if part[2] != "index":
        return index
    has_data = any(path.parent.glob(f"{glob.escape(part[1])}.data-*-of-*"))
    return index if has_data or (path.is_file() and identify(path) is TENSORFLOW) else None


def _weigh(
    found: list[Checkpoint], others: list[Path], within: Path
) -> tuple[list[Checkpoint], list[Path]]:
    """Weights are the bulk of a save. Where the bulk is not read, the save is not known.

    Returns the checkpoints, with such files among them, and the files that are still passed over.
    """
    readable: dict[Path, list[Checkpoint]] = defaultdict(list)
    unread: dict[Path, list[Path]] = defaultdict(list)
    for each in found:
        readable[save_folder(each.path, within) or each.path.parent].append(each)
    for path in filter(_may_hold_weights, others):
        nearest = next((folder for folder in path.parents if folder in readable), path.parent)
        unread[save_folder(path, within) or nearest].append(path)
    above_weights = {
        folder
        for each in found
        if not is_nondescript(each.path)
        for folder in (each.path, *each.path.parents)
    }
    checkpoints, suspects = [], set()
    for folder in {*readable, *unread}:
        sizes = {each: sum(map(_size, each.parts)) for each in readable[folder]}
        total = sum(sizes.values())
        named = [each for each in sizes if suggests_weights(each.path)]
        for each, size in sizes.items():
            is_bulk = len(sizes) > 1 and 2 * size > total and named == [each]
            checkpoints.append(replace(each, must_hold_weights=is_bulk))
        lacks_weights = bool(sizes) and folder not in above_weights
        is_save = is_numbered(name_of(folder)) or (bool(sizes) and name_of(folder).isdigit())
        files = [
            path
            for path in unread[folder]
            if is_save or lacks_weights or (sizes and suggests_weights(path))
        ]
        if sum(map(_size, files)) > total:
            suspects.add(max(files, key=_size))
        if lacks_weights:
            suspects.update(path for path in files if suggests_weights(path))
    problem = "unknown format, and it may hold the weights that the files beside it lack"
    checkpoints += [Checkpoint(path, problem=problem) for path in suspects]
    return checkpoints, [path for path in others if path not in suspects]


def _may_hold_weights(path: Path) -> bool:
    if holds_no_weights(path) or not path.is_file():
        return False
    try:
        identify(path)
    except UnknownFormatError:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        is_binary = any(byte < 9 or byte > 0xF7 for byte in head)
        return is_binary or "weight" in path.name.lower()
    return False  # A batch that nanguard saved.


def _size(path: Path) -> int:
    if path.is_dir():
        return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())
    data = path.parent.glob(f"{glob.escape(path.stem)}.data-*") if path.suffix == ".index" else ()
    return sum(each.stat().st_size for each in (path, *data) if each.is_file())


def _missing_shards(files: list[Path]) -> Iterator[Checkpoint]:
    """`model-00001-of-00003` promises two more, whether or not an index was written."""
    sets: dict[tuple[str, int, str, int], set[int]] = {}
    for path in files:
        if (shard := _SHARD.fullmatch(path.name)) and has_checkpoint_suffix(path):
            key = (shard[1], len(shard[2]), shard[3], int(shard[4]))
            sets.setdefault(key, set()).add(int(shard[2]))
    for (before, digits, after, count), present in sets.items():
        first = 0 if 0 in present else 1
        if absent := set(range(first, first + count)) - present:
            path = files[0].with_name(f"{before}{min(absent):0{digits}}{after}")
            yield Checkpoint(path, problem=f"missing: {len(absent)} of {count} shards")
