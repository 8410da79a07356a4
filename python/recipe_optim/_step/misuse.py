"""Mistakes in a training loop that would otherwise go unnoticed."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._config.hypers import Group
from .._config.recipe import Recipe
from ..errors import RecipeError, _warn

#: A leftover clip shows from the first step on, so only that many are looked at.
WATCHED_STEPS = 2

UNSHARED = (
    "the gradients come from a loss that another optimizer has scaled, and this one does not know that scale. "
    "Call `opt.share_scaler(other)` once"
)


NO_GRAD_SCALER = (
    "a GradScaler reads the gradients after the backward pass, and `step.release` has freed them by then. Remove the "
    "GradScaler, give the recipe a [scaler], and write `opt.scale(loss).backward()`"
)


def refuse_two_schedules(recipe: Recipe, groups: list[Group]) -> None:
    """A scheduler of torch leaves `initial_lr` in the groups."""
    if recipe.tables["schedule"] and any("initial_lr" in group for group in groups):
        raise RecipeError(
            f"a torch LR scheduler is attached to the optimizer, and `{recipe.name}` has a [schedule] of its own. "
            "Remove the scheduler, or pass `schedule=False`"
        )


class GradientMark(NamedTuple):
    """A gradient as it was at some time."""

    grad: "weakref.ref[Tensor]"
    version: int

    @property
    def is_current(self) -> bool:
        return (grad := self.grad()) is not None and grad._version == self.version


def mark_gradients(params: list[Tensor]) -> list[GradientMark]:
    """A mark for each gradient that these have, from which a later change to it shows."""
    grads = (param.grad for param in params)
    return [
        GradientMark(weakref.ref(grad), grad._version) for grad in grads if grad is not None and not grad.is_inference()
    ]


class MisuseChecker:
    """Warns of a forgotten `scale()` or a leftover clip, and refuses two scalers or two schedules."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        #: Whether a loss has been scaled since the last step.
        self.is_scaled = False
        self._steps = 0
        #: Each gradient's version at the end of the last backward pass.
        self._versions: dict[int, int] = {}
        #: The gradients that a loss with another optimizer's scale has added to.
        self.scaled_by_another: list[GradientMark] = []
        #: The last backward pass from a loss of its own, and how many of those have also had another's loss.
        self.last_pass, self.joint_passes = -1, 0

    def __getstate__(self) -> dict[str, Any]:
        return {"_said": self._said, "_is_scaled": self.is_scaled, "_steps": self._steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        MisuseChecker.__init__(self)
        self._said, self.is_scaled, self._steps = state["_said"], state["_is_scaled"], state["_steps"]

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _warn(message)

    def has_said(self, message: str) -> bool:
        return message in self._said

    def forget_backward(self) -> None:
        """The optimizer is about to change the gradients itself."""
        self._versions = {}

    def scaled(self, recipe: Recipe, loss: Tensor, scaled: Tensor, groups: list[Group]) -> None:
        """Follows each call of `scale`."""
        if loss.dtype == torch.float16 and recipe.tables["scaler"]["cap"] > 32768:
            self.warn_once(
                "the loss is float16, so at a scale above 32768 its own gradient is infinite and the step is skipped. "
                "Compute the loss in float32, or set `scaler.cap` to 32768"
            )
        if scaled.requires_grad and self._steps < WATCHED_STEPS:
            scaled.register_hook(lambda _: after_backward(lambda: setattr(self, "_versions", _versions(groups))))

    def stepping(
        self, recipe: Recipe, groups: list[Group], has_grad_scaler: bool, had_gradients: bool
    ) -> Callable[[], object]:
        """Checks the loop before a step, and gives what must follow it. `had_gradients`: a hook has seen some."""
        is_scaled = self.is_scaled
        self._steps += 1
        refuse_two_schedules(recipe, groups)
        if is_scaled and has_grad_scaler:
            self.is_scaled = False
            raise RecipeError(
                "there are two scalers: the loss went through opt.scale(), and a GradScaler is taking the step. "
                "Remove the GradScaler, or use only its scale()"
            )
        if recipe.tables["scaler"] and not (is_scaled or has_grad_scaler) and (had_gradients or _any_gradient(groups)):
            self.warn_once(
                "opt.scale() was not called before this step, which divides the gradients by the loss scale all the "
                "same. Write `opt.scale(loss).backward()`, or pass `scaler=False`. If another optimizer scales the "
                "loss, call `opt.share_scaler(other)` once"
            )
        elif not has_grad_scaler and any(mark.is_current for mark in self.scaled_by_another):
            self.warn_once(UNSHARED)
        self.scaled_by_another = []
        if self._versions:
            before, self._versions, now = self._versions, {}, _versions(groups)
            if all(now.get(key, version) > version for key, version in before.items()):
                self.warn_once(
                    "every gradient was changed between backward and step, and p.grad is still scaled there. If that "
                    "is clip_grad_norm_, remove it: it clips the scaled gradients, and the recipe's [clip] does the job"
                )
        return partial(setattr, self, "is_scaled", False)


def after_backward(action: Callable[[], None]) -> None:
    """From a hook in a backward pass: calls `action` once that pass has finished all gradients."""
    queue: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
    # Queued by a callback, it runs after those with which DDP and FSDP finish the gradients.
    queue(lambda: queue(action))


def _any_gradient(groups: list[Group]) -> bool:
    return any(param.grad is not None for group in groups for param in group["params"])


def _versions(groups: list[Group]) -> dict[int, int]:
    return {id(p.grad): p.grad._version for group in groups for p in group["params"] if p.grad is not None}
