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

_UNSHARED = (
    "the gradients come from a loss that another optimizer has scaled, and this one does not know that scale. "
    "Call `opt.share_scaler(other)` once"
)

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
        #: The gradients that a loss with another optimizer's scale has added to.
        self._scaled_by_another: list[_Mark] = []
        #: The last backward pass from a loss of its own, and how many of those have also had another's loss.
        self._last_pass, self._joint_passes = -1, 0

    def __getstate__(self) -> dict[str, Any]:
        return {"_said": self._said, "_is_scaled": self.is_scaled, "_steps": self._steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Guard.__init__(self)
        self._said, self.is_scaled, self._steps = state["_said"], state["_is_scaled"], state["_steps"]

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _warn(message)

    def forget_backward(self) -> None:
        """The optimizer is about to change the gradients itself."""
        self._versions = {}

    def scaled(self, core: "Core", loss: Tensor, scaled: Tensor, groups: list[Group]) -> None:
        """Follows each call of `scale`."""
        if loss.dtype == torch.float16 and core.recipe.tables["scaler"]["cap"] > 32768:
            self.warn_once(
                "the loss is float16, so at a scale above 32768 its own gradient is infinite and the step is skipped. "
                "Compute the loss in float32, or set `scaler.cap` to 32768"
            )
        if scaled.requires_grad and self._steps < _WATCHED_STEPS:
            scaled.register_hook(lambda _: _after_backward(lambda: setattr(self, "_versions", _versions(groups))))
        if scaled.requires_grad and len(CORES) > 1:
            scaled.register_hook(partial(_watch_other_optimizers, weakref.ref(core), loss))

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
        elif not has_grad_scaler and any(mark.is_current for mark in self._scaled_by_another):
            self.warn_once(_UNSHARED)
        self._scaled_by_another = []
        if self._versions:
            before, self._versions, now = self._versions, {}, _versions(groups)
            if all(now.get(key, version) > version for key, version in before.items()):
                self.warn_once(
                    "every gradient was changed between backward and step, and p.grad is still scaled there. If that "
                    "is clip_grad_norm_, remove it: it clips the scaled gradients, and the recipe's [clip] does the job"
                )
        return partial(setattr, self, "is_scaled", False)


def _after_backward(action: Callable[[], None]) -> None:
    queue: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
    # Queued by a callback, it runs after those with which DDP and FSDP finish the gradients.
    queue(lambda: queue(action))


def _watch_other_optimizers(scaling: "weakref.ref[Core]", loss: Tensor, _: Tensor) -> None:
    """At the start of a scaled loss's backward pass: notes which gradients it gives a scale that is not theirs."""
    if (core := scaling()) is None:
        return
    this_pass = core.guard._last_pass = torch._C._current_graph_task_id()
    # Nothing leads from a gradient to its optimizer, so all are looked at.
    for other in [other for reference in CORES.valuerefs() if (other := reference())]:
        is_ours = other is core or (core.scaler is not None and other.scaler is core.scaler)
        if _UNSHARED in (guard := other.guard)._said or (is_ours and not guard._scaled_by_another):
            continue
        params = [entry.param for group in other.roster.groups for entry in group]
        spoilt = {id(mark.grad()) for mark in guard._scaled_by_another if mark.is_current}
        before = None if is_ours else _marks(params)
        _after_backward(partial(_note_foreign_scale, guard, params, spoilt, before, loss, this_pass))


def _note_foreign_scale(
    guard: Guard, params: list[Tensor], spoilt: set[int], before: list[_Mark] | None, loss: Tensor, this_pass: int
) -> None:
    """A gradient that was `spoilt` stays so when more is added. `before` is None if the scale is its own."""
    spoilt = spoilt | {id(mark.grad()) for mark in guard._scaled_by_another if mark.is_current}
    if before is not None and guard._last_pass != this_pass:
        untouched = {id(mark.grad()) for mark in before if mark.is_current}
        spoilt |= {id(param.grad) for param in params} - untouched
    elif before is not None and guard._joint_passes < _WATCHED_STEPS:
        # Its own loss is in the same pass, so only the graph tells which of them reaches what. That is slow.
        guard._joint_passes += 1
        spoilt |= {id(leaf.grad) for leaf in _leaves(loss)}
    guard._scaled_by_another = _marks([param for param in params if id(param.grad) in spoilt])


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        nodes += (new := {parent for parent, _ in node.next_functions if parent is not None} - seen)
        seen |= new
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _any_gradient(groups: list[Group]) -> bool:
    return any(param.grad is not None for group in groups for param in group["params"])


def _versions(groups: list[Group]) -> dict[int, int]:
    return {id(p.grad): p.grad._version for group in groups for p in group["params"] if p.grad is not None}
