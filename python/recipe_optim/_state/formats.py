"""Converts state between fp32 and the formats that have two parts."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._params.layout import ParamLayout, StatePart
from .._torch.dtypes import DTYPES, ENTRY_NAMES
from ..errors import ParameterError

#: How the name of every format's scales ends.
SCALE = _native.SCALE_SUFFIX
REMAINDER = "param" + _native.REMAINDER_SUFFIX


class GroupedFormat(NamedTuple):
    """Codes with a scale for each group of elements in a row."""

    dtype: torch.dtype
    scale_dtype: torch.dtype
    #: What follows the codes' name in that of the scales.
    suffix: str
    #: Elements in a group, and in one entry of the codes.
    group: int
    per_entry: int

    def codes_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape) if self.per_entry == 1 else (shape[0], -(-math.prod(shape[1:]) // self.per_entry))

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[0], -(-math.prod(shape[1:]) // self.group)

    def decode(self, codes: Tensor, scales: Tensor, shape: Sequence[int]) -> Tensor:
        """The fp32 values, which have this shape."""
        assert (codes.shape, scales.shape) == (self.codes_shape(shape), self.scales_shape(shape))
        return _decode(codes, scales, self.suffix, shape)

    def encode(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """The codes and the scales, by name."""
        codes = torch.empty(self.codes_shape(values.shape), dtype=self.dtype, device="cpu")
        scales = torch.empty(self.scales_shape(values.shape), dtype=self.scale_dtype, device="cpu")
        _convert(True, codes, scales, self.suffix, values.detach().to("cpu", torch.float32).contiguous())
        return {name: codes, name + self.suffix: scales}


_GROUPED = [
    GroupedFormat(DTYPES[own["codes"]], DTYPES[own["scales"]], own["suffix"], own["group"], own["per_entry"])
    for own in _native.GROUPED_FORMATS
]
CODE_DTYPES = {own.dtype for own in _GROUPED}
#: The longest first, since all end alike.
SCALE_SUFFIXES = sorted({own.suffix for own in _GROUPED}, key=len, reverse=True)


def grouped_format(name: str, dtype: torch.dtype, names: Container[str]) -> GroupedFormat | None:
    """That of a state's tensor, if it is codes. `names` are those of all the state's tensors."""
    found = [own for own in _GROUPED if own.dtype == dtype and name + own.suffix in names]
    if len(found) > 1:
        raise ParameterError(f"a state has both `{name}{found[0].suffix}` and `{name}{found[1].suffix}`")
    return found[0] if found else None


def without_scale(name: str) -> str:
    """The name of the codes that these scales belong to. Any other name stays."""
    return next((name.removesuffix(suffix) for suffix in SCALE_SUFFIXES if name.endswith(suffix)), name)


def _convert(encode: bool, main: Tensor, extra: Tensor, suffix: str, values: Tensor) -> None:
    """All three are contiguous and on the CPU, and their shapes have been checked."""
    types = [*(ENTRY_NAMES.get(part.dtype, str(part.dtype)) for part in (main, extra)), suffix]
    rows = values.shape[0] if values.ndim > 1 else 1
    _native.convert(encode, types, [main.data_ptr(), extra.data_ptr()], values.data_ptr(), [values.numel(), rows])


def _decode(main: Tensor, extra: Tensor, suffix: str, shape: Sequence[int]) -> Tensor:
    values = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    _convert(False, main.detach().cpu().contiguous(), extra.cpu().contiguous(), suffix, values)
    return values.to(main.device)


def join_master(what: str, weights: Tensor, remainders: Tensor) -> Tensor:
    """The fp32 values of 16-bit weights and their remainders."""
    if remainders.shape != weights.shape:
        shapes = f"{tuple(weights.shape)} and {tuple(remainders.shape)}"
        raise ParameterError(f"the two parts of {what} do not fit: {shapes}")
    return _decode(weights, remainders, _native.REMAINDER_SUFFIX, weights.shape)


def format_of(layout: ParamLayout, part: StatePart) -> GroupedFormat | None:
    """That in which the step keeps a part, if it is codes."""
    return grouped_format(part.name, part.dtype, layout.names) if part.dtype in CODE_DTYPES else None


def in_format(layout: ParamLayout, part: StatePart, value: Tensor) -> dict[str, Tensor]:
    """A state's values as the step stores them, by name: as they are, or as codes and scales."""
    return {part.name: value} if (grouped := format_of(layout, part)) is None else grouped.encode(part.name, value)
