"""The processes that train together, and how rank 0 leads them."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .failures import RunError

#: How long a rank waits for rank 0's next call, which may be busy with a large text or checkpoint.
_PATIENCE = timedelta(hours=2)
#: How long a rank that has failed waits for the others to fail as well.
_GRACE = timedelta(seconds=10)


class Team:
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, 0, 1
        #: Whether torch.distributed is in use, which under torchrun it is even for one rank.
        self.is_joined = False
        #: Whether the ranks may be at different calls, so that no more can be made.
        self.is_broken = False
        self._orders: Any = None
        self._failures: Any = None

    @classmethod
    def alone(cls, device: str) -> "Team":
        return cls(_choose(device, 0))

    @classmethod
    def joined(cls, device: str) -> "Team":
        team = cls(_choose(device, int(os.environ["LOCAL_RANK"])))
        if team.device.type == "cuda":
            dist.init_process_group("nccl", device_id=team.device)
        else:
            dist.init_process_group("gloo")
        team.rank, team.size, team.is_joined = dist.get_rank(), dist.get_world_size(), True
        team._orders = dist.new_group(backend="gloo", timeout=_PATIENCE)
        team._failures = dist.new_group(backend="gloo")
        return team

    def tell(self, order: object) -> None:
        if self.is_broken:
            raise RunError("the other ranks have been lost")
        dist.broadcast_object_list([order], src=0, group=self._orders, device=torch.device("cpu"))

    def listen(self) -> Any:
        order = [None]
        dist.broadcast_object_list(order, src=0, group=self._orders, device=torch.device("cpu"))
        return order[0]

    def all_failed(self) -> bool:
        """For a rank whose call has failed: whether everyone's has, so that all are still at the same call."""
        if not self.is_broken:
            try:
                work: Any = dist.all_reduce(torch.zeros(1), group=self._failures, async_op=True)
                work.wait(_GRACE)
            except RuntimeError:
                self.is_broken = True
        return not self.is_broken

    def mean(self, value: torch.Tensor) -> float:
        if self.is_joined:
            dist.all_reduce(value)
        return value.item() / self.size

    def largest(self, values: torch.Tensor) -> torch.Tensor:
        if self.is_joined:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def disband(self) -> None:
        dist.destroy_process_group()


def _choose(device: str, index: int) -> torch.device:
    """This rank's device, which becomes the current one."""
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RunError(f"--device is cuda, and torch {torch.__version__} finds no GPU")
    if index >= (count := torch.cuda.device_count()):
        raise RunError(f"local rank {index} needs a GPU of its own, and there are {count}; lower --nproc-per-node")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
