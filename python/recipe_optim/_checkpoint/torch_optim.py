"""Writes state dicts that torch.optim can load."""

from typing import Any

import torch
from torch.optim import Optimizer

from .._config.hypers import LR_SCALE, RECIPE_KEY, Group, in_group_spelling, rate_keys
from .._params.choices import common_overrides, resolve_choices
from .._params.layout import COUNT
from .._params.registry import ParamEntry
from .._state.access import state_as_fp32
from .._state.formats import SCALE, without_scale
from .._step.controller import StepController
from .._torch.distributed import local
from ..errors import _warn
from .peers import CODES, write_state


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


def _with_tuples(values: Group, rules: set[str]) -> Group:
    """Three of torch's classes keep tuples for what a rule numbers, and need keys that it lacks."""
    classes: dict[str, Any] = {"adafactor": torch.optim.Adafactor, "muon": torch.optim.Muon, "rprop": torch.optim.Rprop}
    if len(rules) != 1 or (kind := classes.get(min(rules))) is None:
        return values
    values = dict(values)
    defaults: Group = kind([torch.zeros(1, 1, device="cpu")]).defaults
    for key, default in defaults.items():
        if isinstance(default, tuple) and key not in values:
            stem = key if f"{key}1" in values else key.removesuffix("s")
            values[key] = tuple(values.pop(f"{stem}{n}", item) for n, item in enumerate(default, 1))
    return defaults | values | {key: int(values[key]) for key in ["ns_steps"] if key in values}


def _indices(opt: Optimizer) -> dict[int, int]:
    """Each parameter's key in a state dict, by its id."""
    return {id(param): n for n, param in enumerate(p for group in opt.param_groups for p in group["params"])}


def export_to_torch(opt: Optimizer, controller: StepController) -> dict[str, Any]:
    """The state dict of the torch.optim optimizer that has the same rule and groups."""
    controller.registry.follow(opt.param_groups)
    index = _indices(opt)
    states, groups = {}, []
    for layout in controller.with_state(opt).own if opt.state else ():
        state = opt.state[layout.param]
        if count := int(state[COUNT]):
            names = [part.name for part in layout.parts or () if part.resets and part.per != "group"]
            values = {name: state_as_fp32(layout, state, name) for name in names}
            states[index[id(layout.param)]] = write_state(layout, {COUNT: count, **values})
    for group, entries in zip(opt.param_groups, controller.registry.groups, strict=True):
        in_force, factor = _in_force(controller, group, entries)
        values = {key: value for key, value in in_force.items() if key != RECIPE_KEY}
        for key in rate_keys(values):
            values[key] = values[key] * factor
        values = _with_tuples(values, {choice.rule for choice in resolve_choices(controller.recipe, entries)})
        groups.append({**values, "params": [index[id(param)] for param in group["params"]]})
    return {"state": states, "param_groups": groups}


def make_readable_by_torch(opt: Optimizer, controller: StepController, packed: dict[str, Any]) -> None:
    """Puts a whole state dict of this package's in a form that torch's class loads too, and that loses nothing."""
    index = _indices(opt)
    for layout in controller.lay_out(opt).own if packed["state"] else ():
        if COUNT not in (state := packed["state"].get(key := index[id(layout.param)], {})):
            continue
        own = {part.name for part in layout.parts or () if part.resets}
        rest = [value for name, value in state.items() if name not in own]
        if all(name in layout.names for name in state) and not any(local(value).any() for value in rest):
            # It has had no update, and torch has start values of its own.
            del packed["state"][key]
        else:
            # torch would take 8-bit codes for values. Under another name they make it fail.
            coded = {without_scale(name) for name in state if str(name).endswith(SCALE)}
            named = {name + CODES * (name in coded): value for name, value in state.items()}
            packed["state"][key] = write_state(layout, named)
