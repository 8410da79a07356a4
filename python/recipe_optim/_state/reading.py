"""Checks and converts what the user or a checkpoint has given as a parameter's state. It changes nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._params.layout import COUNT, THRESHOLD, ParamLayout, StatePart
from .._torch.distributed import cut, is_dtensor, local
from .._torch.memory import has_memory, is_freed
from ..errors import ParameterError
from .formats import CODE_DTYPES, REMAINDER, SCALE, GroupedFormat, format_of, grouped_format, in_format, join_master


def whole_shape(layout: ParamLayout, part: StatePart) -> tuple[int, ...]:
    """A state tensor's shape over all ranks."""
    if part.per == "group":
        return layout.param.shape[0], part.shape[1]
    return _given_shape(layout, part, format_of(layout, part))


def local_part(layout: ParamLayout, name: str, value: Any, shape: tuple[int, ...], is_spread: bool) -> Tensor:
    """This rank's part of a value that the user or a checkpoint has given for a whole tensor."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta or value.is_complex():
        raise ParameterError(f"the state `{name}` of `{layout.label}` is not a dense tensor of real numbers")
    if is_freed(local(value)):
        raise ParameterError(f"the memory of the state `{name}` of `{layout.label}` has been freed")
    if value.shape != shape and (is_spread or value.numel() != torch.Size(shape).numel()):
        raise ParameterError(f"the state `{name}` of `{layout.label}` has the shape {tuple(value.shape)}, not {shape}")
    param: Any = layout.param
    given: Any = value
    is_spread = is_spread and is_dtensor(param)
    if is_dtensor(value):
        if is_spread and given.device_mesh == param.device_mesh:
            return layout.own_part(value)
        value = given.full_tensor()
    whole: Tensor = value
    if is_spread and layout.placements is not None:
        return cut(whole, param, layout.placements)
    return whole if whole.shape == shape else whole.reshape(shape)


def read_tensors(layout: ParamLayout, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """This rank's part of each tensor of a state that the rule uses, in its format. It changes nothing."""
    values: dict[str, Tensor] = {}
    for part in layout.parts or ():
        if part.per == "group" or state.get(part.name) is None:
            continue
        given = _given_format(layout, part, state)
        shape = _given_shape(layout, part, given)
        value = local_part(layout, part.name, state[part.name], shape, part.per == "element")
        if part.name == REMAINDER:
            # One of another format means nothing here, and is less than half of a weight's last place.
            if value.dtype == part.dtype or (value.dtype, part.dtype) == (torch.int32, torch.int16):
                values[part.name] = value
            continue
        if given is None and value.dtype in CODE_DTYPES:
            scale = part.name + (SCALE if (own := format_of(layout, part)) is None else own.suffix)
            raise ParameterError(f"the state `{part.name}` of `{layout.label}` is 8-bit codes without `{scale}`")
        if given is not None:
            scale, shape = part.name + given.suffix, given.scales_shape(layout.param.shape)
            scales = local_part(layout, scale, state[scale], shape, True).to(given.scale_dtype)
            if given == format_of(layout, part):
                values[part.name], values[scale] = value, scales
                continue
            value = given.decode(value, scales, layout.shape)
        values |= in_format(layout, part, value)
    return values


def _given_format(layout: ParamLayout, part: StatePart, state: Mapping[str, Any]) -> GroupedFormat | None:
    """That of the codes which a state has for a part, if it has codes."""
    if getattr(value := state[part.name], "dtype", None) not in CODE_DTYPES or part.per != "element":
        return None
    return grouped_format(part.name, value.dtype, state) if layout.param.ndim > 1 else None


def _given_shape(layout: ParamLayout, part: StatePart, given: GroupedFormat | None) -> tuple[int, ...]:
    """The shape over all ranks that values for a part must have, or codes of this format."""
    if part.per != "element":
        return part.shape
    return tuple(layout.param.shape) if given is None else given.codes_shape(layout.param.shape)


def is_resized(layout: ParamLayout, state: Any) -> bool:
    """Whether a state was made for a parameter of another shape."""
    for part in layout.parts or () if isinstance(state, Mapping) and state else ():
        if isinstance(value := state.get(part.name), Tensor) and part.per != "group":
            shape = torch.Size(_given_shape(layout, part, _given_format(layout, part, state)))
            if value.shape != shape if part.per == "element" else value.numel() != shape.numel():
                return True
    return False


def start_missing(layout: ParamLayout, values: dict[str, Tensor], numbers: dict[str, Tensor]) -> str | None:
    """Adds the start values that the step would not, because the count is above 0. It may give a warning."""
    parts = {part.name: part for part in layout.parts or ()}
    missing = [part for name, part in parts.items() if name not in values and part.per != "group"]
    starting = [part for part in missing if part.name in layout.starts]
    lacks_clip = _native.CLIP_STARTED in parts and any(part.name.startswith("clip.") for part in missing)
    param = layout.param.detach()
    if lacks_clip:
        values[_native.CLIP_STARTED] = torch.full((1,), -1.0, dtype=torch.float32, device=local(param).device)
    if not starting or not numbers[COUNT]:
        return None
    if computed := [part.name for part in starting if layout.starts[part.name] == "computed"]:
        for name in [name for name in values if parts[name].resets]:
            del values[name]
        numbers[COUNT] = torch.zeros_like(numbers[COUNT])
        return (
            f"the state `{computed[0]}` of `{layout.label}` is missing, and only a first step can compute its start "
            "value, so all of that parameter's state starts again"
        )
    param = layout.own_part(param)
    for part in starting:
        if layout.starts[part.name] != "param":
            shape = layout.shape if part.per == "element" else part.shape
            value = torch.full(shape, float(layout.starts[part.name]), dtype=torch.float32, device=param.device)
        elif REMAINDER in values:
            value = join_master(f"`{layout.label}`", param, values[REMAINDER].to(parts[REMAINDER].dtype))
        else:
            value = param.to(torch.float32, copy=True)
        values |= in_format(layout, part, value)
    return None


def read_numbers(layout: ParamLayout, state: Mapping[str, Any], searches: bool, is_loaded: bool) -> dict[str, Tensor]:
    """A state's count and threshold, as tensors of one element. A tensor that already is one stays."""
    numbers = {}
    for name, dtype in [(COUNT, torch.int64), (THRESHOLD, torch.float64)][: 1 + searches]:
        if name not in state:
            numbers[name] = torch.zeros((), dtype=dtype, device="cpu")
            continue
        value = local(value) if isinstance(value := state[name], Tensor) else value
        if isinstance(value, Tensor) and value.layout == torch.strided and is_freed(value):
            raise ParameterError(f"the memory of the state `{name}` of `{layout.label}` has been freed")
        if not (isinstance(value, Tensor) and value.shape == () and value.dtype == dtype and has_memory(value)):
            try:
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            except (TypeError, ValueError, RuntimeError, OverflowError):
                value = torch.tensor(-1.0, device="cpu")
            if not 0 <= value < 2**53 or (name == COUNT and value % 1 != 0):
                raise ParameterError(f"the state `{name}` of `{layout.label}` is {state[name]!r}, which is no count")
            value = value.to(dtype)
        elif name == COUNT and (value.is_cpu or is_loaded) and not 0 <= int(value) < 2**53:
            raise ParameterError(f"the state `{name}` of `{layout.label}` is {int(value)}, which is no count")
        numbers[name] = value
    return numbers
