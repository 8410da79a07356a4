"""Sharded training: where each rank's tensors lie in the whole model, and the sum over the ranks."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._recipe import Settings
from .errors import ParameterError, RecipeError

#: A parameter as the native module reads it.
Spec: TypeAlias = dict[str, Any]

_PLAIN = (Tensor, torch.nn.Parameter)


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in _PLAIN:
        return False
    # The module is slow to import, and whoever has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of it."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def like(param: Any, shard: Tensor, shape: Iterable[int]) -> Tensor:
    """A shard as part of a tensor of this shape, which is spread as the parameter is."""
    if not is_dtensor(param):
        return shard
    size = torch.Size(tuple(shape))
    stride = torch.empty(size, device="meta").stride()
    spread: Tensor = type(param).from_local(shard, param.device_mesh, param.placements, shape=size, stride=stride)
    return spread


def several() -> bool:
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
    return any(getattr(param, "_fsdp_flattened", False) for param in params)


def refuse_fsdp1(model: nn.Module | None, params: Iterable[Tensor]) -> None:
    module = sys.modules.get("torch.distributed.fsdp")
    if module is None or not several():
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


@dataclass
class Ranks:
    """The ranks that take a step together.

    Those of one device mesh hold shards of the same tensors. Any other rank's tensors are listed here too, as
    shards of which this rank has nothing, so that one mechanism serves both.
    """

    group: dist.ProcessGroup
    #: The global ranks that hold the same tensors as this one.
    mesh: list[int]
    #: All ranks' parameters, in one order. This rank's own are None, and the others come with the place of their
    #: rank's first group among those below.
    specs: list[tuple[int, Spec] | None]
    #: What all ranks call this rank's own.
    labels: list[str]
    #: The most ranks that share a tensor.
    lanes: int
    #: The groups of the ranks that hold other tensors, as they were when the ranks agreed.
    earlier_groups: list[Settings]
    later_groups: list[Settings]

    @property
    def lane(self) -> int:
        return self.mesh.index(dist.get_rank())

    def add(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)


class Mirror:
    """Tensors that every rank has a copy of. `refresh` takes each from its owner, in one all-reduce."""

    def __init__(self, ranks: Ranks, tensors: list[tuple[Tensor, bool]], flags: list[Tensor]) -> None:
        """`tensors` come with whether they are this rank's. A flag is raised on all ranks if it is on any."""
        flat = [tensor.view(-1) for tensor in [*(tensor for tensor, _ in tensors), *flags]]
        self._ranks, self._flags = ranks, flags
        self._buffer = torch.zeros(sum(map(len, flat)), dtype=torch.float64, device=flat[0].device)
        pairs = list(zip(flat, self._buffer.split(list(map(len, flat))), strict=True))
        sends = [is_own and ranks.lane == 0 for _, is_own in tensors]
        self._sent = [pair for pair, is_sent in zip(pairs, sends, strict=False) if is_sent] + pairs[len(sends) :]
        self._received = [pair for pair, is_sent in zip(pairs, sends, strict=False) if not is_sent] + pairs[
            len(sends) :
        ]

    def refresh(self) -> None:
        self._buffer.zero_()
        for tensor, place in self._sent:
            place.copy_(tensor)
        self._ranks.add(self._buffer)
        for tensor, place in self._received:
            tensor.copy_(place)
        for flag in self._flags:
            flag.clamp_(max=1)


def mesh_ranks(params: Iterable[Tensor]) -> list[int] | None:
    """The ranks of the first DTensor's mesh."""
    first: Any = next((param for param in params if is_dtensor(param)), None)
    return None if first is None else sorted(first.device_mesh.mesh.flatten().tolist())


def group_of(params: Iterable[Tensor]) -> dist.ProcessGroup | None:
    """The group of all ranks in the first DTensor's mesh."""
    first: Any = next((param for param in params if is_dtensor(param)), None)
    if first is None:
        return None
    mesh = first.device_mesh
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    group = mesh.get_group() if mesh.ndim == 1 else dist.new_group(mesh_ranks([first]), use_local_synchronization=True)
    return cast(dist.ProcessGroup, group)


def _gather(group: dist.ProcessGroup, own: Any) -> dict[int, Any]:
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group=group)
    return dict(zip(dist.get_process_group_ranks(group), gathered, strict=True))


def share_failure(group: dist.ProcessGroup, error: Exception) -> None:
    """Joins the others' `agree` with an error, so that they fail too instead of waiting."""
    _gather(group, {"error": (isinstance(error, RecipeError), str(error))})


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{key}.{inner}" if key else str(inner), item)
    else:
        yield key, value


def _require_same(kind: type[Exception], what: str, views: dict[int, Any]) -> None:
    (first, ours), *others = ((rank, dict(_leaves("", view))) for rank, view in views.items())
    for rank, theirs in others:
        if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            shown = (
                f"`{k}` is {ours.get(k, 'unset')} on rank {first} and {theirs.get(k, 'unset')} on rank {rank}"
                for k in keys[:5]
            )
            raise kind(f"the ranks have different {what}: {'; '.join(shown)}")


def agree(
    group: dist.ProcessGroup,
    mesh: list[int],
    recipe: dict[str, Any],
    rules: dict[str, str],
    groups: Any,
    specs: list[Spec],
) -> Ranks:
    """Checks with every rank that a step together makes sense. All of them raise if it does not."""
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in rules.items()}
    own = {"recipe": {**recipe, "text of": digests}, "mesh": mesh, "groups": groups}
    views = _gather(group, own | {"specs": [{**spec, "shard": [0, 0], "copies": 1} for spec in specs]})
    for rank, view in views.items():
        if "error" in view:
            is_recipe, message = view["error"]
            raise (RecipeError if is_recipe else ParameterError)(f"on rank {rank}: {message}")
    _require_same(RecipeError, "recipes", {rank: view["recipe"] for rank, view in views.items()})
    if outside := [rank for view in views.values() for rank in view["mesh"] if rank not in views]:
        raise ParameterError(f"rank {outside[0]} holds shards of the parameters, and is not in `process_group`")

    firsts = {view["mesh"][0]: view for view in views.values()}
    for view in firsts.values():
        members = {rank: views[rank] for rank in view["mesh"]}
        kinds = {
            rank: {spec["label"]: f"{spec['dtype']} {spec['shape']} at {n}" for n, spec in enumerate(member["specs"])}
            for rank, member in members.items()
        }
        _require_same(ParameterError, "parameters", kinds)
        _require_same(RecipeError, "settings", {rank: {"param_groups": m["groups"]} for rank, m in members.items()})

    uses = Counter(spec["label"] for view in firsts.values() for spec in view["specs"])
    ranks = Ranks(group, mesh, [], [], max(len(view["mesh"]) for view in firsts.values()), [], [])
    for first, view in sorted(firsts.items()):
        first_group = len(ranks.earlier_groups) + len(ranks.later_groups)
        if first != mesh[0]:
            others = ranks.earlier_groups if first < mesh[0] else ranks.later_groups
            others += [list(values.items()) for values in view["groups"]]
        for spec in view["specs"]:
            label = spec["label"] if uses[spec["label"]] == 1 else f"{spec['label']} (rank {first})"
            if first == mesh[0]:
                ranks.labels.append(label)
            ranks.specs.append(None if first == mesh[0] else (first_group, {**spec, "label": label}))
    return ranks
