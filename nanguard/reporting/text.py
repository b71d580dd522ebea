"""Text files as they arrive, perhaps by way of Windows or an editor."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import IO


def encoding_of(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def open_text(path: Path) -> IO[str]:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(2))
    return path.open(encoding=encoding, errors="replace")
