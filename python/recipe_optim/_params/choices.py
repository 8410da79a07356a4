"""The rule and the hyperparameters that each parameter gets."""

from typing import Any, NamedTuple

from .._config.hypers import LR_SCALE, flatten_betas, group_settings, torch_spelling
from .._config.recipe import Recipe
from .registry import ParamEntry


class Choice(NamedTuple):
    """What a parameter gets."""

    rule: str
    #: As torch spells them.
    values: dict[str, Any]
    #: Those that the recipe sets for it whatever its group says, under the rule's names.
    fixed: dict[str, Any]
    is_frozen: bool
    #: Its rate over the `lr` of a kept group. It is not 1 where a `[[group]]`'s rule has another default.
    lr_ratio: float


def _overrides(choice: Choice) -> dict[str, Any]:
    """What a parameter gets in place of a kept group's values. `lr_scale` is all that multiplies the group's `lr`."""
    factor = choice.fixed.get(LR_SCALE, 1.0) * choice.lr_ratio
    return choice.fixed if factor == 1 else choice.fixed | {LR_SCALE: factor}


def common_overrides(recipe: Recipe, entries: list[ParamEntry]) -> tuple[dict[str, Any], list[str]]:
    """The overrides that all of these parameters have, and the keys of the others."""
    first, *others = [_overrides(choice) for choice in resolve_choices(recipe, entries) if not choice.is_frozen] or [{}]
    common = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return common, sorted({key for own in (first, *others) for key in own} - common.keys())


def resolve_choices(recipe: Recipe, entries: list[ParamEntry]) -> list[Choice]:
    """Each parameter's rule and values: from the recipe, then its given group, then `[[group]]`."""
    if not entries:
        return []
    given = {id(entry.given): entry.given for entry in entries}
    index = {key: n for n, key in enumerate(given)}
    specs = [
        {"label": entry.label, "names": entry.names, "shape": entry.param.shape, "group": index[id(entry.given)]}
        | {"dtype": "fp32", "grad_dtype": "fp32", "shard": None, "copies": 1}
        for entry in entries
    ]
    resolved, chosen = recipe.native.resolve([group_settings(recipe, values) for values in given.values()], specs)
    choices = []
    for choice in resolved:
        values = torch_spelling(choice["settings"])
        fixed = {key: value for key, value in flatten_betas(values).items() if key in choice["fixed"]}
        choices.append(Choice(choice["rule"], values, fixed, choice["frozen"], choice["lr_ratio"]))
    return [choices[n] for n in chosen]
