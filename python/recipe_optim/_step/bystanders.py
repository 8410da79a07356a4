"""Code outside an optimizer that takes `p.grad` for the gradient, although `step.release` has taken that away."""

from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .controller import StepController, live_controllers


def _releasing() -> list[StepController]:
    """The optimizers that have taken a gradient since their last step."""
    return [other for other in live_controllers() if other.hooks.has_fired and other.recipe.mode.release]


@cache
def watch_bystanders() -> None:
    """Runs once, for the first optimizer with `step.release`."""
    register_optimizer_step_pre_hook(_before_any_step)
    own = nn.Module.zero_grad

    # torch has no hook for this call, and without one the host's sums would silently go into the next step.
    @wraps(own)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        own(self, set_to_none)
        _after_zero_grad(self, set_to_none)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_zero_grad(module: nn.Module, set_to_none: bool) -> None:
    for controller in _releasing():
        controller.zero_released(list(module.parameters()), set_to_none)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_any_step(opt: Optimizer, *_: Any) -> None:
    for controller in _releasing():
        # A wrapper has the lists of the optimizer inside it.
        own = {id(group["params"]) for group in controller.hooks.groups()}
        others = (param for group in opt.param_groups if id(group["params"]) not in own for param in group["params"])
        if any(map(controller.hooks.is_on, others)):
            controller.misuse.warn_once(
                f"{type(opt).__name__}.step() has been called for parameters whose gradients another optimizer has taken with "
                "`step.release`, so it finds none. Delete that optimizer, or make it without `release`"
            )
