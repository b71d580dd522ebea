"""Scans that are launched now and read later, so that several share one host sync."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence

import torch

from nanguard.backends.torch._arrays import device
from nanguard.backends.torch._arrays.device import PLAIN_TYPES
from nanguard.backends.torch._arrays.values import (
    FORMATS,
    is_on_host,
    local,
    scan_on_host,
    stored_values,
)
from nanguard.backends.torch._internals import version
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu, figures


class Pending:
    """A scan whose reductions are in flight. It does not keep its tensors alive."""

    def __init__(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
        self._names = names
        self._rows: list[figures.Figures] = [Stats()] * len(tensors)
        on_host: dict[int, torch.Tensor] = {}
        elsewhere: dict[int, torch.Tensor] = {}
        for place, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            values = stored_values(name, tensor)
            if values.numel():
                (on_host if is_on_host(values) else elsewhere)[place] = values
        for place, row in zip(on_host, scan_on_host(list(on_host.values())), strict=True):
            self._rows[place] = row
        self._host_norm = figures.combine(self._rows)[4]
        self._sources = {at: (weakref.ref(tensors[at]), version(tensors[at])) for at in elsewhere}
        self.reductions = device.launch(elsewhere)
        self.result = None if self.reductions else ScanResult(names, self._rows)

    @property
    def norm(self) -> torch.Tensor:
        """The total norm as a 0-d tensor on a device, without a sync. It is never NaN."""
        first, *others = (reduction.norm() for reduction in self.reductions)
        others = [torch.full_like(first, self._host_norm), *(each.to(first) for each in others)]
        return functools.reduce(torch.hypot, others, first)

    def finish(self, downloads: Iterator[list[float]]) -> None:
        """Read the reductions. A bad tensor is counted, for a second sync, if it is as it was."""
        to_count = {}
        for reduction in self.reductions:
            readings = reduction.read(next(downloads))
            for place, (row, is_exact) in zip(reduction.places, readings, strict=True):
                self._rows[place] = row
                if not is_exact and (tensor := self._unchanged(place)) is not None:
                    to_count[place] = stored_values(self._names[place], tensor)
        for place, row in zip(to_count, device.count(list(to_count.values())), strict=True):
            # A write through `.data` leaves the version alone, and must not hide what was there.
            if any(row[:3]) == any(self._rows[place][:3]):
                self._rows[place] = row
        self.result = ScanResult(self._names, self._rows)

    def _unchanged(self, place: int) -> torch.Tensor | None:
        reference, at_launch = self._sources[place]
        tensor = reference()
        return tensor if tensor is not None and version(tensor) == at_launch else None


def scan_later(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> ScanResult | Pending:
    """Scan tensors in host memory at once, and start on the others without waiting."""
    found = cpu.scan_in_place(tensors, PLAIN_TYPES, FORMATS)
    if found:
        return ScanResult(names, *found)
    pending = Pending(names, tensors)
    return pending.result or pending


def collect(
    scans: Sequence[ScanResult | Pending], scalars: Sequence[torch.Tensor | float] = ()
) -> tuple[list[ScanResult], list[float]]:
    """The scans' results and the scalars' values, for one host sync on each device in use."""
    waiting = [
        scan for scan in dict.fromkeys(scans) if isinstance(scan, Pending) and not scan.result
    ]
    numbers = [local(each) if isinstance(each, torch.Tensor) else each for each in scalars]
    remote = {
        place: number.reshape(1)
        for place, number in enumerate(numbers)
        if isinstance(number, torch.Tensor) and not is_on_host(number)
    }
    if waiting or remote:
        vectors = [reduction.numbers for scan in waiting for reduction in scan.reductions]
        downloads = iter(device.download([*vectors, *remote.values()]))
        for scan in waiting:
            scan.finish(downloads)
        for place, (value,) in zip(remote, downloads, strict=True):
            numbers[place] = value
    results = [getattr(scan, "result", scan) for scan in scans]
    return results, [float(number) for number in numbers]  # type: ignore[return-value]
