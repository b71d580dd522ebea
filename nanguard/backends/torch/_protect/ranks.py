"""The ranks that train one model together, and the little that their guards tell each other."""

from __future__ import annotations

import gc
import json
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanguard.backends.torch import _internals

_last_rank: int | None = None


def in_process_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def rank() -> int:
    """Also right before the process group has begun, and after it has ended."""
    global _last_rank
    if in_process_group():
        _last_rank = dist.get_rank()
    if _last_rank is not None:
        return _last_rank
    given = os.environ.get("RANK", "") if "WORLD_SIZE" in os.environ else ""
    return int(given) if given.isdecimal() else 0


class Ranks:
    """`groups` together span the ranks; each gradient element is held by `replicas` of them."""

    def __init__(
        self,
        groups: Sequence[Any],
        device: torch.device,
        replicas: int,
        wrapper: DistributedDataParallel | None = None,
    ) -> None:
        self.sharded = wrapper is None
        self.replicas = replicas
        self._groups = groups
        self._device = device
        self._wrapper = wrapper

    @property
    def reachable(self) -> bool:
        """Whether every rank will come to a collective of ours."""
        leaving = self._wrapper is not None and _internals.may_leave_early(self._wrapper)
        return in_process_group() and not leaving

    def gather(self, row: Sequence[float]) -> list[list[float]]:
        """Each rank's row. A gather, unlike a MAX reduction, cannot lose a NaN."""
        values = torch.tensor(row, dtype=torch.float64, device=self._device)
        return self.gather_tensor(values).tolist()

    def gather_tensor(self, row: torch.Tensor) -> torch.Tensor:
        rows = row.to(self._device)
        for group in self._groups:
            parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
            dist.all_gather(parts, rows, group=group)
            rows = torch.cat(parts)
        return rows.view(-1, len(row))

    def exchange(self, message: Any) -> list[Any]:
        """Each rank's message, as JSON. Takes two collectives, so it is for bad steps only."""
        text = json.dumps(message).encode()
        longest = int(max(self.gather([len(text)]))[0])
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self.gather_tensor(padded).cpu()]

    def any(self, flag: bool) -> bool:
        return any(row[0] for row in self.gather([flag]))

    def total_norm(self, norms: Sequence[float]) -> float:
        return math.hypot(*norms) / math.sqrt(self.replicas)


def find_ranks(parameters: Sequence[torch.Tensor]) -> Ranks | None:
    """None unless FSDP or DDP keeps these parameters in step: other ranks might never update."""
    if not in_process_group():
        return None
    ranks = ranks_sharing(parameters)
    if ranks is not None:
        return ranks
    # A trainer wraps the model out of our sight, and a module does not know its parent.
    ours = set(map(id, parameters))
    for each in gc.get_objects():
        is_wrapper = issubclass(type(each), DistributedDataParallel)
        if is_wrapper and not ours.isdisjoint(map(id, each.parameters())):
            group = each.process_group
            return Ranks([group], parameters[0].device, dist.get_world_size(group), each)
    return None


def ranks_sharing(tensors: Sequence[torch.Tensor]) -> Ranks | None:
    """The ranks over which DTensors among `tensors` are spread."""
    spread = [each for each in tensors if hasattr(each, "device_mesh")]
    if not spread:
        return None
    widest = max(spread, key=lambda each: each.device_mesh.size())
    mesh = widest.device_mesh
    whole = mesh.size() == dist.get_world_size()
    groups = [dist.group.WORLD] if whole else mesh.get_all_groups()
    sizes = zip(mesh.shape, widest.placements, strict=True)
    replicas = math.prod(size for size, placement in sizes if placement.is_replicate())
    return Ranks(groups, torch.device(mesh.device_type), replicas)
