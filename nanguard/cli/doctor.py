"""`nanguard doctor`: tests the scan on each device, and lists and probes what would be patched.

Each library is examined in a process of its own, so that a driver that crashes or hangs is a line
of the table.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import logging
import platform
import signal
import subprocess
import sys
from typing import TYPE_CHECKING, NamedTuple

from nanguard.core.incident import printable

if TYPE_CHECKING:
    from nanguard.core.frameworks import Device
    from nanguard.kernels.figures import Figures

# Each library, and the module of ours that lists its devices.
_LIBRARIES = {
    "numpy": "numpy._arrays",
    "torch": "torch._arrays",
    "jax": "jax._arrays",
    "tensorflow": "tensorflow._arrays",
    "dynet": "dynet._arrays",
    "pyopencl": "numpy._arrays.opencl",
    "cupy": "numpy._arrays.cupy",
}
# Each library, and the module of ours that has the table of its patches.
_PATCHED = {
    "numpy": "runner._patches",
    "torch": "backends.torch._patches",
    "jax": "backends.jax._patches",
    "tensorflow": "backends.tensorflow._patches",
    "dynet": "backends.dynet._patches",
    "pyopencl": "backends.numpy._patches",
    "deepspeed": "backends.torch._ranks.deepspeed",
    "keras": "integrations.keras._patches",
    "lightning": "integrations.lightning._patches",
    "transformers": "integrations.transformers._patches",
}
_TIME_LIMIT = 300  # seconds
_MARK = "nanguard-doctor:"  # Libraries print to stdout too.


class Finding(NamedTuple):
    library: str
    version: str = ""
    device: str = ""
    method: str = ""
    failure: str | None = None
    patch: str = ""  # the target, in a finding about a patch; `method` then says when
    reason: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if any test failed."


def execute(args: argparse.Namespace) -> int:
    print(f"nanguard {own_version()}, Python {platform.python_version()}, {platform.machine()}\n")
    findings = []
    for library in _LIBRARIES | _PATCHED:
        if sys.stderr.isatty():
            print(f"testing {library:<12}", end="\r", file=sys.stderr, flush=True)
        findings += _examine_apart(library)
    print(_table([each for each in findings if not each.patch and each.library in _LIBRARIES]))
    print(_patch_list([each for each in findings if each.patch]))
    failed = [finding for finding in findings if finding.failure]
    for finding in failed:
        subject = " on ".join(filter(None, (finding.patch or finding.library, finding.device)))
        print("\n" + printable(f"{subject}: {finding.failure}"))
    return 1 if failed else 0


def own_version() -> str:
    try:
        return importlib.metadata.version("nanguard")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _table(findings: list[Finding]) -> str:
    rows = [("library", "version", "device", "scanned by", "self-test")]
    for each in findings:
        verdict = "FAILED" if each.failure else "passed" if each.method else ""
        rows.append((each.library, each.version, printable(each.device), each.method, verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _patch_list(findings: list[Finding]) -> str:
    lines = []
    for library, when in dict.fromkeys((each.library, each.method) for each in findings):
        subject = "Python" if library == "numpy" else library
        lines.append(f"\nPatched in {subject} when {when}:")
        rows = [each for each in findings if (each.library, each.method) == (library, when)]
        for reason in dict.fromkeys(each.reason for each in rows):
            lines += [
                f"  {each.patch}{'  FAILED' if each.failure else ''}"
                for each in rows
                if each.reason == reason
            ]
            lines.append(f"      {reason}")
    return "\n".join(lines)


def _examine_apart(library: str) -> list[Finding]:
    spec = importlib.util.find_spec(library)
    if spec is None or spec.origin is None:  # A folder of that name is no library.
        return [Finding(library, "not installed")]
    # The same path as ours: `-c` alone would put the current folder on it.
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as d; d._examine({library!r})"
    )
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, timeout=_TIME_LIMIT
        )
    except subprocess.TimeoutExpired:
        return [Finding(library, failure=f"no answer in {_TIME_LIMIT} seconds")]
    lines = done.stdout.decode(errors="replace").splitlines()
    findings = [Finding(*json.loads(line.partition(_MARK)[2])) for line in lines if _MARK in line]
    if done.returncode < 0:
        cause = signal.strsignal(-done.returncode)
        findings.append(Finding(library, failure=f"the test was killed by a signal ({cause})"))
    elif done.returncode or not findings:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        findings.append(Finding(library, failure=last_words or f"exit status {done.returncode}"))
    return findings


def _examine(library: str) -> None:
    """In the child process: print one finding for each device and each patch."""
    logging.getLogger("nanguard").disabled = True  # The findings say it all.
    version = str(getattr(importlib.import_module(library), "__version__", ""))

    def report(*fields: str | None) -> None:
        print(_MARK + json.dumps([library, version, *fields]), flush=True)

    if library in _LIBRARIES:
        arrays = importlib.import_module(f"nanguard.backends.{_LIBRARIES[library]}")
        devices = list(arrays.devices())
        for device in devices:
            report(device.path.device, device.path.method, device.path.failure or _test(device))
        if not devices:
            report("none found")
            return
    table = _PATCHED.get(library)
    for patch in importlib.import_module(f"nanguard.{table}").PATCHES if table else ():
        try:
            failure = "its probe did not reach it" if patch.fires() is False else None
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        report("", patch.when.description, failure, patch.target.replace(":", "."), patch.reason)


def _test(device: Device) -> str | None:
    """Scan the library's own arrays from end to end. Kernels have tested the other dtypes."""
    from nanguard.core.scan import scan
    from nanguard.kernels import formats, selftest

    def scan_patterns(cases: list[selftest.Pattern]) -> list[Figures]:
        arrays = [device.upload(case.view.view("float32").copy()) for case in cases]
        return [stats for _, stats in scan(arrays).items()]

    cases = [c for c in selftest.patterns() if c.element == formats.FLOAT32 and c.bits.size]
    try:
        selftest.verify(scan_patterns, cases)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
