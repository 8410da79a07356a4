"""Mistakes in a training loop that would otherwise go unnoticed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._recipe import Recipe
from ._roster import Group
from .errors import RecipeError, _warn

#: A leftover clip shows from the first step on, so only that many are looked at.
_WATCHED_STEPS = 2


class Guard:
    def __init__(self) -> None:
        self._said: set[str] = set()
        self._is_scaled = False
        self._steps = 0
        #: Each gradient's version at the end of the last backward pass.
        self._versions: dict[int, int] = {}

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _warn(message)

    def scaled(self, recipe: Recipe, loss: Tensor, scaled: Tensor, groups: list[Group]) -> None:
        self._is_scaled = True
        if loss.dtype == torch.float16 and recipe.tables["scaler"]["cap"] > 32768:
            self.warn_once(
                "the loss is float16, so at a scale above 32768 its own gradient is infinite and the step is skipped. "
                "Compute the loss in float32, or set `scaler.cap` to 32768"
            )
        if self._steps < _WATCHED_STEPS and scaled.requires_grad:
            queue: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
            # Queued by a callback, it runs after those with which DDP and FSDP finish the gradients.
            scaled.register_hook(lambda _: queue(lambda: queue(lambda: setattr(self, "_versions", _versions(groups)))))

    def stepping(self, recipe: Recipe, groups: list[Group], has_grad_scaler: bool) -> None:
        is_scaled, self._is_scaled = self._is_scaled, False
        self._steps += 1
        if recipe.tables["schedule"] and any("initial_lr" in group for group in groups):
            raise RecipeError(
                f"a torch LR scheduler is attached to the optimizer, and `{recipe.name}` has a [schedule] of its own. "
                "Remove the scheduler, or pass `schedule=False`"
            )
        if is_scaled and has_grad_scaler:
            raise RecipeError(
                "there are two scalers: the loss went through opt.scale(), and a GradScaler is taking the step. "
                "Remove the GradScaler, or use only its scale()"
            )
        if recipe.tables["scaler"] and not (is_scaled or has_grad_scaler) and _any_gradient(groups):
            self.warn_once(
                "opt.scale() was not called before this step, which divides the gradients by the loss scale all the "
                "same. Write `opt.scale(loss).backward()`, or pass `scaler=False`"
            )
        if self._versions:
            before, self._versions, now = self._versions, {}, _versions(groups)
            if all(now.get(key, version) > version for key, version in before.items()):
                self.warn_once(
                    "every gradient was changed between backward and step, and p.grad is still scaled there. If that "
                    "is clip_grad_norm_, remove it: it clips the scaled gradients, and the recipe's [clip] does the job"
                )


def _any_gradient(groups: list[Group]) -> bool:
    return any(param.grad is not None for group in groups for param in group["params"])


def _versions(groups: list[Group]) -> dict[int, int]:
    return {id(p.grad): p.grad._version for group in groups for p in group["params"] if p.grad is not None}
