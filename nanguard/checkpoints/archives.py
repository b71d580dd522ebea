"""Zip archives, which hold the checkpoints of NumPy, PyTorch and Keras."""

from __future__ import annotations

import io
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

from nanguard.checkpoints.errors import UnreadableError, truncated

_LOCAL_HEADER = struct.Struct("<26xHH")
_END_RECORD_BYTES = 22


def open_archive(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise UnreadableError(
            "truncated or damaged: a zip archive without its directory, as a cut-off save leaves"
        ) from error
    if not _fills_file(archive, path):
        archive.close()
        raise UnreadableError(
            "more than one zip archive; if torch.distributed.checkpoint wrote it, convert "
            "the folder with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`"
        )
    return archive


def _fills_file(archive: zipfile.ZipFile, path: Path) -> bool:
    """zipfile shows the last whole archive in a file, and keeps quiet about what lies around it."""
    with path.open("rb") as file:
        file.seek(-_END_RECORD_BYTES - len(archive.comment), io.SEEK_END)
        ends_it = file.read(4) == b"PK\5\6"
    return ends_it and min((each.header_offset for each in archive.infolist()), default=0) == 0


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """A member that can be read in any order. zipfile's own seeks by reading all before."""
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED:
        return archive.open(member)
    path = Path(str(archive.filename))
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_size, extra_size = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start = file.tell() + name_size + extra_size
    return open_window(path, start, member.file_size, name)


def open_window(path: Path, start: int, size: int, name: str) -> IO[bytes]:
    """A stretch of a file, as a file."""
    missing = start + size - path.stat().st_size
    if missing > 0:
        raise truncated(name, missing)
    return io.BufferedReader(_Window(path, start, size))


class _Window(io.RawIOBase):
    def __init__(self, path: Path, start: int, size: int) -> None:
        self._file = path.open("rb", buffering=0)
        self._start, self._size, self._position = start, size, 0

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

    def close(self) -> None:
        self._file.close()
        super().close()
