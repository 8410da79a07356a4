"""Which parameters an optimizer trains: the groups that it is given, those added later, and a model's replacements."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._changes import Changes
from .._config.hypers import STRUCTURE_KEYS, Group, with_lists_numbered
from .._params.groups import assemble_group, keep_group, split_group, torch_group
from .._params.layout import ModelLayout
from .._params.registry import ParamEntry, ParamRegistry, read_entries
from .._state.access import params_with_state
from .._state.reading import is_resized
from .._step.controller import StepController
from .._torch.callers import calling_zero
from .._torch.distributed import is_dtensor
from .._torch.memory import may_overlap
from .._torch.modules import find_head_dim
from .._wrappers.zero import read_zero_group
from ..errors import ParameterError, RecipeError, _warn


class GivenGroup(NamedTuple):
    """One of the user's groups."""

    entries: list[ParamEntry]
    values: dict[str, Any]
    #: The dict itself.
    source: Mapping[str, Any]


def read_groups(params: Any, known: list[ParamEntry]) -> list[GivenGroup]:
    """The groups in anything that the constructor takes."""
    zero, known, found = calling_zero(), list(known), []
    for group in _as_groups(params):
        _check_group(group)
        entries, values = _read_group(group, known) if zero is None else read_zero_group(zero, group, known)
        found.append(GivenGroup(entries, values, group))
        known += entries
    return found


def _check_group(group: Any) -> None:
    if not isinstance(group, Mapping) or "params" not in group:
        raise ParameterError("a parameter group must be a dict with the key `params`")


def _as_groups(params: Any) -> list[Any]:
    if isinstance(params, Mapping) and "params" not in params:
        params = params.items()
    if isinstance(params, nn.Module | set | frozenset | Tensor) or not isinstance(params, Iterable):
        return [{"params": params}]
    items: list[Any] = [params] if isinstance(params, Mapping) else list(params)
    return items if items and isinstance(items[0], Mapping) else [{"params": items}]


def _read_group(group: Mapping[str, Any], known: list[ParamEntry]) -> tuple[list[ParamEntry], Group]:
    params = group["params"]
    if "param_names" in group and len(group["param_names"]) == len(params := list(params)):
        params = list(zip(group["param_names"], params, strict=True))
    return read_entries(params, known), {k: v for k, v in group.items() if k not in STRUCTURE_KEYS}


class GroupsDraft:
    """An optimizer's groups and registry as a call is about to make them. Nothing changes before `commit`."""

    def __init__(self, controller: StepController, groups: list[Group], registry: ParamRegistry) -> None:
        self.controller, self.changes = controller, Changes()
        self.registry = registry.with_groups(list(registry.groups))
        #: The dicts that `param_groups` is to hold, and what each of them is to hold.
        self._homes, self._groups = list(groups), [dict(group) for group in groups]

    def add(self, given: GivenGroup, defaults: Mapping[str, Any]) -> None:
        """`defaults` are objects that stand for the recipe's values, and keys that a wrapper wants in every group."""
        recipe = self.controller.recipe
        # As in torch, the user's own dict is a kept group.
        home = given.source if isinstance(given.source, dict) else dict(given.source)
        values, defaults = with_lists_numbered(recipe, given.values), with_lists_numbered(recipe, defaults)
        if (torch_defaults := self.controller.torch_defaults) is not None:
            values = torch_defaults | given.values
            parts = [(given.entries, home | torch_group(given.entries, values), home)]
        elif self.controller.keeps_groups:
            group = keep_group(recipe, given.entries, values, defaults)
            parts = [(given.entries, group | with_lists_numbered(recipe, home) | {"params": group["params"]}, home)]
        else:
            parts = [(*part, {}) for part in split_group(recipe, given.entries, values, defaults)]
        for entries, group, home in parts:
            if not entries:
                self.registry.given_to_empty = self.registry.given_to_empty | {len(self.registry.groups): values}
            self.registry.groups.append(entries)
            self._groups.append(group)
            self._homes.append(home)
            self.changes.add(home.update, group)
            # A list whose items have keys of their own now.
            for key in home.keys() - group.keys():
                self.changes.drop(home, key)

    def relist(self) -> None:
        """Puts the registry's parameters in the groups."""
        for entries, group, home in zip(self.registry.groups, self._groups, self._homes, strict=True):
            listed = assemble_group(entries, {})
            if "param_names" in group:
                listed["param_names"] = [entry.label for entry in entries]
            group.update(listed)
            self.changes.add(home.update, listed)

    def commit(self, opt: Optimizer, states: Mapping[Any, Any], restarts_resized: bool = False) -> None:
        """Checks it with all ranks. `states` is what `opt.state` is to hold."""
        controller, changes = self.controller, self.changes
        model_layout = controller.lay_out_with(
            params_with_state(states), controller.recipe, self._groups, self.registry, together=True, is_early=True
        )
        for layout in model_layout.own if restarts_resized else ():
            if is_resized(layout, states.get(layout.param)):
                changes.drop(opt.state, layout.param)
        self._replace_groups(opt, 0)
        controller.adopt(model_layout, changes)

    def commit_added(self, opt: Optimizer) -> None:
        """`commit` for groups that have been added. Where they can be checked alone, the next step does the rest."""
        first = len(opt.param_groups)
        if (added := self._lay_out_added(first)) is None:
            return self.commit(opt, opt.state)
        self._replace_groups(opt, first)
        hooks = self.controller.hooks
        self.changes.add(hooks.follow, hooks.params + [layout.param for layout in added.own if layout.spec["group"]])
        self.changes.commit()

    def _lay_out_added(self, first: int) -> ModelLayout | None:
        """The layout of the groups from `first` on, with one earlier parameter. None leaves it to the whole check."""
        controller, earlier = self.controller, [e.param for own in self.registry.groups[:first] for e in own]
        registry = self.registry.part([0, *range(first, len(self._groups))]) if first else None
        concerns_all = controller.is_sharded or controller.recipe.mode.offload or controller.recipe.per_run
        if registry is None or not registry.groups[0] or concerns_all:
            return None
        if any(is_dtensor(e.param) or may_overlap(e.param, earlier) for own in registry.groups[1:] for e in own):
            return None
        groups = [self._groups[0] | {"params": earlier[:1]}, *self._groups[first:]]
        try:
            found = controller.lay_out_with(earlier[:1], controller.recipe, groups, registry, is_early=True)
        except (ParameterError, RecipeError):
            return None
        is_known = set(found.variables) <= set(controller.variables.names)
        return found if is_known and all(map(controller.misuse.has_said, found.warnings)) else None

    def _replace_groups(self, opt: Optimizer, first_new: int) -> None:
        self.changes.add(opt.param_groups.__setitem__, slice(None), self._homes)
        self.changes.set(self.controller, registry=self.registry)
        self.changes.add(self.controller.invalidate)
        self.changes.add(self.controller.expect_values, opt, first_new)


def warn_if_renumbered(controller: StepController, given: list[GivenGroup]) -> None:
    """A list of groups is there to be counted on: by index, or by a scheduler with a value for each."""
    if 1 < len(given) < len(controller.registry.groups):
        controller.group_checker.warn_of_renumbering(len(given), len(controller.registry.groups))


def _wrappers_keys(opt: Optimizer, controller: StepController) -> dict[str, Any]:
    """What has been added to `defaults`, which torch copies into a new group."""
    ours = controller.recipe.hypers | {"betas", "differentiable"}
    return {key: value for key, value in opt.defaults.items() if key not in ours}


def add_group(opt: Optimizer, controller: StepController, group: Any) -> None:
    """`opt.add_param_group`."""
    _check_group(group)
    controller.registry.follow(opt.param_groups)
    draft = GroupsDraft(controller, opt.param_groups, controller.registry)
    draft.add(read_groups(group, controller.registry.entries)[0], _wrappers_keys(opt, controller))
    draft.registry.check_model()
    draft.commit_added(opt)


def rebind_to_model(opt: Optimizer, controller: StepController, model: nn.Module) -> None:
    """`opt.rebind`."""
    if not isinstance(model, nn.Module):
        raise ParameterError(f"rebind takes a module, not {type(model).__name__}")
    controller.registry.follow(opt.param_groups)
    registry, successors = controller.registry.rebound(model)
    draft, states = GroupsDraft(controller, opt.param_groups, registry), dict(opt.state)
    draft.relist()
    moved = {new: states[old] for old, new in successors.items() if new is not None and old in states}
    for old in successors:
        states.pop(old, None)
        draft.changes.drop(opt.state, old)
    draft.changes.add(opt.state.update, moved)
    if added := registry.newcomers(model):
        has_names = any(entry.names for entry in registry.entries) or not registry.entries
        params = added if has_names else [param for _, param in added]
        draft.add(read_groups({"params": params}, registry.entries)[0], _wrappers_keys(opt, controller))
    left_out = registry.left_out(model)
    draft.registry.attach(model)
    controller.head_dim = controller.head_dim or find_head_dim(model)
    draft.commit(opt, states | moved, restarts_resized=True)
    if left_out:
        _warn(
            f"the model's `{left_out[0]}` is trainable, and stays out of this optimizer, which was made from a list of "
            "parameters. opt.add_param_group would train it too"
        )
