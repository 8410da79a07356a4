"""`param_groups`: how the recipe splits them, and how their values become settings."""

import json
import re
from typing import Any

from torch import Tensor

from ._recipe import Recipe, Settings, toml
from ._roster import Entry, Group
from .errors import RecipeError

#: In a live group it names the rule. In a state dict it also holds the scaler and the clock, because
#: torch.distributed.checkpoint keeps only what is in a group, under a key that the live groups have.
KEY = "recipe"
#: Keys of a group that are no values of its own.
STRUCTURE = ("params", "param_names", KEY)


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
    return [(key, toml(value, key)) for key, value in flatten(group).items() if key in recipe.hypers]


def resolve(recipe: Recipe, entries: list[Entry]) -> list[tuple[str, dict[str, Any]]]:
    """Each parameter's rule and values: from the recipe, then its given group, then `[[group]]`."""
    given = {id(entry.given): entry.given for entry in entries}
    index = {key: n for n, key in enumerate(given)}
    specs = [
        {"label": entry.label, "names": entry.names, "shape": entry.param.shape, "group": index[id(entry.given)]}
        | {"dtype": "fp32", "grad_dtype": "fp32", "shard": None, "copies": 1}
        for entry in entries
    ]
    found = json.loads(
        recipe.native.resolve([settings(recipe, values) for values in given.values()], json.dumps(specs))
    )
    choices = [(choice["rule"], _spell(choice["settings"])) for choice in found["choices"]]
    return [choices[n] for n in found["chosen"]]


def assemble(entries: list[Entry], values: dict[str, Any]) -> Group:
    group: Group = {"params": [entry.param for entry in entries], **values}
    if entries and all(entry.names for entry in entries):
        group["param_names"] = [entry.label for entry in entries]
    return group


def split(
    recipe: Recipe, entries: list[Entry], given: dict[str, Any], keywords: dict[str, Tensor]
) -> list[tuple[list[Entry], Group]]:
    """The groups that one of the user's becomes. The part that the recipe changes least comes first."""
    for entry in entries:
        entry.given = given
    base = defaults(recipe, given)
    parts: dict[str, tuple[list[Entry], dict[str, Any]]] = {}
    for entry, (rule, values) in zip(entries, resolve(recipe, entries), strict=True):
        parts.setdefault(repr((rule, values)), ([], {**values, KEY: rule}))[0].append(entry)
    parts = parts or {"": ([], {**base, KEY: recipe.tables["optimizer"]["rule"]})}
    extras = {
        key: value for key, value in (keywords | given).items() if not re.fullmatch(r"beta\d", key) or key in base
    }
    groups = []
    for members, values in sorted(parts.values(), key=lambda part: sum(part[1].get(k) != v for k, v in base.items())):
        # Where the user's value stands, so does their object: a tensor, perhaps, that they will write to.
        kept = {key: value for key, value in extras.items() if key not in values or _same(value, values[key], key)}
        groups.append((members, assemble(members, values | kept)))
    return groups


def defaults(recipe: Recipe, given: dict[str, Any]) -> dict[str, Any]:
    """The values of a parameter that no `[[group]]` selects."""
    return _spell(json.loads(recipe.native.defaults(settings(recipe, given))))


def changes(old: Recipe, new: Recipe, groups: list[list[Entry]], key: str | None) -> list[dict[str, Any]]:
    """What another recipe changes in each group. `key` counts as changed, even if only the group has left it."""
    spelled = "betas" if key and re.fullmatch(r"beta\d", key) else key
    found = []
    for entries in groups:
        before, after = (resolve(r, entries) if entries else [("", defaults(r, {}))] for r in (old, new))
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


def _same(a: Any, b: Any, key: str) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_same(x, y, key) for x, y in zip(a, b, strict=True))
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
        if key != "steps" and not _same(own[key], saved[key], key)
    ]
