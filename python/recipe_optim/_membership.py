"""Which parameters an optimizer trains: the groups that it is given, those added later, and a model's replacements."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from . import _callers, _groups, _roster, _state, _zero
from ._changes import Changes
from ._core import Core
from ._roster import Entry, Group, Roster
from .errors import ParameterError, _warn


class Given(NamedTuple):
    """One of the user's groups."""

    entries: list[Entry]
    values: dict[str, Any]
    #: The dict itself.
    source: Mapping[str, Any]


def read(params: Any, known: list[Entry]) -> list[Given]:
    """The groups in anything that the constructor takes."""
    zero, known, found = _callers.zero_redundancy_optimizer(), list(known), []
    for group in _as_groups(params):
        if not isinstance(group, Mapping) or "params" not in group:
            raise ParameterError("a parameter group must be a dict with the key `params`")
        entries, values = _read_group(group, known) if zero is None else _zero.read_group(zero, group, known)
        found.append(Given(entries, values, group))
        known += entries
    return found


def _as_groups(params: Any) -> list[Any]:
    if isinstance(params, Mapping) and "params" not in params:
        params = params.items()
    if isinstance(params, nn.Module | set | frozenset | Tensor) or not isinstance(params, Iterable):
        return [{"params": params}]
    items: list[Any] = [params] if isinstance(params, Mapping) else list(params)
    return items if items and isinstance(items[0], Mapping) else [{"params": items}]


def _read_group(group: Mapping[str, Any], known: list[Entry]) -> tuple[list[Entry], Group]:
    params = group["params"]
    if "param_names" in group and len(group["param_names"]) == len(params := list(params)):
        params = list(zip(group["param_names"], params, strict=True))
    return _roster.read_entries(params, known), {k: v for k, v in group.items() if k not in _groups.STRUCTURE}


class Draft:
    """An optimizer's groups and roster as a call is about to make them. Nothing changes before `commit`."""

    def __init__(self, core: Core, groups: list[Group], roster: Roster) -> None:
        self.core, self.roster, self.changes = core, roster.with_groups(list(roster.groups)), Changes()
        #: The dicts that `param_groups` is to hold, and what each of them is to hold.
        self._homes, self._groups = list(groups), [dict(group) for group in groups]

    def add(self, given: Given, defaults: Mapping[str, Any]) -> None:
        """`defaults` are objects that stand for the recipe's values, and keys that a wrapper wants in every group."""
        recipe = self.core.recipe
        if self.core.keeps_groups:
            group = _groups.keep(recipe, given.entries, given.values, defaults)
            # As in torch, the user's own dict is the group.
            home = given.source if isinstance(given.source, dict) else dict(given.source)
            parts = [(given.entries, group | dict(home) | {"params": group["params"]}, home)]
        else:
            parts = [(*part, {}) for part in _groups.split(recipe, given.entries, given.values, defaults)]
        for entries, group, home in parts:
            if not entries:
                self.roster.given_to_empty = self.roster.given_to_empty | {len(self.roster.groups): given.values}
            self.roster.groups.append(entries)
            self._groups.append(group)
            self._homes.append(home)
            self.changes.add(home.update, group)

    def relist(self) -> None:
        """Puts the roster's parameters in the groups."""
        for entries, group, home in zip(self.roster.groups, self._groups, self._homes, strict=True):
            listed = _groups.assemble(entries, {})
            if "param_names" in group:
                listed["param_names"] = [entry.label for entry in entries]
            group.update(listed)
            self.changes.add(home.update, listed)

    def commit(self, opt: Optimizer, states: Mapping[Any, Any], restarts_resized: bool = False) -> None:
        """Checks it with all ranks. `states` is what `opt.state` is to hold."""
        core, changes = self.core, self.changes
        found = core.survey_with(_state.holders(states), core.recipe, self._groups, True, True, self.roster)
        for slot in found.own if restarts_resized else ():
            if _state.is_resized(slot, states.get(slot.param)):
                changes.drop(opt.state, slot.param)
        changes.add(opt.param_groups.__setitem__, slice(None), self._homes)
        changes.set(core, roster=self.roster)
        changes.add(core.invalidate)
        changes.add(core.expect_values, opt)
        core.adopt(found, changes)


def warn_if_renumbered(core: Core, given: list[Given]) -> None:
    """A list of groups is there to be counted on: by index, or by a scheduler with a value for each."""
    if 1 < len(given) < len(core.roster.groups):
        core.group_guard.warn_of_renumbering(len(given), len(core.roster.groups))


def _wrappers_keys(opt: Optimizer, core: Core) -> dict[str, Any]:
    """What has been added to `defaults`, which torch copies into a new group."""
    ours = core.recipe.hypers | {"betas", "differentiable"}
    return {key: value for key, value in opt.defaults.items() if key not in ours}


def add_group(opt: Optimizer, core: Core, group: Any) -> None:
    if not isinstance(group, Mapping) or "params" not in group:
        raise ParameterError("a parameter group must be a dict with the key `params`")
    core.roster.follow(opt.param_groups)
    draft = Draft(core, opt.param_groups, core.roster)
    draft.add(read(group, core.roster.entries)[0], _wrappers_keys(opt, core))
    draft.roster.check_model()
    draft.commit(opt, opt.state)


def rebind(opt: Optimizer, core: Core, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ParameterError(f"rebind takes a module, not {type(model).__name__}")
    core.roster.follow(opt.param_groups)
    roster, successors = core.roster.rebound(model)
    draft, states = Draft(core, opt.param_groups, roster), dict(opt.state)
    draft.relist()
    moved = {new: states[old] for old, new in successors.items() if new is not None and old in states}
    for old in successors:
        states.pop(old, None)
        draft.changes.drop(opt.state, old)
    draft.changes.add(opt.state.update, moved)
    if added := roster.newcomers(model):
        has_names = any(entry.names for entry in roster.entries) or not roster.entries
        params = added if has_names else [param for _, param in added]
        draft.add(read({"params": params}, roster.entries)[0], _wrappers_keys(opt, core))
    left_out = roster.left_out(model)
    draft.roster.attach(model)
    core.head_dim = core.head_dim or _roster.head_dim(model)
    draft.commit(opt, states | moved, restarts_resized=True)
    if left_out:
        _warn(
            f"the model's `{left_out[0]}` is trainable, and stays out of this optimizer, which was made from a list of "
            "parameters. opt.add_param_group would train it too"
        )
