"""What a state dict's groups make of the live ones. Either side may be split by the recipe, or kept."""

import copy
import math
from typing import Any

from .._config.hypers import (
    DECOUPLED,
    LR_SCALE,
    STRUCTURE_KEYS,
    Group,
    flatten_betas,
    group_settings,
    in_group_spelling,
    is_filled_in,
    rate_keys,
    same_value,
)
from .._config.recipe import Recipe
from .._config.switches import ignored_switch
from .._params.choices import Choice, resolve_choices
from .._params.groups import assemble_group
from .._params.registry import ParamEntry
from ..errors import ParameterError
from .matching import Place
from .peers import read_values
from .record import Record


def _differences(recipe: Recipe, own: Group, saved: Group) -> list[str]:
    """A warning for each value that a checkpoint changes, but for those that a torch scheduler drives."""
    if "initial_lr" in saved:
        own, saved = ({**group, "lr": group.get("initial_lr", group.get("lr"))} for group in (own, saved))
    # A group has these only once they have been set.
    own = dict.fromkeys(("maximize", "amsgrad", DECOUPLED), False) | own
    driven = ("betas", "momentum") if "max_momentum" in saved else ()
    keys = [key for key in own if key in saved and key not in driven and key in recipe.hypers | {"betas"}]
    return [
        f"`{key}` is {saved[key]} in the checkpoint and {own[key]} here; the checkpoint's is used"
        for key in keys
        if key != "steps" and not same_value(own[key], saved[key], key)
    ]


#: What torch.optim keeps in a group to choose its own code.
_TORCH_ONLY = ("foreach", "fused", "capturable", "differentiable", "maximize", "amsgrad", "decoupled_weight_decay")


class GroupLoader:
    """Works out `param_groups` after a load, such that each parameter goes on with the values that it trained with."""

    def __init__(
        self, recipe: Recipe, saved: list[Group], places: dict[ParamEntry, Place], record: Record | None, is_whole: bool
    ) -> None:
        self._recipe, self._saved, self._places = recipe, saved, places
        self._is_torch, self._was_kept = record is None, record is not None and record.keeps_groups
        self._choices = dict(zip(places, resolve_choices(recipe, list(places)), strict=True))
        self._is_whole = is_whole
        rules = {place.group: self._choices[entry].rule for entry, place in places.items()}
        self._values = [
            self._read(group, rules.get(n, recipe.tables["optimizer"]["rule"])) for n, group in enumerate(saved)
        ]
        self.warnings: list[str] = []
        #: Keys whose change has a warning of its own.
        self._explained: set[str] = set()
        for group, rule in {(place.group, self._choices[entry].rule): 0 for entry, place in places.items()}:
            if self._is_torch and (problem := ignored_switch(recipe, rule, saved[group])):
                self.warnings.append(f"the state dict {problem}")

    def _read(self, saved: Group, rule: str) -> dict[str, Any]:
        recipe, is_torch = self._recipe, self._is_torch
        if is_torch and saved.get("maximize") and "maximize" not in recipe.hypers:
            raise ParameterError("the state dict has maximize=True, and a recipe minimises: negate the loss")
        dropped = (*STRUCTURE_KEYS, "steps", *(key for key in _TORCH_ONLY if is_torch and key not in recipe.hypers))
        values = copy.deepcopy({key: value for key, value in saved.items() if key not in dropped})
        if is_torch and recipe.tables["schedule"] and "initial_lr" in values:
            values["lr"] = values.pop("initial_lr")
        return read_values(recipe, rule, values) if is_torch else values

    def _merge(self, own: Group, values: dict[str, Any]) -> dict[str, Any]:
        self.warnings += _differences(self._recipe, {k: own[k] for k in own if k not in self._explained}, values)
        return {key: value for key, value in own.items() if key not in ("params", "param_names")} | values

    def _for_none(self, n: int, count: int) -> dict[str, Any]:
        """The values for a live group that has no saved parameter."""
        return copy.deepcopy(self._values[n]) if len(self._saved) == count and self._is_whole else {}

    def split(self, groups: list[Group], members: list[list[ParamEntry]]) -> list[Group]:
        """A group whose parameters had different values is split further, and its rest comes last."""
        firsts, rests = [], []
        for n, (own, entries) in enumerate(zip(groups, members, strict=True)):
            origins = {e: (self._places[e].group, id(self._choices[e])) for e in entries if e in self._places}
            samples = {origin: entry for entry, origin in origins.items()}
            merged = {origin: self._merge(own, self._as_split(entry)) for origin, entry in samples.items()}
            if not merged:
                values = self._for_none(n, len(groups))
                values = {k: v for k, v in values.items() if k != LR_SCALE or not (self._is_torch or self._was_kept)}
                firsts.append(assemble_group(entries, self._merge(own, values)))
                continue
            keys = {origin: repr(group_settings(self._recipe, values)) for origin, values in merged.items()}
            parts: dict[str, tuple[list[ParamEntry], dict[str, Any]]] = {}
            for entry in entries:
                origin = origins.get(entry) or next(iter(merged))
                parts.setdefault(keys[origin], ([], merged[origin]))[0].append(entry)
            first, *others = (assemble_group(*part) for part in parts.values())
            firsts.append(first)
            rests += others
        return firsts + rests

    def _as_split(self, entry: ParamEntry) -> dict[str, Any]:
        """The values that a parameter trained with."""
        values, choice = copy.deepcopy(self._values[self._places[entry].group]), self._choices[entry]
        if not self._was_kept and not self._is_torch:
            return values
        # There the key was a scheduler's. Had the optimizer applied it too, the rate would not be the saved one.
        applied = 1.0 if self._is_torch else choice.fixed.get(LR_SCALE, 1.0)
        if values.get(LR_SCALE, 1.0) != 1.0:
            self.warnings.append(
                f"the checkpoint's groups have an `{LR_SCALE}` that was left to a scheduler, and this optimizer would "
                "apply it as well. It is dropped, so the saved rates go on, but a scheduler will no longer see it. "
                "With `keep_groups=True`, `param_groups` and their keys stay yours"
            )
            self._explained.add(LR_SCALE)
        if self._is_torch:
            return values | {LR_SCALE: applied}
        recipe, given, read = self._recipe, flatten_betas(entry.given), flatten_betas(choice.values)
        taken = {
            key: value
            for key, value in flatten_betas(values).items()
            if key != LR_SCALE and key not in choice.fixed and (key in read or key not in recipe.hypers)
            if not is_filled_in(recipe, given, key, value)
        }
        for key in rate_keys(taken):
            taken[key] = choice.fixed.get("lr", taken[key] * choice.lr_ratio)
        return choice.values | in_group_spelling(choice.values, taken) | {LR_SCALE: applied}

    def as_in_torch(self, groups: list[Group], members: list[list[ParamEntry]]) -> list[Group]:
        """Each group takes the saved one's values as they are, if it is the same group."""
        is_same = all(self._places[e].group == n for n, own in enumerate(members) for e in own if e in self._places)
        if not (is_same and len(groups) == len(self._saved) and (self._is_torch or self._was_kept)):
            return self.kept(groups, members)
        dropped = {*STRUCTURE_KEYS, *(key for key in _TORCH_ONLY if key not in self._recipe.hypers)}
        loaded = [copy.deepcopy({key: group[key] for key in group.keys() - dropped}) for group in self._saved]
        for values in loaded:
            if self._recipe.tables["schedule"] and "initial_lr" in values:
                values["lr"] = values.pop("initial_lr")
        return [own | values for own, values in zip(groups, loaded, strict=True)]

    def kept(self, groups: list[Group], members: list[list[ParamEntry]]) -> list[Group]:
        """Each group keeps its parameters, and takes the values of those that the recipe leaves to it."""
        loaded = []
        for n, (own, entries) in enumerate(zip(groups, members, strict=True)):
            samples = {(self._places[e].group, id(self._choices[e])): e for e in entries if e in self._places}
            flat: dict[str, Any] = {}
            for entry in sorted(samples.values(), key=lambda entry: len(self._choices[entry].fixed)):
                for key, value in self._as_kept(own, entry).items():
                    if not self._agree(key, flat.setdefault(key, value), value):
                        self._warn_of(entry, key, value, f"its parameter group has one for all, {flat[key]}")
            if samples and not self._is_whole:
                self._spare_others(
                    own, [e for e in entries if e not in self._places], next(iter(samples.values())), flat
                )
            values = in_group_spelling(own, flat) if samples else self._for_none(n, len(groups))
            if not (samples or self._was_kept):
                values = {key: value for key, value in values.items() if key != LR_SCALE}
            loaded.append({"params": own["params"], **self._merge(own, values)})
        return loaded

    def _spare_others(self, own: Group, others: list[ParamEntry], entry: ParamEntry, flat: dict[str, Any]) -> None:
        """A state dict for one rule must not change what the group's other parameters train with."""
        choices = resolve_choices(self._recipe, [other for other in others if other.param.requires_grad])
        shared = {key for choice in choices for key in flatten_betas(choice.values) if key not in choice.fixed}
        present = flatten_betas(own)
        for key in sorted(shared & flat.keys()):
            if not self._agree(key, value := flat.pop(key), present.get(key, value)):
                instead = (
                    f"its parameter group also serves another rule. Give each its own; this one has {present[key]}"
                )
                self._warn_of(entry, key, value, instead)

    def _as_kept(self, own: Group, entry: ParamEntry) -> dict[str, Any]:
        """The values that a kept group needs for a parameter to train as it did, under the rule's names."""
        flat, choice = flatten_betas(self._values[self._places[entry].group]), self._choices[entry]
        if self._was_kept:
            return flat
        # In torch's groups the key is a scheduler's, and already in the rate.
        scale = 1.0 if self._is_torch else flat.pop(LR_SCALE, 1.0)
        if scale != (here := choice.fixed.get(LR_SCALE, 1.0)) and here and "lr" in flat:
            if isinstance(flat["lr"], str) or "lr" in choice.fixed:
                self._warn_of(entry, LR_SCALE, scale, f"the recipe gives it {here}")
            else:
                flat["lr"] = flat["lr"] * scale / here
        for key in rate_keys(flat):
            flat[key] = flat[key] / choice.lr_ratio
        for key in [key for key in flat if key in self._recipe.hypers and key != LR_SCALE]:
            if key in choice.fixed and not self._agree(key, flat[key], choice.fixed[key]):
                self._warn_of(entry, key, flat[key], f"the recipe gives it {choice.fixed[key]}")
            if key in choice.fixed or self._is_other_rules(own, choice, key, flat[key]):
                del flat[key]
        return flat

    def _is_other_rules(self, own: Group, choice: Choice, key: str, value: Any) -> bool:
        """Whether this is just the default of a rule that a `[[group]]` has chosen."""
        if choice.rule == self._recipe.tables["optimizer"]["rule"] or (key == "lr" and "lr" in own):
            return False
        return self._agree(key, value, flatten_betas(choice.values).get(key, value))

    def _agree(self, key: str, a: Any, b: Any) -> bool:
        if key not in self._recipe.hypers or key == LR_SCALE:
            return True
        return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else same_value(a, b, key)

    def _warn_of(self, entry: ParamEntry, key: str, value: Any, instead: str) -> None:
        self.warnings.append(f"`{key}` is {value} for `{entry.label}` in the checkpoint, and {instead}, which is used")
