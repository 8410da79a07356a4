"""The learning rates that groups really get. A group's `lr` is only the base, and may be a formula."""

import math
import re

from .._config.hypers import LR_SCALE, Group, default_values
from .._params.choices import common_overrides
from .._params.registry import ParamEntry
from .._step.controller import StepController
from ..optimizer import RecipeOptimizer


def group_rates(optimizer: RecipeOptimizer) -> list[float]:
    """Each group's rate, with its `lr_scale` and what the recipe sets for all of its parameters. It syncs.

    Under a [schedule] they are those of the last applied step, and otherwise those of the next.
    """
    controller = optimizer._controller
    controller.registry.follow(optimizer.param_groups)
    run = controller.variables.read()
    groups = list(zip(optimizer.param_groups, controller.registry.groups, strict=True))
    if not controller.recipe.tables["schedule"]:
        return [_base(controller, group, entries, run["step"]) for group, entries in groups]
    bases = [_base(controller, group, entries, run["settled"]) for group, entries in groups]
    # The step keeps the rate of the first parameter that it trains, from which the schedule's factor follows.
    trained = ((group, [e]) for group, entries in groups for e in entries if optimizer.state.get(e.param))
    if (found := next(trained, None)) is None:
        return [0.0] * len(groups)
    first = _base(controller, *found, run["settled"])
    return [base and (run["lr"] * (base / first) if first else math.nan) for base in bases]


def _base(controller: StepController, group: Group, entries: list[ParamEntry], step: float) -> float:
    """The rate of these parameters of a group before the schedule."""
    if controller.keeps_groups:
        # There the group's `lr_scale` is the user's own.
        group = group | {LR_SCALE: 1.0} | common_overrides(controller.recipe, entries)[0]
    rate = group["lr"]
    if isinstance(rate, str):
        rate = default_values(controller.recipe, {"lr": re.sub(r"\bstep\b", str(int(step)), rate)})["lr"]
    return float(rate) * float(group.get(LR_SCALE, 1))
