"""Makes `param_groups` from the user's groups: split by the recipe's `[[group]]`s, or kept as they are."""

import re
from collections.abc import Mapping
from typing import Any

from .._config.hypers import LR_SCALE, RECIPE_KEY, Group, default_values, same_value
from .._config.recipe import Recipe
from ..errors import RecipeError
from .choices import resolve_choices
from .registry import ParamEntry, ParamRegistry


def assemble_group(entries: list[ParamEntry], values: dict[str, Any]) -> Group:
    """A dict for `param_groups`. As in torch, it has `param_names` if all parameters have names."""
    group: Group = {"params": [entry.param for entry in entries], **values}
    if entries and all(entry.names for entry in entries):
        group["param_names"] = [entry.label for entry in entries]
    return group


def split_group(
    recipe: Recipe, entries: list[ParamEntry], given: dict[str, Any], keywords: Mapping[str, Any]
) -> list[tuple[list[ParamEntry], Group]]:
    """The groups that one of the user's becomes. The part that the recipe changes least comes first."""
    for entry in entries:
        entry.given = given
    base = default_values(recipe, given)
    parts: dict[str, tuple[list[ParamEntry], dict[str, Any]]] = {}
    for entry, (rule, values, *_) in zip(entries, resolve_choices(recipe, entries), strict=True):
        parts.setdefault(repr((rule, values)), ([], {**values, RECIPE_KEY: rule}))[0].append(entry)
    parts = parts or {"": ([], {**base, RECIPE_KEY: recipe.tables["optimizer"]["rule"]})}
    extras = {
        key: value for key, value in {**keywords, **given}.items() if not re.fullmatch(r"beta\d", key) or key in base
    }
    groups = []
    for members, values in sorted(parts.values(), key=lambda part: sum(part[1].get(k) != v for k, v in base.items())):
        # Where the user's value stands, so does their object: a tensor, perhaps, that they will write to.
        kept = {key: value for key, value in extras.items() if key not in values or same_value(value, values[key], key)}
        groups.append((members, assemble_group(members, values | kept)))
    return groups


def keep_group(recipe: Recipe, entries: list[ParamEntry], given: dict[str, Any], keywords: Mapping[str, Any]) -> Group:
    """What one of the user's groups becomes if it is not split: as in torch, the keys that it lacks are filled in."""
    given = {key: value for key, value in given.items() if key != LR_SCALE}
    for entry in entries:
        entry.given = given
    base = {key: value for key, value in default_values(recipe, given).items() if key != LR_SCALE}
    extras = {key: value for key, value in keywords.items() if key in base or key not in recipe.hypers}
    return assemble_group(entries, base | extras)


def torch_group(entries: list[ParamEntry], values: dict[str, Any]) -> Group:
    """A kept group that has torch's keys, and no others."""
    given = {key: value for key, value in values.items() if key != LR_SCALE}
    for entry in entries:
        entry.given = given
    return assemble_group(entries, values)


def changed_values(
    old: Recipe, new: Recipe, registry: ParamRegistry, key: str | None, is_kept: bool
) -> list[dict[str, Any]]:
    """What another recipe changes in each group. `key` counts as changed, even if only the group has left it."""
    spelled = "betas" if key and re.fullmatch(r"beta\d", key) else key
    found = []
    for entries, given in zip(registry.groups, registry.given, strict=True):
        before, after = (
            [("", default_values(recipe, given))]
            if is_kept or not entries
            else [c[:2] for c in resolve_choices(recipe, entries)]
            for recipe in (old, new)
        )
        if any(choice != after[0] for choice in after):
            raise RecipeError("this change would split a parameter group; make a new optimizer with it")
        found.append({k: value for k, value in after[0][1].items() if k == spelled or value != before[0][1].get(k)})
    return found
