"""Hugging Face Trainer: `use_recipe(trainer)`, before `trainer.train`."""

import json
import os
import shutil
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback
from transformers import __version__ as _transformers_version
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from .._changes import Changes
from .._checkpoint.record import read_record
from .._config.hypers import RECIPE_KEY
from .._config.recipe import Recipe, RecipeLike
from .._config.values import to_toml
from .._step.backward import NO_ACCUMULATION
from .._torch.modules import find_head_dim
from ..errors import RecipeError
from ..optimizer import RecipeOptimizer
from ._arguments import Adoption, decay_groups, recipe_from, scaler_of
from ._rates import group_rates
from .accelerate import _refuse_own_step, _take_over

__all__ = ["export_checkpoint", "use_recipe"]

#: The keywords of `RecipeOptimizer` that do not change the recipe.
_NOT_TABLES = ("steps", "head_dim", "process_group", "keep_groups")
#: The methods that are replaced on the trainer. Those with an underscore are not official.
_METHODS = (
    "create_optimizer",
    "create_scheduler",
    "log",
    "get_learning_rates",
    "_load_from_checkpoint",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_learning_rate",
)


def use_recipe(trainer: Trainer, recipe: RecipeLike | None = None, **keywords: Any) -> None:
    """Makes the trainer train with a `RecipeOptimizer`, which takes over its loss scaling and clipping.

    Each `trainer.train()` makes a new optimizer, which is then `trainer.optimizer.optimizer`.

    Args:
        trainer: A Trainer, or an instance of a subclass.
        recipe: A path, a library name, or a dict shaped like the TOML. It takes the arguments that you have set, and
            without a schedule Trainer's applies. Left out, it is built from the trainer's arguments.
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


def export_checkpoint(trainer: Trainer, checkpoint: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Copies a checkpoint of a run with `use_recipe` to the new folder `out`, as one that Trainer's own optimizer resumes.

    Args:
        trainer: The Trainer that is to go on, without a recipe. Its arguments give the rate and the schedule.
    """
    if "create_optimizer" in vars(trainer) or trainer.optimizer is not None:
        raise RecipeError("export_checkpoint() takes a new Trainer, which has neither a recipe nor an optimizer")
    saved = torch.load(Path(checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True)
    if (record := read_record(saved["param_groups"])) is None:
        raise RecipeError(f"{checkpoint} was not trained with a recipe, so Trainer resumes it as it is")
    rules = {table["rule"] for table in [record.recipe["optimizer"], *record.recipe["group"]] if "rule" in table}
    if rules != {"adamw"} or trainer.args.optim not in ("adamw_torch", "adamw_torch_fused"):
        raise RecipeError(
            f"only `adamw` can be exported, for torch's AdamW; this is {sorted(rules)} for {trainer.args.optim}"
        )
    assert trainer.model is not None
    with warnings.catch_warnings():
        # Those are about the recipe's numbers, which Trainer's arguments replace.
        warnings.simplefilter("ignore")
        tables = {name: record.recipe[name] for name in ("optimizer", "precision", "clip", "group")}
        ours = RecipeOptimizer(decay_groups(trainer, trainer.model), tables, keep_groups=True)
        ours.load_state_dict(saved)
        state = ours.torch_state_dict()["state"]
        try:
            theirs = trainer.create_optimizer()
            length = json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_bytes())["max_steps"]
            scheduler = trainer.create_scheduler(length)
        finally:
            trainer.optimizer = trainer.lr_scheduler = None
        schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), "cpu", weights_only=True)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.last_epoch = schedule.get("last_epoch", ours.stats().step) - 1
            scheduler.step()
            schedule = scheduler.state_dict()
        else:
            # One that follows the loss goes on from the rate that it has reached.
            for group in theirs.param_groups:
                group["lr"] = saved["param_groups"][0]["lr"]
    shutil.copytree(
        checkpoint, out, ignore=lambda folder, _: [OPTIMIZER_NAME] if Path(folder) == Path(checkpoint) else []
    )
    torch.save(theirs.state_dict() | {"state": state}, Path(out, OPTIMIZER_NAME))
    torch.save(schedule, Path(out, SCHEDULER_NAME))


class _Hooks:
    """The replacements for the trainer's methods, under their names."""

    def __init__(self, trainer: Trainer, recipe: RecipeLike | None, keywords: dict[str, Any]) -> None:
        self._trainer, self._recipe, self._has_spoken = trainer, recipe, False
        self._scaler = recipe is None and scaler_of(trainer)
        self._own_log, self._own_create_scheduler = trainer.log, trainer.create_scheduler
        self._keywords = {key: value for key, value in keywords.items() if key in _NOT_TABLES}
        self._tables = {key: value for key, value in keywords.items() if key not in _NOT_TABLES}
        # The run's length is not known yet, and any long one will do to check the recipe.
        self.mode = self._resolve(None, keywords.get("steps") or 2**31)[0].mode
        replaced = ["create_optimizer", *["create_scheduler"] * self._has_schedule]
        for name in replaced + ["get_optimizer_cls_and_kwargs"] * (recipe is None):
            if getattr(type(trainer), name) is not getattr(Trainer, name):
                raise RecipeError(f"the recipe replaces `{type(trainer).__name__}.{name}`. Remove that method")

    def _resolve(self, model: nn.Module | None, steps: int | None) -> tuple[Recipe, str]:
        """The recipe under the trainer's present arguments, and for people what comes from where."""
        trainer, length = self._trainer, steps or 2**31
        if self._recipe is None:
            recipe = Recipe.load(recipe_from(trainer, model, length) | {"scaler": self._scaler}, self._tables, steps)
            source = "TrainingArguments" + (f", with use_recipe()'s {', '.join(self._tables)}" if self._tables else "")
        else:
            adoption = Adoption(trainer, self._recipe, self._tables, model, length)
            recipe = Recipe.load(self._recipe, self._tables, steps)
            changes = [(key, to_toml(value, key)) for key, value in adoption.changes.items()]
            recipe = Recipe(recipe.native.amend(changes, None))
            source = f"`{recipe.name}`, with {', '.join(adoption.adopted) or 'nothing'} from TrainingArguments"
        if recipe.mode.is_per_tensor and trainer.args.gradient_accumulation_steps > 1:
            raise RecipeError(NO_ACCUMULATION)
        self._has_schedule = bool(recipe.tables["schedule"])
        tables = {name: recipe.tables[name] for name in ("optimizer", "clip", "scaler", "schedule")}
        tables["schedule"] = tables["schedule"] or "Trainer's own"
        lines = [f"  {name}: {to_toml(table, name)}" for name, table in tables.items()]
        return recipe, "\n".join([f"recipe: the step comes from {source}", *lines])

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        trainer = self._trainer
        # One that an earlier run has prepared is not kept: its schedule is over.
        if not isinstance(trainer.optimizer, RecipeOptimizer):
            model = trainer.model if model is None else model
            assert model is not None
            steps = self._keywords.get("steps") or max(trainer.state.max_steps, trainer.args.max_steps, 0) or None
            # A search of hyperparameters rewrites the arguments for each run.
            recipe, origin = self._resolve(model, steps)
            if self._recipe is None:
                groups = decay_groups(trainer, model)
                groups[0]["weight_decay"] = recipe.tables["optimizer"]["weight_decay"]
                keywords: dict[str, Any] = {"keep_groups": True, "head_dim": find_head_dim(model)} | self._keywords
                self._optimizer = RecipeOptimizer(groups, recipe.native, **keywords)
            else:
                self._optimizer = RecipeOptimizer(model, recipe.native, **self._keywords)
            if trainer.is_world_process_zero() and not self._has_spoken:
                self._has_spoken = True
                print(origin)
            self._optimizer.register_load_state_dict_pre_hook(partial(_name_parameters, trainer, model))
            # Trainer asks about a skip at every step, and only its own scheduler needs the answer.
            _take_over(trainer.accelerator, [self._optimizer], "fp16=True", tells_skips=not self._has_schedule)
            trainer.optimizer = self._optimizer
        return self._optimizer

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        """peft loads 16-bit adapters as fp32, and the run would go on in another precision than it had."""
        trainer = self._trainer
        assert trainer.model is not None
        dtypes = {name: param.dtype for name, param in trainer.model.named_parameters() if param.requires_grad}
        type(trainer)._load_from_checkpoint(trainer, checkpoint, model)
        for name, param in trainer.model.named_parameters():
            if param.dtype != dtypes.get(name, param.dtype):
                param.data = param.data.to(dtypes[name])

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
        """Trainer's own scheduler knows the clock better than update counts do, which SGD does not even keep."""
        optimizer, controller = self.optimizer, self.optimizer._controller
        if state_dict.get("last_epoch", step := optimizer.stats().step) != step:
            run = controller.variables.native.after_foreign_steps(controller.variables.row(), state_dict["last_epoch"])
            controller.invalidate()
            controller.adopt(controller.lay_out(optimizer), Changes(), (run, controller.recipe))


def _name_parameters(trainer: Trainer, model: nn.Module, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Trainer's own optimizer saves no names, and lists the parameters with weight decay before the others."""
    groups = saved.get("param_groups", ())
    if len(groups) != 2 or any(RECIPE_KEY in group or "param_names" in group for group in groups):
        return None
    names = [[name for name, _ in group["params"]] for group in decay_groups(trainer, model)]
    if [len(group["params"]) for group in groups] != [len(part) for part in names]:
        return None
    return saved | {"param_groups": [group | {"param_names": part} for group, part in zip(groups, names, strict=True)]}
