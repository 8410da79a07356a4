"""DDP with uneven inputs: ranks that ran out early catch up with one that took every step."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.optim import Optimizer

from .._step.controller import StepController
from .._torch.distributed import all_reduce
from ..errors import ParameterError


class CatchUpHook(JoinHook):
    """Does nothing while ranks are still training, and broadcasts the state when all have finished."""

    def __init__(self, opt: Optimizer, controller: StepController, group: dist.ProcessGroup) -> None:
        if controller.is_sharded:
            raise ParameterError("only replicas can be in a Join: ranks that hold shards must all take every step")
        self._opt, self._controller, self._group = opt, controller, group

    def post_hook(self, is_last_joiner: bool) -> None:
        opt, controller = self._opt, self._controller
        with controller.lock:
            # DDP takes the weights from the highest of the last ranks too.
            votes = torch.tensor([dist.get_rank() if is_last_joiner else -1, not is_last_joiner])
            all_reduce(votes, self._group, dist.ReduceOp.MAX)
            source, is_uneven = votes.tolist()
            if not is_uneven:
                return
            model_layout = controller.with_state(opt)
            numbers = model_layout.numbers
            state = [
                opt.state[s.param][name] for s in model_layout.own for name in numbers + [p.name for p in s.parts or ()]
            ]
            controller.invalidate()
            for tensor in [*state, controller.variables.block]:
                # As bytes, since collectives cannot move every type. State is dense, in whatever order.
                moved = (own := tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)).to(
                    model_layout.param_device
                )
                dist.broadcast(moved, source, self._group)
                own.copy_(moved)
            controller.publish_scaler()
