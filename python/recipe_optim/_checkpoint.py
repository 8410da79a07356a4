"""State dicts: this package's own, torch.optim's and GradScaler's. `docs/pytorch.md` has the format."""

import copy
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from . import _groups, _state
from ._core import Core
from ._groups import KEY, STRUCTURE
from ._ranks import is_dtensor
from ._recipe import Recipe
from ._roster import Entry, Group, plain_name
from ._state import COUNT, REMAINDER, THRESHOLD
from ._survey import Slot, Survey
from .errors import ParameterError, _warn

FORMAT = 1

#: GradScaler's names for the recipe's.
_SCALER_KEYS = {"growth_factor": "growth", "backoff_factor": "backoff", "growth_interval": "growth_interval"}
#: What torch.optim keeps in a group to choose its own code.
_TORCH_ONLY = ("foreach", "fused", "capturable", "differentiable", "maximize", "amsgrad", "decoupled_weight_decay")


def complete(opt: Optimizer, core: Core, packed: dict[str, Any]) -> None:
    """Adds the run to what `Optimizer.state_dict` has made."""
    core.roster.follow(opt.param_groups)
    order = [entry.position for group in core.roster.groups for entry in group]
    run = json.dumps({"format": FORMAT, "recipe": core.recipe.tables, "run": core.run.export(), "order": order})
    for group in packed["param_groups"]:
        group[KEY] = run
    packed["state"] = {key: detached(state) for key, state in packed["state"].items() if state}
    for state in packed["state"].values():
        # Neither NCCL nor gloo can gather int16, and a full state dict is made by gathering.
        rest = state.get(REMAINDER)
        if rest is not None and rest.dtype == torch.int16 and (is_dtensor(rest) or core.process_group is not None):
            state[REMAINDER] = rest.to(torch.int32)


def detached(state: dict[str, Any]) -> dict[str, Any]:
    """A parameter's state without views of the step's own memory, which torch.save would store whole."""
    numbers = [name for name in (COUNT, THRESHOLD) if isinstance(state.get(name), torch.Tensor)]
    return state | {name: state[name].clone() for name in numbers}


def export(opt: Optimizer, core: Core) -> dict[str, Any]:
    """The state dict of the torch.optim optimizer that has the same rule and groups."""
    index = {id(param): n for n, param in enumerate(p for group in opt.param_groups for p in group["params"])}
    states, groups = {}, []
    for slot in core.with_state(opt).own if opt.state else ():
        state = opt.state[slot.param]
        if count := int(state[COUNT]):
            names = [part.name for part in slot.parts or () if part.resets and part.per != "group"]
            values = {name: _state.plain(slot, state, name) for name in names}
            states[index[id(slot.param)]] = {COUNT: torch.tensor(float(count), device="cpu"), **values}
    for group in opt.param_groups:
        values = {key: value for key, value in group.items() if key not in (KEY, "lr_scale", "params")}
        for key in [key for key in ("lr", "initial_lr") if key in values and not isinstance(values[key], str)]:
            values[key] = values[key] * group.get("lr_scale", 1)
        groups.append({**values, "params": [index[id(param)] for param in group["params"]]})
    return {"state": states, "param_groups": groups}


def export_scaler(core: Core) -> dict[str, Any]:
    if not (scaler := core.recipe.tables["scaler"]):
        return {}
    run, factors = core.run.read(), {theirs: scaler[ours] for theirs, ours in _SCALER_KEYS.items()}
    return {"scale": run["scale"], **factors, "_growth_tracker": int(run["growth_count"])}


def _number(name: str, value: Any) -> float:
    if isinstance(value, int | float) and math.isfinite(value) and 0 <= value < 2**128:
        return float(value)
    raise ParameterError(f"the state dict's `{name}` is {value!r}, which is no count or scale")


def _reconcile(recipe: Recipe, tables: Any) -> tuple[Recipe, list[str]]:
    native, warnings = recipe.native.reconcile(json.dumps(tables, default=str))
    # The groups hold those values too, and have warnings of their own.
    repeated = [w for w in warnings if w.startswith(("`optimizer.", "`group.")) and w.endswith("checkpoint's is used")]
    return Recipe(native), [warning for warning in warnings if warning not in repeated]


def _load_scaler(core: Core, saved: Mapping[str, Any]) -> None:
    if not (scaler := core.recipe.tables["scaler"]):
        raise ParameterError(f"this is a GradScaler's state, and `{core.recipe.name}` has no [scaler] to take it")
    scale, count = _number("scale", saved["scale"]), _number("_growth_tracker", saved["_growth_tracker"])
    factors = {ours: saved[theirs] for theirs, ours in _SCALER_KEYS.items() if theirs in saved}
    core.recipe, warnings = _reconcile(core.recipe, core.recipe.tables | {"scaler": scaler | factors})
    core.run.write(core.run.export() | {"scale": core.recipe.clamp_scale(scale), "growth_count": count})
    for warning in warnings:
        _warn(warning)


def _read_run(groups: list[Group]) -> dict[str, Any] | None:
    """What `complete` added, or None for torch.optim's state dict."""
    text = next((group[KEY] for group in groups if KEY in group), None)
    if text is None:
        return None
    try:
        run: dict[str, Any] = json.loads(text)
        if run["format"] != FORMAT:
            raise ParameterError(f"the state dict has format {run['format']!r}, and this version reads {FORMAT}")
        for name in ("scale", "step", "applied", "calls", "stalls", "skipped_total"):
            _number(name, run["run"][name])
        run["order"], run["recipe"] = [int(position) for position in run["order"]], dict(run["recipe"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ParameterError(f"the state dict's `{KEY}` entry is damaged ({error!r})") from None
    return run


def _match(core: Core, groups: list[Group], order: list[int] | None) -> dict[Entry, tuple[Any, int]]:
    """Each parameter's key in a state dict, and its group there: by name if both sides have names."""
    saved = [(key, n) for n, group in enumerate(groups) for key in group["params"]]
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


def _merge(recipe: Recipe, own: Group, saved: Group, is_torch: bool) -> tuple[dict[str, Any], list[str]]:
    """A live group's values after loading, and warnings."""
    if is_torch and saved.get("maximize"):
        raise ParameterError("the state dict has maximize=True, and a recipe minimises: negate the loss")
    dropped = (*STRUCTURE, "steps", *(key for key in _TORCH_ONLY if is_torch and key not in recipe.hypers))
    values = copy.deepcopy({key: value for key, value in saved.items() if key not in dropped})
    if is_torch and recipe.tables["schedule"] and "initial_lr" in values:
        values["lr"] = values.pop("initial_lr")
    if is_torch:
        values["lr_scale"] = 1.0
    kept = {key: value for key, value in own.items() if key not in ("params", "param_names")}
    return kept | values, _groups.differences(recipe, own, values)


def _regroup(
    opt: Optimizer, core: Core, groups: list[Group], places: dict[Entry, tuple[Any, int]], is_torch: bool
) -> tuple[list[Group], list[str]]:
    """The groups after loading. One whose parameters had different values is split, and its rest comes last."""
    firsts, rests, warnings = [], [], []
    for n, (own, entries) in enumerate(zip(opt.param_groups, core.roster.groups, strict=True)):
        sources = [places[entry][1] for entry in entries if entry in places]
        source = sources[0] if sources else n if len(groups) == len(opt.param_groups) else None
        merged = {s: _merge(core.recipe, own, {} if s is None else groups[s], is_torch) for s in [source, *sources]}
        keys = {s: repr(_groups.settings(core.recipe, values)) for s, (values, _) in merged.items()}
        parts: dict[str, tuple[list[Entry], dict[str, Any]]] = {keys[source]: ([], merged[source][0])}
        for entry in entries:
            origin = places[entry][1] if entry in places else source
            parts.setdefault(keys[origin], ([], merged[origin][0]))[0].append(entry)
        first, *others = (_groups.assemble(*part) for part in parts.values())
        firsts.append(first)
        rests += others
        warnings += [warning for _, found in merged.values() for warning in found]
    return firsts + rests, warnings


def _check_state(slot: Slot, state: Any, is_torch: bool) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise ParameterError(f"the state of `{slot.label}` is {type(state).__name__}, not a dict")
    values = {name: value for name, value in state.items() if value is not None}
    names = {part.name for part in slot.parts or ()} | {COUNT, THRESHOLD, REMAINDER}
    why = "it was made with another rule or other blocks"
    if stray := [name for name in values if str(name).removesuffix(".scale") not in names]:
        raise ParameterError(f"the state dict's `{stray[0]}` for `{slot.label}` has no place here: {why}")
    needed = [part.name for part in slot.parts or () if part.resets and part.per != "group"]
    if values and (missing := [name for name in needed if name not in values]):
        raise ParameterError(f"the state dict has no `{missing[0]}` for `{slot.label}`: {why}")
    # torch's SGD keeps no count, and has a buffer once it has taken a step.
    return {COUNT: 1, **values} if is_torch and values else values


def _states(
    found: Survey, saved: Mapping[Any, Any], places: dict[Entry, tuple[Any, int]], is_torch: bool
) -> list[Mapping[str, Any]]:
    keys = [places[slot.entry][0] if slot.entry in places else None for slot in found.own]
    return [_check_state(slot, saved.get(key, {}), is_torch) for slot, key in zip(found.own, keys, strict=True)]


def load(opt: Optimizer, core: Core, saved: Any) -> None:
    """Nothing changes unless all of it fits."""
    core.invalidate()
    if isinstance(saved, Mapping) and "scale" in saved and "_growth_tracker" in saved:
        return _load_scaler(core, saved)
    states, groups = (saved.get("state"), saved.get("param_groups")) if isinstance(saved, Mapping) else (None, None)
    is_listed = isinstance(groups, list | tuple) and all(
        isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups
    )
    if not isinstance(states, Mapping) or not is_listed or groups is None:
        raise ParameterError(
            "this is no state dict of an optimizer or a GradScaler: it lacks `state` or `param_groups`"
        )
    core.roster.follow(opt.param_groups)
    run = _read_run(groups)
    places = _match(core, groups, run["order"] if run else None)
    new_groups, warnings = _regroup(opt, core, groups, places, run is None)
    recipe, more = (core.recipe, []) if run is None else _reconcile(core.recipe, run["recipe"])
    has_state = [entry.param for entry, (key, _) in places.items() if states.get(key)]
    found = core.survey_with(has_state, recipe, new_groups, is_early=not has_state)
    given = _states(found, states, places, run is None)
    if has_state:
        _state.conform(found, opt.state, given)
    loaded = {id(slot.param) for slot in found.own if has_state}
    for param in [param for param in opt.state if id(param) not in loaded]:
        del opt.state[param]

    for own, new in zip(opt.param_groups, new_groups, strict=False):
        _groups.update(own, new)
    opt.param_groups.extend(new_groups[len(opt.param_groups) :])
    core.recipe = recipe
    core.run.arrange(found.variables, [slot.spec["label"] for slot in found.trained], found.device)
    if run is None:
        steps = max((float(opt.state[slot.param][COUNT]) for slot in found.own if has_state), default=0.0)
        clock = {"step": steps, "applied": steps, "calls": steps, "settled": max(steps - 1, 0.0)}
        core.run.write(core.run.export() | clock)
    else:
        core.run.write(
            run["run"] | {"scale": recipe.clamp_scale(run["run"]["scale"] if run["recipe"].get("scaler") else None)}
        )
    for warning in dict.fromkeys(warnings + more):
        _warn(warning)
