"""Loads state dicts: this package's own, torch.optim's and GradScaler's. All of one is loaded, or nothing."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _groups, _native, _record, _saved_state, _state
from ._changes import Changes
from ._core import Core
from ._groups import KEY
from ._recipe import Recipe
from ._record import Record
from ._roster import Entry, Group, plain_name
from ._saved_groups import Loader, Place
from ._saving import SCALER_KEYS
from ._survey import COUNT, Slot
from .errors import ParameterError, _warn


def load(opt: Optimizer, core: Core, saved: Any) -> None:
    if isinstance(saved, Mapping) and not saved:
        return  # A disabled GradScaler's.
    core.invalidate()
    is_scaler = isinstance(saved, Mapping) and "scale" in saved and "_growth_tracker" in saved
    for warning in dict.fromkeys(_load_scaler(core, saved) if is_scaler else _load_optimizer(opt, core, saved)):
        _warn(warning)


def _reconcile(recipe: Recipe, tables: Any) -> tuple[Recipe, list[str]]:
    native, differences = recipe.native.reconcile(json.dumps(tables, default=str))

    def is_in_groups(key: str, is_adopted: bool) -> bool:
        """The groups decide those values, and have warnings of their own."""
        table, _, name = key.partition(".")
        return (table == "optimizer" and name in recipe.hypers) or (table == "group" and is_adopted)

    return Recipe(native), [warning for key, is_adopted, warning in differences if not is_in_groups(key, is_adopted)]


def _load_scaler(core: Core, saved: Mapping[str, Any]) -> list[str]:
    if not (scaler := core.recipe.tables["scaler"]):
        raise ParameterError(f"this is a GradScaler's state, and `{core.recipe.name}` has no [scaler] to take it")
    for theirs, ours in (("scale", "scale"), ("_growth_tracker", "growth_count")):
        _native.check_variable(ours, theirs, saved[theirs])
    factors = {ours: saved[theirs] for theirs, ours in SCALER_KEYS.items() if theirs in saved}
    recipe, warnings = _reconcile(core.recipe, core.recipe.tables | {"scaler": scaler | factors})
    numbers = {"scale": recipe.native.clamp_scale(saved["scale"]), "growth_count": saved["_growth_tracker"]}
    changes = Changes()
    core.run.write(changes, core.run.export() | numbers)
    changes.set(core, recipe=recipe)
    changes.add(core.publish_scaler)
    changes.commit()
    return warnings


def _match(core: Core, groups: list[Group], order: list[int] | None) -> dict[Entry, Place]:
    """Each parameter's key in a state dict, and its group there: by name if both sides have names."""
    saved = [Place(key, n) for n, group in enumerate(groups) for key in group["params"]]
    names = [name for group in groups for name in group.get("param_names", ())]
    entries, by_name = core.roster.entries, {name: e for e in core.roster.entries for name in e.names}
    if all(isinstance(key, str) for key, _ in saved):
        # torch.distributed.checkpoint has put the model's own names there, in the order of the live groups.
        names = [key for key, _ in saved] if all(plain_name(key) in by_name for key, _ in saved) else []
        entries, order = [entry for group in core.roster.groups for entry in group], None
    if len(names) == len(saved) > 0 and all(entry.names for entry in entries):
        found = {}
        for name, place in zip(map(str, names), saved, strict=True):
            if (entry := by_name.get(name) or by_name.get(plain_name(name))) is None:
                raise ParameterError(f"the state dict has `{name}`, which is no parameter of this optimizer")
            found[entry] = place
        if missing := [entry.label for entry in entries if entry not in found and entry.param.requires_grad]:
            raise ParameterError(f"the state dict has no parameter called `{missing[0]}`")
        return found
    if order is not None and len(order) == len(saved):
        saved = [place for _, place in sorted(zip(order, saved, strict=True), key=lambda pair: pair[0])]
    if len(saved) != len(entries):
        entries = [entry for entry in entries if entry.param.requires_grad]
    if len(saved) != len(entries):
        raise ParameterError(f"the state dict has {len(saved)} parameters, and the optimizer {len(entries)}")
    return dict(zip(entries, saved, strict=True))


def _parts(saved: Any) -> tuple[Mapping[Any, Any], list[Group]]:
    states, groups = (saved.get("state"), saved.get("param_groups")) if isinstance(saved, Mapping) else (None, None)
    groups = list(groups) if isinstance(groups, list | tuple) else [None]
    if isinstance(states, Mapping) and all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
        return states, groups
    raise ParameterError("this is no state dict of an optimizer or a GradScaler: it lacks `state` or `param_groups`")


def _own_tables(core: Core, record: Record) -> dict[str, Any]:
    """A `[scaler]` that came from `share_scaler` will do so again."""
    return record.recipe | {"scaler": False} if record.shares_scaler and not core.has_scaler else record.recipe


def _check_order(slots: list[Slot], given: list[dict[str, Any]], saved: list[Group]) -> None:
    """torch's state dicts seldom have names, and list parameters group by group."""
    if any("param_names" in group for group in saved) and all(slot.entry and slot.entry.names for slot in slots):
        return
    for slot, values in zip(slots, given, strict=True):
        if _state.is_resized(slot, values):
            shape = next((tuple(v.shape) for v in values.values() if isinstance(v, Tensor) and v.ndim), ())
            raise ParameterError(
                f"the state that falls to `{slot.label}` has the shape {shape}, not {tuple(slot.param.shape)}. Without "
                "names on both sides, parameters are matched by their order, group by group. Give RecipeOptimizer the "
                "same parameter groups as torch's optimizer had, or add `param_names` to the state dict's groups"
            )


def _load_optimizer(opt: Optimizer, core: Core, saved: Any) -> list[str]:
    states, groups = _parts(saved)
    core.roster.follow(opt.param_groups)
    record = _record.read(groups)
    places = _match(core, groups, record.order if record else None)
    recipe, warnings = (core.recipe, []) if record is None else _reconcile(core.recipe, _own_tables(core, record))
    loader = Loader(recipe, groups, places, record)
    new_groups = (loader.kept if core.keeps_groups else loader.split)(opt.param_groups, core.roster.groups)
    warnings = loader.warnings + warnings + (recipe.native.edited_rules(record.rules) if record else [])

    parts = {entry: _saved_state.split(entry.label, states.get(key, {}), record) for entry, (key, _) in places.items()}
    has_state = [entry.param for entry, (own, _) in parts.items() if own]
    found = core.survey_with(has_state, recipe, new_groups, is_early=not has_state)
    slots, changes = found.own if has_state else [], Changes()
    given = [parts[slot.entry][0] if slot.entry in parts else {} for slot in slots]
    for slot, values in zip(slots, given, strict=True):
        _saved_state.check_names(slot, values, record)
    if record is None:
        _check_order(slots, given, groups)
    changes.set(core, remainders=[])
    if record is not None and has_state:
        _saved_state.check_codes(found, given, recipe, record)
        remainders, lost = _saved_state.take_remainders(found, given, record)
        changes.set(core, remainders=remainders)
        warnings += lost
    _forget_others(opt, {slot.param: slot.names for slot in slots}, changes)
    if has_state:
        warnings += _state.conform(found, opt.state, changes, given)
    for entry, (_, extras) in parts.items():
        if extras:
            changes.add(
                _add_extras, opt, entry.param, {k: _saved_state.copied(v, entry.param) for k, v in extras.items()}
            )
    keys = {key for group in groups for key in group["params"]}
    if record is not None and not all(isinstance(key, str) for key in keys):
        others = {key: value for key, value in states.items() if isinstance(key, str)}
        changes.add(opt.state.update, {key: _saved_state.copied(value, None) for key, value in others.items()})

    for own, new in zip(opt.param_groups, new_groups, strict=False):
        changes.add(_groups.update, own, new)
    changes.add(opt.param_groups.__setitem__, slice(len(opt.param_groups), None), new_groups[len(opt.param_groups) :])
    changes.set(core, recipe=recipe, found=None, reported=set(), is_scaled_outside=False)
    # Ranks may load in turn, so they compare at the next step.
    changes.set(core, has_local_clock=record is None and core.process_group is not None)
    changes.add(core.group_guard.forget)
    changes.add(core.expect_values, opt)
    run = _own_run(record) if record else _torch_run(core, given)
    if record is None and any(isinstance(n := own.get(COUNT), Tensor) and n.dtype == torch.int64 for own in given):
        warnings.append(
            f"the state dict's groups have lost their `{KEY}` entry, so the loss scale and the rules' run-level state "
            "are not restored, and the clock is set to the largest update count"
        )
    core.adopt(found, changes, (run, recipe))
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


def _torch_run(core: Core, given: list[dict[str, Any]]) -> dict[str, Any]:
    steps = max((float(values.get(COUNT, 0)) for values in given), default=0.0)
    return core.run.native.after_foreign_steps(core.run.row(), steps)
