"""Matches a state dict's parameters and recipe to the optimizer's."""

import json
from typing import Any, NamedTuple

from torch import Tensor

from .._config.hypers import Group
from .._config.recipe import Recipe
from .._params.layout import ParamLayout
from .._params.registry import ParamEntry
from .._state.reading import is_resized
from .._step.controller import StepController
from .._torch.modules import plain_name
from ..errors import ParameterError
from .peers import entries_by_rule
from .record import Record


class Place(NamedTuple):
    """Where a state dict has a parameter."""

    key: Any
    group: int


def reconcile_recipe(recipe: Recipe, tables: Any) -> tuple[Recipe, list[str]]:
    """The recipe with the numbers of a checkpoint's tables, and a warning for each difference."""
    native, differences = recipe.native.reconcile(json.dumps(tables, default=str))

    def is_in_groups(key: str, is_adopted: bool) -> bool:
        """The groups decide those values, and have warnings of their own."""
        table, _, name = key.partition(".")
        return (table == "optimizer" and name in recipe.hypers) or (table == "group" and is_adopted)

    return Recipe(native), [warning for key, is_adopted, warning in differences if not is_in_groups(key, is_adopted)]


def match_params(controller: StepController, groups: list[Group], record: Record | None) -> dict[ParamEntry, Place]:
    """Each parameter's key in a state dict, and its group there: by name if both sides have names.

    One of torch's may have just the parameters of one of the recipe's rules.
    """
    order = record.order if record else None
    rules = [] if record else entries_by_rule(controller.recipe, controller.registry.entries, groups)
    saved = [Place(key, n) for n, group in enumerate(groups) for key in group["params"]]
    names = [name for group in groups for name in group.get("param_names", ())]
    entries, by_name = controller.registry.entries, {name: e for e in controller.registry.entries for name in e.names}
    if all(isinstance(key, str) for key, _ in saved):
        # torch.distributed.checkpoint has put the model's own names there, in the order of the live groups.
        names = [key for key, _ in saved] if all(plain_name(key) in by_name for key, _ in saved) else []
        entries, order = [entry for group in controller.registry.groups for entry in group], None
    if len(names) == len(saved) > 0 and all(entry.names for entry in entries):
        found = {}
        for name, place in zip(map(str, names), saved, strict=True):
            if (entry := by_name.get(name) or by_name.get(plain_name(name))) is None:
                raise ParameterError(f"the state dict has `{name}`, which is no parameter of this optimizer")
            found[entry] = place
        missing = [entry.label for entry in entries if entry not in found and entry.param.requires_grad]
        if missing and all(set(own) != found.keys() for own in rules):
            raise ParameterError(f"the state dict has no parameter called `{missing[0]}`")
        return found
    if order is not None and len(order) == len(saved):
        saved = [place for _, place in sorted(zip(order, saved, strict=True), key=lambda pair: pair[0])]
    if len(saved) != len(entries):
        entries = [entry for entry in entries if entry.param.requires_grad]
    if len(saved) != len(entries):
        entries = next((own for own in rules if len(own) == len(saved)), entries)
    if len(saved) != len(entries):
        each = f" ({' and '.join(str(len(own)) for own in rules)} for its rules)" if len(rules) > 1 else ""
        raise ParameterError(f"the state dict has {len(saved)} parameters, and the optimizer {len(entries)}{each}")
    return dict(zip(entries, saved, strict=True))


def check_order(layouts: list[ParamLayout], given: list[dict[str, Any]], saved: list[Group]) -> None:
    """torch's state dicts seldom have names, and list parameters group by group."""
    if any("param_names" in group for group in saved) and all(
        layout.entry and layout.entry.names for layout in layouts
    ):
        return
    for layout, values in zip(layouts, given, strict=True):
        if is_resized(layout, values):
            shape = next((tuple(v.shape) for v in values.values() if isinstance(v, Tensor) and v.ndim), ())
            raise ParameterError(
                f"the state that falls to `{layout.label}` has the shape {shape}, not {tuple(layout.param.shape)}. "
                "Without names on both sides, parameters are matched by their order. Give RecipeOptimizer the "
                "same parameter groups as torch's optimizer had, or add `param_names` to the state dict's groups"
            )
