"""Finds the parts of torch that call an optimizer on terms of their own, and pass nothing that says so."""

import gc
import sys
import traceback
from types import FrameType
from typing import Any, cast

import torch
from torch.optim.lr_scheduler import LRScheduler

_DISTRIBUTED_CHECKPOINT = "torch.distributed.checkpoint.state_dict"
_GRAD_SCALER = "torch.amp.grad_scaler"
_AFTER_SCALING = ("AddBackward0", "DivBackward0")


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


def has_grad_scalers_loss() -> bool:
    """Whether the running backward pass seems to be that of `scaler.scale(loss)`. This is slow.

    That call leaves only a product, so it is that of a product while an enabled GradScaler is in use.
    """
    # On a GPU, hooks run on another thread than the call. A variable that held this frame would be a cycle.
    roots: list[Any] = [
        getattr(root, "grad_fn", None)
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code is torch.autograd.backward.__code__
        for root in frame.f_locals["tensors"]
    ]
    # Scaled losses may have been added up or divided.
    for _ in range(4):
        roots += [parent for root in roots if _name(root) in _AFTER_SCALING for parent, _ in root.next_functions]
        roots = list(set(roots))
    if not ("MulBackward0" in map(_name, roots) and _has_grad_scaler()):
        return False
    gc.collect()
    return _has_grad_scaler()


def _name(node: Any) -> str:
    return "" if node is None else str(node.name())


def _has_grad_scaler() -> bool:
    scalers = (found for found in gc.get_objects() if issubclass(type(found), torch.amp.GradScaler))
    return any(vars(scaler).get("_scale") is not None for scaler in scalers)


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
