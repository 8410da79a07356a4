"""Accelerate: `use_recipe(accelerator, optimizer)`, before `accelerator.prepare`."""

from collections.abc import Callable
from typing import Any, NoReturn

from accelerate import Accelerator, DistributedType  # type: ignore[import-untyped]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import Tensor
from torch.optim import Optimizer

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

    Call it before the optimizer goes through `accelerator.prepare`.
    """
    if not isinstance(accelerator, Accelerator):
        raise RecipeError(f"use_recipe() takes an Accelerator first, not {type(accelerator).__name__}")
    prepared = [wrapper.optimizer for wrapper in accelerator._optimizers]
    if isinstance(optimizer, AcceleratedOptimizer) or optimizer in prepared:
        raise RecipeError("the optimizer has been prepared already. Call use_recipe() before accelerator.prepare()")
    if not isinstance(optimizer, RecipeOptimizer):
        raise RecipeError(f"use_recipe() takes a RecipeOptimizer second, not {type(optimizer).__name__}")
    if prepared or isinstance(accelerator.unscale_gradients, _Refusal):
        raise RecipeError(_ONE_OPTIMIZER)
    _take_over(accelerator, optimizer, 'mixed_precision="fp16"')


def _refuse_own_step(accelerator: Accelerator) -> None:
    if name := _OWN_STEP.get(accelerator.distributed_type):
        raise RecipeError(f"{name} takes the optimizer's step itself. Remove the {name} settings")


def _take_over(accelerator: Accelerator, optimizer: RecipeOptimizer, fp16_setting: str) -> None:
    """Accelerate has no official hook for any of this. `fp16_setting` is how the user asks for fp16."""
    _refuse_own_step(accelerator)
    if accelerator.scaler_handler is not None:
        raise RecipeError("the recipe owns the loss scale. Remove `GradScalerKwargs`, and set the recipe's [scaler]")
    has_scaler = bool(optimizer.recipe["scaler"])
    if accelerator.mixed_precision == "fp16" and not has_scaler:
        raise RecipeError(
            f"fp16 needs a loss scale, and the recipe has no [scaler]. Remove `{fp16_setting}`, or pass `scaler={{}}`"
        )
    accelerator.scaler = _Scaler(optimizer) if has_scaler else None
    accelerator.clip_grad_norm_ = _Refusal("accelerator.clip_grad_norm_()")
    accelerator.clip_grad_value_ = _Refusal("accelerator.clip_grad_value_()")
    accelerator.unscale_gradients = _Refusal("accelerator.unscale_gradients()")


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

    def __init__(self, optimizer: RecipeOptimizer) -> None:
        self._optimizer = optimizer
        self.unscale_ = _Refusal("accelerator.scaler.unscale_()")

    def scale(self, loss: Tensor) -> Tensor:
        return self._optimizer.scale(loss)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if optimizer is not self._optimizer:
            raise RecipeError(_ONE_OPTIMIZER)
        return optimizer.step(closure)

    def update(self) -> None:
        """The step has moved the scale already."""

    def get_scale(self) -> float:
        return self._optimizer.stats().scale

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.scaler_state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's own checkpoint holds the same, but one from a run with a GradScaler has it only here."""
        if state_dict:
            self._optimizer.load_state_dict(state_dict)
