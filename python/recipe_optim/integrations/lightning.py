"""Lightning: `Trainer(plugins=RecipePrecision("16-mixed"))`, with a `RecipeOptimizer` from `configure_optimizers`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import Optimizer

from .._step.backward import NO_ACCUMULATION
from ..errors import RecipeError
from ..optimizer import RecipeOptimizer
from ._scalers import share_one_scaler

__all__ = ["RecipePrecision"]

_Name: TypeAlias = Literal["32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]
_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class RecipePrecision(Precision):
    """Lightning's precision of the same name, with the recipe's loss scale and clipping in place of Lightning's.

    After each step it logs `recipe/grad_norm` and `recipe/lr`, if the hook that takes the step may log.

    Args:
        precision: What `Trainer(precision=...)` would be given.
    """

    def __init__(self, precision: _Name) -> None:
        if precision not in get_args(_Name):
            raise RecipeError(f"the precision is {precision!r}, and must be one of {', '.join(get_args(_Name))}")
        self.precision = precision
        #: Converts the model and its inputs.
        self._types = HalfPrecision(precision) if precision == "16-true" or precision == "bf16-true" else Precision()
        self._device_type = "cpu"
        self._optimizers: list[RecipeOptimizer] = []
        #: The one that scales losses.
        self._optimizer: RecipeOptimizer | None = None

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        # A strategy may have wrapped the module.
        trainer = next(module for module in model.modules() if isinstance(module, LightningModule)).trainer
        self._device_type = trainer.strategy.root_device.type
        self._optimizers = self._checked(trainer, optimizers) if trainer.state.fn == TrainerFn.FITTING else []
        self._optimizer = share_one_scaler(self._optimizers) if self._optimizers else None
        self._pause_hooks(False)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        """The trainer keeps its optimizer, whose hooks would act on any later backward pass of the model."""
        self._pause_hooks(True)

    def _pause_hooks(self, is_paused: bool) -> None:
        for optimizer in self._optimizers:
            optimizer._controller.hooks.pause(is_paused)

    def _checked(self, trainer: Trainer, optimizers: list[Optimizer]) -> list[RecipeOptimizer]:
        ours = [optimizer for optimizer in optimizers if isinstance(optimizer, RecipeOptimizer)]
        if not ours or len(ours) < len(optimizers):
            given = ", ".join(type(optimizer).__name__ for optimizer in optimizers)
            raise RecipeError(
                f"RecipePrecision serves RecipeOptimizers, and configure_optimizers() gave {given}. "
                "Return only those, or remove the plugin"
            )
        if self.precision == "16-mixed" and not any(optimizer.recipe["scaler"] for optimizer in ours):
            raise RecipeError(
                'fp16 needs a loss scale, and the recipe has no [scaler]. Remove "16-mixed", or pass `scaler={}`'
            )
        if trainer.gradient_clip_val:
            raise _clip_conflict(f"`gradient_clip_val={trainer.gradient_clip_val}` from the Trainer")
        modes = [optimizer._controller.recipe.mode for optimizer in ours]
        if any(mode.is_per_tensor for mode in modes) and trainer.accumulate_grad_batches > 1:
            raise RecipeError(NO_ACCUMULATION)
        if any(mode.offload for mode in modes):
            # The strategy's own method would move the loaded state to the device.
            vars(trainer.strategy)["load_optimizer_state_dict"] = partial(_load_in_place, trainer.strategy)
        callbacks: list[object] = trainer.callbacks  # type: ignore[attr-defined]
        has_schedule = any(optimizer.recipe["schedule"] for optimizer in ours)
        if has_schedule and any(isinstance(callback, LearningRateMonitor) for callback in callbacks):
            raise RecipeError(
                "LearningRateMonitor cannot see the recipe's [schedule], and would log a constant. "
                "Remove `LearningRateMonitor`: the rate is logged as `recipe/lr`"
            )
        return ours

    def convert_module(self, module: nn.Module) -> nn.Module:
        return self._types.convert_module(module)

    def convert_input(self, data: Any) -> Any:
        return self._types.convert_input(data)

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._types.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._types.module_init_context()

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        dtype = _AUTOCAST.get(self.precision)
        # Without the cache, as in Lightning: a weight cast under no_grad would be reused, and get no gradient.
        with torch.autocast(self._device_type, dtype, cache_enabled=False) if dtype else self._types.forward_context():
            yield

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(tensor if self._optimizer is None else self._optimizer.scale(tensor), module)

    def backward(self, tensor: Tensor, model: LightningModule, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        opt = self._optimizer
        is_early = opt is not None and model.automatic_optimization and model.trainer.fit_loop._should_accumulate()
        with opt.accumulating() if opt is not None and is_early else nullcontext():
            super().backward(tensor, model, *args, **kwargs)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val > 0:
            raise _clip_conflict("the call of `clip_gradients` from the module")

    def optimizer_step(  # type: ignore[override]
        self, optimizer: RecipeOptimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        loss = super().optimizer_step(optimizer, model, closure, **kwargs)
        # Manual optimization may step in any hook. Some allow only logs for the epoch, and some none.
        allowed = _FxValidator.functions.get(model._current_fx_name or "")
        if allowed is not None and not model.trainer.barebones:
            on_step = True in allowed["allowed_on_step"]
            # Lightning copies the tensors on the device, and reads them only when a logger is due.
            number = self._optimizers.index(optimizer) if optimizer in self._optimizers else 0
            for name, value in (("grad_norm", optimizer.live.grad_norm), ("lr", optimizer.live.lr)):
                model.log(
                    f"recipe/{name}_{number}" if number else f"recipe/{name}",
                    value,
                    on_step=on_step,
                    on_epoch=not on_step,
                    batch_size=1,
                )
        return loss

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Takes over the GradScaler's state from a run with `precision="16-mixed"`."""
        scaler = checkpoint.get(MixedPrecision.__qualname__)
        if scaler and self._optimizer is not None and self._optimizer.recipe["scaler"]:
            self._optimizer.load_state_dict(scaler)


def _load_in_place(strategy: Strategy, checkpoint: Mapping[str, Any]) -> None:
    for optimizer, state in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(state)


def _clip_conflict(setting: str) -> RecipeError:
    return RecipeError(f"the recipe's step clips the gradients. Remove {setting}, and set the recipe's [clip]")
