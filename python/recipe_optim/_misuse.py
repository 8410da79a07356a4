"""Mistakes in a training loop that would otherwise go unnoticed."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ._recipe import Recipe
from ._roster import Group
from .errors import RecipeError, _warn

if TYPE_CHECKING:
    from ._core import Core

#: A leftover clip shows from the first step on, so only that many are looked at.
_WATCHED_STEPS = 2

#: Every optimizer there is, by its id. Unlike a weak set, it can be listed while another thread adds to it.
CORES: "weakref.WeakValueDictionary[int, Core]" = weakref.WeakValueDictionary()


class _Mark(NamedTuple):
    """A gradient as it was at some time."""

    grad: "weakref.ref[Tensor]"
    version: int

    @property
    def is_current(self) -> bool:
        return (grad := self.grad()) is not None and grad._version == self.version


def _marks(params: list[Tensor]) -> list[_Mark]:
    grads = (param.grad for param in params)
    return [_Mark(weakref.ref(grad), grad._version) for grad in grads if grad is not None and not grad.is_inference()]


class Guard:
    def __init__(self) -> None:
        self._said: set[str] = set()
        #: Whether a loss has been scaled since the last step.
        self.is_scaled = False
        self._steps = 0
        #: Each gradient's version at the end of the last backward pass.
        self._versions: dict[int, int] = {}
        #: The gradients that the last backward pass from another optimizer's scaled loss wrote to.
        self._scaled_by_another: list[_Mark] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_said": self._said, "_is_scaled": self.is_scaled, "_steps": self._steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Guard.__init__(self)
        self._said, self.is_scaled, self._steps = state["_said"], state["_is_scaled"], state["_steps"]

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _warn(message)

    def scaled(self, recipe: Recipe, loss: Tensor, scaled: Tensor, groups: list[Group]) -> None:
        self.is_scaled = True
        if loss.dtype == torch.float16 and recipe.tables["scaler"]["cap"] > 32768:
            self.warn_once(
                "the loss is float16, so at a scale above 32768 its own gradient is infinite and the step is skipped. "
                "Compute the loss in float32, or set `scaler.cap` to 32768"
            )
        if self._steps < _WATCHED_STEPS and scaled.requires_grad:
            scaled.register_hook(lambda _: self._watch_backward(groups))

    def _watch_backward(self, groups: list[Group]) -> None:
        # Nothing leads from a gradient to its optimizer, so all that have no scaler are looked at.
        cores = [core for reference in CORES.valuerefs() if (core := reference()) and not core.has_scaler]
        others = [(core.guard, [entry.param for entry in core.roster.entries]) for core in cores]
        before = [_marks(params) for _, params in others]

        def note() -> None:
            self._versions = _versions(groups)
            for (guard, params), old in zip(others, before, strict=True):
                untouched = {id(mark.grad()) for mark in old if mark.is_current}
                guard._scaled_by_another = [mark for mark in _marks(params) if id(mark.grad()) not in untouched]

        queue: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
        # Queued by a callback, it runs after those with which DDP and FSDP finish the gradients.
        queue(lambda: queue(note))

    def stepping(self, recipe: Recipe, groups: list[Group], has_grad_scaler: bool) -> Callable[[], object]:
        """Gives what must follow the step."""
        is_scaled = self.is_scaled
        self._steps += 1
        if recipe.tables["schedule"] and any("initial_lr" in group for group in groups):
            raise RecipeError(
                f"a torch LR scheduler is attached to the optimizer, and `{recipe.name}` has a [schedule] of its own. "
                "Remove the scheduler, or pass `schedule=False`"
            )
        if is_scaled and has_grad_scaler:
            self.is_scaled = False
            raise RecipeError(
                "there are two scalers: the loss went through opt.scale(), and a GradScaler is taking the step. "
                "Remove the GradScaler, or use only its scale()"
            )
        if recipe.tables["scaler"] and not (is_scaled or has_grad_scaler) and _any_gradient(groups):
            self.warn_once(
                "opt.scale() was not called before this step, which divides the gradients by the loss scale all the "
                "same. Write `opt.scale(loss).backward()`, or pass `scaler=False`. If another optimizer scales the "
                "loss, call `opt.share_scaler(other)` once"
            )
        if self._scaled_by_another:
            marks, self._scaled_by_another = self._scaled_by_another, []
            if not (recipe.tables["scaler"] or has_grad_scaler) and any(mark.is_current for mark in marks):
                self.warn_once(
                    "the gradients come from a loss that another optimizer has scaled, and this one has no scaler to "
                    "unscale them. Call `opt.share_scaler(other)` once"
                )
        if self._versions:
            before, self._versions, now = self._versions, {}, _versions(groups)
            if all(now.get(key, version) > version for key, version in before.items()):
                self.warn_once(
                    "every gradient was changed between backward and step, and p.grad is still scaled there. If that "
                    "is clip_grad_norm_, remove it: it clips the scaled gradients, and the recipe's [clip] does the job"
                )
        return partial(setattr, self, "is_scaled", False)


def _any_gradient(groups: list[Group]) -> bool:
    return any(param.grad is not None for group in groups for param in group["params"])


def _versions(groups: list[Group]) -> dict[int, int]:
    return {id(p.grad): p.grad._version for group in groups for p in group["params"] if p.grad is not None}
