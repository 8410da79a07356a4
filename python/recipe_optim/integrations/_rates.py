"""The learning rates that groups really get. A group's `lr` is only the base, and may be a formula."""

import math
import re

from .. import _groups
from .._roster import Group
from ..optimizer import RecipeOptimizer


def group_rates(optimizer: RecipeOptimizer) -> list[float]:
    """Each group's rate, with its `lr_scale`. It waits for the device.

    Under a [schedule] they are those of the last applied step, and otherwise those of the next.
    """
    core, groups = optimizer._core, optimizer.param_groups
    run = core.run.read()
    if not core.recipe.tables["schedule"]:
        return [_base(optimizer, group, run["step"]) for group in groups]
    bases = [_base(optimizer, group, run["settled"]) for group in groups]
    # The step keeps the rate of the first parameter that it trains, from which the schedule's factor follows.
    first = _first_base(optimizer, run["settled"])
    if first is None:
        return [0.0] * len(groups)
    return [base and (run["lr"] * (base / first) if first else math.nan) for base in bases]


def _first_base(optimizer: RecipeOptimizer, step: float) -> float | None:
    core = optimizer._core
    core.roster.follow(optimizer.param_groups)
    pairs = zip(optimizer.param_groups, core.roster.groups, strict=True)
    trained = ((e, group) for group, entries in pairs for e in entries if optimizer.state.get(e.param))
    if (first := next(trained, None)) is None:
        return None
    entry, group = first
    if not core.keeps_groups:
        return _base(optimizer, group, step)
    fixed = _groups.resolve(core.recipe, [entry])[0].fixed
    return _base(optimizer, group | fixed, step) * float(fixed.get("lr_scale", 1))


def _base(optimizer: RecipeOptimizer, group: Group, step: float) -> float:
    rate = group["lr"]
    if isinstance(rate, str):
        rate = _groups.defaults(optimizer._core.recipe, {"lr": re.sub(r"\bstep\b", str(int(step)), rate)})["lr"]
    # In a group that is kept, the key is the user's own.
    return float(rate) * (1 if optimizer._core.keeps_groups else float(group.get("lr_scale", 1)))
