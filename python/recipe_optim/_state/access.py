"""Reads and resets a parameter's state, once that has the form that the step needs."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._changes import Changes
from .._params.layout import COUNT, ParamLayout
from .._torch.distributed import local, sharded_like
from .formats import REMAINDER, grouped_format, join_master

State: TypeAlias = dict[str, Any]
#: Where a parameter's training weights wait between `opt.eval()` and `opt.train()`.
TRAIN_WEIGHTS = "train_weights"


def params_with_state(states: Mapping[Any, Any]) -> list[Tensor]:
    """The parameters that have state."""
    return [param for param, state in states.items() if isinstance(param, Tensor) and state]


def reset_param_state(layout: ParamLayout, state: State, changes: Changes) -> None:
    """Adds the changes that return a conforming state to its start, but for the clip rule's."""
    count = state[COUNT]
    if (started := state.get(_native.CLIP_STARTED)) is not None:
        # At 0 it goes by the count, which is about to say otherwise.
        changes.add(started.copy_, torch.where(started == 0, (count > 0).to(started), started))
    # At a count of 0 the step puts in any other start value itself.
    for tensor in [count, *(state[part.name] for part in layout.parts or () if part.resets)]:
        changes.add(local(tensor).zero_)


def state_as_fp32(layout: ParamLayout, state: State, name: str) -> Tensor:
    """A conforming state's tensor as fp32 values of its own."""
    if (grouped := grouped_format(name, state[name].dtype, state)) is None:
        return layout.like_param(state[name].to(torch.float32, copy=True))
    values = grouped.decode(local(state[name]), local(state[name + grouped.suffix]), layout.shape)
    return layout.like_param(layout.spread(values))


def master_weight(layout: ParamLayout, state: State) -> Tensor:
    """A parameter at master precision."""
    if REMAINDER not in state:
        return layout.param.detach().to(torch.float32, copy=True)
    values = join_master(f"`{layout.label}`", local(layout.param), local(layout.like_param(state[REMAINDER])))
    return sharded_like(layout.param, values, layout.param.shape)
