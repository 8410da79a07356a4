"""Keys of torch.optim's groups that ask for maths which the recipe may not have."""

from typing import Any

from ..errors import RecipeError
from .hypers import DECOUPLED, Group
from .recipe import Recipe

#: Switches of torch.optim that change the maths: the position that each rule stands for.
_COUPLED = ("adam", "adadelta", "adagrad", "adamax", "asgd", "rmsprop", "sgd")
_DECOUPLED = ("adamw", "adamw_ema", "adam_mini", "ademamix", "cautious_adamw", "lamb", "lion", "stable_adamw")
_SWITCHES = {rule: {"amsgrad": False, DECOUPLED: rule in _DECOUPLED} for rule in _COUPLED + _DECOUPLED}
_SWITCHES |= {"amsgrad": {"amsgrad": True, DECOUPLED: False}, "radam": {"amsgrad": False}}
#: Keys of torch.optim that ask for something unless they are 0 or false.
_REQUESTS = ("weight_decay", "nesterov", "centered")
_REMEDIES = {
    "maximize": "Negate the loss, or use a rule of the library",
    "amsgrad": "The rules `adam` and `adamw` take it either way",
    DECOUPLED: "The rule `adamw` has decoupled weight decay, and `adam` adds it to the gradient",
}


def ignored_switch(recipe: Recipe, rule: Any, group: Group) -> str | None:
    """Says which switch of torch.optim asks for other maths than the rule's, if one does."""
    for key, position in {"maximize": False, **_SWITCHES.get(str(rule), {})}.items():
        is_other = key in group and key not in recipe.hypers and bool(group[key]) != position
        if is_other and (key != DECOUPLED or group.get("weight_decay")):
            return f"has {key}={group[key]!r}, which the rule `{rule}` does not follow. {_REMEDIES[key]}"
    return None


def ignored_keys(recipe: Recipe, groups: list[Group]) -> list[str]:
    """A warning for each value of a group that has no effect."""
    keys = [key for key in _REQUESTS if key not in recipe.hypers and any(group.get(key) for group in groups)]
    return [f"a parameter group has `{key}`, which no rule of `{recipe.name}` reads" for key in keys]


def refuse_switches(recipe: Recipe, rule: Any, group: Group) -> None:
    """Raises where `ignored_switch` finds one."""
    if problem := ignored_switch(recipe, rule, group):
        raise RecipeError(f"a parameter group {problem}")
