"""What a Trainer's `TrainingArguments` say about the step, as the tables of a recipe."""

import dataclasses
import glob
import os
import re
from typing import Any

from torch import nn
from transformers import Trainer, TrainingArguments

from .._config.hypers import flatten_betas
from .._config.recipe import Recipe, RecipeLike
from ..errors import RecipeError

Tables = dict[str, Any]

#: Trainer's optimizers, as patterns, with their rules and the settings that Trainer gives them.
_RULES: dict[str, dict[str, Any]] = {
    r"(paged_)?adamw_(torch(_fused|_8bit)?|(bnb_)?8bit|32bit)": {"rule": "adamw"},
    r"(paged_)?lion_(8|32)bit": {"rule": "lion"},
    r"(paged_)?ademamix(_8bit|_32bit)?": {"rule": "ademamix"},
    r"rmsprop(_bnb(_8bit|_32bit)?)?": {"rule": "rmsprop"},
    "adafactor": {"rule": "adafactor_hf", "scale_parameter": False, "relative_step": False},
    "sgd": {"rule": "sgd"},
    "adagrad": {"rule": "adagrad"},
    "stable_adamw": {"rule": "stable_adamw"},
}
_ADAM = {"adam_beta1": "beta1", "adam_beta2": "beta2", "adam_epsilon": "eps"}
#: The rules that Trainer passes `_ADAM` to, as far as they have those keys.
_LIKE_ADAM = ("adamw", "lion", "ademamix", "stable_adamw")
#: The rules that Trainer passes no `optim_args` to.
_WITHOUT_ARGS = ("adamw", "lion", "adafactor_hf")
#: These follow the loss, so they stay Trainer's.
_FOLLOW_THE_LOSS = ("reduce_lr_on_plateau", "greedy")


def _value(args: TrainingArguments, name: str) -> Any:
    value = getattr(args, name)
    return getattr(value, "value", value)


def _shown(args: TrainingArguments, name: str) -> str:
    return f"{name}={_value(args, name)!r}"


def optimizer_of(args: TrainingArguments) -> dict[str, Any]:
    """The rule that stands for `optim`."""
    found = next((table for pattern, table in _RULES.items() if re.fullmatch(pattern, _value(args, "optim"))), None)
    if found is None:
        raise RecipeError(f"use_recipe() cannot translate `{_shown(args, 'optim')}`. Remove it, and give a recipe")
    return dict(found)


def _optim_args(args: TrainingArguments) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in (args.optim_args or "").replace(" ", "").split(",") if pair)
    return {key: value.lower() for key, _, value in pairs}


def _schedule_settings(args: TrainingArguments) -> dict[str, Any]:
    return {key: value for key, value in dict(args.lr_scheduler_kwargs or {}).items() if value is not None}  # type: ignore[arg-type]


def _named(model: nn.Module, names: set[str], **settings: Any) -> list[dict[str, Any]]:
    """A `[[group]]` for those of these parameters that are trained, if any is."""
    trained = [glob.escape(name) for name, param in model.named_parameters() if name in names and param.requires_grad]
    return [{"match": trained, **settings}] if trained else []


def decay_groups(trainer: Trainer, model: nn.Module) -> list[dict[str, Any]]:
    """Trainer's two parameter groups, with names."""
    decayed = set(trainer.get_decay_parameter_names(model))
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return [
        {"params": [pair for pair in trained if (pair[0] in decayed) == decays], "weight_decay": float(decay)}
        for decays, decay in [(True, trainer.args.weight_decay), (False, 0)]
    ]


def scaler_of(trainer: Trainer) -> Tables | bool:
    """The `[scaler]` that stands for the trainer's GradScaler, which has neither a cap nor a floor."""
    if trainer.accelerator.mixed_precision != "fp16":
        return False
    found = {} if (scaler := trainer.accelerator.scaler) is None else scaler.state_dict()
    keys = {
        "scale": "init",
        "growth_factor": "growth",
        "backoff_factor": "backoff",
        "growth_interval": "growth_interval",
    }
    return {"init": 2**16, "cap": "2^126", "floor": "2^-126"} | {keys[key]: found[key] for key in keys if key in found}


def recipe_from(trainer: Trainer, model: nn.Module | None, steps: int) -> Tables:
    """The recipe that trains as Trainer itself would, over `decay_groups` and with `scaler_of`."""
    args = trainer.args
    optimizer = optimizer_of(args)
    rule, hypers = optimizer["rule"], Recipe.load({"optimizer": optimizer}, {}, None).hypers
    optimizer |= {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    optimizer |= {key: getattr(args, name) for name, key in _ADAM.items() if rule in _LIKE_ADAM and key in hypers}
    if rule not in _WITHOUT_ARGS:
        # Trainer's groups override the first, and it does not pass on the second.
        optimizer |= {
            k: v for k, v in _optim_args(args).items() if k not in ("weight_decay", "initial_accumulator_value")
        }
    tables: Tables = {"optimizer": optimizer}
    if "8bit" in _value(args, "optim"):
        tables["precision"] = {"state": "int8"}
        # Trainer keeps the state of embeddings in 32 bits.
        modules = [] if model is None else model.named_modules()
        embeddings = {f"{name}.weight" for name, module in modules if isinstance(module, nn.Embedding)}
        tables["group"] = [] if model is None else _named(model, embeddings, state="fp32")
    if _value(args, "optim") == "adamw_torch_fused":
        # Trainer cannot see that optimizer skip a step, so its schedule moves on.
        tables["step"] = {"clock": "attempted"}
    if args.max_grad_norm and args.max_grad_norm > 0:
        tables["clip"] = {"rule": "global_norm", "max_norm": args.max_grad_norm}
    kind = _value(args, "lr_scheduler_type")
    if kind not in _FOLLOW_THE_LOSS and type(trainer).create_scheduler is Trainer.create_scheduler:
        settings = {"warmup": args.get_warmup_steps(steps)} | _schedule_settings(args)
        # Trainer's `constant` has no warm-up, whatever the arguments say.
        tables["schedule"] = {"rule": kind} | ({} if kind == "constant" else settings)
    return tables


class Adoption:
    """Gives a recipe the arguments that the user has set. One at its default cannot be told from one left out."""

    def __init__(
        self, trainer: Trainer, recipe: RecipeLike, keywords: Tables, model: nn.Module | None, steps: int
    ) -> None:
        self._args, self._keywords = trainer.args, keywords
        self._is_library = isinstance(recipe, str) and not os.path.exists(recipe)
        self.recipe = self._given = Recipe.load(recipe, keywords, steps)
        #: The changes to the recipe, by dotted key, and the arguments that they come from.
        self.changes: dict[str, Any] = {}
        self.adopted: list[str] = []
        self._adopt_optimizer(trainer, model)
        if self._is_set("max_grad_norm"):
            self._adopt_clip()
        if self.recipe.tables["schedule"]:
            self._adopt_schedule(steps)

    def _is_set(self, name: str) -> bool:
        """0, None and {} ask nothing of Trainer."""
        default = next(field.default for field in dataclasses.fields(self._args) if field.name == name)
        return bool(getattr(self._args, name) and getattr(self._args, name) != default)

    def _refuse(self, name: str, why: str) -> None:
        raise RecipeError(
            f"TrainingArguments and the recipe disagree: {why}. Remove `{_shown(self._args, name)}`, or change the recipe"
        )

    def _is_stated(self, table: str, key: str) -> bool:
        """Whether the user has chosen the recipe's value. Those of the library and of a rule are only defaults."""
        keywords = self._keywords.get(table) or {}
        keywords = flatten_betas(self._keywords | keywords) if table == "optimizer" else keywords
        if key in keywords or (key == "lr" and "learning_rate" in keywords):
            return True
        if self._is_library or not (own := self._given.tables[table]):
            return False
        bare = {"source": self._given.rules[own["rule"]]} if "rule" in own else {}
        try:
            defaults = Recipe.load({"optimizer": {"rule": "sgd"}} | {table: bare}, {}, own.get("steps", 1)).tables[
                table
            ]
        except RecipeError:
            return True
        return bool(own.get(key) and defaults.get(key) != own.get(key))

    def _adopt(self, name: str, table: str, key: str, value: Any) -> None:
        try:
            changed = self.recipe.changed(f"{table}.{key}", value)
        except RecipeError as error:
            self._refuse(name, f"it does not take that as `{table}.{key}`\n{error}\n")
        if changed.tables[table] != self.recipe.tables[table] and self._is_stated(table, key):
            self._refuse(name, f"its `{table}.{key}` is {self.recipe.tables[table].get(key)!r}")
        self._change(name, f"{table}.{key}", value)

    def _change(self, name: str, key: str, value: Any) -> None:
        self.recipe, self.changes[key] = self.recipe.changed(key, value), value
        self.adopted += [] if _shown(self._args, name) in self.adopted else [_shown(self._args, name)]

    def _adopt_optimizer(self, trainer: Trainer, model: nn.Module | None) -> None:
        args, rule = self._args, self.recipe.tables["optimizer"]["rule"]
        if self._is_set("optim_target_modules"):
            self._refuse("optim_target_modules", "only a [[group]] chooses parameters")
        # Both are plain AdamW, and which is the default depends on the version of torch.
        if _value(args, "optim") not in ("adamw_torch", "adamw_torch_fused"):
            settings = optimizer_of(args)
            if settings.pop("rule") != rule:
                self._refuse("optim", f"its rule is `{rule}`")
            for key, value in settings.items():
                self._adopt("optim", "optimizer", key, value)
            if "8bit" in _value(args, "optim"):
                self._adopt("optim", "precision", "state", "int8")
        for key, value in _optim_args(args).items():
            self._adopt("optim_args", "optimizer", key, value)
        for name, key in {"learning_rate": "lr", "weight_decay": "weight_decay", **_ADAM}.items():
            if self._is_set(name):
                self._adopt(name, "optimizer", key, getattr(args, name))
        groups = self.recipe.tables.get("group") or []
        if self._is_set("weight_decay") and model is not None and not any("weight_decay" in own for own in groups):
            # Trainer's decay spares biases and norms.
            spared = {name for name, _ in decay_groups(trainer, model)[1]["params"]}
            self.changes["group"] = [*map(self._with_source, groups), *_named(model, spared, weight_decay=0)]

    def _with_source(self, table: Tables) -> Tables:
        """A resolved table has only its rule's name, which may not be the library's."""
        rest = {key: value for key, value in table.items() if key != "rule"}
        return rest | {"source": self._given.rules[table["rule"]]} if "rule" in table else table

    def _adopt_clip(self) -> None:
        if self._keywords.get("clip") is False:
            self._refuse("max_grad_norm", "it was given `clip=False`")
        if not self.recipe.tables["clip"]:
            self._change("max_grad_norm", "clip", {"rule": "global_norm"})
        self._adopt("max_grad_norm", "clip", "max_norm", self._args.max_grad_norm)

    def _adopt_schedule(self, steps: int) -> None:
        args, own = self._args, self.recipe.tables["schedule"]["rule"]
        if self._is_set("lr_scheduler_type") and (kind := _value(args, "lr_scheduler_type")) != own:
            # Only a cosine of the library's is a mere default.
            if not self._is_library or own != "cosine" or "schedule" in self._keywords:
                self._refuse("lr_scheduler_type", f"its schedule is `{own}`, and `schedule=False` would turn that off")
            table = {"rule": kind} | ({} if kind == "constant" else _schedule_settings(args))
            self._change("lr_scheduler_type", "schedule", kind not in _FOLLOW_THE_LOSS and table)
            if kind in (*_FOLLOW_THE_LOSS, "constant"):
                return
        for key, value in _schedule_settings(args).items():
            self._adopt("lr_scheduler_kwargs", "schedule", key, value)
        if self._is_set("warmup_steps"):
            self._adopt("warmup_steps", "schedule", "warmup", args.get_warmup_steps(steps))
