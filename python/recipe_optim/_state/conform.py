"""Gives `opt.state` the tensors that the step needs, whatever the user has put there."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._changes import Changes
from .._params.layout import ModelLayout, ParamLayout, StatePart
from .._torch.distributed import local, placements_of
from .._torch.memory import has_memory, span
from .._torch.threads import lend_threads
from ..errors import DeviceError, ParameterError
from .access import State
from .formats import REMAINDER, SCALE
from .reading import is_resized, read_numbers, read_tensors, start_missing, whole_shape


def _is_like_param(layout: ParamLayout, part: StatePart) -> bool:
    """Whether a part has an entry for each element. Codes that share bytes do not."""
    return part.per == "element" and part.shape == layout.shape


def allocate_part(layout: ParamLayout, part: StatePart, device: torch.device) -> Tensor:
    """Room for one tensor of a state, laid out in memory as the parameter is. It is not zeroed."""
    if layout.entry is not None and _is_like_param(layout, part):
        return torch.empty_strided(part.shape, layout.strides, dtype=part.dtype, device=device)
    return torch.empty(part.shape, dtype=part.dtype, device=device)


def zero_new(tensors: list[Tensor]) -> None:
    """Zeroes what `allocate_part` has made on one device. torch would take small ones one at a time."""
    if tensors and tensors[0].is_cpu and has_memory(tensors[0]):
        lend_threads()
        _native.zero_new([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], torch.get_num_threads())
        return
    for dtype in {tensor.dtype for tensor in tensors}:
        torch._foreach_zero_([tensor for tensor in tensors if tensor.dtype == dtype])


def _for_offload(error: RuntimeError, model_layout: ModelLayout) -> RuntimeError:
    """A limit that the check at set-up cannot see, such as `ulimit -v`, shows as torch's error for one tensor."""
    needed = f"`step.offload` needs {model_layout.host_bytes / 1e9:.3g} GB of host memory for this model"
    return DeviceError(f"{needed}, and ran out: {error}") if model_layout.is_offloaded else error


def _serves(layout: ParamLayout, part: StatePart, value: Tensor, device: torch.device) -> bool:
    """Whether the step can work in a tensor of the right shape."""
    if (value.dtype, value.device) != (part.dtype, device) or value.requires_grad or not has_memory(value):
        return False
    if not _is_like_param(layout, part):
        return value.is_contiguous()
    return all(n < 2 or a == b for n, a, b in zip(value.shape, value.stride(), layout.strides, strict=True))


def _shared(model_layout: ModelLayout, values: list[dict[str, Tensor]]) -> set[tuple[int, str]]:
    """The state tensors that must be copied so that none overlaps another, or a parameter."""
    spans = [(span(local(layout.param)), -1, "") for layout in model_layout.own]
    spans += [(span(v), n, name) for n, each in enumerate(values) for name, v in each.items() if has_memory(v)]
    shared, reach, last = set(), 0, (-1, "")
    for (start, end), n, name in sorted(spans):
        if start < min(reach, end):
            shared |= {last, (n, name)}
        if end > reach:
            reach, last = end, (n, name)
    return shared


def conform_state(
    model_layout: ModelLayout,
    states: dict[Tensor, State],
    changes: Changes,
    given: Sequence[Mapping[str, Any]] | None = None,
) -> list[str]:
    """Adds the changes that make each parameter's state what the step needs, and gives warnings.

    What is missing starts afresh. With `given`, one for each of `model_layout.own`, those values are copied into it.
    """
    layouts, current = model_layout.own, [states.get(layout.param, {}) for layout in model_layout.own]
    if not all(isinstance(state, dict) for state in current):
        raise ParameterError("`opt.state` must hold a dict for each parameter")
    if given is None and (resized := [s for s, state in zip(layouts, current, strict=True) if is_resized(s, state)]):
        raise ParameterError(
            f"`{resized[0].label}` has the shape {tuple(resized[0].param.shape)}, and its state is for another. "
            "opt.rebind(model) or `del opt.state[param]` starts that state afresh"
        )
    sources = list(zip(layouts, current if given is None else given, strict=True))
    values = [read_tensors(layout, state) for layout, state in sources]
    numbers = [read_numbers(layout, state, model_layout.searches, given is not None) for layout, state in sources]
    warnings = [start_missing(*each) for each, (_, state) in zip(zip(layouts, values, numbers), sources) if state]
    homes = values if given is None else [_homes(layout, state) for layout, state in zip(layouts, current, strict=True)]
    shared, device = _shared(model_layout, homes), model_layout.device
    fresh: list[tuple[Tensor, Tensor | None]] = []
    for n, (layout, state) in enumerate(zip(layouts, current, strict=True)):
        new = {name: number if given is None else number.detach().clone() for name, number in numbers[n].items()}
        for name in [name for name in state if str(name).endswith((SCALE, REMAINDER))]:
            if all(part.name != name for part in layout.parts or ()):
                changes.drop(state, name)
        for part in layout.parts or ():
            home, value = homes[n].get(part.name), values[n].get(part.name)
            if home is None or (n, part.name) in shared or not _serves(layout, part, home, device):
                try:
                    home = allocate_part(layout, part, device)
                except RuntimeError as error:
                    raise _for_offload(error, model_layout) from None
                fresh.append((home, value))
            elif value is None:
                changes.add(home.zero_)
            elif value is not home:
                changes.add(home.copy_, value.detach())
            old = state.get(part.name)
            if (
                not isinstance(old, Tensor)
                or local(old) is not home
                or placements_of(old) != (layout.placements if part.is_spread else None)
            ):
                is_spread = part.is_spread and layout.placements is not None
                new[part.name] = layout.spread(home, whole_shape(layout, part)) if is_spread else home
        changes.add(state.update, new)
        changes.add(states.__setitem__, layout.param, state)
    zero_new([home for home, _ in fresh])
    for home, value in fresh:
        if value is not None:
            home.copy_(value.detach())
    return [warning for warning in warnings if warning]


def _homes(layout: ParamLayout, state: State) -> dict[str, Tensor]:
    """The tensors of a state that may be overwritten in place."""
    found = {part: local(value) for part in layout.parts or () if isinstance(value := state.get(part.name), Tensor)}
    return {
        part.name: value for part, value in found.items() if value.layout == torch.strided and value.shape == part.shape
    }
