"""The ranks that train one model together, and the little that their guards tell each other."""

from __future__ import annotations

import gc
import json
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanguard.backends.torch import _internals
from nanguard.backends.torch._internals import distributed

_last_rank: int | None = None
_flat: dict[int, Ranks] = {}  # by the id of a parameter, since finding its wrapper is slow


def in_process_group() -> bool:
    return distributed.default_group() is not None and dist.get_world_size() > 1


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
    """`groups` together span the ranks; each gradient element is held by `replicas` of them.

    `wrapper` is DDP's.
    """

    def __init__(
        self,
        groups: Sequence[Any],
        device: torch.device,
        replicas: int,
        wrapper: torch.nn.Module | None = None,
    ) -> None:
        self.sharded = wrapper is None
        self.replicas = replicas
        self.device = device
        self.confers_early = device.type != "cpu"  # see `consensus.send_early`
        # Weakly, since its hooks stay on the parameters for as long as it lives.
        self.wrapper = (lambda: None) if wrapper is None else weakref.ref(wrapper)
        self._groups = groups

    @property
    def reachable(self) -> bool:
        """Whether every rank will come to a collective of ours."""
        wrapper = self.wrapper()
        return in_process_group() and (wrapper is None or not distributed.may_leave_early(wrapper))

    def collectives(self) -> int | None:
        """How many this rank has started with the others, if that is known."""
        return distributed.collectives(self._groups[0])

    def gather(self, row: Sequence[float]) -> list[list[float]]:
        """Each rank's row. A gather, unlike a MAX reduction, cannot lose a NaN."""
        return self.gather_tensor(torch.tensor(row, dtype=torch.float64, device="cpu")).tolist()

    def gather_tensor(self, row: torch.Tensor) -> torch.Tensor:
        """The same without a host sync."""
        rows = row.to(self.device, non_blocking=row.is_cpu)
        for group in self._groups:
            own, rows = rows, rows.new_empty(dist.get_world_size(group) * len(rows))
            distributed.gather_into(rows, own, group)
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
    ranks = ranks_sharing(parameters) or ranks_sharing_flat(parameters)
    if ranks is not None:
        return ranks
    holders = _holding(parameters, DistributedDataParallel)
    if len(holders) > 1:
        del holders
        gc.collect()  # A wrapper that the script has replaced may linger.
        holders = _holding(parameters, DistributedDataParallel)
    for each in holders[-1:]:
        group = each.process_group
        return Ranks([group], parameters[0].device, dist.get_world_size(group), each)
    return None


def wrappers() -> list[Any]:
    """The modules of DDP and FSDP. A trainer makes them out of our sight."""
    kinds = tuple(filter(None, (DistributedDataParallel, distributed.fsdp1_type())))
    modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
    return [each for each in modules if isinstance(each, kinds) or distributed.is_fsdp2(each)]


def _holding(parameters: Sequence[torch.Tensor], kind: Any) -> list[Any]:
    ours = set(map(id, parameters))
    found = (each for each in wrappers() if isinstance(each, kind) and _internals.is_built(each))
    return [each for each in found if not ours.isdisjoint(map(id, each.parameters()))]


def ranks_sharing_flat(parameters: Sequence[torch.Tensor]) -> Ranks | None:
    """The ranks over which FSDP1 has spread `parameters`."""
    first = next(filter(distributed.is_flattened, parameters), None)
    if first is not None and id(first) not in _flat:
        for wrapper in _holding([first], distributed.fsdp1_type())[:1]:
            groups, replicas = distributed.fsdp1_layout(wrapper)
            _flat[id(first)] = Ranks(groups, wrapper.compute_device, replicas)
            weakref.finalize(first, _flat.pop, id(first))
    return _flat.get(id(first))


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
