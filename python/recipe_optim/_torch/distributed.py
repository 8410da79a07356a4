"""DTensors, device meshes and FSDP: which part of a tensor this rank holds."""

import math
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import ParameterError

#: A DTensor's: one for each axis of its mesh.
Placements: TypeAlias = tuple[Any, ...]

_PLAIN = (Tensor, torch.nn.Parameter)
_DTENSOR = "torch.distributed.tensor"
_WIDER = {torch.int16: torch.int32}


def is_dtensor(tensor: object) -> bool:
    """`isinstance(tensor, DTensor)`, without importing that."""
    if type(tensor) in _PLAIN:
        return False
    # The module is slow to import, and whoever has a DTensor has done so.
    module = sys.modules.get(_DTENSOR)
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of it."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def sharded_like(param: Any, shard: Tensor, shape: Iterable[int], placements: Placements | None = None) -> Tensor:
    """A shard as part of a tensor of this shape, on the parameter's mesh. It stays on its device."""
    if not is_dtensor(param):
        return shard
    size = torch.Size(tuple(shape))
    stride = torch.empty(size, device="meta").stride()
    # `from_local` would move host state to the mesh's device. A meta tensor it leaves alone.
    empty = torch.empty_like(shard, device="meta")
    spec = type(param).from_local(empty, param.device_mesh, placements or param.placements, shape=size, stride=stride)
    spread: Tensor = type(param)(shard.detach(), spec._spec, requires_grad=False)
    return spread


def placements_of(tensor: Any) -> Placements | None:
    """None for a plain tensor."""
    return tuple(tensor.placements) if is_dtensor(tensor) else None


def placed(tensor: Any, placements: Placements | None) -> Tensor:
    """A tensor with these placements. If it has others, every rank of its mesh must ask."""
    found: Tensor = tensor
    if placements_of(tensor) not in (None, placements):
        # NCCL takes no host tensor, and no back end takes int16.
        wide = tensor.detach().to(tensor.device_mesh.device_type, _WIDER.get(tensor.dtype, tensor.dtype))
        shard = local(wide.redistribute(tensor.device_mesh, placements)).to(local(tensor).device, tensor.dtype)
        found = sharded_like(tensor, shard, tensor.shape, placements)
    return found


def copy_shards(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, whatever the placements of the two."""
    local(target).copy_(local(placed(source, placements_of(target))))


def cut(whole: Tensor, param: Any, placements: Placements) -> Tensor:
    """This rank's part of a tensor that every rank has whole, in memory of its own."""
    if not whole.ndim:
        return whole.clone()
    if placements == by_rows(param.device_mesh, placements):
        return whole[slice(*own_rows(param.device_mesh, placements, len(whole)))].clone()
    spread = sys.modules[_DTENSOR].distribute_tensor(whole.detach(), param.device_mesh, placements, src_data_rank=None)
    return local(spread).to(whole.device, copy=True)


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


def _split_factor(placement: Any) -> int:
    """Above 1, it is a strided shard: FSDP2's of an axis that tensor parallelism has cut into so many parts."""
    return int(getattr(placement, "split_factor", 1))


def by_rows(mesh: Any, placements: Placements) -> Placements:
    """These placements if they give each rank one run of whole rows, and else the nearest ones that do."""
    cuts = [(own, mesh.size(axis)) for axis, own in enumerate(placements) if not own.is_replicate()]
    strided = [n for n, (own, _) in enumerate(cuts) if _split_factor(own) > 1]
    are_runs = len(strided) < 2 and all(
        _split_factor(cuts[n][0]) == math.prod(size for _, size in cuts[n + 1 :]) for n in strided
    )
    if are_runs and all(own.dim == 0 or size == 1 for own, size in cuts):
        return placements
    return tuple(own if own.is_replicate() else sys.modules[_DTENSOR].Shard(0) for own in placements)


def own_rows(mesh: Any, placements: Placements, count: int) -> list[int]:
    """Where this rank's run of so many rows starts and ends, under placements from `by_rows`."""
    rows = range(count)
    for axis in sorted(range(mesh.ndim), key=lambda axis: _split_factor(placements[axis]) > 1):
        if not placements[axis].is_replicate():
            size = math.ceil(len(rows) / mesh.size(axis))
            rows = rows[size * mesh.get_local_rank(axis) :][:size]
    return [rows.start, rows.start + len(rows)]


def shard_count(label: str, param: Any) -> int:
    """How many different shards a DTensor has."""
    for own in param.placements:
        if not own.is_replicate() and (own.is_partial() or not hasattr(own, "dim")):
            raise ParameterError(f"`{label}` has the placement {own!r}; a parameter must be sharded or replicated")
    return math.prod(param.device_mesh.size(n) for n, own in enumerate(param.placements) if not own.is_replicate())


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


def _meshes(params: Iterable[Any]) -> list[Any]:
    """Those of these parameters, the largest first."""
    meshes = {id(param.device_mesh): param.device_mesh for param in params if is_dtensor(param)}
    return sorted(meshes.values(), key=lambda mesh: -mesh.size())


def mesh_ranks(params: Iterable[Tensor]) -> list[int] | None:
    """The ranks that the parameters' meshes span. A parameter is replicated along the axes that its own mesh lacks."""
    if not (meshes := _meshes(params)):
        return None
    own, ranks = dist.get_rank(), set(meshes[0].mesh.flatten().tolist())
    for mesh in meshes:
        if (place := mesh.get_coordinate()) is None:
            raise ParameterError(f"a parameter lies on {mesh}, which rank {own} is not part of")
        for axis in range(mesh.ndim):
            line = mesh.mesh[(*place[:axis], slice(None), *place[axis + 1 :])].tolist()
            if not ranks.issuperset(line):
                grid = {rank + other - own for rank in ranks for other in line}
                if len(grid) < len(ranks) * len(line) or not grid <= set(range(dist.get_world_size())):
                    raise ParameterError(
                        f"{meshes[0]} and {mesh} hold parameters, and are no slices of one device mesh"
                    )
                ranks = grid
    return sorted(ranks)


def mesh_group(params: Iterable[Tensor]) -> dist.ProcessGroup | None:
    """The group of `mesh_ranks`."""
    if (ranks := mesh_ranks(params := list(params))) is None:
        return None
    if (widest := _meshes(params)[0]).ndim == 1 and widest.size() == len(ranks):
        return cast(dist.ProcessGroup, widest.get_group())
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    return cast(dist.ProcessGroup, dist.new_group(ranks, use_local_synchronization=True))
