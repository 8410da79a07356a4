"""Writes to `param_groups` that do not do what the loop means by them."""

import math

from .._config.hypers import LR_SCALE, Group, same_value, without_precedence
from .._config.recipe import Recipe
from .._config.values import Settings
from .._torch.callers import find_scheduler
from ..errors import _warn
from .choices import resolve_choices
from .registry import ParamEntry

#: By the position of a group's first parameter: its values.
_Values = dict[int, dict[str, float | str]]


class GroupChecker:
    """Compares the groups' values with earlier ones, and gives each kind of warning once."""

    def __init__(self) -> None:
        #: The groups' values as the optimizer left them, and at the last check.
        self._expected: _Values = {}
        self._last: _Values = {}
        self._rate_changes = 0
        self._has_named_split = self._has_named_fixed_rate = False
        #: The kept groups that are known to have no parameter with a rate of the recipe's own.
        self._reached: set[int] = set()
        #: Whether a scheduler of torch writes the rates, once that has been looked up.
        self._is_torch_scheduled: bool | None = None

    def forget(self) -> None:
        self._expected, self._last, self._reached = {}, {}, set()

    def expect(self, entries: list[list[ParamEntry]], settings: list[Settings]) -> None:
        for key, values in _by_position(entries, settings).items():
            self._expected.setdefault(key, values)
            self._last.setdefault(key, values)

    def warn_of_split(self, problem: str) -> None:
        if not self._has_named_split:
            self._has_named_split = True
            _warn(f"{problem}. With `keep_groups=True`, `param_groups` and their keys stay yours")

    def check(
        self,
        recipe: Recipe,
        groups: list[Group],
        entries: list[list[ParamEntry]],
        settings: list[Settings],
        is_kept: bool,
    ) -> None:
        """Comes before a step whenever `param_groups` has been written to."""
        self.expect(entries, settings)
        last, now = self._last, _by_position(entries, settings)
        self._last = now
        rewritten = {key for key, values in now.items() if values.get("lr") != last[key].get("lr")}
        if rewritten and recipe.tables["schedule"]:
            self._check_second_schedule(recipe, groups)
        pairs = [(members, group) for members, group in zip(entries, groups, strict=True) if members]
        if is_kept:
            for members, group in pairs:
                if members[0].position in rewritten or "initial_lr" in group:
                    self._check_fixed_rates(recipe, members)
        elif not self._has_named_split:
            self._check_lr_scale([(members[0], group) for members, group in pairs], groups, now)
            firsts: dict[int, tuple[ParamEntry, Group]] = {}
            for (entry, *_), group in pairs:
                if (first := firsts.setdefault(id(entry.given), (entry, group)))[0] is not entry:
                    self._check_parts(first, (entry, group), now)
            if 1 < len(firsts) < len(pairs):
                self._check_indices(len(firsts), last, now)

    def _check_second_schedule(self, recipe: Recipe, groups: list[Group]) -> None:
        """One change by the loop sets another base rate. More are a schedule."""
        self._rate_changes += 1
        writer = "the loop keeps changing" if self._rate_changes == 2 else None
        if self._rate_changes == 1 and (scheduler := find_scheduler(groups)) is not None:
            writer, self._rate_changes = f"{type(scheduler).__name__} has changed", 2
        if writer:
            _warn(
                f"{writer} `lr` in `param_groups`, and `{recipe.name}` has a [schedule] that multiplies it. Remove one "
                "of them: `schedule=False` leaves the rate to the loop"
            )

    def _check_fixed_rates(self, recipe: Recipe, entries: list[ParamEntry]) -> None:
        if self._has_named_fixed_rate or entries[0].position in self._reached:
            return
        self._reached.add(entries[0].position)
        choices = zip(entries, resolve_choices(recipe, entries), strict=True)
        if fixed := [entry for entry, choice in choices if choice.fixed.get("lr") and not choice.is_frozen]:
            self._has_named_fixed_rate = True
            _warn(
                f"a [[group]] of the recipe sets the `lr` of `{fixed[0].label}`, so a scheduler or a write to its "
                "parameter group does not reach it. Give that [[group]] an `lr_scale` instead"
            )

    def _check_lr_scale(self, pairs: list[tuple[ParamEntry, Group]], groups: list[Group], now: _Values) -> None:
        """Whoever applies `lr_scale` to the rates leaves them in proportion to it, whatever the schedule."""
        numbers = [(e, _number(now[e.position], "lr"), _number(now[e.position], LR_SCALE)) for e, _ in pairs]
        scaled = [(entry, rate, scale) for entry, rate, scale in numbers if rate > 0 and scale > 0]
        written = {e for e, *_ in scaled if now[e.position]["lr"] != self._expected[e.position].get("lr")}
        for entry, rate, scale in scaled if written else ():
            if scale == 1:
                continue
            others = [(other, r / s) for other, r, s in scaled if s != scale]
            # Without a group that has another factor, the numbers cannot tell.
            if any(math.isclose(base, rate / scale) and written & {entry, other} for other, base in others) or (
                not others and entry in written
            ):
                if self._is_torch_scheduled is None:
                    self._is_torch_scheduled = find_scheduler(groups) is not None
                # torch's schedulers know nothing of the key.
                if not self._is_torch_scheduled or (others and LR_SCALE in entry.given):
                    self.warn_of_split(
                        f"the optimizer multiplies `lr` by the `lr_scale` of the group with `{entry.label}`, and "
                        "something else is setting that `lr`. If that applies the key too, as timm's schedulers do, it "
                        "would count twice"
                    )

    def _check_indices(self, given: int, last: _Values, now: _Values) -> None:
        """A write to some groups only goes by their indices, which the split has moved."""
        for key in {key for values in now.values() for key in values}:
            values = [(last[at][key], own[key]) for at, own in now.items() if key in own and key in last[at]]
            if len({old == new for old, new in values if old != new or old != 0}) == 2:
                self.warn_of_renumbering(given, len(now))

    def warn_of_renumbering(self, given: int, made: int) -> None:
        self.warn_of_split(
            f"the recipe's [[group]]s have split your {given} parameter groups into {made}, so an index into "
            "`param_groups`, or a scheduler's list with a value for each, does not mean what it did"
        )

    def _check_parts(self, first: tuple[ParamEntry, Group], other: tuple[ParamEntry, Group], now: _Values) -> None:
        """Two parts of one given group should go on differing in just what the recipe made them differ in."""
        (a, a_group), (b, b_group) = first, other
        a_now, b_now, a_then, b_then = (values[e.position] for values in (now, self._expected) for e in (a, b))
        for key in [key for key in a_now if key in b_now and key in a_then and key in b_then]:
            was_same, is_same = a_then[key] == b_then[key], a_now[key] == b_now[key]
            is_scheduled = key == "lr" and "initial_lr" in a_group and "initial_lr" in b_group
            if is_scheduled:
                was_same = same_value(a_group["initial_lr"], b_group["initial_lr"], key)
            split = f"the recipe's [[group]]s have put `{a.label}` and `{b.label}` in different `param_groups`"
            if was_same and not is_same:
                self.warn_of_split(f"{split}, and `{key}` has been changed for only one of them")
            elif is_same and not was_same and not is_scheduled and a_now[key] != 0:
                self.warn_of_split(f"{split}, and a write to `{key}` has undone the difference")


def _number(values: dict[str, float | str], key: str) -> float:
    """NaN for a formula."""
    return value if isinstance(value := values.get(key), float) else math.nan


def _by_position(entries: list[list[ParamEntry]], settings: list[Settings]) -> _Values:
    pairs = zip(entries, settings, strict=True)
    return {
        members[0].position: {without_precedence(key): value for key, value in values}
        for members, values in pairs
        if members
    }
