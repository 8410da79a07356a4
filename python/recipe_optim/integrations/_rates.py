"""The learning rates that groups really get. A group's `lr` is only the base, and may be a formula."""

import math
import re

from .. import _groups
from .._core import Core
from .._groups import LR_SCALE
from .._roster import Entry, Group
from ..optimizer import RecipeOptimizer


def group_rates(optimizer: RecipeOptimizer) -> list[float]:
    """Each group's rate, with its `lr_scale` and what the recipe sets for all of its parameters. It waits for the device.

    Under a [schedule] they are those of the last applied step, and otherwise those of the next.
    """
    core = optimizer._core
    core.roster.follow(optimizer.param_groups)
    run, groups = core.run.read(), list(zip(optimizer.param_groups, core.roster.groups, strict=True))
    if not core.recipe.tables["schedule"]:
        return [_base(core, group, entries, run["step"]) for group, entries in groups]
    bases = [_base(core, group, entries, run["settled"]) for group, entries in groups]
    # The step keeps the rate of the first parameter that it trains, from which the schedule's factor follows.
    trained = ((group, [e]) for group, entries in groups for e in entries if optimizer.state.get(e.param))
    if (found := next(trained, None)) is None:
        return [0.0] * len(groups)
    first = _base(core, *found, run["settled"])
    return [base and (run["lr"] * (base / first) if first else math.nan) for base in bases]


def _base(core: Core, group: Group, entries: list[Entry], step: float) -> float:
    """The rate of these parameters of a group before the schedule."""
    if core.keeps_groups:
        # There the group's `lr_scale` is the user's own.
        group = group | {LR_SCALE: 1.0} | _groups.common_overrides(core.recipe, entries)[0]
    rate = group["lr"]
    if isinstance(rate, str):
        rate = _groups.defaults(core.recipe, {"lr": re.sub(r"\bstep\b", str(int(step)), rate)})["lr"]
    return float(rate) * float(group.get(LR_SCALE, 1))
