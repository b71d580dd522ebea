"""Files within files: members of zip archives, compressed streams, and stretches of a file."""

from __future__ import annotations

import io
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.errors import UnreadableError, truncated

_LOCAL_HEADER = struct.Struct("<26xHH")
_END_RECORD_BYTES = 22


def size_of(file: IO[bytes]) -> int:
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(position)
    return size


@contextmanager
def open_archive(source: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    try:
        archive = zipfile.ZipFile(source)
    except zipfile.BadZipFile as error:
        raise UnreadableError(
            "truncated or damaged: a zip archive without its directory, as a cut-off save leaves"
        ) from error
    with archive:
        if not _fills_file(archive):
            raise UnreadableError("damaged: more than one zip archive, or other bytes around one")
        yield archive


def _file_of(archive: zipfile.ZipFile) -> IO[bytes]:
    assert archive.fp, "the archive is closed"
    return archive.fp


def _fills_file(archive: zipfile.ZipFile) -> bool:
    """zipfile shows the last whole archive in a file, and keeps quiet about what lies around it."""
    file = _file_of(archive)
    file.seek(-_END_RECORD_BYTES - len(archive.comment), io.SEEK_END)
    ends_it = file.read(4) == b"PK\5\6"
    return ends_it and min((each.header_offset for each in archive.infolist()), default=0) == 0


def open_member(archive: zipfile.ZipFile, name: str, budget: Budget) -> IO[bytes]:
    """A member that can be read in any order. zipfile's own seeks by reading all before."""
    member, file = archive.getinfo(name), _file_of(archive)
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            return unpack(stream, budget)
    file.seek(member.header_offset)
    name_size, extra_size = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return open_window(file, file.tell() + name_size + extra_size, member.file_size, name)


def unpack(stream: IO[bytes], budget: Budget) -> IO[bytes]:
    """The rest of a compressed stream, as a temporary file."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        while piece := stream.read(1 << 20):
            budget.spend_bytes(len(piece))
            file.write(piece)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file


def open_window(file: IO[bytes], start: int, size: int, name: str) -> IO[bytes]:
    """A stretch of a file, as a file. Reading it moves the position of the outer one."""
    if min(start, size) < 0:
        raise UnreadableError(f"damaged: {name} has a negative offset or length")
    if (missing := start + size - size_of(file)) > 0:
        raise truncated(name, missing)
    return io.BufferedReader(_Window(file, start, size))


class _Window(io.RawIOBase):
    def __init__(self, file: Any, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)])
        self._position += count
        return count
