"""`opt.state`: torch tensors that the step works in, whatever the user has put there."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _native
from ._ranks import is_dtensor, like, local
from ._recipe import DTYPE_NAMES
from ._survey import Part, Slot, Survey, has_memory, is_freed, span
from .errors import ParameterError

State: TypeAlias = dict[str, Any]

REMAINDER = "param.remainder"
#: The numbers that each parameter has, which a built step keeps in columns of its own memory.
COUNT, THRESHOLD = "step", "reset.threshold"


def _convert(encode: bool, main: Tensor, extra: Tensor, values: Tensor) -> None:
    """All three are contiguous and on the CPU, and `extra` has been checked against `main`."""
    types = [DTYPE_NAMES.get(part.dtype, str(part.dtype).removeprefix("torch.")) for part in (main, extra)]
    rows = main.shape[0] if main.ndim > 1 else 1
    _native.convert(encode, types, [main.data_ptr(), extra.data_ptr()], values.data_ptr(), [main.numel(), rows])


def _scales_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0], -(-torch.Size(shape[1:]).numel() // 32)


def decode(what: str, main: Tensor, extra: Tensor) -> Tensor:
    """The fp32 values of 8-bit codes and their scales, or of weights and their remainders."""
    is_coded = not main.is_floating_point()
    if (is_coded and main.ndim < 2) or extra.shape != (_scales_shape(main.shape) if is_coded else main.shape):
        raise ParameterError(f"the two parts of {what} do not fit: {tuple(main.shape)} and {tuple(extra.shape)}")
    values = torch.empty(main.shape, dtype=torch.float32, device="cpu")
    _convert(False, main.detach().cpu().contiguous(), extra.cpu().contiguous(), values)
    return values.to(main.device)


def _encode(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes = torch.empty(values.shape, dtype=dtype, device="cpu")
    scales = torch.empty(_scales_shape(values.shape), dtype=torch.bfloat16, device="cpu")
    _convert(True, codes, scales, values.to("cpu", torch.float32).contiguous())
    return codes, scales


def _whole_shape(slot: Slot, part: Part) -> tuple[int, ...]:
    if part.per == "element":
        return tuple(slot.param.shape)
    return (slot.param.shape[0], part.shape[1]) if part.per == "group" else part.shape


def _own(slot: Slot, name: str, value: Any, shape: tuple[int, ...], is_spread: bool) -> Tensor:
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
        shape, scale = _whole_shape(slot, part), f"{part.name}.scale"
        value = _own(slot, part.name, state[part.name], shape, part.per == "element")
        if part.name == REMAINDER:
            # One of another format means nothing here, and is less than half of a weight's last place.
            if value.dtype == part.dtype or (value.dtype, part.dtype) == (torch.int32, torch.int16):
                values[part.name] = value
            continue
        if value.dtype in (torch.int8, torch.uint8):
            if len(shape) < 2 or state.get(scale) is None:
                raise ParameterError(f"the state `{part.name}` of `{slot.label}` is 8-bit codes without `{scale}`")
            scales = _own(slot, scale, state[scale], _scales_shape(shape), True).to(torch.bfloat16)
            if value.dtype == part.dtype:
                values[part.name], values[scale] = value, scales
                continue
            value = decode(f"`{part.name}` of `{slot.label}`", value, scales)
        if part.dtype.is_floating_point:
            values[part.name] = value
        else:
            values[part.name], values[scale] = _encode(value.detach(), part.dtype)
    return values


def numbers_of(slot: Slot, state: Mapping[str, Any], searches: bool) -> dict[str, Tensor]:
    """A state's count and threshold, as tensors of one element. A tensor that already is one stays."""
    numbers = {}
    for name, dtype in [(COUNT, torch.int64), (THRESHOLD, torch.float64)][: 1 + searches]:
        value = state[name] if name in state else torch.zeros((), dtype=dtype, device="cpu")
        value = local(value) if isinstance(value, Tensor) else value
        if not (isinstance(value, Tensor) and value.shape == () and value.dtype == dtype and not value.is_meta):
            try:
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            except (TypeError, ValueError, RuntimeError, OverflowError):
                value = torch.tensor(-1.0, device="cpu")
            if not 0 <= value < 2**53:
                raise ParameterError(f"the state `{name}` of `{slot.label}` is {state[name]!r}, which is no count")
            value = value.to(dtype)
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
    spans += [(span(v), n, name) for n, own in enumerate(values) for name, v in own.items() if has_memory(v)]
    shared, reach, last = set(), 0, (-1, "")
    for (start, end), n, name in sorted(spans):
        if start < min(reach, end):
            shared |= {last, (n, name)}
        if end > reach:
            reach, last = end, (n, name)
    return shared


def conform(found: Survey, states: dict[Tensor, State], given: list[Mapping[str, Any]] | None = None) -> None:
    """Makes each parameter's state what the step needs. What is missing starts afresh.

    With `given`, one for each of `found.own`, those values are copied into it. Nothing changes unless all fit.
    """
    slots, current = found.own, [states.get(slot.param, {}) for slot in found.own]
    if not all(isinstance(state, dict) for state in current):
        raise ParameterError("`opt.state` must hold a dict for each parameter")
    sources: list[Mapping[str, Any]] = [*(current if given is None else given)]
    values = [values_of(slot, state) for slot, state in zip(slots, sources, strict=True)]
    numbers = [numbers_of(slot, state, found.searches) for slot, state in zip(slots, sources, strict=True)]
    homes = values if given is None else [_homes(slot, state) for slot, state in zip(slots, current, strict=True)]
    shared = _shared(found, homes)
    for n, (slot, state) in enumerate(zip(slots, current, strict=True)):
        states[slot.param] = state
        for name, number in numbers[n].items():
            state[name] = number if given is None else number.clone()
        for name in [name for name in state if name.endswith((".scale", ".remainder"))]:
            if all(part.name != name for part in slot.parts or ()):
                del state[name]
        for part in slot.parts or ():
            home, value = homes[n].get(part.name), values[n].pop(part.name, None)
            if home is None or (n, part.name) in shared or not _serves(slot, part, home, found.device):
                home = allocate(slot, part, found.device)
            elif value is None:
                home.zero_()
            if value is not None and value is not home:
                home.copy_(value.detach())
            is_spread = part.per in ("element", "group")
            old = state.get(part.name)
            if (
                not isinstance(old, Tensor)
                or local(old) is not home
                or is_dtensor(old) != (is_spread and is_dtensor(slot.param))
            ):
                state[part.name] = like(slot.param, home, _whole_shape(slot, part)) if is_spread else home


def _homes(slot: Slot, state: State) -> dict[str, Tensor]:
    """The tensors of a state that may be overwritten in place."""
    found = {part: local(value) for part in slot.parts or () if isinstance(value := state.get(part.name), Tensor)}
    return {
        part.name: value for part, value in found.items() if value.layout == torch.strided and value.shape == part.shape
    }


def plain(slot: Slot, state: State, name: str) -> Tensor:
    """A conforming state's tensor as fp32 values of its own."""
    if f"{name}.scale" not in state:
        copy: Tensor = state[name].to(torch.float32, copy=True)
        return copy
    values = decode(f"`{name}`", local(state[name]), local(state[f"{name}.scale"]))
    return like(slot.param, values, slot.param.shape)


def master(slot: Slot, state: State) -> Tensor:
    """A parameter at master precision."""
    if REMAINDER not in state:
        return slot.param.detach().to(torch.float32, copy=True)
    return like(slot.param, decode(f"`{slot.label}`", local(slot.param), local(state[REMAINDER])), slot.param.shape)
