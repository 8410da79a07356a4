"""The hyperparameters in a parameter group, which torch and the rules spell differently."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from ..errors import RecipeError
from .recipe import Recipe
from .values import Settings, to_setting, to_toml

Group: TypeAlias = dict[str, Any]

#: In a split group it names the rule. In a state dict it also holds the scaler and the clock, because
#: torch.distributed.checkpoint keeps only what is in a group, under a key that the live groups have.
RECIPE_KEY = "recipe"
#: Keys of a group that are no values of its own.
STRUCTURE_KEYS = ("params", "param_names", RECIPE_KEY)
LR_SCALE, DECOUPLED = "lr_scale", "decoupled_weight_decay"
#: Where torch.optim writes None for the default.
NONE_IS_DEFAULT = ("eps1", "adjust_lr_fn")


def torch_spelling(settings: dict[str, Any]) -> dict[str, Any]:
    """A rule's settings as torch spells them."""
    values = {key: float(value) if value in ("inf", "-inf") else value for key, value in settings.items()}
    values = {
        key: float(value) if isinstance(value, int) and key != "steps" else value for key, value in values.items()
    }
    betas: list[Any] = []
    while "beta2" in settings and f"beta{len(betas) + 1}" in values:
        betas.append(values.pop(f"beta{len(betas) + 1}"))
    return {**values, "betas": tuple(betas)} if betas else values


def flatten_betas(values: dict[str, Any]) -> dict[str, Any]:
    """A group's values under the rule's names."""
    flat = {key: value for key, value in values.items() if key != "betas"}
    if "betas" in values:
        if not isinstance(values["betas"], list | tuple):
            raise RecipeError(f"`betas` is {values['betas']!r}, and must be a tuple of numbers")
        flat = {f"beta{n}": beta for n, beta in enumerate(values["betas"], 1)} | flat
    return flat


def with_lists_numbered(recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values with `eps = (a, b)` as `eps1` and `eps2`, and likewise any list but `betas`, which groups keep."""
    numbered: dict[str, Any] = {}
    for key, value in values.items():
        stems = (str(key), str(key).removesuffix("s")) if key != "betas" and isinstance(value, list | tuple) else ()
        stem = next((stem for stem in stems if f"{stem}1" in recipe.hypers), None)
        numbered |= {key: value} if stem is None else {f"{stem}{n}": item for n, item in enumerate(value, 1)}
    return numbered


def rule_values(recipe: Recipe, group: Group) -> dict[str, Any]:
    """The values of a group that some rule of the recipe may read, under its names. The rest are the user's own."""
    flat = with_lists_numbered(recipe, flatten_betas(group))
    return {k: v for k, v in flat.items() if k in recipe.hypers and (v is not None or k not in NONE_IS_DEFAULT)}


def group_settings(recipe: Recipe, group: Group) -> Settings:
    return [(key, to_setting(value, key)) for key, value in rule_values(recipe, group).items()]


def without_precedence(key: str) -> str:
    """A key of `Settings` without the `given.` or `default.` that says what may override it."""
    return key.rpartition(".")[2]


def rate_keys(values: dict[str, Any]) -> list[str]:
    """The keys under which these hold a learning rate that is no formula."""
    return [key for key in ("lr", "initial_lr") if key in values and not isinstance(values[key], str)]


def in_group_spelling(group: Group, flat: dict[str, Any]) -> dict[str, Any]:
    """Values under the rule's names as this group spells them. It supplies the betas that they lack."""
    names = [f"beta{n}" for n in range(1, 1 + len(group.get("betas", ())))]
    values = {key: value for key, value in flat.items() if key not in names or key in group}
    if any(name in flat for name in names):
        values["betas"] = tuple(flat.get(name, beta) for name, beta in zip(names, group["betas"], strict=True))
    return values


def is_filled_in(recipe: Recipe, given: dict[str, Any], key: str, value: Any) -> bool:
    """Whether a group's value is just the recipe's, which the user has neither given nor changed."""
    return key not in given and isinstance(value, int | float | str) and value == recipe.defaults.get(key)


def default_values(recipe: Recipe, given: dict[str, Any]) -> dict[str, Any]:
    """The values of a parameter that no `[[group]]` selects."""
    return torch_spelling(recipe.native.defaults(group_settings(recipe, given)))


def update_group(group: Group, values: dict[str, Any]) -> None:
    """Changes a group in place, and any tensor in it, because schedulers and CUDA graphs hold on to those."""
    for key, value in values.items():
        if isinstance(group.get(key), Tensor) and isinstance(value, Tensor | float):
            group[key].detach().fill_(float(value))
        else:
            group[key] = value


def same_value(a: Any, b: Any, key: str) -> bool:
    """Compares by value, so a tensor equals its number and a list its tuple."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(same_value(x, y, key) for x, y in zip(a, b, strict=True))
    return to_toml(a, key) == to_toml(b, key) or bool(a == b)
