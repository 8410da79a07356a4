"""A model over several ranks, and its tensors as wholes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._torch.distributed import cut, is_dtensor, local, placements_of, sharded_like
from ..optimizer import RecipeOptimizer
from .launch import Team


class _WithSpare(nn.Module):
    """A model and a parameter that is never used. DDP warns if it looks for unused ones and finds none."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.spare = model, nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)


def distribute(model: nn.Module, team: Team, shard: bool) -> nn.Module:
    """Moves the model to the device, and gives the module to call in training."""
    if not shard:
        if not getattr(model, "is_quantized", False):
            model.to(team.device)
        # An expert that no token chose has no gradient. Looking for such also keeps DDP from rearranging its
        # buckets after the first step, which would make a resumed run add gradients up in another order.
        return DistributedDataParallel(_WithSpare(model), find_unused_parameters=True) if team.is_joined else model

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(team.device.type, (team.size,))
    kinds = getattr(model, "_no_split_modules", None) or ()
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    # Inner blocks first. Each moves to the device as it is cut, so the whole model never has to fit there.
    for block in [block for stack in reversed(stacks) for block in stack if type(block).__name__ in kinds]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


@contextmanager
def accumulating(module: nn.Module, opt: RecipeOptimizer, is_last: bool) -> Iterator[None]:
    """DDP averages gradients after a step's last batch only. FSDP2 does so after each, to keep them sharded."""
    with (
        module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext(),
        nullcontext() if is_last else opt.accumulating(),
    ):
        yield


def whole(tensor: Any) -> Tensor:
    """All of a tensor. Every rank must ask."""
    found: Tensor = tensor.detach()
    if is_dtensor(tensor):
        # Offloaded state lies on the host, which NCCL cannot gather from.
        found = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return found


def cut_like(param: Tensor, value: Tensor) -> Tensor:
    """A whole value, of which only this rank's part is kept if the parameter is sharded and has its shape."""
    if (placements := placements_of(param)) is None or value.shape != param.shape:
        return value
    return sharded_like(param, cut(value, param, placements), param.shape)


@torch.no_grad()
def assign(param: Tensor, value: Tensor) -> None:
    local(param).copy_(local(cut_like(param, value)))
