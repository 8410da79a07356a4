"""What torch's optimizers, and transformers' Adafactor, spell differently in their state dicts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._config.hypers import RECIPE_KEY, Group, with_lists_numbered
from .._config.recipe import Recipe
from .._params.choices import resolve_choices
from .._params.layout import COUNT, ParamLayout
from .._params.registry import ParamEntry
from .._state.formats import REMAINDER
from .._torch.dtypes import HALVES
from ..errors import RecipeError
from .record import Record

#: A vector has no factors there. Its one state is its columns' here.
_OF_VECTORS = {"variance": "col_var", "exp_avg_sq": "exp_avg_sq_col"}
#: The ending of a state's name where it holds 8-bit codes, and torch might load it.
CODES = ".codes"


def entries_by_rule(recipe: Recipe, entries: list[ParamEntry], groups: list[Group]) -> list[list[ParamEntry]]:
    """Each rule's parameters. The rules that have more of the saved groups' keys come first."""
    found: dict[str, tuple[int, list[ParamEntry]]] = {}
    keys = {key for group in groups for key in with_lists_numbered(recipe, group)}
    for entry, choice in zip(entries, resolve_choices(recipe, entries), strict=True):
        if entry.param.requires_grad and not choice.is_frozen:
            found.setdefault(choice.rule, (len(keys & choice.values.keys()), []))[1].append(entry)
    return [own for _, own in sorted(found.values(), key=lambda pair: -pair[0])]


def read_values(recipe: Recipe, rule: str, values: dict[str, Any]) -> dict[str, Any]:
    """A saved group's values, with its lists numbered and each None as the rule's default."""
    values = with_lists_numbered(recipe, values)
    unset = [key for key, value in values.items() if value is None and key in recipe.hypers]
    try:
        defaults = Recipe.load({"optimizer": {"rule": rule}}, {}, None).tables["optimizer"] if unset else {}
    except RecipeError:
        defaults = {}  # It is no rule of the library, so the recipe's values stay.
    return {key: value for key, value in values.items() if key not in unset} | {
        key: defaults[key] for key in unset if key in defaults
    }


def eps_warnings(groups: list[Group], params: list[Tensor]) -> list[str]:
    """Says where torch's `eps = (None, ..)` meant another number than the rule's default."""
    is_unset = any(isinstance(eps := group.get("eps"), list | tuple) and eps[0] is None for group in groups)
    halves = [param.dtype for param in params if is_unset and param.dtype.itemsize == 2]
    return [
        f"the state dict has no `eps1`, which torch takes as {torch.finfo(dtype).eps:.3g} for {dtype} weights. The step "
        "here works in fp32, and uses 2^-23"
        for dtype in halves[:1]
    ]


def read_state(layout: ParamLayout, values: dict[str, Any]) -> dict[str, Any]:
    """A saved state under the rule's names. transformers' `RMS` is computed afresh in each step."""
    parts = {part.name: part for part in layout.parts or ()}
    found = {}
    for name, value in values.items():
        name = name.removesuffix(CODES) if isinstance(name, str) else name
        if name not in parts and layout.param.ndim < 2 and _OF_VECTORS.get(name) in parts:
            name = _OF_VECTORS[name]
        # The factors of 1 by 1 matrices have an entry for each element, and transformers' have one axis less.
        is_factor = name in parts and name.endswith(("_row", "_col")) and isinstance(value, Tensor)
        if is_factor and parts[name].per == "element" and value.numel() == layout.param.numel():
            value = value.reshape(layout.param.shape)
        if name in parts or name != "RMS":
            found[name] = value
    return found


def write_state(layout: ParamLayout, values: dict[str, Any]) -> dict[str, Any]:
    """The way back, for torch: a count that is a float, and its names and shapes for coarser state."""
    count, shape = int(values[COUNT]), tuple(layout.param.shape)
    found = values | {COUNT: torch.tensor(count, dtype=torch.float32 if count < 2**24 else torch.float64, device="cpu")}
    factors = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
    for part in layout.parts or ():
        if part.name == "col_var" and len(shape) < 2 and part.name in found:
            found["variance"] = found.pop(part.name)
        elif part.resets and part.per != "element" and part.name in found:
            wanted = torch.Size(factors.get(part.name, ()))
            found[part.name] = value.reshape(wanted) if (value := found[part.name]).numel() == wanted.numel() else value
    return found


def has_been_through_torch(states: Mapping[Any, Any], record: Record) -> bool:
    """torch's optimizers keep the entries that they do not know, which then grow stale."""
    own = [state for state in states.values() if isinstance(state, Mapping)]
    counts = [count for state in own if isinstance(count := state.get(COUNT), Tensor) and count.is_floating_point()]
    is_cast = any(getattr(state.get(REMAINDER), "dtype", None) in HALVES for state in own)
    # torch's SGD and Muon keep no count.
    is_new = any(state and COUNT not in state and not state.keys() <= set(record.extras) for state in own)
    return (
        is_cast or is_new or any(count.numel() == 1 and count.item() > record.run.get("applied", 0) for count in counts)
    )


def without_own_entries(states: Mapping[Any, Any], groups: list[Group]) -> tuple[dict[Any, Any], list[Group]]:
    """What torch itself has in such a state dict. The step's own names have a dot."""
    states = {key: {name: v for name, v in state.items() if "." not in str(name)} for key, state in states.items()}
    return states, [{key: value for key, value in group.items() if key != RECIPE_KEY} for group in groups]
