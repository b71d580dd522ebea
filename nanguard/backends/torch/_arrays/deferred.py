"""Scans that are launched now and read later, so that several share one host sync."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch

from nanguard.backends.torch._arrays import device
from nanguard.backends.torch._arrays.device import PLAIN_TYPES, Detail
from nanguard.backends.torch._arrays.values import (
    FORMATS,
    alike_on_a_gpu,
    is_on_host,
    local,
    scan_on_host,
    stored_values,
)
from nanguard.backends.torch._internals import version
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu, figures

_FLOAT32_ROOT = 1.8e19  # Squares summed in float32 overflow for a larger norm.


class Pending:
    """A scan whose reductions are in flight. It does not keep its tensors alive."""

    def __init__(
        self, names: Sequence[str], tensors: Sequence[torch.Tensor], detail: Detail = Detail.ALL
    ) -> None:
        # By name, the figures of tensors that hold Inf by design. They spare counting it again.
        self.masks: Mapping[str, figures.Figures] = {}
        self.on_host: figures.Figures = Stats()  # the total of the tensors in host memory
        self._names = names
        self._rows: list[figures.Figures] = [Stats()] * len(tensors)
        with torch.no_grad():
            if alike := alike_on_a_gpu(tensors):
                self.reductions = [device.reduce_alike(dict(enumerate(alike)), detail)]
            else:
                self.reductions = device.launch(self._scan_on_host(tensors), detail)
        self._sources = list(map(weakref.ref, tensors)) if self.reductions else []
        self._versions = list(map(version, tensors)) if self.reductions else []
        self.result = None if self.reductions else ScanResult(names, self._rows)

    @property
    def norm(self) -> torch.Tensor:
        """The total norm as a 0-d tensor on a device, without a sync. It is never NaN."""
        first, *others = (reduction.norm() for reduction in self.reductions)
        first = first.to(device.widest_dtype(first.device))
        if self.on_host[4]:
            others.append(torch.full_like(first, self.on_host[4]))
        return functools.reduce(torch.hypot, [each.to(first) for each in others], first)

    def same_as(self, other: Pending | ScanResult) -> bool:
        """Whether both are scans of the same tensors, with no edit in between that shows."""
        return isinstance(other, Pending) and self._stamps() == other._stamps()

    def _stamps(self) -> set[tuple[int, int]]:
        return {(id(each()), at) for each, at in zip(self._sources, self._versions, strict=True)}

    def finish(self, downloads: Iterator[list[float]]) -> None:
        """Read the reductions. A bad tensor is counted, for a second sync, if it is as it was."""
        to_count = {}
        for reduction in self.reductions:
            readings = reduction.read(next(downloads))
            for place, (row, is_exact) in zip(reduction.places, readings, strict=True):
                self._rows[place] = row
                if is_exact:
                    continue
                if row[1] and self._names[place] in self.masks:
                    self._rows[place] = self.masks[self._names[place]]
                elif (tensor := self._unchanged(place)) is not None:
                    to_count[place] = stored_values(self._names[place], tensor)
        for place, row in zip(to_count, device.count(list(to_count.values())), strict=True):
            # A write through `.data` leaves the version alone, and must not hide what was there.
            was = self._rows[place]
            overflowed = was[1] and not was[0] and row[4] > _FLOAT32_ROOT
            if any(row[:3]) == any(was[:3]) or overflowed:
                self._rows[place] = row
        self.result = ScanResult(self._names, self._rows)

    def _scan_on_host(self, tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns the values that lie elsewhere, by their places."""
        on_host: dict[int, torch.Tensor] = {}
        elsewhere: dict[int, torch.Tensor] = {}
        for place, (name, tensor) in enumerate(zip(self._names, tensors, strict=True)):
            values = stored_values(name, tensor)
            if values.numel():
                (on_host if is_on_host(values) else elsewhere)[place] = values
        if on_host:
            for place, row in zip(on_host, scan_on_host(list(on_host.values())), strict=True):
                self._rows[place] = row
            self.on_host = figures.combine(self._rows)
        return elsewhere

    def _unchanged(self, place: int) -> torch.Tensor | None:
        tensor = self._sources[place]()
        return tensor if tensor is not None and version(tensor) == self._versions[place] else None


Scan = ScanResult | Pending


def scan_later(
    names: Sequence[str], tensors: Sequence[torch.Tensor], detail: Detail = Detail.ALL
) -> Scan:
    """Scan tensors in host memory at once, and start on the others without waiting."""
    found = cpu.scan_in_place(tensors, PLAIN_TYPES, FORMATS)
    if found:
        return ScanResult(names, *found)
    pending = Pending(names, tensors, detail)
    return pending.result or pending


class Transfer:
    """Scans and scalars that are to reach the host together, as `vectors`."""

    def __init__(self, scans: Sequence[Scan], scalars: Sequence[torch.Tensor | float] = ()) -> None:
        self._scans = scans
        self._waiting = [
            scan for scan in dict.fromkeys(scans) if isinstance(scan, Pending) and not scan.result
        ]
        self._numbers = [
            local(each) if isinstance(each, torch.Tensor) else each for each in scalars
        ]
        self._remote = {
            place: number.reshape(1)
            for place, number in enumerate(self._numbers)
            if isinstance(number, torch.Tensor) and not is_on_host(number)
        }
        self.vectors = [each.numbers for scan in self._waiting for each in scan.reductions]
        self.vectors += self._remote.values()

    def finish(self, downloads: Iterator[list[float]]) -> tuple[list[ScanResult], list[float]]:
        """Takes the values of `vectors` from `downloads`."""
        for scan in self._waiting:
            scan.finish(downloads)
        for place in self._remote:
            (self._numbers[place],) = next(downloads)
        results = [getattr(scan, "result", scan) for scan in self._scans]
        return results, [float(number) for number in self._numbers]  # type: ignore[return-value]


def collect(
    scans: Sequence[Scan], scalars: Sequence[torch.Tensor | float] = ()
) -> tuple[list[ScanResult], list[float]]:
    """The scans' results and the scalars' values, for one host sync on each device in use."""
    transfer = Transfer(scans, scalars)
    return transfer.finish(iter(device.download(transfer.vectors)))
