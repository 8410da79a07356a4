"""Writes to `param_groups` that do not do what the loop means by them."""

from ._groups import LR_SCALE, plain, same
from ._recipe import Recipe, Settings
from ._roster import Entry, Group
from .errors import _warn


class GroupGuard:
    def __init__(self) -> None:
        #: By the position of a group's first parameter: its values as the optimizer left them, and its last rate.
        self._expected: dict[int, dict[str, str]] = {}
        self._rates: dict[int, str | None] = {}
        self._rate_changes = 0
        self._has_named_split = False

    def forget(self) -> None:
        self._expected, self._rates = {}, {}

    def expect(self, entries: list[list[Entry]], settings: list[Settings]) -> None:
        for key, values in _by_position(entries, settings).items():
            self._expected.setdefault(key, values)
            self._rates.setdefault(key, values.get("lr"))

    def warn_of_split(self, problem: str) -> None:
        if not self._has_named_split:
            self._has_named_split = True
            _warn(f"{problem}. With `keep_groups=True`, `param_groups` and their keys stay yours")

    def check(
        self, recipe: Recipe, groups: list[Group], entries: list[list[Entry]], settings: list[Settings], is_kept: bool
    ) -> None:
        watches_rates = recipe.tables["schedule"] and self._rate_changes < 2
        if not watches_rates and (is_kept or self._has_named_split):
            return
        now = _by_position(entries, settings)
        if watches_rates:
            self._check_rates(recipe, {key: values.get("lr") for key, values in now.items()})
        firsts: dict[int, tuple[Entry, Group]] = {}
        for members, group in () if is_kept else zip(entries, groups, strict=True):
            if members:
                entry = members[0]
                self._expected.setdefault(entry.position, now[entry.position])
                self._check_lr_scale(entry, group, now[entry.position])
                if (first := firsts.setdefault(id(entry.given), (entry, group)))[0] is not entry:
                    self._check_parts(first, (entry, group), now)

    def _check_rates(self, recipe: Recipe, rates: dict[int, str | None]) -> None:
        """One change sets another base rate. More are a schedule."""
        has_changed = any(self._rates.get(key, rate) != rate for key, rate in rates.items())
        self._rates, self._rate_changes = rates, self._rate_changes + has_changed
        if self._rate_changes == 2:
            _warn(
                f"the loop keeps changing `lr` in `param_groups`, and `{recipe.name}` has a [schedule] that multiplies "
                "it. Remove one of them: `schedule=False` leaves the rate to the loop"
            )

    def _check_lr_scale(self, entry: Entry, group: Group, values: dict[str, str]) -> None:
        if values.get(LR_SCALE, "1") in ("1", "1.0") or values.get("lr") == self._expected[entry.position].get("lr"):
            return
        initial = group.get("initial_lr")
        is_applied = isinstance(initial, float) and same(initial * group[LR_SCALE], group["lr"], "lr")
        if LR_SCALE in entry.given or is_applied:
            self.warn_of_split(
                f"the optimizer multiplies `lr` by the `lr_scale` of the group with `{entry.label}`, and something "
                "else is setting that `lr`. timm's schedulers apply the key too, so it would count twice"
            )

    def _check_parts(
        self, first: tuple[Entry, Group], other: tuple[Entry, Group], now: dict[int, dict[str, str]]
    ) -> None:
        """Two parts of one given group should go on differing in just what the recipe made them differ in."""
        (a, a_group), (b, b_group) = first, other
        a_now, b_now, a_then, b_then = (values[e.position] for values in (now, self._expected) for e in (a, b))
        for key in [key for key in a_now if key in b_now and key in a_then and key in b_then]:
            was_same, is_same = a_then[key] == b_then[key], a_now[key] == b_now[key]
            is_scheduled = key == "lr" and "initial_lr" in a_group and "initial_lr" in b_group
            if is_scheduled:
                was_same = same(a_group["initial_lr"], b_group["initial_lr"], key)
            split = f"the recipe's [[group]]s have put `{a.label}` and `{b.label}` in different `param_groups`"
            if was_same and not is_same:
                self.warn_of_split(f"{split}, and `{key}` has been changed for only one of them")
            elif is_same and not was_same and not is_scheduled and a_now[key] not in ("0", "0.0"):
                self.warn_of_split(f"{split}, and a write to `{key}` has undone the difference")


def _by_position(entries: list[list[Entry]], settings: list[Settings]) -> dict[int, dict[str, str]]:
    pairs = zip(entries, settings, strict=True)
    return {members[0].position: {plain(key): text for key, text in values} for members, values in pairs if members}
