"""One loss scale for several optimizers."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _native
from .._changes import Changes
from .._config.recipe import Recipe
from .._params.registry import ParamRegistry
from .._state.variables import RunVariables
from .._torch.distributed import local
from .._torch.memory import outside_inference
from ..errors import RecipeError
from .misuse import MisuseChecker

#: The rows of a shared scaler's table. The first two hold a scale, a growth count and an overflow streak.
_BEFORE, _AFTER, _VERDICTS = range(3)


class Member(Protocol):
    """What the scaler needs of an optimizer."""

    recipe: Recipe
    registry: ParamRegistry
    misuse: MisuseChecker
    variables: RunVariables
    scaler: "SharedScaler | None"
    #: Its number in the scaler.
    member: int

    @property
    def has_scaler(self) -> bool: ...

    def invalidate(self) -> None: ...


def join_scaler(opt: Member, other: Member) -> None:
    """Makes an optimizer, and any that it already shares with, use the other's scaler."""
    if opt is other:
        raise RecipeError("share_scaler takes another optimizer, and this is the same one")
    if opt.recipe.mode.release or other.recipe.mode.release:
        raise RecipeError("a shared scaler converts the gradients that wait for a step, which `step.release` frees")
    if not other.recipe.tables["scaler"]:
        raise RecipeError(f"`{other.recipe.name}` has no [scaler] to share. Call share_scaler on the one that has none")
    scaler, changes = other.scaler or SharedScaler(other), Changes()
    if opt.scaler is not scaler:
        joining = opt.scaler.members if opt.scaler else [opt]
        if opt.has_scaler:
            _rescale(joining, opt.scaler.scale if opt.scaler else opt.variables.view("scale"), scaler.scale, changes)
        for member in joining:
            changes.set(member.misuse, is_scaled=member.misuse.is_scaled or other.misuse.is_scaled)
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

    def __init__(self, opt: Member) -> None:
        with outside_inference():
            self._table = torch.zeros(3, 3, dtype=torch.float64, device="cpu")
        self._table[:_VERDICTS].copy_(_variables(opt))
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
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
    def members(self) -> list[Member]:
        return list(self._members.values())

    @property
    def scale(self) -> Tensor:
        return self._table[_BEFORE, 0]

    def admit(self, opt: Member) -> None:
        """Makes an optimizer a member, also one that has been unpickled."""
        if self._members.get(opt.member) is not opt:
            if opt.scaler is not self or opt.member in self._members:
                opt.member = max([*self._members, *self._turns, *map(max, self._order)], default=0) + 1
            self._members[opt.member] = opt
        opt.scaler = self

    def follow(self, opt: Member) -> None:
        """Gives the others this member's settings and numbers. New numbers begin a round."""
        table, numbers = opt.recipe.tables["scaler"], _variables(opt).to(self._table.device, copy=True)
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

    def _enter(self, opt: Member, begins_round: bool) -> None:
        if opt.variables.block.is_cuda and not self._table.is_cuda:
            with outside_inference():
                self._table = self._table.to(opt.variables.block.device)
        if begins_round:
            self._begin_round(self._table[_AFTER])

    def _take_turn(self, member: int) -> None:
        if member not in self._turns:
            self._order -= {(member, earlier) for earlier in self._turns}
            self._order |= {(earlier, member) for earlier in self._turns}
            self._turns.append(member)

    def scale_loss(self, opt: Member, loss: Tensor) -> Tensor:
        """The round goes on if this member's turn is still to come, as that of a GAN's generator is."""
        member = opt.member
        is_over = any(member == other or (member, other) in self._order for other in self._stepped)
        if not torch.is_grad_enabled() and any(map(_waiting_gradients, self.members)):
            # It is for a log or a validation, between the steps of a round.
            return loss * self.scale.to(loss.device, loss.dtype)
        self._enter(opt, is_over)
        self._take_turn(member)
        for each in self.members:
            each.misuse.is_scaled = True
        scaled = loss * (scale := self.scale.to(loss.device, loss.dtype, copy=True))
        if scaled.requires_grad:
            scaled.register_hook(partial(self._convert_late_backward, self._round, scale))
        return scaled

    def _convert_late_backward(self, its_round: int, its_scale: Tensor, grad: Tensor) -> Tensor:
        return grad if its_round == self._round else grad * (self.scale.to(its_scale) / its_scale)

    def scale_for_step(self, opt: Member, is_scaled: bool) -> tuple[Tensor, Callable[[], None]]:
        """The scale that the gradients have, and what must follow the step."""
        self._enter(opt, opt.member in self._stepped and not is_scaled)
        return self.scale, partial(self._record, opt)

    def _record(self, opt: Member) -> None:
        settings, verdicts = opt.recipe.tables["scaler"], self._table[_VERDICTS]
        outcome = opt.variables.view("outcome").to(verdicts.device)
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
        self._take_turn(opt.member)
        self._stepped.add(opt.member)


def _waiting_gradients(opt: Member) -> list[Tensor]:
    """The gradients of an optimizer that has not stepped since a loss was scaled."""
    entries = [entry for group in opt.registry.groups for entry in group] if opt.misuse.is_scaled else []
    return [local(grad).detach() for entry in entries if (grad := entry.param.grad) is not None]


def _rescale(opts: list[Member], old: Tensor, new: Tensor, changes: Changes) -> None:
    """Converts these optimizers' waiting gradients to another scale. On a GPU only the device knows if it differs."""
    if old.is_cpu and new.is_cpu and old == new:
        return
    grads = [grad for opt in opts for grad in _waiting_gradients(opt) if grad.layout == torch.strided]
    # Optimizers may have parameters in common.
    if grads := list({(grad.device, grad.data_ptr()): grad for grad in grads if grad.numel()}.values()):
        factor = (new / old.to(new.device)).float()
        for device in {grad.device for grad in grads}:
            own = [grad for grad in grads if grad.device == device]
            changes.add(_multiply_once, own, factor.to(device), own[0]._version)
        for opt in opts:
            changes.add(opt.misuse.forget_backward)


def _multiply_once(grads: list[Tensor], factor: Tensor, version: int) -> None:
    if grads[0]._version == version:
        torch._foreach_mul_(grads, factor)


def _variables(opt: Member) -> Tensor:
    assert opt.variables.names[:3] == ["scale", "growth_count", "overflow_streak"]
    return opt.variables.block[:3]
