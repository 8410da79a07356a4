"""`opt.reset_state` and `opt.swapped`."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._changes import Changes
from .._params.layout import COUNT, ParamLayout
from .._params.registry import ParamEntry
from .._state.access import State, reset_param_state, state_as_fp32
from .._step.controller import StepController
from .._torch.distributed import local
from .._torch.modules import plain_name
from ..errors import ParameterError


def _put_state(layout: ParamLayout, state: State, name: str) -> None:
    layout.param.detach().copy_(state_as_fp32(layout, state, name))


def reset_rule_state(opt: Optimizer, controller: StepController, params: Any) -> None:
    """`params` are parameters or names, or None for all."""
    changes = Changes()
    controller.registry.follow(opt.param_groups)
    wanted = {
        id(entry.param)
        for entry in (controller.registry.entries if params is None else _entries_of(controller, params))
    }
    for layout in controller.with_state(opt).own if opt.state else ():
        if id(layout.param) in wanted:
            reset_param_state(layout, opt.state[layout.param], changes)
            controller.variables.restart(changes, layout.restarts)
    changes.commit()


def _entries_of(controller: StepController, params: Any) -> list[ParamEntry]:
    known: dict[int | str, ParamEntry] = {}
    for entry in controller.registry.entries:
        known |= dict.fromkeys([id(entry.param), entry.label, *entry.names], entry)
    entries = []
    for param in [params] if isinstance(params, Tensor | str) else params:
        if (found := known.get(plain_name(param) if isinstance(param, str) else id(param))) is None:
            shown = f"`{param}`" if isinstance(param, str) else f"this {type(param).__name__}"
            raise ParameterError(f"{shown} is no parameter of the optimizer")
        entries.append(found)
    return entries


def plan_swap(opt: Optimizer, controller: StepController, name: str) -> tuple[Changes, Changes]:
    """The changes that put a state in the weights' place, and those that put the weights back."""
    swap, back = Changes(), Changes()
    layouts = [
        layout
        for layout in controller.with_state(opt).own
        if (name, "element") in [(part.name, part.per) for part in layout.parts or () if part.resets]
    ]
    if not layouts:
        raise ParameterError(f"no parameter has state called `{name}` with a value for each element")
    for layout in layouts:
        # With offload, the device may have no room for a copy.
        weight = local(layout.param.detach())
        back.add(weight.copy_, weight.to("cpu" if controller.recipe.mode.offload else weight.device, copy=True))
        if (state := opt.state[layout.param])[COUNT] > 0:
            swap.add(_put_state, layout, state, name)
    for changes, is_swapped in [(swap, True), (back, controller.is_swapped)]:
        changes.set(controller, is_swapped=is_swapped)
        changes.add(torch.clear_autocast_cache)
    return swap, back
