"""One loss scale for several optimizers."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _native
from ._changes import Changes, outside_inference
from .errors import RecipeError

if TYPE_CHECKING:
    from ._core import Core

#: The rows of a shared scaler's table. The first two hold a scale, a growth count and an overflow streak.
_BEFORE, _AFTER, _VERDICTS = range(3)


def share(core: "Core", other: "Core") -> None:
    """Makes an optimizer, and any that it already shares with, use the other's scaler."""
    if core is other:
        raise RecipeError("share_scaler takes another optimizer, and this is the same one")
    if not other.recipe.tables["scaler"]:
        raise RecipeError(f"`{other.recipe.name}` has no [scaler] to share. Call share_scaler on the one that has none")
    scaler, changes = other.scaler or SharedScaler(), Changes()
    for member in [other, *(core.scaler.members if core.scaler else [core])]:
        changes.add(scaler.admit, member)
    changes.add(scaler.follow, other)
    changes.commit()


class SharedScaler:
    """A round is the steps that follow a backward pass. They all unscale by the scale that the round began with.

    After each step the next scale is worked out again from all verdicts so far, on the device, and put in every
    member's variables. So statistics and checkpoints are up to date however many members take part in a round.
    """

    def __init__(self) -> None:
        with outside_inference():
            self._table = torch.zeros(3, 3, dtype=torch.float64, device="cpu")
        #: Members by their numbers: all, those that have stepped in this round, and the one that began it.
        self._members: weakref.WeakValueDictionary[int, Core] = weakref.WeakValueDictionary()
        self._stepped: set[int] = set()
        self._opener: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_table": self._table, "_stepped": self._stepped, "_opener": self._opener}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _members=weakref.WeakValueDictionary())

    @property
    def members(self) -> list["Core"]:
        return list(self._members.values())

    def admit(self, core: "Core") -> None:
        """Makes an optimizer a member, also one that has been unpickled."""
        if self._members.get(core.member) is not core:
            if core.scaler is not self or core.member in self._members:
                core.member = max([*self._members, *self._stepped], default=0) + 1
            self._members[core.member] = core
        core.scaler = self

    def follow(self, core: "Core") -> None:
        """Begins a round with this member's settings and numbers, which the others get too."""
        table = core.recipe.tables["scaler"]
        self._table[_AFTER].copy_(_variables(core))
        self._begin_round()
        for member in self.members:
            member.invalidate()
            if member.recipe.tables["scaler"] != table:
                member.recipe = member.recipe.changed("scaler", table)
            _variables(member).copy_(self._table[_AFTER])

    def _begin_round(self) -> None:
        self._table[_BEFORE].copy_(self._table[_AFTER])
        self._table[_VERDICTS].zero_()
        self._stepped, self._opener = set(), None

    def _scale(self, core: "Core", begins_round: bool) -> Tensor:
        if core.run.block.is_cuda and not self._table.is_cuda:
            with outside_inference():
                self._table = self._table.to(core.run.block.device)
        if begins_round:
            (changes := Changes()).add(self._begin_round)
            changes.commit()
        return self._table[_BEFORE, 0]

    def scale_for_loss(self, core: "Core") -> Tensor:
        """A member that has yet to step may scale a loss of its own within the round, as a GAN's generator does."""
        is_over = core.member in self._stepped or (bool(self._stepped) and core.member == self._opener)
        scale = self._scale(core, is_over)
        for member in self.members:
            member.guard.is_scaled = True
        self._opener = core.member if self._opener is None else self._opener
        return scale

    def scale_for_step(self, core: "Core", is_scaled: bool) -> tuple[Tensor, Callable[[], None]]:
        """The scale that the gradients have, and what must follow the step."""
        return self._scale(core, core.member in self._stepped and not is_scaled), partial(self._record, core)

    def _record(self, core: "Core") -> None:
        settings, verdicts = core.recipe.tables["scaler"], self._table[_VERDICTS]
        outcome = core.run.view("outcome").to(verdicts.device)
        verdicts[0].masked_fill_(outcome == _native.APPLIED, 1)
        verdicts[1].masked_fill_(outcome == _native.OVERFLOW, 1)
        overflow, clean = verdicts[1] > 0, verdicts[0] > verdicts[1]
        scale, growth, overflows = self._table[_BEFORE]
        growth, overflows = (growth + clean) * ~overflow, (overflows + overflow) * ~clean
        grows, shrinks = (
            clean & (growth >= settings["growth_interval"]),
            overflow & (overflows >= settings["hysteresis"]),
        )
        scale = torch.where(grows, scale * settings["growth"], torch.where(shrinks, scale * settings["backoff"], scale))
        after = [scale.clamp(settings["floor"], settings["cap"]), growth * ~grows, overflows]
        self._table[_AFTER].copy_(torch.stack(after))
        for member in self.members:
            _variables(member).copy_(self._table[_AFTER])
        self._stepped.add(core.member)


def _variables(core: "Core") -> Tensor:
    assert core.run.names[:3] == ["scale", "growth_count", "overflow_streak"]
    return core.run.block[:3]
