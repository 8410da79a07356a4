"""`opt.state`: torch tensors that the step works in, whatever the user has put there."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import _native
from ._changes import Changes
from ._ranks import is_dtensor, like, local
from ._recipe import ENTRY_NAMES
from ._survey import COUNT, THRESHOLD, Part, Slot, Survey, has_memory, is_freed, span
from .errors import ParameterError

State: TypeAlias = dict[str, Any]

SCALE = _native.SCALE_SUFFIX
REMAINDER = "param" + _native.REMAINDER_SUFFIX


class GroupedFormat(NamedTuple):
    """Codes with a scale for each group of elements in a row."""

    scale_dtype: torch.dtype
    group: int

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[0], -(-math.prod(shape[1:]) // self.group)


_ENTRY_TYPES = {name: dtype for dtype, name in ENTRY_NAMES.items()}
#: By the type of their codes.
GROUPED = {
    _ENTRY_TYPES[each["codes"]]: GroupedFormat(_ENTRY_TYPES[each["scales"]], each["group"])
    for each in _native.GROUPED_FORMATS
}


def holders(states: Mapping[Any, Any]) -> list[Tensor]:
    """The parameters that have state."""
    return [param for param, state in states.items() if isinstance(param, Tensor) and state]


def _convert(encode: bool, main: Tensor, extra: Tensor, values: Tensor) -> None:
    """All three are contiguous and on the CPU, and `extra` has been checked against `main`."""
    types = [ENTRY_NAMES.get(part.dtype, str(part.dtype)) for part in (main, extra)]
    rows = main.shape[0] if main.ndim > 1 else 1
    _native.convert(encode, types, [main.data_ptr(), extra.data_ptr()], values.data_ptr(), [main.numel(), rows])


def decode(what: str, main: Tensor, extra: Tensor) -> Tensor:
    """The fp32 values of 8-bit codes and their scales, or of weights and their remainders."""
    grouped = GROUPED.get(main.dtype)
    if (grouped and main.ndim < 2) or extra.shape != (grouped.scales_shape(main.shape) if grouped else main.shape):
        raise ParameterError(f"the two parts of {what} do not fit: {tuple(main.shape)} and {tuple(extra.shape)}")
    values = torch.empty(main.shape, dtype=torch.float32, device="cpu")
    _convert(False, main.detach().cpu().contiguous(), extra.cpu().contiguous(), values)
    return values.to(main.device)


def _encode(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes = torch.empty(values.shape, dtype=dtype, device="cpu")
    scales = torch.empty(GROUPED[dtype].scales_shape(values.shape), dtype=GROUPED[dtype].scale_dtype, device="cpu")
    _convert(True, codes, scales, values.to("cpu", torch.float32).contiguous())
    return codes, scales


def _whole_shape(slot: Slot, part: Part) -> tuple[int, ...]:
    if part.per == "element":
        return tuple(slot.param.shape)
    return (slot.param.shape[0], part.shape[1]) if part.per == "group" else part.shape


def own(slot: Slot, name: str, value: Any, shape: tuple[int, ...], is_spread: bool) -> Tensor:
    """This rank's part of a value that the user or a checkpoint has given for a whole tensor."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta or value.is_complex():
        raise ParameterError(f"the state `{name}` of `{slot.label}` is not a dense tensor of real numbers")
    if is_freed(local(value)):
        raise ParameterError(f"the memory of the state `{name}` of `{slot.label}` has been freed")
    if value.shape != shape and (is_spread or value.numel() != torch.Size(shape).numel()):
        raise ParameterError(f"the state `{name}` of `{slot.label}` has the shape {tuple(value.shape)}, not {shape}")
    param: Any = slot.param
    given: Any = value
    is_spread = is_spread and is_dtensor(param)
    if is_dtensor(value):
        if is_spread and (given.device_mesh, given.placements) == (param.device_mesh, param.placements):
            return local(value)
        value = given.full_tensor()
    whole: Tensor = value
    if is_spread and shape:
        return whole[slice(*slot.spec["shard"])].clone()
    return whole if whole.shape == shape else whole.reshape(shape)


def values_of(slot: Slot, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """This rank's part of each tensor of a state that the rule uses, in its format. It changes nothing."""
    values: dict[str, Tensor] = {}
    for part in slot.parts or ():
        if part.per == "group" or state.get(part.name) is None:
            continue
        shape, scale = _whole_shape(slot, part), part.name + SCALE
        value = own(slot, part.name, state[part.name], shape, part.per == "element")
        if part.name == REMAINDER:
            # One of another format means nothing here, and is less than half of a weight's last place.
            if value.dtype == part.dtype or (value.dtype, part.dtype) == (torch.int32, torch.int16):
                values[part.name] = value
            continue
        if grouped := GROUPED.get(value.dtype):
            if len(shape) < 2 or state.get(scale) is None:
                raise ParameterError(f"the state `{part.name}` of `{slot.label}` is 8-bit codes without `{scale}`")
            scales = own(slot, scale, state[scale], grouped.scales_shape(shape), True).to(grouped.scale_dtype)
            if value.dtype == part.dtype:
                values[part.name], values[scale] = value, scales
                continue
            value = decode(f"`{part.name}` of `{slot.label}`", value, scales)
        values |= _stored(part, value)
    return values


def _stored(part: Part, value: Tensor) -> dict[str, Tensor]:
    if part.dtype not in GROUPED:
        return {part.name: value}
    return dict(zip([part.name, part.name + SCALE], _encode(value.detach(), part.dtype), strict=True))


def is_resized(slot: Slot, state: Any) -> bool:
    """Whether a state was made for a parameter of another shape."""
    tensors = [(part, state.get(part.name)) for part in slot.parts or ()] if isinstance(state, Mapping) else []
    return any(
        value.shape != slot.param.shape if part.per == "element" else value.numel() != torch.Size(part.shape).numel()
        for part, value in tensors
        if isinstance(value, Tensor) and part.per != "group"
    )


def _start_missing(slot: Slot, values: dict[str, Tensor], numbers: dict[str, Tensor]) -> str | None:
    """Adds the start values that the step would not, because the count is above 0. It may give a warning."""
    parts = {part.name: part for part in slot.parts or ()}
    missing = [part for name, part in parts.items() if name not in values and part.per != "group"]
    starting = [part for part in missing if part.name in slot.starts]
    lacks_clip = _native.CLIP_STARTED in parts and any(part.name.startswith("clip.") for part in missing)
    param = local(slot.param).detach()
    if lacks_clip:
        values[_native.CLIP_STARTED] = torch.full((1,), -1.0, dtype=torch.float32, device=param.device)
    if not starting or not numbers[COUNT]:
        return None
    if computed := [part.name for part in starting if slot.starts[part.name] == "computed"]:
        for name in [name for name in values if parts[name].resets]:
            del values[name]
        numbers[COUNT] = torch.zeros_like(numbers[COUNT])
        return (
            f"the state `{computed[0]}` of `{slot.label}` is missing, and only a first step can compute its start "
            "value, so all of that parameter's state starts again"
        )
    for part in starting:
        if slot.starts[part.name] != "param":
            value = torch.full(part.shape, float(slot.starts[part.name]), dtype=torch.float32, device=param.device)
        elif REMAINDER in values:
            value = decode(f"`{slot.label}`", param, values[REMAINDER].to(parts[REMAINDER].dtype))
        else:
            value = param.to(torch.float32, copy=True)
        values |= _stored(part, value)
    return None


def numbers_of(slot: Slot, state: Mapping[str, Any], searches: bool, is_loaded: bool) -> dict[str, Tensor]:
    """A state's count and threshold, as tensors of one element. A tensor that already is one stays."""
    numbers = {}
    for name, dtype in [(COUNT, torch.int64), (THRESHOLD, torch.float64)][: 1 + searches]:
        value = state[name] if name in state else torch.zeros((), dtype=dtype, device="cpu")
        value = local(value) if isinstance(value, Tensor) else value
        if isinstance(value, Tensor) and value.layout == torch.strided and is_freed(value):
            raise ParameterError(f"the memory of the state `{name}` of `{slot.label}` has been freed")
        if not (isinstance(value, Tensor) and value.shape == () and value.dtype == dtype and has_memory(value)):
            try:
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            except (TypeError, ValueError, RuntimeError, OverflowError):
                value = torch.tensor(-1.0, device="cpu")
            if not 0 <= value < 2**53 or (name == COUNT and value % 1 != 0):
                raise ParameterError(f"the state `{name}` of `{slot.label}` is {state[name]!r}, which is no count")
            value = value.to(dtype)
        elif name == COUNT and (value.is_cpu or is_loaded) and not 0 <= int(value) < 2**53:
            raise ParameterError(f"the state `{name}` of `{slot.label}` is {int(value)}, which is no count")
        numbers[name] = value
    return numbers


def allocate(slot: Slot, part: Part, device: torch.device) -> Tensor:
    if part.per == "element" and slot.entry is not None:
        tensor = torch.empty_strided(local(slot.param).shape, slot.strides, dtype=part.dtype, device=device)
    else:
        tensor = torch.empty(part.shape, dtype=part.dtype, device=device)
    if device.type == "cpu":
        _native.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor.zero_()


def _serves(slot: Slot, part: Part, value: Tensor, device: torch.device) -> bool:
    """Whether the step can work in a tensor of the right shape."""
    if (value.dtype, value.device) != (part.dtype, device) or value.requires_grad or not has_memory(value):
        return False
    if part.per != "element":
        return value.is_contiguous()
    return all(n < 2 or a == b for n, a, b in zip(value.shape, value.stride(), slot.strides, strict=True))


def _shared(found: Survey, values: list[dict[str, Tensor]]) -> set[tuple[int, str]]:
    """The state tensors that must be copied so that none overlaps another, or a parameter."""
    spans = [(span(local(slot.param)), -1, "") for slot in found.own]
    spans += [(span(v), n, name) for n, each in enumerate(values) for name, v in each.items() if has_memory(v)]
    shared, reach, last = set(), 0, (-1, "")
    for (start, end), n, name in sorted(spans):
        if start < min(reach, end):
            shared |= {last, (n, name)}
        if end > reach:
            reach, last = end, (n, name)
    return shared


def conform(
    found: Survey, states: dict[Tensor, State], changes: Changes, given: Sequence[Mapping[str, Any]] | None = None
) -> list[str]:
    """Adds the changes that make each parameter's state what the step needs, and gives warnings.

    What is missing starts afresh. With `given`, one for each of `found.own`, those values are copied into it.
    """
    slots, current = found.own, [states.get(slot.param, {}) for slot in found.own]
    if not all(isinstance(state, dict) for state in current):
        raise ParameterError("`opt.state` must hold a dict for each parameter")
    if given is None and (resized := [s for s, state in zip(slots, current, strict=True) if is_resized(s, state)]):
        raise ParameterError(
            f"`{resized[0].label}` has the shape {tuple(resized[0].param.shape)}, and its state is for another. "
            "opt.rebind(model) or `del opt.state[param]` starts that state afresh"
        )
    sources = list(zip(slots, current if given is None else given, strict=True))
    values = [values_of(slot, state) for slot, state in sources]
    numbers = [numbers_of(slot, state, found.searches, given is not None) for slot, state in sources]
    warnings = [_start_missing(*each) for each, (_, state) in zip(zip(slots, values, numbers), sources) if state]
    homes = values if given is None else [_homes(slot, state) for slot, state in zip(slots, current, strict=True)]
    shared = _shared(found, homes)
    for n, (slot, state) in enumerate(zip(slots, current, strict=True)):
        new = {name: number if given is None else number.detach().clone() for name, number in numbers[n].items()}
        for name in [name for name in state if str(name).endswith((SCALE, REMAINDER))]:
            if all(part.name != name for part in slot.parts or ()):
                changes.drop(state, name)
        for part in slot.parts or ():
            home, value = homes[n].get(part.name), values[n].get(part.name)
            if home is None or (n, part.name) in shared or not _serves(slot, part, home, found.device):
                home = allocate(slot, part, found.device)
                if value is not None:
                    home.copy_(value.detach())
            elif value is None:
                changes.add(home.zero_)
            elif value is not home:
                changes.add(home.copy_, value.detach())
            old = state.get(part.name)
            if (
                not isinstance(old, Tensor)
                or local(old) is not home
                or is_dtensor(old) != (part.is_spread and is_dtensor(slot.param))
            ):
                new[part.name] = like(slot.param, home, _whole_shape(slot, part)) if part.is_spread else home
        changes.add(state.update, new)
        changes.add(states.__setitem__, slot.param, state)
    return [warning for warning in warnings if warning]


def _homes(slot: Slot, state: State) -> dict[str, Tensor]:
    """The tensors of a state that may be overwritten in place."""
    found = {part: local(value) for part in slot.parts or () if isinstance(value := state.get(part.name), Tensor)}
    return {
        part.name: value for part, value in found.items() if value.layout == torch.strided and value.shape == part.shape
    }


def reset(slot: Slot, state: State, changes: Changes) -> None:
    """Adds the changes that return a conforming state to its start, but for the clip rule's."""
    count = state[COUNT]
    if (started := state.get(_native.CLIP_STARTED)) is not None:
        # At 0 it goes by the count, which is about to say otherwise.
        changes.add(started.copy_, torch.where(started == 0, (count > 0).to(started), started))
    # At a count of 0 the step puts in any other start value itself.
    for tensor in [count, *(state[part.name] for part in slot.parts or () if part.resets)]:
        changes.add(local(tensor).zero_)


def plain(slot: Slot, state: State, name: str) -> Tensor:
    """A conforming state's tensor as fp32 values of its own."""
    if name + SCALE not in state:
        copy: Tensor = state[name].to(torch.float32, copy=True)
        return copy
    values = decode(f"`{name}`", local(state[name]), local(state[name + SCALE]))
    return like(slot.param, values, slot.param.shape)


def master(slot: Slot, state: State) -> Tensor:
    """A parameter at master precision."""
    if REMAINDER not in state:
        return slot.param.detach().to(torch.float32, copy=True)
    return like(slot.param, decode(f"`{slot.label}`", local(slot.param), local(state[REMAINDER])), slot.param.shape)
