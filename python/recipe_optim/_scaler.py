"""One loss scale for several optimizers."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _native
from ._changes import Changes, outside_inference
from ._ranks import local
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
    scaler, changes = other.scaler or SharedScaler(other), Changes()
    if core.scaler is not scaler:
        joining = core.scaler.members if core.scaler else [core]
        if core.has_scaler:
            _rescale(joining, core.scaler.scale if core.scaler else core.run.view("scale"), scaler.scale, changes)
        for member in joining:
            changes.set(member.guard, is_scaled=member.guard.is_scaled or other.guard.is_scaled)
        for member in [other, *joining]:
            changes.add(scaler.admit, member)
    changes.add(scaler.follow, other)
    changes.commit()


class SharedScaler:
    """The scale of a round, which stands for what lies between two calls of GradScaler's `update`.

    All gradients that wait for a step carry the round's scale: those that outlast a round are converted to the next.

    After each step the next scale is worked out again from all verdicts so far, on the device, and put in every
    member's variables. So statistics and checkpoints are up to date however many members take part in a round.
    """

    def __init__(self, core: "Core") -> None:
        with outside_inference():
            self._table = torch.zeros(3, 3, dtype=torch.float64, device="cpu")
        self._table[:_VERDICTS].copy_(_variables(core))
        self._members: weakref.WeakValueDictionary[int, Core] = weakref.WeakValueDictionary()
        self._round = 0
        #: The members that have scaled or stepped in this round, in order, and those that have stepped.
        self._turns: list[int] = []
        self._stepped: set[int] = set()
        #: Pairs of members, in the order that they had when they last shared a round.
        self._order: set[tuple[int, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_members"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _members=weakref.WeakValueDictionary())

    @property
    def members(self) -> list["Core"]:
        return list(self._members.values())

    @property
    def scale(self) -> Tensor:
        return self._table[_BEFORE, 0]

    def admit(self, core: "Core") -> None:
        """Makes an optimizer a member, also one that has been unpickled."""
        if self._members.get(core.member) is not core:
            if core.scaler is not self or core.member in self._members:
                core.member = max([*self._members, *self._turns, *map(max, self._order)], default=0) + 1
            self._members[core.member] = core
        core.scaler = self

    def follow(self, core: "Core") -> None:
        """Gives the others this member's settings and numbers. New numbers begin a round."""
        table, numbers = core.recipe.tables["scaler"], _variables(core).to(self._table.device, copy=True)
        if not torch.equal(numbers, self._table[_AFTER]):
            self._begin_round(numbers)
        for member in self.members:
            member.invalidate()
            if member.recipe.tables["scaler"] != table:
                member.recipe = member.recipe.changed("scaler", table)
            _variables(member).copy_(numbers)

    def _begin_round(self, numbers: Tensor) -> None:
        changes = Changes()
        _rescale(self.members, self.scale, numbers[0], changes)
        changes.add(self._table[:_VERDICTS].copy_, numbers.clone())
        changes.add(self._table[_VERDICTS].zero_)
        changes.set(self, _round=self._round + 1, _turns=[], _stepped=set())
        changes.commit()

    def _enter(self, core: "Core", begins_round: bool) -> None:
        if core.run.block.is_cuda and not self._table.is_cuda:
            with outside_inference():
                self._table = self._table.to(core.run.block.device)
        if begins_round:
            self._begin_round(self._table[_AFTER])

    def _take_turn(self, member: int) -> None:
        if member not in self._turns:
            self._order -= {(member, earlier) for earlier in self._turns}
            self._order |= {(earlier, member) for earlier in self._turns}
            self._turns.append(member)

    def scale_loss(self, core: "Core", loss: Tensor) -> Tensor:
        """The round goes on if this member's turn is still to come, as that of a GAN's generator is."""
        member = core.member
        is_over = any(member == other or (member, other) in self._order for other in self._stepped)
        if not torch.is_grad_enabled() and any(map(_waiting_gradients, self.members)):
            # It is for a log or a validation, between the steps of a round.
            return loss * self.scale.to(loss.device, loss.dtype)
        self._enter(core, is_over)
        self._take_turn(member)
        for each in self.members:
            each.guard.is_scaled = True
        scaled = loss * (scale := self.scale.to(loss.device, loss.dtype, copy=True))
        if scaled.requires_grad:
            scaled.register_hook(partial(self._convert_late_backward, self._round, scale))
        return scaled

    def _convert_late_backward(self, its_round: int, its_scale: Tensor, grad: Tensor) -> Tensor:
        return grad if its_round == self._round else grad * (self.scale.to(its_scale) / its_scale)

    def scale_for_step(self, core: "Core", is_scaled: bool) -> tuple[Tensor, Callable[[], None]]:
        """The scale that the gradients have, and what must follow the step."""
        self._enter(core, core.member in self._stepped and not is_scaled)
        return self.scale, partial(self._record, core)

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
        self._take_turn(core.member)
        self._stepped.add(core.member)


def _waiting_gradients(core: "Core") -> list[Tensor]:
    """The gradients of an optimizer that has not stepped since a loss was scaled."""
    entries = [entry for group in core.roster.groups for entry in group] if core.guard.is_scaled else []
    return [local(grad).detach() for entry in entries if (grad := entry.param.grad) is not None]


def _rescale(cores: list["Core"], old: Tensor, new: Tensor, changes: Changes) -> None:
    """Converts these optimizers' waiting gradients to another scale. On a GPU only the device knows if it differs."""
    if old.is_cpu and new.is_cpu and old == new:
        return
    grads = [grad for core in cores for grad in _waiting_gradients(core) if grad.layout == torch.strided]
    # Optimizers may have parameters in common.
    if grads := list({(grad.device, grad.data_ptr()): grad for grad in grads if grad.numel()}.values()):
        factor = (new / old.to(new.device)).float()
        for device in {grad.device for grad in grads}:
            own = [grad for grad in grads if grad.device == device]
            changes.add(_multiply_once, own, factor.to(device), own[0]._version)
        for core in cores:
            changes.add(core.guard.forget_backward)


def _multiply_once(grads: list[Tensor], factor: Tensor, version: int) -> None:
    if grads[0]._version == version:
        torch._foreach_mul_(grads, factor)


def _variables(core: "Core") -> Tensor:
    assert core.run.names[:3] == ["scale", "growth_count", "overflow_streak"]
    return core.run.block[:3]
