"""Finds the parts of torch that call an optimizer on terms of their own, and pass nothing that says so."""

import gc
import sys
from types import FrameType
from typing import Any, cast

from torch.optim.lr_scheduler import LRScheduler

_DISTRIBUTED_CHECKPOINT = "torch.distributed.checkpoint.state_dict"
_GRAD_SCALER = "torch.amp.grad_scaler"


def _frame(module: str, *functions: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1) if module in sys.modules else None
    while frame and not (frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module):
        frame = frame.f_back
    return frame


def calling_grad_scaler() -> Any:
    """The GradScaler that is taking this step, if any."""
    frame = _frame(_GRAD_SCALER, "step")
    return frame and frame.f_locals["self"]


def calling_zero() -> Any:
    """The ZeroRedundancyOptimizer that is making this optimizer or adding to it, if any."""
    frame = _frame("torch.distributed.optim.zero_redundancy_optimizer", "_init_local_optimizer", "add_param_group")
    return frame and frame.f_locals["self"]


def is_making_state() -> bool:
    """Whether this is the step that torch.distributed.checkpoint takes to have the state allocated."""
    return _frame(_DISTRIBUTED_CHECKPOINT, "_init_optim_state") is not None


def is_distributed_checkpoint() -> bool:
    """Whether torch.distributed.checkpoint is making this call."""
    return _frame(_DISTRIBUTED_CHECKPOINT, "_get_optim_state_dict", "_load_optim_state_dict") is not None


def find_scheduler(groups: list[dict[str, Any]]) -> LRScheduler | None:
    """A scheduler of torch that drives these `param_groups`. Nothing leads from them to it, so this is slow."""
    for scheduler in (found for found in gc.get_objects() if LRScheduler in type(found).__mro__):
        wrapper = vars(scheduler).get("optimizer")
        # ZeroRedundancyOptimizer has groups of its own.
        if getattr(getattr(wrapper, "optim", wrapper), "param_groups", None) is groups:
            return cast(LRScheduler, scheduler)
    return None


class GradScaleAttribute:
    """The attribute `grad_scale`, which a GradScaler multiplies its scale by, sets for a step, and deletes afterwards.

    An interrupt can come before it is deleted. Then `found_inf` is still there too, and the scaler must not see it.
    """

    def __get__(self, opt: Any, owner: type | None = None) -> Any:
        if opt is None:
            return self
        is_stale = "found_inf" in opt.__dict__ and sys._getframe(1).f_globals.get("__name__") == _GRAD_SCALER
        if is_stale or "grad_scale" not in opt.__dict__:
            raise AttributeError("grad_scale")
        return opt.__dict__["grad_scale"]

    def __set__(self, opt: Any, value: Any) -> None:
        opt.__dict__["grad_scale"] = value

    def __delete__(self, opt: Any) -> None:
        opt.__dict__.pop("grad_scale", None)
