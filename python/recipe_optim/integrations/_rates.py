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
    # The step keeps the rate of the first group that it trains, from which the schedule's factor follows.
    first = next((base for group, base in zip(groups, bases, strict=True) if _is_trained(optimizer, group)), None)
    if first is None:
        return [0.0] * len(groups)
    return [base and (run["lr"] * (base / first) if first else math.nan) for base in bases]


def _is_trained(optimizer: RecipeOptimizer, group: Group) -> bool:
    return any(optimizer.state.get(param) for param in group["params"])


def _base(optimizer: RecipeOptimizer, group: Group, step: float) -> float:
    rate = group["lr"]
    if isinstance(rate, str):
        rate = _groups.defaults(optimizer._core.recipe, {"lr": re.sub(r"\bstep\b", str(int(step)), rate)})["lr"]
    return float(rate) * float(group.get("lr_scale", 1))
