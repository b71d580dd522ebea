"""An edited source as a unified diff, which `git apply` and `patch` take byte for byte."""

from __future__ import annotations

import ast
import difflib
import io
import itertools
import os
import re
import shlex
from pathlib import Path

from nanguard.remedies.source import Source

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def unified_diff(edited: Source) -> str:
    """Bytes that are not UTF-8 come as surrogate escapes, and are kept out of the context."""
    before, after = (
        io.BytesIO(text.encode(edited.encoding)).readlines()
        for text in (edited.original.text, _with_imports(edited))
    )
    name = _relative(edited.file)
    old, new = (os.fsencode(_quoted(f"{side}/{name}")) for side in "ab")
    for context in (3, 2, 1):
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, old, new, n=context)
        raw = b"".join(each if each.endswith(b"\n") else each + _NO_NEWLINE for each in lines)
        diff = raw.decode(errors="surrogateescape")
        if diff == raw.decode(errors="replace"):
            break
    return diff


def how_to_apply(file: str, diff: Path) -> str:
    """Git changes no file outside the working directory."""
    command = ["patch", file] if _relative(file).startswith("../") else ["git", "apply"]
    return shlex.join([*command, str(diff)])


def _relative(file: str) -> str:
    try:
        return Path(os.path.relpath(Path(file).resolve(), Path.cwd().resolve())).as_posix()
    except ValueError:  # on another drive
        return f"../{Path(file).name}"


def _quoted(name: str) -> str:
    if re.search(r'["\\\t\n]', name):
        escapes = {'"': '\\"', "\\": "\\\\", "\t": "\\t", "\n": "\\n"}
        return f'"{name.translate(str.maketrans(escapes))}"'
    return name + "\t" * (" " in name)  # which marks the end of the name


def _with_imports(edited: Source) -> str:
    """They go after the first run of imports, or else before the first statement."""
    if not edited.new_imports:
        return edited.text
    body = edited.tree.body[ast.get_docstring(edited.tree) is not None :]
    first = body[0]
    at = min(each.lineno for each in (first, *getattr(first, "decorator_list", ()))) - 1
    for statement, following in itertools.pairwise(body):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            break
        if following.lineno != statement.end_lineno:
            at = statement.end_lineno or at
    ending = edited.lines[0].removeprefix(edited.lines[0].rstrip("\r\n")) or "\n"
    added = [
        f"import {module}{f' as {name}' * (name != module)}{ending}"
        for name, module in sorted(edited.new_imports.items())
    ]
    return "".join([*edited.lines[:at], *added, *edited.lines[at:]])
