"""Writes this package's own state dicts."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.hypers import RECIPE_KEY
from .._params.choices import resolve_choices
from .._params.layout import COUNT, THRESHOLD
from .._state.formats import REMAINDER
from .._step.controller import StepController
from .._torch.callers import is_distributed_checkpoint
from .._torch.distributed import is_dtensor, is_fsdp1
from .._torch.dtypes import DTYPE_NAMES
from ..errors import ParameterError
from .record import write_record


def prepare_to_save(opt: Optimizer, controller: StepController) -> None:
    """Comes before `Optimizer.state_dict`."""
    controller.add_remainders(False)
    if is_distributed_checkpoint():
        if controller.is_evaluating:
            raise ParameterError("a distributed checkpoint would lose the training weights. Call opt.train() first")
        # It loads into a state dict, and so only what that has. While there are gradients it makes no state itself.
        controller.with_state(opt)
        controller.mark_groups(opt)


def complete_state_dict(opt: Optimizer, controller: StepController, packed: dict[str, Any]) -> None:
    """Adds the run to what `Optimizer.state_dict` has made."""
    controller.registry.follow(opt.param_groups)
    entries = [entry for group in controller.registry.groups for entry in group]
    states = {entry: state for entry in entries if isinstance(state := opt.state.get(entry.param), dict)}
    extras = {str(name) for state in states.values() for name in state} - controller.state_names
    halves = {DTYPE_NAMES.get(e.param.dtype, "fp32") for e, state in states.items() if REMAINDER in state} - {"fp32"}
    record = write_record(controller, sorted(extras), sorted(halves))
    for group in packed["param_groups"]:
        group[RECIPE_KEY] = record
    is_flat = is_fsdp1(entry.param for entry in entries)
    packed["state"] = {
        key: _movable(detached_state(state), controller, is_flat) if isinstance(state, dict) else state
        for key, state in packed["state"].items()
        if not isinstance(state, dict) or state
    }
    if packed["state"] and any(group.get("frozen") for group in controller.recipe.tables.get("group") or ()):
        # torch.distributed.checkpoint wants an entry for each parameter that requires a gradient.
        for key, (entry, choice) in enumerate(zip(entries, resolve_choices(controller.recipe, entries), strict=True)):
            if choice.is_frozen and entry.param.requires_grad:
                packed["state"].setdefault(key, {})


def _movable(state: dict[str, Any], controller: StepController, is_flat: bool) -> dict[str, Any]:
    """A state in types that torch can gather into a full state dict. Each holds the values exactly."""
    if is_flat:
        # FullyShardedDataParallel takes only one type for all of a parameter's tensors.
        return state | {name: v.float() for name, v in state.items() if name in controller.state_names and v.ndim}
    # Neither NCCL nor gloo can gather int16.
    rest = state.get(REMAINDER)
    if rest is not None and rest.dtype == torch.int16 and (is_dtensor(rest) or controller.process_group is not None):
        return state | {REMAINDER: rest.to(torch.int32)}
    return state


def detached_state(state: Any) -> Any:
    """A parameter's state without views of the step's own memory, which the next step would change."""
    if not isinstance(state, dict):
        return state
    numbers = {name: value for name in (COUNT, THRESHOLD) if isinstance(value := state.get(name), Tensor)}
    return state | {name: value.clone() for name, value in numbers.items() if not (value.is_cpu and value.is_shared())}
