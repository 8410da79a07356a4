"""Loads state dicts: this package's own, torch.optim's and GradScaler's. All of one is loaded, or nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._changes import Changes
from .._config.hypers import RECIPE_KEY, Group, update_group
from .._params.layout import COUNT
from .._state.access import TRAIN_WEIGHTS
from .._state.conform import conform_state
from .._step.controller import StepController
from ..errors import ParameterError, _warn
from .grad_scaler import load_scaler
from .matching import check_order, match_params, reconcile_recipe
from .peers import eps_warnings, has_been_through_torch, read_state, without_own_entries
from .record import Record, read_record
from .saved_groups import GroupLoader
from .saved_state import check_codes, check_names, copy_extra, separate_extras, take_remainders


def load_any_state_dict(opt: Optimizer, controller: StepController, saved: Any) -> None:
    """Tells from its keys whose state dict this is, and loads it."""
    if isinstance(saved, Mapping) and not saved:
        return  # A disabled GradScaler's.
    controller.invalidate()
    is_scaler = isinstance(saved, Mapping) and "scale" in saved and "_growth_tracker" in saved
    for warning in dict.fromkeys(
        load_scaler(controller, saved) if is_scaler else _load_optimizer(opt, controller, saved)
    ):
        _warn(warning)


def _parts(saved: Any) -> tuple[Mapping[Any, Any], list[Group]]:
    states, groups = (saved.get("state"), saved.get("param_groups")) if isinstance(saved, Mapping) else (None, None)
    groups = list(groups) if isinstance(groups, list | tuple) else [None]
    if isinstance(states, Mapping) and all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
        return states, groups
    raise ParameterError("this is no state dict of an optimizer or a GradScaler: it lacks `state` or `param_groups`")


def _own_tables(controller: StepController, record: Record) -> dict[str, Any]:
    """A `[scaler]` that came from `share_scaler` will do so again."""
    return record.recipe | {"scaler": False} if record.shares_scaler and not controller.has_scaler else record.recipe


def _load_optimizer(opt: Optimizer, controller: StepController, saved: Any) -> list[str]:
    states, groups = _parts(saved)
    controller.registry.follow(opt.param_groups)
    record = read_record(groups)
    if record is not None and controller.torch_defaults is not None and has_been_through_torch(states, record):
        (states, groups), record = without_own_entries(states, groups), None
    places = match_params(controller, groups, record)
    # A state dict for one rule leaves the other rules' parameters as they are.
    others = [e for e in controller.registry.entries if record is None and e not in places and e.param.requires_grad]
    recipe, warnings = (
        (controller.recipe, [])
        if record is None
        else reconcile_recipe(controller.recipe, _own_tables(controller, record))
    )
    loader = GroupLoader(recipe, groups, places, record, is_whole=not others)
    load = loader.as_in_torch if controller.torch_defaults else loader.kept if controller.keeps_groups else loader.split
    new_groups = load(opt.param_groups, controller.registry.groups)
    warnings = loader.warnings + warnings + (recipe.native.edited_rules(record.rules) if record else [])

    parts = {entry: separate_extras(entry.label, states.get(key, {}), record) for entry, (key, _) in places.items()}
    parts |= {entry: (dict(opt.state.get(entry.param, {})), {}) for entry in others}
    has_state = [entry.param for entry, (own, _) in parts.items() if own]
    model_layout = controller.lay_out_with(has_state, recipe, new_groups, is_early=not has_state)
    layouts, changes = model_layout.own if has_state else [], Changes()
    given = [parts[layout.entry][0] if layout.entry in parts else {} for layout in layouts]
    given = [read_state(layout, values) for layout, values in zip(layouts, given, strict=True)]
    if record is None:
        for layout, values in zip(layouts, given, strict=True):
            # timm's Adan has one count for a whole group.
            if values and layout.entry in places and COUNT in (group := groups[places[layout.entry].group]):
                values.setdefault(COUNT, group[COUNT])
        warnings += eps_warnings(groups, [entry.param for entry in places])
    for layout, values in zip(layouts, given, strict=True):
        check_names(layout, values, record)
    if record is None:
        check_order(layouts, given, groups)
    changes.set(controller, remainders=[])
    if record is not None and has_state:
        check_codes(model_layout, given, recipe, record)
        remainders, lost = take_remainders(model_layout, given, record)
        changes.set(controller, remainders=remainders)
        warnings += lost
    _forget_others(opt, {layout.param: layout.names for layout in layouts}, changes)
    if has_state:
        warnings += conform_state(model_layout, opt.state, changes, given)
    for entry, (_, extras) in parts.items():
        if extras:
            changes.add(_add_extras, opt, entry.param, {k: copy_extra(v, entry.param) for k, v in extras.items()})
    keys = {key for group in groups for key in group["params"]}
    if record is not None and not all(isinstance(key, str) for key in keys):
        wrappers = {key: value for key, value in states.items() if isinstance(key, str)}
        changes.add(opt.state.update, {key: copy_extra(value, None) for key, value in wrappers.items()})

    for own, new in zip(opt.param_groups, new_groups, strict=False):
        changes.add(update_group, own, new)
    changes.add(opt.param_groups.__setitem__, slice(len(opt.param_groups), None), new_groups[len(opt.param_groups) :])
    changes.set(controller, recipe=recipe, model_layout=None, reported=set(), is_scaled_outside=False)
    # Ranks may load in turn, so they compare at the next step.
    changes.set(controller, has_local_clock=record is None and controller.process_group is not None)
    changes.set(controller, is_evaluating=any(TRAIN_WEIGHTS in extras for _, extras in parts.values()))
    changes.add(controller.group_checker.forget)
    changes.add(controller.registry.follow, opt.param_groups)
    changes.add(controller.expect_values, opt)
    run = _own_run(record) if record else _torch_run(controller, given)
    counts = [parts[entry][0].get(COUNT) for entry in places]
    if record is None and any(isinstance(count, Tensor) and count.dtype == torch.int64 for count in counts):
        warnings.append(
            f"the state dict's groups have lost their `{RECIPE_KEY}` entry, so the loss scale and the rules' "
            "run-level state are not restored, and the clock is set to the largest update count"
        )
    controller.adopt(model_layout, changes, (run, recipe))
    return warnings


def _forget_others(opt: Optimizer, names: dict[Tensor, set[str]], changes: Changes) -> None:
    """Drops all state but the tensors that are loaded in place."""
    for key, state in opt.state.items():
        if key not in names:
            changes.drop(opt.state, key)
        elif isinstance(state, dict):
            for name in state.keys() - names[key]:
                changes.drop(state, name)


def _add_extras(opt: Optimizer, param: Tensor, extras: dict[str, Any]) -> None:
    opt.state.setdefault(param, {}).update(extras)


def _own_run(record: Record) -> dict[str, Any]:
    """A run without a scaler has no scale to go on from."""
    return {name: value for name, value in record.run.items() if name != "scale" or record.recipe.get("scaler")}


def _torch_run(controller: StepController, given: list[dict[str, Any]]) -> dict[str, Any]:
    steps = max((float(values.get(COUNT, 0)) for values in given), default=0.0)
    return controller.variables.native.after_foreign_steps(controller.variables.row(), steps)
