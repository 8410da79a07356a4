"""What the native step is told of each of `param_groups`."""

from typing import Any

from torch import Tensor

from .._config.hypers import (
    LR_SCALE,
    RECIPE_KEY,
    Group,
    default_values,
    flatten_betas,
    group_settings,
    is_filled_in,
    rule_values,
)
from .._config.recipe import Recipe
from .._config.switches import refuse_switches
from .._config.values import Settings, to_setting
from .choices import resolve_choices
from .registry import ParamEntry


def _without_derived(recipe: Recipe, group: Group, given: dict[str, Any], first: dict[str, Any]) -> Group:
    """Leaves out defaults that derive from other values and are still as `first` had them, so that they follow."""
    given, first = flatten_betas(given), flatten_betas(first)
    follows = {key for key in recipe.derived if key in first and key not in given}
    return {
        key: value
        for key, value in flatten_betas(group).items()
        if key not in follows or isinstance(value, Tensor) or value != first[key]
    }


def split_group_settings(recipe: Recipe, group: Group, entries: list[ParamEntry]) -> Settings:
    """The `[[group]]`s are already in these values, so they have the last word."""
    refuse_switches(recipe, group.get(RECIPE_KEY, recipe.tables["optimizer"]["rule"]), group)
    if recipe.derived and entries:
        group = _without_derived(recipe, group, entries[0].given, resolve_choices(recipe, entries[:1])[0].values)
    return group_settings(recipe, group)


def kept_group_settings(recipe: Recipe, group: Group, given: dict[str, Any]) -> Settings:
    """The `[[group]]`s override these. One that was filled in is the recipe's own for as long as it stays."""
    refuse_switches(recipe, recipe.tables["optimizer"]["rule"], group)
    if recipe.derived:
        group = _without_derived(recipe, group, given, default_values(recipe, given))
    given = rule_values(recipe, given)
    return [
        (f"{'given' if key in given else 'default'}.{key}", to_setting(value, key))
        for key, value in rule_values(recipe, group).items()
        if key != LR_SCALE and not is_filled_in(recipe, given, key, value)
    ]
