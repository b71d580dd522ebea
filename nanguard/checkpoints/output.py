"""Verdicts as text for people, and as JSON for scripts."""

from __future__ import annotations

import json
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanguard.checkpoints.saves import Save, last_clean
from nanguard.checkpoints.tensors import Tensor
from nanguard.checkpoints.verdicts import CLEAN, NONFINITE, UNREADABLE, Verdict
from nanguard.core.incident import printable

JSON_VERSION = 1

_LABELS = {CLEAN: "clean", NONFINITE: "NON-FINITE", UNREADABLE: "UNREADABLE"}
_MOST_BAD, _MOST_OTHERS = 20, 5


def show(lines: list[str]) -> None:
    """Names come from files: they must neither drive the terminal nor fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As with `| head`. The scan goes on, for the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def describe(verdict: Verdict) -> list[str]:
    details = [
        *verdict.problems,
        *_shortened([_counts(tensor) for tensor in verdict.bad], _MOST_BAD),
        *_shortened(
            [f"{_counts(each)}; looks deliberate ({use})" for each, use in verdict.deliberate],
            _MOST_OTHERS,
        ),
    ]
    heading = f"{_LABELS[verdict.status]:<10}  {verdict.path}"
    if verdict.status != UNREADABLE:
        share = f"{len(verdict.bad)} of " if verdict.bad else ""
        held = _plural(verdict.tensors, "tensor") if verdict.tensors else "no floating-point tensor"
        heading += f"  ({verdict.format}, {share}{held})"
    else:
        heading += f": {details.pop(0)}"
    return [heading, *(f"{'':14}{detail}" for detail in details)]


def summarise(
    verdicts: Sequence[Verdict], saves: Sequence[Save], passed_over: Sequence[Path]
) -> list[str]:
    counts = Counter(verdict.status for verdict in verdicts)
    tally = [f"{counts[key]} {label.lower()}" for key, label in _LABELS.items() if counts[key]]
    lines = ["", f"{_plural(len(verdicts), 'checkpoint')}: {', '.join(tally)}"]
    if passed_over:
        names = _shortened(sorted({path.name for path in passed_over}), _MOST_OTHERS)
        lines.append(f"passed over, as not checkpoints: {', '.join(names)}")
    doubts = [f"may be incomplete: {save.path}: {save.doubt}" for save in saves if save.doubt]
    lines += _shortened(doubts, _MOST_OTHERS)
    return [*lines, f"last clean: {last_clean(saves) or 'none'}"]


def as_json(verdicts: Sequence[Verdict], saves: Sequence[Save], passed_over: Sequence[Path]) -> str:
    last = last_clean(saves)
    record = {
        "version": JSON_VERSION,
        "checkpoints": [_verdict_record(verdict) for verdict in verdicts],
        "passed_over": [str(path) for path in passed_over],
        "saves": [_save_record(save) for save in saves],
        "last_clean": last and str(last),
    }
    return json.dumps(record, indent=2, allow_nan=False)


def _save_record(save: Save) -> dict[str, Any]:
    members = [str(member.path) for member in save.members]
    return {
        "path": str(save.path),
        "checkpoints": members,
        "clean": save.clean,
        "doubt": save.doubt,
    }


def _verdict_record(verdict: Verdict) -> dict[str, Any]:
    return {
        "path": str(verdict.path),
        "status": verdict.status,
        "format": verdict.format,
        "tensors": verdict.tensors,
        "bad": [_tensor_record(tensor) for tensor in verdict.bad],
        "deliberate": [_tensor_record(tensor) for tensor, _ in verdict.deliberate],
        "error": "; ".join(verdict.problems) or None,
    }


def _tensor_record(tensor: Tensor) -> dict[str, Any]:
    counts = {key: int(getattr(tensor.stats, key)) for key in ("nan", "posinf", "neginf")}
    return {"name": tensor.name, "shape": list(tensor.shape), **counts}


def _counts(tensor: Tensor) -> str:
    found = {"NaN": tensor.stats.nan, "+inf": tensor.stats.posinf, "-inf": tensor.stats.neginf}
    text = ", ".join(f"{count} {label}" for label, count in found.items() if count)
    return f"{tensor.name}: {text} in {_plural(math.prod(tensor.shape), 'value')}"


def _shortened(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[:most], f"and {len(lines) - most} more (--json lists all)"]


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
