"""`opt.eval()` and `opt.train()`, for the rule whose result is not the weights that it trains on."""

import torch
from torch.optim import Optimizer

from .._changes import Changes
from .._config.hypers import flatten_betas
from .._params.choices import resolve_choices
from .._params.layout import COUNT
from .._state.access import TRAIN_WEIGHTS, master_weight
from .._step.controller import StepController
from .._torch.distributed import local, sharded_like

RULE = "schedule_free_adamw"


def show_average(opt: Optimizer, controller: StepController) -> None:
    """The training weights wait in the state, so that a checkpoint has them, and they come back bit for bit."""
    if RULE not in controller.recipe.rules or controller.is_evaluating or not opt.state:
        return
    layouts, changes = {layout.entry: layout for layout in controller.with_state(opt).own}, Changes()
    for group, entries in zip(opt.param_groups, controller.registry.groups, strict=True):
        for entry, choice in zip(entries, resolve_choices(controller.recipe, entries), strict=True):
            if choice.rule != RULE or entry not in layouts or (state := opt.state[entry.param])[COUNT] == 0:
                continue
            beta1 = float((flatten_betas(choice.values) | flatten_betas(group) | choice.fixed)["beta1"])
            weight, z = local(entry.param.detach()), local(layouts[entry].like_param(state["z"]))
            waiting = sharded_like(entry.param, weight.to(z.device, copy=True), entry.param.shape)
            average = local(master_weight(layouts[entry], state)).to(z.device).lerp_(z, 1 - 1 / beta1)
            changes.add(state.__setitem__, TRAIN_WEIGHTS, waiting)
            changes.add(weight.copy_, average.to(weight.dtype))
    _finish(controller, changes, True)


def show_training_weights(opt: Optimizer, controller: StepController) -> None:
    changes = Changes()
    for param, state in opt.state.items():
        if isinstance(state, dict) and TRAIN_WEIGHTS in state:
            changes.add(local(param.detach()).copy_, local(state[TRAIN_WEIGHTS]))
            changes.drop(state, TRAIN_WEIGHTS)
    _finish(controller, changes, False)


def _finish(controller: StepController, changes: Changes, is_evaluating: bool) -> None:
    changes.set(controller, is_evaluating=is_evaluating)
    changes.add(torch.clear_autocast_cache)
    changes.commit()
