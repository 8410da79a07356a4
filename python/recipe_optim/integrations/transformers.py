"""Hugging Face Trainer: `use_recipe(trainer, "adam_fp16")`, before `trainer.train`."""

import dataclasses
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers import __version__ as _transformers_version

from .._config.hypers import RECIPE_KEY
from .._config.recipe import Recipe, RecipeLike
from .._step.backward import NO_ACCUMULATION
from ..errors import RecipeError
from ..optimizer import RecipeOptimizer
from ._rates import group_rates
from .accelerate import _refuse_own_step, _take_over

__all__ = ["use_recipe"]

#: Fields of TrainingArguments that the recipe stands in for, each with what to do instead.
_OPTIMIZER_FIELDS = {
    "learning_rate": "pass `lr=` to use_recipe()",
    "weight_decay": "pass `weight_decay=` to use_recipe()",
    "adam_beta1": "pass `beta1=` to use_recipe()",
    "adam_beta2": "pass `beta2=` to use_recipe()",
    "adam_epsilon": "pass `eps=` to use_recipe()",
    "optim": "set the rule in the recipe's [optimizer]",
    "optim_args": "set the recipe's [optimizer]",
    "optim_target_modules": "add a [[group]] to the recipe",
    "max_grad_norm": "set the recipe's [clip]",
}
_SCHEDULE_FIELDS = dict.fromkeys(
    ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    "set the recipe's [schedule]; or pass `schedule=False` to keep Trainer's",
)
#: The methods that are replaced on the trainer. Those with an underscore are not official.
_METHODS = (
    "create_optimizer",
    "create_scheduler",
    "log",
    "get_learning_rates",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_learning_rate",
)


def use_recipe(trainer: Trainer, recipe: RecipeLike, **keywords: Any) -> None:
    """Makes the trainer train with a `RecipeOptimizer`, which takes over its loss scaling and clipping.

    Each `trainer.train()` makes a new optimizer, which is then `trainer.optimizer.optimizer`.

    Args:
        trainer: A Trainer, or an instance of a subclass.
        recipe: A path, a library name, or a dict shaped like the TOML. Without a schedule, Trainer's applies.
        **keywords: Those of `RecipeOptimizer`. The default of `steps` is the length of the trainer's run.
    """
    if not isinstance(trainer, Trainer):
        raise RecipeError(f"use_recipe() takes a Trainer first, not {type(trainer).__name__}")
    if missing := [name for name in _METHODS if not hasattr(trainer, name)]:
        raise RecipeError(f"transformers {_transformers_version} is not supported: Trainer has no `{missing[0]}`")
    if "create_optimizer" in vars(trainer):
        raise RecipeError("this trainer has a recipe or another optimizer already. Call use_recipe() on a new one")
    for name in ("optimizer", "lr_scheduler", "optimizer_cls_and_kwargs"):
        if getattr(trainer, name) is not None:
            raise RecipeError(
                f"the recipe makes the optimizer, and `trainer.{name}` is set. "
                "Remove `optimizers` and `optimizer_cls_and_kwargs` from the Trainer's arguments"
            )
    _refuse_own_step(trainer.accelerator)
    hooks = _Hooks(trainer, recipe, keywords)
    for name in _METHODS:
        setattr(trainer, name, getattr(hooks, name))
    if hooks.mode.has_hooks:
        trainer.add_callback(_Unhook(hooks))


def _refuse_fields(args: TrainingArguments, advice: dict[str, str]) -> None:
    """A field that has its default cannot be told from one that was left out."""
    found = []
    for field in dataclasses.fields(args):
        value = getattr(args, field.name, None)
        # 0, None and {} ask nothing of Trainer.
        if field.name in advice and value and value != field.default:
            found.append(f"Remove `{field.name}={getattr(value, 'value', value)!r}` and {advice[field.name]}")
    if found:
        raise RecipeError("TrainingArguments has settings that the recipe replaces. " + ". ".join(found))


class _Hooks:
    """The replacements for the trainer's methods, under their names."""

    def __init__(self, trainer: Trainer, recipe: RecipeLike, keywords: dict[str, Any]) -> None:
        self._trainer, self._recipe, self._keywords = trainer, recipe, keywords
        self._own_log, self._own_create_scheduler = trainer.log, trainer.create_scheduler
        # The run's length is not known yet, and any will do to check the recipe.
        arguments = ("steps", "head_dim", "process_group", "keep_groups")
        tables = {key: value for key, value in keywords.items() if key not in arguments}
        loaded = Recipe.load(recipe, tables, keywords.get("steps") or 1)
        self._has_schedule, self.mode = bool(loaded.tables["schedule"]), loaded.mode
        self._check_arguments()
        for name in ("create_optimizer", "create_scheduler") if self._has_schedule else ("create_optimizer",):
            if getattr(type(trainer), name) is not getattr(Trainer, name):
                raise RecipeError(f"the recipe replaces `{type(trainer).__name__}.{name}`. Remove that method")

    def _check_arguments(self) -> None:
        _refuse_fields(self._trainer.args, _OPTIMIZER_FIELDS | (_SCHEDULE_FIELDS if self._has_schedule else {}))
        if self.mode.is_per_tensor and self._trainer.args.gradient_accumulation_steps > 1:
            raise RecipeError(NO_ACCUMULATION)

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        trainer = self._trainer
        # A search of hyperparameters rewrites the arguments for each run.
        self._check_arguments()
        # One that an earlier run has prepared is not kept: its schedule is over.
        if not isinstance(trainer.optimizer, RecipeOptimizer):
            model = trainer.model if model is None else model
            assert model is not None
            steps = max(trainer.state.max_steps, trainer.args.max_steps, 0) or None
            self._optimizer = RecipeOptimizer(model, self._recipe, **{"steps": steps, **self._keywords})
            self._optimizer.register_load_state_dict_pre_hook(partial(_name_parameters, trainer, model))
            # Trainer asks about a skip at every step, and only its own scheduler needs the answer.
            _take_over(trainer.accelerator, self._optimizer, "fp16=True", tells_skips=not self._has_schedule)
            trainer.optimizer = self._optimizer
        return self._optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if not self._has_schedule:
            return self._own_create_scheduler(num_training_steps, optimizer)
        scheduler: Any = _Schedule(self._optimizer)
        self._trainer.lr_scheduler = scheduler
        return scheduler

    # Trainer asks for the norm and the rate at every step, and for the norm before there is one. It gets views,
    # which take no sync, and `log` puts the numbers in.

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._optimizer.live.grad_norm

    _get_grad_norm = _clip_grad_norm

    def _get_learning_rate(self) -> Tensor:
        return self._optimizer.live.lr

    def get_learning_rates(self) -> list[float]:
        if self._trainer.optimizer is None:
            # For its error.
            return list(Trainer.get_learning_rates(self._trainer))
        return group_rates(self._optimizer)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if isinstance(logs.get("learning_rate"), Tensor):
            stats = self._optimizer.stats()
            logs.update(grad_norm=stats.grad_norm, learning_rate=stats.lr)
        self._own_log(logs, *args, **kwargs)


class _Unhook(TrainerCallback):
    """The trainer keeps its optimizer, whose hooks would act on any later backward pass of the model."""

    def __init__(self, hooks: _Hooks) -> None:
        self._hooks = hooks

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._hooks._optimizer._controller.hooks.pause(True)


class _Schedule:
    """In place of Trainer's scheduler. The step moves the recipe's schedule, and the optimizer's state holds it."""

    def __init__(self, optimizer: RecipeOptimizer) -> None:
        self.optimizer = optimizer

    def step(self) -> None:
        pass

    def get_last_lr(self) -> list[float]:
        return [self.optimizer.stats().lr]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _name_parameters(trainer: Trainer, model: nn.Module, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Trainer's own optimizer saves no names, and lists the parameters with weight decay before the others."""
    groups = saved.get("param_groups", ())
    if len(groups) != 2 or any(RECIPE_KEY in group or "param_names" in group for group in groups):
        return None
    decayed = set(trainer.get_decay_parameter_names(model))
    trained = [name for name, param in model.named_parameters() if param.requires_grad]
    names = [[name for name in trained if name in decayed], [name for name in trained if name not in decayed]]
    if [len(group["params"]) for group in groups] != [len(part) for part in names]:
        return None
    return saved | {"param_groups": [group | {"param_names": part} for group, part in zip(groups, names, strict=True)]}
