"""DDP with uneven inputs: ranks that ran out early catch up with one that took every step."""

import gc
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from . import _ranks
from .errors import ParameterError

if TYPE_CHECKING:
    from ._core import Core


def ddp_of(core: "Core") -> Any:
    """The DDP wrapper that has the optimizer's parameters, if any. Nothing leads from those to it, so this is slow."""
    model = core.roster.model
    if isinstance(model, DistributedDataParallel):
        return model
    ours = {id(entry.param) for entry in core.roster.entries}
    wrappers = (found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel))
    wrappers = (found for found in wrappers if "_join_config" in vars(found) and "_modules" in vars(found))
    return next((found for found in wrappers if any(id(param) in ours for param in found.parameters())), None)


class JoinGuard:
    """Notices a step inside a `Join` that the optimizer is not part of."""

    def __init__(self) -> None:
        self._has_looked = False
        self._ddp: weakref.ref[Any] | None = None

    def check(self, core: "Core") -> None:
        if not self._has_looked:
            ddp = ddp_of(core) if _ranks.several() and not core.is_sharded else None
            self._ddp, self._has_looked = None if ddp is None else weakref.ref(ddp), True
        if self._ddp is not None and (ddp := self._ddp()) is not None and ddp._join_config.enable:
            core.guard.warn_once(
                "the model is in a join() without the optimizer, so ranks with fewer inputs will be left with another "
                "state, scale and clock. Write `with Join([model, opt]):`"
            )


class CatchUp(JoinHook):
    def __init__(self, opt: Optimizer, core: "Core", group: dist.ProcessGroup) -> None:
        if core.is_sharded:
            raise ParameterError("only replicas can be in a Join: ranks that hold shards must all take every step")
        self._opt, self._core, self._group = opt, core, group

    def post_hook(self, is_last_joiner: bool) -> None:
        opt, core = self._opt, self._core
        with core.lock:
            # DDP takes the weights from the highest of the last ranks too.
            votes = torch.tensor([dist.get_rank() if is_last_joiner else -1, not is_last_joiner])
            dist.all_reduce(votes := votes.to(core.run.block.device), dist.ReduceOp.MAX, self._group)
            source, is_uneven = votes.tolist()
            if not is_uneven:
                return
            found = core.with_state(opt)
            numbers = found.numbers
            state = [opt.state[s.param][name] for s in found.own for name in numbers + [p.name for p in s.parts or ()]]
            core.invalidate()
            for tensor in [*state, core.run.block]:
                # As bytes, since collectives cannot move every type. State is dense, in whatever order.
                moved = (own := tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)).to(found.device)
                dist.broadcast(moved, source, self._group)
                own.copy_(moved)
            core.publish_scaler()
