"""The private parts of PyTorch's distributed packages that protection relies on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# Each step asks three times, and `is_initialized` takes four calls. Some builds have no groups.
default_group: Callable[[], Any] = (
    functools.partial(getattr, dist.distributed_c10d._world, "_default_pg")
    if dist.is_available()
    else lambda: None
)


def collectives(group: Any) -> int | None:
    """How many this rank has started in the group. None if the backend does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return None


def all_collectives() -> int:
    """The same, over all of this rank's groups."""
    return sum(collectives(group) or 0 for group in dist.distributed_c10d._world.pg_map)


def gather_into(rows: torch.Tensor, row: torch.Tensor, group: Any) -> None:
    """Given a list, NCCL copies each rank's row out on its own. Older gloo takes only a list."""
    if row.is_cpu or dist.get_backend(group) == "gloo":
        dist.all_gather(list(rows.view(-1, len(row))), row, group=group)
    else:
        (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(rows, row, group)


def may_leave_early(wrapper: torch.nn.Module) -> bool:
    """Under `DistributedDataParallel.join`, a rank out of data answers only DDP's collectives."""
    return bool(wrapper._join_config.enable)


def averages_next_pass(wrapper: torch.nn.Module | None) -> bool:
    """False under `DistributedDataParallel.no_sync`."""
    return bool(getattr(wrapper, "require_backward_grad_sync", False))


def reset_compression(wrapper: torch.nn.Module | None) -> None:
    """Empties what PowerSGD carries from step to step, which it then starts afresh."""
    for _, state in getattr(wrapper, "_comm_hooks", ()):
        for name in ("error_dict", "p_memory_dict", "q_memory_dict"):
            getattr(state, name, {}).clear()


def fsdp1_type() -> type | None:
    """None if the script has not imported it, which takes long."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)


def is_fsdp2(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 holds the parameter, or has made it."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def fsdp1_layout(wrapper: Any) -> tuple[list[Any], int]:
    """The groups that together span its ranks, and how many of those hold each element."""
    group, across = wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)
    if across is not None:
        return [group, across], dist.get_world_size(across)
    is_whole = wrapper.sharding_strategy.name == "NO_SHARD"
    return [group], dist.get_world_size(group) if is_whole else 1
