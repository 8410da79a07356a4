"""DTensors, device meshes and FSDP: which part of a tensor this rank holds."""

import math
import sys
from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import ParameterError

_PLAIN = (Tensor, torch.nn.Parameter)


def is_dtensor(tensor: object) -> bool:
    """`isinstance(tensor, DTensor)`, without importing that."""
    if type(tensor) in _PLAIN:
        return False
    # The module is slow to import, and whoever has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of it."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def sharded_like(param: Any, shard: Tensor, shape: Iterable[int]) -> Tensor:
    """A shard as part of a tensor of this shape, which is spread as the parameter is. It stays on its device."""
    if not is_dtensor(param):
        return shard
    size = torch.Size(tuple(shape))
    stride = torch.empty(size, device="meta").stride()
    # `from_local` would move host state to the mesh's device. A meta tensor it leaves alone.
    empty = torch.empty_like(shard, device="meta")
    spec = type(param).from_local(empty, param.device_mesh, param.placements, shape=size, stride=stride)._spec
    spread: Tensor = type(param)(shard.detach(), spec, requires_grad=False)
    return spread


def collective_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where a group can add the tensors of a device. NCCL takes no host tensor, so that goes through the GPU."""
    kinds = [own.type for own in group._device_types]
    return device if device.type in kinds or not kinds else torch.device(kinds[0])


def all_reduce(values: Tensor, group: dist.ProcessGroup, op: Any = dist.ReduceOp.SUM) -> None:
    """`dist.all_reduce`, for a tensor on the host too."""
    dist.all_reduce(moved := values.to(collective_device(group, values.device)), op, group)
    values.copy_(moved)


def has_several_ranks() -> bool:
    """Whether torch.distributed is running with more than one rank."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def shard_of(label: str, param: Any) -> tuple[range, int]:
    """The indices of a DTensor's first axis that this rank holds, and how many different shards there are."""
    mesh, shards = param.device_mesh, 1
    rows = range(param.shape[0] if param.ndim else 1)
    for axis, placement in enumerate(param.placements):
        if placement.is_replicate():
            continue
        if type(placement).__name__ != "Shard" or placement.dim != 0:
            raise ParameterError(f"`{label}` has the placement {placement!r}; only Shard(0) and Replicate() work")
        size = math.ceil(len(rows) / mesh.size(axis))
        rows, shards = rows[size * mesh.get_local_rank(axis) :][:size], shards * mesh.size(axis)
    if param.ndim and local(param).shape != (len(rows), *param.shape[1:]):
        raise ParameterError(f"the shard of `{label}` has the shape {tuple(local(param).shape)}, not that of a chunk")
    return rows, shards


def is_fsdp1(params: Iterable[Tensor]) -> bool:
    """Whether FullyShardedDataParallel has flattened any of these."""
    return any(getattr(param, "_fsdp_flattened", False) for param in params)


def refuse_fsdp1(model: nn.Module | None, params: Iterable[Tensor]) -> None:
    """For an optimizer without a `process_group`, which sharded FSDP1 needs."""
    module = sys.modules.get("torch.distributed.fsdp")
    if module is None or not has_several_ranks():
        return
    if model is not None:
        units = module.FullyShardedDataParallel.fsdp_modules(model)
        sharded = any(unit.sharding_strategy != module.ShardingStrategy.NO_SHARD for unit in units)
    else:
        sharded = is_fsdp1(params)
    if sharded:
        raise ParameterError(
            "under FullyShardedDataParallel each rank holds different plain tensors, and would clip and skip on its "
            "own. Pass `process_group=model.process_group`"
        )


def mesh_ranks(params: Iterable[Tensor]) -> list[int] | None:
    """The ranks of the first DTensor's mesh."""
    first: Any = next((param for param in params if is_dtensor(param)), None)
    return None if first is None else sorted(first.device_mesh.mesh.flatten().tolist())


def mesh_group(params: Iterable[Tensor]) -> dist.ProcessGroup | None:
    """The group of all ranks in the first DTensor's mesh."""
    first: Any = next((param for param in params if is_dtensor(param)), None)
    if first is None:
        return None
    mesh = first.device_mesh
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    group = mesh.get_group() if mesh.ndim == 1 else dist.new_group(mesh_ranks([first]), use_local_synchronization=True)
    return cast(dist.ProcessGroup, group)
