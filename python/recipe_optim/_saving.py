"""Writes state dicts: this package's own, torch.optim's and GradScaler's. `docs/pytorch.md` has the format."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _callers, _groups, _ranks, _record, _state
from ._core import Core
from ._groups import KEY, LR_SCALE
from ._recipe import DTYPE_NAMES
from ._roster import Entry, Group
from ._state import REMAINDER
from ._survey import COUNT, THRESHOLD
from .errors import _warn

#: GradScaler's names for the recipe's.
SCALER_KEYS = {"growth_factor": "growth", "backoff_factor": "backoff", "growth_interval": "growth_interval"}


def prepare(opt: Optimizer, core: Core) -> None:
    core.add_remainders(False)
    if _callers.is_distributed_checkpoint():
        # It loads into a state dict, and so only what that has. While there are gradients it makes no state itself.
        core.with_state(opt)
        core.mark_groups(opt)


def complete(opt: Optimizer, core: Core, packed: dict[str, Any]) -> None:
    """Adds the run to what `Optimizer.state_dict` has made."""
    core.roster.follow(opt.param_groups)
    entries = [entry for group in core.roster.groups for entry in group]
    states = {entry: state for entry in entries if isinstance(state := opt.state.get(entry.param), dict)}
    extras = {str(name) for state in states.values() for name in state} - core.state_names
    halves = {DTYPE_NAMES.get(e.param.dtype, "fp32") for e, state in states.items() if REMAINDER in state} - {"fp32"}
    record = _record.write(core, sorted(extras), sorted(halves))
    for group in packed["param_groups"]:
        group[KEY] = record
    is_flat = _ranks.is_fsdp1(entry.param for entry in entries)
    packed["state"] = {
        key: _movable(detached(state), core, is_flat) if isinstance(state, dict) else state
        for key, state in packed["state"].items()
        if not isinstance(state, dict) or state
    }
    if packed["state"] and any(group.get("frozen") for group in core.recipe.tables.get("group") or ()):
        # torch.distributed.checkpoint wants an entry for each parameter that requires a gradient.
        for key, (entry, choice) in enumerate(zip(entries, _groups.resolve(core.recipe, entries), strict=True)):
            if choice.is_frozen and entry.param.requires_grad:
                packed["state"].setdefault(key, {})


def _movable(state: dict[str, Any], core: Core, is_flat: bool) -> dict[str, Any]:
    """A state in types that torch can gather into a full state dict. Each holds the values exactly."""
    if is_flat:
        # FullyShardedDataParallel takes only one type for all of a parameter's tensors.
        return state | {name: v.float() for name, v in state.items() if name in core.state_names and v.ndim}
    # Neither NCCL nor gloo can gather int16.
    rest = state.get(REMAINDER)
    if rest is not None and rest.dtype == torch.int16 and (_ranks.is_dtensor(rest) or core.process_group is not None):
        return state | {REMAINDER: rest.to(torch.int32)}
    return state


def detached(state: Any) -> Any:
    """A parameter's state without views of the step's own memory, which the next step would change."""
    if not isinstance(state, dict):
        return state
    numbers = {name: value for name in (COUNT, THRESHOLD) if isinstance(value := state.get(name), Tensor)}
    return state | {name: value.clone() for name, value in numbers.items() if not (value.is_cpu and value.is_shared())}


def _in_force(core: Core, group: Group, entries: list[Entry]) -> tuple[Group, float]:
    """A group's values with what the recipe overrides for all its parameters, and the factor of its rate."""
    if not core.keeps_groups:
        return {key: value for key, value in group.items() if key != LR_SCALE}, group.get(LR_SCALE, 1)
    common, lost = _groups.common_overrides(core.recipe, entries)
    if lost:
        _warn(
            f"the recipe's [[group]]s give some parameters of the group with `{entries[0].label}` another `{lost[0]}`, "
            "and torch's optimizer will use the group's for all. Give those a parameter group of their own"
        )
    factor = common.pop(LR_SCALE, 1)
    return group | _groups.overlay(group, common), factor


def export(opt: Optimizer, core: Core) -> dict[str, Any]:
    """The state dict of the torch.optim optimizer that has the same rule and groups."""
    core.roster.follow(opt.param_groups)
    index = {id(param): n for n, param in enumerate(p for group in opt.param_groups for p in group["params"])}
    states, groups = {}, []
    for slot in core.with_state(opt).own if opt.state else ():
        state = opt.state[slot.param]
        if count := int(state[COUNT]):
            names = [part.name for part in slot.parts or () if part.resets and part.per != "group"]
            values = {name: _state.plain(slot, state, name) for name in names}
            states[index[id(slot.param)]] = {COUNT: torch.tensor(float(count), device="cpu"), **values}
    for group, entries in zip(opt.param_groups, core.roster.groups, strict=True):
        in_force, factor = _in_force(core, group, entries)
        values = {key: value for key, value in in_force.items() if key != KEY}
        for key in _groups.rate_keys(values):
            values[key] = values[key] * factor
        groups.append({**values, "params": [index[id(param)] for param in group["params"]]})
    return {"state": states, "param_groups": groups}


def export_scaler(core: Core) -> dict[str, Any]:
    if not (scaler := core.recipe.tables["scaler"]):
        return {}
    run, factors = core.run.read(), {theirs: scaler[ours] for theirs, ours in SCALER_KEYS.items()}
    return {"scale": run["scale"], **factors, "_growth_tracker": int(run["growth_count"])}
