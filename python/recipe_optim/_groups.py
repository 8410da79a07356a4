"""`param_groups`: how the recipe splits them or overrides them, and how their values become settings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ._recipe import Recipe, Settings, setting, toml
from ._roster import Entry, Group, Roster
from .errors import RecipeError

#: In a split group it names the rule. In a state dict it also holds the scaler and the clock, because
#: torch.distributed.checkpoint keeps only what is in a group, under a key that the live groups have.
KEY = "recipe"
#: Keys of a group that are no values of its own.
STRUCTURE = ("params", "param_names", KEY)
LR_SCALE, DECOUPLED = "lr_scale", "decoupled_weight_decay"

#: Switches of torch.optim that change the maths: the position that each rule stands for.
_COUPLED = ("adam", "adagrad", "rmsprop", "sgd")
_DECOUPLED = ("adamw", "adamw_ema", "adam_mini", "ademamix", "cautious_adamw", "lamb", "lion", "stable_adamw")
_SWITCHES = {rule: {"amsgrad": False, DECOUPLED: rule in _DECOUPLED} for rule in _COUPLED + _DECOUPLED}
_SWITCHES |= {"amsgrad": {"amsgrad": True, DECOUPLED: False}, "radam": {"amsgrad": False}}
#: Keys of torch.optim that ask for something unless they are 0 or false.
_REQUESTS = ("weight_decay", "nesterov", "centered")
_REMEDIES = {
    "maximize": "Negate the loss",
    "amsgrad": "The rule `amsgrad` keeps the largest second moment, and `adam` and `adamw` do not",
    DECOUPLED: "The rule `adamw` has decoupled weight decay, and `adam` adds it to the gradient",
}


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


def _spell(settings: dict[str, Any]) -> dict[str, Any]:
    """A rule's settings as torch spells them."""
    values = {key: float(value) if value in ("inf", "-inf") else value for key, value in settings.items()}
    values = {
        key: float(value) if isinstance(value, int) and key != "steps" else value for key, value in values.items()
    }
    betas: list[Any] = []
    while "beta2" in settings and f"beta{len(betas) + 1}" in values:
        betas.append(values.pop(f"beta{len(betas) + 1}"))
    return {**values, "betas": tuple(betas)} if betas else values


def flatten(values: dict[str, Any]) -> dict[str, Any]:
    """A group's values under the rule's names."""
    flat = {key: value for key, value in values.items() if key != "betas"}
    if "betas" in values:
        if not isinstance(values["betas"], list | tuple):
            raise RecipeError(f"`betas` is {values['betas']!r}, and must be a tuple of numbers")
        flat = {f"beta{n}": beta for n, beta in enumerate(values["betas"], 1)} | flat
    return flat


def settings(recipe: Recipe, group: Group) -> Settings:
    """The values of a group that some rule of the recipe may read. The rest are the user's own."""
    return [(key, setting(value, key)) for key, value in flatten(group).items() if key in recipe.hypers]


def plain(key: str) -> str:
    """A key of `Settings` without its precedence."""
    return key.rpartition(".")[2]


def rate_keys(values: dict[str, Any]) -> list[str]:
    """The keys under which these hold a learning rate that is no formula."""
    return [key for key in ("lr", "initial_lr") if key in values and not isinstance(values[key], str)]


def overlay(group: Group, flat: dict[str, Any]) -> dict[str, Any]:
    """Values under the rule's names as this group spells them. It supplies the betas that they lack."""
    names = [f"beta{n}" for n in range(1, 1 + len(group.get("betas", ())))]
    values = {key: value for key, value in flat.items() if key not in names or key in group}
    if any(name in flat for name in names):
        values["betas"] = tuple(flat.get(name, beta) for name, beta in zip(names, group["betas"], strict=True))
    return values


def ignored_switch(recipe: Recipe, rule: Any, group: Group) -> str | None:
    """Says which switch of torch.optim asks for other maths than the rule's, if one does."""
    for key, position in {"maximize": False, **_SWITCHES.get(str(rule), {})}.items():
        is_other = key in group and key not in recipe.hypers and bool(group[key]) != position
        if is_other and (key != DECOUPLED or group.get("weight_decay")):
            return f"has {key}={group[key]!r}, which the rule `{rule}` does not follow. {_REMEDIES[key]}"
    return None


def ignored(recipe: Recipe, groups: list[Group]) -> list[str]:
    """A warning for each value of a group that has no effect."""
    keys = [key for key in _REQUESTS if key not in recipe.hypers and any(group.get(key) for group in groups)]
    return [f"a parameter group has `{key}`, which no rule of `{recipe.name}` reads" for key in keys]


def overrides(choice: Choice) -> dict[str, Any]:
    """What a parameter gets in place of a kept group's values. `lr_scale` is all that multiplies the group's `lr`."""
    factor = choice.fixed.get(LR_SCALE, 1.0) * choice.lr_ratio
    return choice.fixed if factor == 1 else choice.fixed | {LR_SCALE: factor}


def common_overrides(recipe: Recipe, entries: list[Entry]) -> tuple[dict[str, Any], list[str]]:
    """The overrides that all of these parameters have, and the keys of the others."""
    first, *others = [overrides(choice) for choice in resolve(recipe, entries) if not choice.is_frozen] or [{}]
    common = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return common, sorted({key for own in (first, *others) for key in own} - common.keys())


def _refuse_switches(recipe: Recipe, rule: Any, group: Group) -> None:
    if problem := ignored_switch(recipe, rule, group):
        raise RecipeError(f"a parameter group {problem}")


def _without_derived(recipe: Recipe, group: Group, given: dict[str, Any], first: dict[str, Any]) -> Group:
    """Leaves out the defaults that follow other values and are as they were `first` filled in, so that they do follow."""
    given, first = flatten(given), flatten(first)
    follows = {key for key in recipe.derived if key in first and key not in given}
    return {
        key: value
        for key, value in flatten(group).items()
        if key not in follows or isinstance(value, Tensor) or value != first[key]
    }


def of_split(recipe: Recipe, group: Group, entries: list[Entry]) -> Settings:
    """The `[[group]]`s are already in these values, so they have the last word."""
    _refuse_switches(recipe, group.get(KEY, recipe.tables["optimizer"]["rule"]), group)
    if recipe.derived and entries:
        group = _without_derived(recipe, group, entries[0].given, resolve(recipe, entries[:1])[0].values)
    return settings(recipe, group)


def of_kept(recipe: Recipe, group: Group, given: dict[str, Any]) -> Settings:
    """The `[[group]]`s override these. One that was filled in is the recipe's own for as long as it stays."""
    _refuse_switches(recipe, recipe.tables["optimizer"]["rule"], group)
    if recipe.derived:
        group = _without_derived(recipe, group, given, defaults(recipe, given))
    given = flatten(given)
    return [
        (f"{'given' if key in given else 'default'}.{key}", setting(value, key))
        for key, value in flatten(group).items()
        if key in recipe.hypers and key != LR_SCALE and not is_filled_in(recipe, given, key, value)
    ]


def is_filled_in(recipe: Recipe, given: dict[str, Any], key: str, value: Any) -> bool:
    return key not in given and isinstance(value, int | float | str) and value == recipe.defaults.get(key)


def resolve(recipe: Recipe, entries: list[Entry]) -> list[Choice]:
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
    resolved, chosen = recipe.native.resolve([settings(recipe, values) for values in given.values()], specs)
    choices = []
    for choice in resolved:
        values = _spell(choice["settings"])
        fixed = {key: value for key, value in flatten(values).items() if key in choice["fixed"]}
        choices.append(Choice(choice["rule"], values, fixed, choice["frozen"], choice["lr_ratio"]))
    return [choices[n] for n in chosen]


def assemble(entries: list[Entry], values: dict[str, Any]) -> Group:
    group: Group = {"params": [entry.param for entry in entries], **values}
    if entries and all(entry.names for entry in entries):
        group["param_names"] = [entry.label for entry in entries]
    return group


def split(
    recipe: Recipe, entries: list[Entry], given: dict[str, Any], keywords: Mapping[str, Any]
) -> list[tuple[list[Entry], Group]]:
    """The groups that one of the user's becomes. The part that the recipe changes least comes first."""
    for entry in entries:
        entry.given = given
    base = defaults(recipe, given)
    parts: dict[str, tuple[list[Entry], dict[str, Any]]] = {}
    for entry, (rule, values, *_) in zip(entries, resolve(recipe, entries), strict=True):
        parts.setdefault(repr((rule, values)), ([], {**values, KEY: rule}))[0].append(entry)
    parts = parts or {"": ([], {**base, KEY: recipe.tables["optimizer"]["rule"]})}
    extras = {
        key: value for key, value in {**keywords, **given}.items() if not re.fullmatch(r"beta\d", key) or key in base
    }
    groups = []
    for members, values in sorted(parts.values(), key=lambda part: sum(part[1].get(k) != v for k, v in base.items())):
        # Where the user's value stands, so does their object: a tensor, perhaps, that they will write to.
        kept = {key: value for key, value in extras.items() if key not in values or same(value, values[key], key)}
        groups.append((members, assemble(members, values | kept)))
    return groups


def keep(recipe: Recipe, entries: list[Entry], given: dict[str, Any], keywords: Mapping[str, Any]) -> Group:
    """What one of the user's groups becomes if it is not split: as in torch, the keys that it lacks are filled in."""
    given = {key: value for key, value in given.items() if key != LR_SCALE}
    for entry in entries:
        entry.given = given
    base = {key: value for key, value in defaults(recipe, given).items() if key != LR_SCALE}
    extras = {key: value for key, value in keywords.items() if key in base or key not in recipe.hypers}
    return assemble(entries, base | extras)


def defaults(recipe: Recipe, given: dict[str, Any]) -> dict[str, Any]:
    """The values of a parameter that no `[[group]]` selects."""
    return _spell(recipe.native.defaults(settings(recipe, given)))


def changes(old: Recipe, new: Recipe, roster: Roster, key: str | None, is_kept: bool) -> list[dict[str, Any]]:
    """What another recipe changes in each group. `key` counts as changed, even if only the group has left it."""
    spelled = "betas" if key and re.fullmatch(r"beta\d", key) else key
    found = []
    for entries, given in zip(roster.groups, roster.given, strict=True):
        before, after = (
            [("", defaults(recipe, given))] if is_kept or not entries else [c[:2] for c in resolve(recipe, entries)]
            for recipe in (old, new)
        )
        if any(choice != after[0] for choice in after):
            raise RecipeError("this change would split a parameter group; make a new optimizer with it")
        found.append({k: value for k, value in after[0][1].items() if k == spelled or value != before[0][1].get(k)})
    return found


def update(group: Group, values: dict[str, Any]) -> None:
    """Changes a group in place, and any tensor in it, because schedulers and CUDA graphs hold on to those."""
    for key, value in values.items():
        if isinstance(group.get(key), Tensor) and isinstance(value, Tensor | float):
            group[key].detach().fill_(float(value))
        else:
            group[key] = value


def same(a: Any, b: Any, key: str) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(same(x, y, key) for x, y in zip(a, b, strict=True))
    return toml(a, key) == toml(b, key) or bool(a == b)


def differences(recipe: Recipe, own: Group, saved: Group) -> list[str]:
    """A warning for each value that a checkpoint changes, but for those that a torch scheduler drives."""
    if "initial_lr" in saved:
        own, saved = ({**group, "lr": group.get("initial_lr", group.get("lr"))} for group in (own, saved))
    driven = ("betas", "momentum") if "max_momentum" in saved else ()
    keys = [key for key in own if key in saved and key not in driven and key in recipe.hypers | {"betas"}]
    return [
        f"`{key}` is {saved[key]} in the checkpoint and {own[key]} here; the checkpoint's is used"
        for key in keys
        if key != "steps" and not same(own[key], saved[key], key)
    ]
