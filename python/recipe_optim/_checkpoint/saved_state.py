"""Checks what a state dict has for each parameter, which may have been through a checkpointer's hands."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._config.recipe import Recipe
from .._params.layout import COUNT, THRESHOLD, ModelLayout, ParamLayout, lay_out_model
from .._state.formats import REMAINDER, SCALE, without_scale
from .._state.masters import Remainder
from .._state.reading import local_part
from .._torch.distributed import local
from .._torch.dtypes import DTYPES, HALVES
from ..errors import ParameterError
from .record import Record

_REMAINDERS = {master: DTYPES[name] for master, name in _native.REMAINDER_TYPES.items()}


def separate_extras(label: str, state: Any, record: Record | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The step's own entries, and those that others had put there."""
    if not isinstance(state, Mapping):
        raise ParameterError(f"the state of `{label}` is {type(state).__name__}, not a dict")
    extras = {name: value for name, value in state.items() if record and str(name) in record.extras}
    return {name: value for name, value in state.items() if name not in extras and value is not None}, extras


def copy_extra(value: Any, param: Tensor | None) -> Any:
    """An entry that is not the step's. As in torch, a tensor with axes moves to its parameter's device."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value.detach().to(param.device if param is not None and value.ndim else value.device, copy=True)


def check_names(layout: ParamLayout, values: dict[str, Any], record: Record | None) -> None:
    """Refuses a state with other names than the rule's. It fills in the count that torch's SGD lacks."""
    names = {part.name for part in layout.parts or ()} | {COUNT, THRESHOLD, REMAINDER}
    why = "it was made with another rule or other blocks"
    if stray := [name for name in values if without_scale(str(name)) not in names]:
        raise ParameterError(f"the state dict's `{stray[0]}` for `{layout.label}` has no place here: {why}")
    needed = [part.name for part in layout.parts or () if part.resets and part.per != "group"]
    if values and (missing := [name for name in needed + [COUNT] * bool(record) if name not in values]):
        raise ParameterError(f"the state dict has no `{missing[0]}` for `{layout.label}`: {why}")
    if values:
        # torch's SGD keeps no count, and has a buffer once it has taken a step.
        values.setdefault(COUNT, 1)


def _storage(tables: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a recipe that choose the format of a parameter's state."""
    groups = [group for group in tables.get("group") or () if "state" in group]
    groups = [{key: group[key] for key in ("match", "max_ndim", "state") if key in group} for group in groups]
    return {"precision": {"state": tables["precision"]["state"]}, "group": groups}


def check_codes(model_layout: ModelLayout, given: list[dict[str, Any]], recipe: Recipe, record: Record) -> None:
    """A distributed checkpoint casts what it holds to the types of the live state, and 8-bit codes are no values."""
    try:
        saved = _storage(record.recipe)
    except (KeyError, TypeError) as error:
        raise ParameterError(f"the state dict's recipe is damaged ({error!r})") from None
    if saved == _storage(recipe.tables):
        return
    probe = Recipe.load({"optimizer": {"rule": "adam"}, **saved}, {}, None)
    layouts = [ParamLayout(layout.spec | {"group": 0, "own_shape": None}, None) for layout in model_layout.own]
    lay_out_model(probe, [[]], layouts, model_layout.device, None, None)
    for layout, then, values in zip(model_layout.own, layouts, given, strict=True):
        was_coded = any(part.per == "group" for part in then.parts or ())
        has_elements = any(part.per == "element" and part.resets for part in layout.parts or ())
        if values and has_elements and was_coded != any(str(name).endswith(SCALE) for name in values):
            raise ParameterError(
                f"the state of `{layout.label}` was saved {'as' if was_coded else 'without'} 8-bit codes, and has been "
                "cast on its way here. torch.distributed.checkpoint does that, and writes it into this optimizer's own "
                "state. Load it under the recipe's `state` that it was saved with, and then load that optimizer's "
                "state_dict() into this one, which converts it"
            )


def take_remainders(
    model_layout: ModelLayout, given: list[dict[str, Any]], record: Record
) -> tuple[list[Remainder], list[str]]:
    """Gives each remainder its type back, and takes out those that a parameter cannot keep. It also gives warnings."""
    precision = record.recipe["precision"]
    stored, halves = _REMAINDERS.get(str(precision.get("master"))), _half_dtypes(record)
    waiting, lost = [], []
    for layout, values in zip(model_layout.own, given, strict=True):
        part = next((part for part in layout.parts or () if part.name == REMAINDER), None)
        if REMAINDER not in values:
            continue
        rest = local_part(layout, REMAINDER, values.pop(REMAINDER), tuple(layout.param.shape), True)
        fits = stored is not None and (rest.is_floating_point() or (rest.dtype == torch.int8) == (stored == torch.int8))
        if fits and part is not None and part.dtype == stored and layout.param.dtype in halves:
            values[REMAINDER] = layout.spread(rest.to(part.dtype))
        elif fits and layout.param.dtype == torch.float32:
            rest = local(layout.like_param(layout.spread(rest.to(stored, copy=True))))
            waiting.append(Remainder(layout.label, layout.param, rest, halves))
        elif rest.any():
            lost.append(layout.label)
    if record.master_dtypes and not waiting and not any(REMAINDER in values for values in given):
        lost += [layout.label for layout, values in zip(model_layout.own, given, strict=True) if values]
    problem = "the checkpoint's master weights cannot be carried over in full, so `{}` goes on from its 16-bit values"
    return waiting, [problem.format(label) for label in lost[:1]]


def _half_dtypes(record: Record) -> list[torch.dtype]:
    """Those that the saved parameters may have had. The first state dicts did not say."""
    return [DTYPES[name] for name in record.master_dtypes] or list(HALVES)
