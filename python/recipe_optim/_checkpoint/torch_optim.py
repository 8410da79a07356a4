"""Exports a state dict for torch.optim."""

from typing import Any

import torch
from torch.optim import Optimizer

from .._config.hypers import LR_SCALE, RECIPE_KEY, Group, in_group_spelling, rate_keys
from .._params.choices import common_overrides
from .._params.layout import COUNT
from .._params.registry import ParamEntry
from .._state.access import state_as_fp32
from .._step.controller import StepController
from ..errors import _warn


def _in_force(controller: StepController, group: Group, entries: list[ParamEntry]) -> tuple[Group, float]:
    """A group's values with what the recipe overrides for all its parameters, and the factor of its rate."""
    if not controller.keeps_groups:
        return {key: value for key, value in group.items() if key != LR_SCALE}, group.get(LR_SCALE, 1)
    common, lost = common_overrides(controller.recipe, entries)
    if lost:
        _warn(
            f"the recipe's [[group]]s give some parameters of the group with `{entries[0].label}` another `{lost[0]}`, "
            "and torch's optimizer will use the group's for all. Give those a parameter group of their own"
        )
    factor = common.pop(LR_SCALE, 1)
    return group | in_group_spelling(group, common), factor


def export_to_torch(opt: Optimizer, controller: StepController) -> dict[str, Any]:
    """The state dict of the torch.optim optimizer that has the same rule and groups."""
    controller.registry.follow(opt.param_groups)
    index = {id(param): n for n, param in enumerate(p for group in opt.param_groups for p in group["params"])}
    states, groups = {}, []
    for layout in controller.with_state(opt).own if opt.state else ():
        state = opt.state[layout.param]
        if count := int(state[COUNT]):
            names = [part.name for part in layout.parts or () if part.resets and part.per != "group"]
            values = {name: state_as_fp32(layout, state, name) for name in names}
            states[index[id(layout.param)]] = {COUNT: torch.tensor(float(count), device="cpu"), **values}
    for group, entries in zip(opt.param_groups, controller.registry.groups, strict=True):
        in_force, factor = _in_force(controller, group, entries)
        values = {key: value for key, value in in_force.items() if key != RECIPE_KEY}
        for key in rate_keys(values):
            values[key] = values[key] * factor
        groups.append({**values, "params": [index[id(param)] for param in group["params"]]})
    return {"state": states, "param_groups": groups}
