"""The ranks that step together, and their check that they have the same recipe and parameters."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from .._config.values import Settings
from .._torch.distributed import all_reduce
from ..errors import ParameterError, RecipeError

#: A parameter as the native module reads it.
Spec: TypeAlias = dict[str, Any]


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
    largest_mesh: int
    #: The groups of the ranks that hold other tensors, as they were when the ranks agreed.
    earlier_groups: list[Settings]
    later_groups: list[Settings]
    #: For each of `specs`: how many ranks hold each shard, and each rank's shard, if the mesh of that rank has it.
    shards: list[tuple[int, dict[int, list[int]]]] = field(default_factory=list)

    @property
    def mesh_rank(self) -> int:
        return self.mesh.index(dist.get_rank())

    def placement(self, n: int) -> Spec:
        """What a step with matrix products has to know of the n-th of `specs`."""
        copies, shards = self.shards[n]
        return {
            "copies": copies,
            "shards": [shards.get(rank, [0, 0]) for rank in dist.get_process_group_ranks(self.group)],
        }

    def add(self, values: Tensor) -> None:
        all_reduce(values, self.group)


def own_shard(spec: Spec) -> list[int]:
    """Where this rank's part of the first axis starts and ends."""
    return spec["shard"] or [0, (spec["shape"] or [1])[0]]


def _gather(group: dist.ProcessGroup, own: Any) -> dict[int, Any]:
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group=group)
    return dict(zip(dist.get_process_group_ranks(group), gathered, strict=True))


def share_failure(group: dist.ProcessGroup, error: Exception) -> None:
    """Joins the others' `agree_with_ranks` with an error, so that they fail too instead of waiting."""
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


def agree_with_ranks(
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
    own["shards"] = [(spec["copies"], own_shard(spec)) for spec in specs]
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
        for n, spec in enumerate(view["specs"]):
            ranks.shards.append((view["shards"][n][0], {rank: views[rank]["shards"][n][1] for rank in view["mesh"]}))
            label = spec["label"] if uses[spec["label"]] == 1 else f"{spec['label']} (rank {first})"
            if first == mesh[0]:
                ranks.labels.append(label)
            ranks.specs.append(None if first == mesh[0] else (first_group, {**spec, "label": label}))
    return ranks
