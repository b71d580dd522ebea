"""From the paths on the command line to the checkpoints in them, in natural order."""

from __future__ import annotations

import glob
import re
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
from nanguard.checkpoints.order import is_numbered, natural_key, save_folder, series_of
from nanguard.checkpoints.readers import orbax

_TENSORFLOW_PART = re.compile(r"(.+)\.(index|data-\d+-of-\d+)")
_SHARD = re.compile(r"(.*\D)(\d+)(-of-(\d{1,6})(?!\d).*)")
# Only content makes a file readable. A name is evidence that an unreadable one was meant to be.
_CHECKPOINT_SUFFIX = re.compile(
    r"\.(safetensors|pth?|ckpt|bin|pth\.tar|np[yz]|keras|h5|hdf5|msgpack|flax|eqx|dy|dynet|model"
    r"|weights|params|distcp|onnx|gguf)$",
    re.IGNORECASE,
)
_TOKENIZER = re.compile(r"(tokenizer|piece|bpe|spm)\.model$")


@dataclass(frozen=True)
class Checkpoint:
    """What gets one verdict: a file, an Orbax folder, or shards with their index."""

    path: Path
    parts: tuple[Path, ...] = ()
    problem: str | None = None
    save: Path | None = None  # The searched folder that it forms one save with.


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
            found = [replace(it, save=save_folder(it.path, path)) for it in self._in_folder(path)]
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
        except OSError as error:
            yield Checkpoint(folder, problem=describe_error(error))
            return
        yield from self._among_files(sorted(set(entries) - set(folders)))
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
            if series_of(each.path) in series or _is_named_like_checkpoint(each.path):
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


def _is_named_like_checkpoint(path: Path) -> bool:
    if path.name.startswith(".") or _TOKENIZER.search(path.name):
        return False
    suffix = path.suffix
    has_own_suffix = re.fullmatch(r"\.[A-Za-z]\w{0,7}", suffix) and not is_numbered(suffix)
    is_next_in_series = is_numbered(path.name) and not has_own_suffix
    return bool(_CHECKPOINT_SUFFIX.search(path.name)) or is_next_in_series


def _missing_shards(files: list[Path]) -> Iterator[Checkpoint]:
    """`model-00001-of-00003` promises two more, whether or not an index was written."""
    sets: dict[tuple[str, int, str, int], set[int]] = {}
    for path in files:
        if (shard := _SHARD.fullmatch(path.name)) and _CHECKPOINT_SUFFIX.search(path.name):
            key = (shard[1], len(shard[2]), shard[3], int(shard[4]))
            sets.setdefault(key, set()).add(int(shard[2]))
    for (before, digits, after, count), present in sets.items():
        first = 0 if 0 in present else 1
        if absent := set(range(first, first + count)) - present:
            path = files[0].with_name(f"{before}{min(absent):0{digits}}{after}")
            yield Checkpoint(path, problem=f"missing: {len(absent)} of {count} shards")
