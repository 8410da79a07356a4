"""Accelerate: `use_recipe(accelerator, optimizer)`, before `accelerator.prepare`."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

from accelerate import Accelerator, DistributedType  # type: ignore[import-untyped]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import Tensor
from torch.optim import Optimizer

from .._step.backward import NO_ACCUMULATION
from ..errors import RecipeError
from ..optimizer import RecipeOptimizer

__all__ = ["use_recipe"]

#: These take the step themselves, on tensors that the optimizer never sees.
_OWN_STEP = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}
_ONE_OPTIMIZER = (
    "use_recipe() serves one optimizer, and this Accelerator has another. "
    "Remove the other optimizer, or remove use_recipe() and leave the scaling to Accelerate"
)


def use_recipe(accelerator: Accelerator, optimizer: RecipeOptimizer) -> None:
    """Makes `accelerator.backward` use the recipe's loss scale, and leaves unscaling and clipping to the step.

    Call it before the optimizer goes through `accelerator.prepare`. It takes the place of one that was prepared
    earlier, as in a retry with a smaller batch.
    """
    if not isinstance(accelerator, Accelerator):
        raise RecipeError(f"use_recipe() takes an Accelerator first, not {type(accelerator).__name__}")
    earlier: _Claim | None = getattr(accelerator, "_recipe_claim", None)
    if earlier is not None and earlier.is_for(getattr(optimizer, "optimizer", optimizer)):
        return
    if isinstance(optimizer, AcceleratedOptimizer) or any(
        own.optimizer is optimizer for own in accelerator._optimizers
    ):
        raise RecipeError("the optimizer has been prepared already. Call use_recipe() before accelerator.prepare()")
    if not isinstance(optimizer, RecipeOptimizer):
        raise RecipeError(f"use_recipe() takes a RecipeOptimizer second, not {type(optimizer).__name__}")
    is_expected = earlier is not None and earlier.expected_in is accelerator._optimizers
    if is_expected or not all(isinstance(own, _Prepared) for own in accelerator._optimizers):
        raise RecipeError(_ONE_OPTIMIZER)
    _take_over(accelerator, optimizer, 'mixed_precision="fp16"', tells_skips=True)


def _refuse_own_step(accelerator: Accelerator) -> None:
    if name := _OWN_STEP.get(accelerator.distributed_type):
        raise RecipeError(f"{name} takes the optimizer's step itself. Remove the {name} settings")


def _take_over(accelerator: Accelerator, optimizer: RecipeOptimizer, fp16_setting: str, tells_skips: bool) -> None:
    """Accelerate has no official hook for any of this. `fp16_setting` is how the user asks for fp16."""
    _refuse_own_step(accelerator)
    if accelerator.scaler_handler is not None:
        raise RecipeError("the recipe owns the loss scale. Remove `GradScalerKwargs`, and set the recipe's [scaler]")
    has_scaler = bool(optimizer.recipe["scaler"])
    if accelerator.mixed_precision == "fp16" and not has_scaler:
        raise RecipeError(
            f"fp16 needs a loss scale, and the recipe has no [scaler]. Remove `{fp16_setting}`, or pass `scaler={{}}`"
        )
    if optimizer._controller.recipe.mode.is_per_tensor and accelerator.gradient_accumulation_steps > 1:
        raise RecipeError(NO_ACCUMULATION)
    if earlier := getattr(accelerator, "_recipe_claim", None):
        earlier.withdraw()
    claim = accelerator._recipe_claim = _Claim(optimizer, tells_skips, accelerator._optimizers)
    accelerator.prepare_optimizer = partial(_prepare_optimizer, accelerator)
    accelerator.backward = partial(_backward, accelerator)
    accelerator.scaler = _Scaler(claim) if has_scaler else None
    accelerator.clip_grad_norm_ = _Refusal("accelerator.clip_grad_norm_()")
    accelerator.clip_grad_value_ = _Refusal("accelerator.clip_grad_value_()")
    accelerator.unscale_gradients = _Refusal("accelerator.unscale_gradients()")


class _Claim:
    """Which optimizer an Accelerator serves. It does not keep that alive, so `free_memory` frees it and its model."""

    def __init__(self, optimizer: RecipeOptimizer | None, tells_skips: bool, expected_in: list[Any] | None) -> None:
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        #: Whether Accelerate may wait for the device to learn of a skip.
        self.tells_skips = tells_skips
        #: Until it is prepared, the Accelerator's list of optimizers. `free_memory` starts a new one.
        self.expected_in = expected_in

    def __reduce__(self) -> tuple[Any, ...]:
        return _Claim, (self._optimizer and self._optimizer(), self.tells_skips, self.expected_in)

    def withdraw(self) -> None:
        self._optimizer = None

    def is_for(self, optimizer: object) -> bool:
        return self._optimizer is not None and optimizer is not None and self._optimizer() is optimizer

    @property
    def optimizer(self) -> RecipeOptimizer:
        if self._optimizer is None or (optimizer := self._optimizer()) is None:
            raise RecipeError("the optimizer that use_recipe() was given is gone. Call use_recipe() with the new one")
        return optimizer


def _backward(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    with nullcontext() if accelerator.sync_gradients else accelerator._recipe_claim.optimizer.accumulating():
        return type(accelerator).backward(accelerator, *args, **kwargs)


def _prepare_optimizer(accelerator: Accelerator, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
    claim = accelerator._recipe_claim
    if claim.is_for(optimizer) and claim.optimizer._controller.recipe.mode.offload:
        # Accelerate would take the state through the device.
        device_placement = False
    prepared = type(accelerator).prepare_optimizer(accelerator, optimizer, device_placement)
    if claim.is_for(prepared.optimizer):
        prepared.__class__, prepared.claim, claim.expected_in = _Prepared, claim, None
    return prepared


class _Prepared(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate infers a skip from `step` not being called, and here the step itself decides."""

    claim: _Claim

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.claim.is_for(self.optimizer):
            raise RecipeError(_ONE_OPTIMIZER)
        super().step(closure)

    @property
    def step_was_skipped(self) -> bool:
        """It waits for the device. Only a scheduler asks, to stand still on a skip."""
        return self.claim.tells_skips and self.claim.is_for(self.optimizer) and bool(self.optimizer.live.skipped)


class _Refusal:
    """In place of a call that would make a pass over the gradients."""

    def __init__(self, call: str) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RecipeError(
            f"the recipe's step unscales and clips the gradients. Remove `{self._call}`, and set the recipe's [clip]. "
            "After the step, the norm is the RecipeOptimizer's `live.grad_norm`"
        )


class _Scaler:
    """What Accelerate and Trainer need of a GradScaler, answered by the optimizer."""

    def __init__(self, claim: _Claim) -> None:
        self._claim = claim
        self.unscale_ = _Refusal("accelerator.scaler.unscale_()")

    def scale(self, loss: Tensor) -> Tensor:
        return self._claim.optimizer.scale(loss)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if not self._claim.is_for(optimizer):
            raise RecipeError(_ONE_OPTIMIZER)
        return optimizer.step(closure)

    def update(self) -> None:
        """The step has moved the scale already."""

    def get_scale(self) -> float:
        return self._claim.optimizer.stats().scale

    def state_dict(self) -> dict[str, Any]:
        return self._claim.optimizer.scaler_state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's own checkpoint holds the same, but one from a run with a GradScaler has it only here."""
        if state_dict:
            self._claim.optimizer.load_state_dict(state_dict)
