"""Accelerate: `use_recipe(accelerator, optimizer)`, before `accelerator.prepare`."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from accelerate import Accelerator, DistributedType  # type: ignore[import-untyped]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import Tensor
from torch.optim import Optimizer

from .._step.backward import NO_ACCUMULATION
from ..errors import RecipeError
from ..optimizer import RecipeOptimizer
from ._scalers import share_one_scaler

__all__ = ["use_recipe"]

#: These take the step themselves, on tensors that the optimizer never sees.
_OWN_STEP = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}
_OTHER_OPTIMIZER = (
    "this Accelerator has an optimizer that use_recipe() was not given. Remove the other optimizer, or give all to one "
    "call, as in use_recipe(accelerator, first, second)"
)


def use_recipe(accelerator: Accelerator, optimizer: RecipeOptimizer, *others: RecipeOptimizer) -> None:
    """Makes `accelerator.backward` use the recipe's loss scale, and leaves unscaling and clipping to the step.

    Call it before the optimizer goes through `accelerator.prepare`. It takes the place of one that was prepared
    earlier, as in a retry with a smaller batch. Several optimizers, as a GAN has, share one loss scale.
    """
    if not isinstance(accelerator, Accelerator):
        raise RecipeError(f"use_recipe() takes an Accelerator first, not {type(accelerator).__name__}")
    earlier: _Claim | None = getattr(accelerator, "_recipe_claim", None)
    optimizers = [optimizer, *others]
    if earlier is not None and all(earlier.is_for(getattr(each, "optimizer", each)) for each in optimizers):
        return
    for each in optimizers:
        if isinstance(each, AcceleratedOptimizer) or any(own.optimizer is each for own in accelerator._optimizers):
            raise RecipeError("the optimizer has been prepared already. Call use_recipe() before accelerator.prepare()")
        if not isinstance(each, RecipeOptimizer):
            raise RecipeError(f"use_recipe() takes a RecipeOptimizer second, not {type(each).__name__}")
    is_expected = earlier is not None and earlier.expected_in is accelerator._optimizers
    if is_expected or not all(isinstance(own, _Prepared) for own in accelerator._optimizers):
        raise RecipeError(_OTHER_OPTIMIZER)
    _take_over(accelerator, optimizers, 'mixed_precision="fp16"', tells_skips=True)


def _refuse_own_step(accelerator: Accelerator) -> None:
    if name := _OWN_STEP.get(accelerator.distributed_type):
        raise RecipeError(f"{name} takes the optimizer's step itself. Remove the {name} settings")


def _take_over(
    accelerator: Accelerator, optimizers: list[RecipeOptimizer], fp16_setting: str, tells_skips: bool
) -> None:
    """Accelerate has no official hook for any of this. `fp16_setting` is how the user asks for fp16."""
    _refuse_own_step(accelerator)
    if accelerator.scaler_handler is not None:
        raise RecipeError("the recipe owns the loss scale. Remove `GradScalerKwargs`, and set the recipe's [scaler]")
    has_scaler = any(optimizer.recipe["scaler"] for optimizer in optimizers)
    if accelerator.mixed_precision == "fp16" and not has_scaler:
        raise RecipeError(
            f"fp16 needs a loss scale, and the recipe has no [scaler]. Remove `{fp16_setting}`, or pass `scaler={{}}`"
        )
    is_per_tensor = any(optimizer._controller.recipe.mode.is_per_tensor for optimizer in optimizers)
    if is_per_tensor and accelerator.gradient_accumulation_steps > 1:
        raise RecipeError(NO_ACCUMULATION)
    lead = share_one_scaler(optimizers)
    if earlier := getattr(accelerator, "_recipe_claim", None):
        earlier.withdraw()
    claim = accelerator._recipe_claim = _Claim(lead, tells_skips, accelerator._optimizers, optimizers)
    accelerator.prepare_optimizer = partial(_prepare_optimizer, accelerator)
    accelerator.backward = partial(_backward, accelerator)
    accelerator.scaler = _Scaler(claim) if has_scaler else None
    accelerator.clip_grad_norm_ = _Refusal("accelerator.clip_grad_norm_()")
    accelerator.clip_grad_value_ = _Refusal("accelerator.clip_grad_value_()")
    accelerator.unscale_gradients = _Refusal("accelerator.unscale_gradients()")


class _Claim:
    """Which optimizers an Accelerator serves. It does not keep them alive, so `free_memory` frees their models."""

    def __init__(
        self,
        optimizer: RecipeOptimizer | None,
        tells_skips: bool,
        expected_in: list[Any] | None,
        served: Iterable[RecipeOptimizer] = (),
    ) -> None:
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        #: All that it serves. The one above scales their losses.
        self.served = weakref.WeakSet([*served, *([] if optimizer is None else [optimizer])])
        #: Whether Accelerate may wait for the device to learn of a skip.
        self.tells_skips = tells_skips
        #: Until it is prepared, the Accelerator's list of optimizers. `free_memory` starts a new one.
        self.expected_in = expected_in

    def __reduce__(self) -> tuple[Any, ...]:
        return _Claim, (self._optimizer and self._optimizer(), self.tells_skips, self.expected_in, list(self.served))

    def withdraw(self) -> None:
        self._optimizer = None
        self.served.clear()

    def is_for(self, optimizer: object) -> bool:
        return any(own is optimizer for own in self.served)

    @property
    def optimizer(self) -> RecipeOptimizer:
        if self._optimizer is None or (optimizer := self._optimizer()) is None:
            raise RecipeError("the optimizer that use_recipe() was given is gone. Call use_recipe() with the new one")
        return optimizer


def _backward(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for optimizer in () if accelerator.sync_gradients else accelerator._recipe_claim.served:
            stack.enter_context(optimizer.accumulating())
        return type(accelerator).backward(accelerator, *args, **kwargs)


def _prepare_optimizer(accelerator: Accelerator, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
    claim = accelerator._recipe_claim
    if isinstance(optimizer, RecipeOptimizer) and claim.is_for(optimizer) and optimizer._controller.recipe.mode.offload:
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
            raise RecipeError(_OTHER_OPTIMIZER)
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
            raise RecipeError(_OTHER_OPTIMIZER)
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
