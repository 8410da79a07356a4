"""Converts state between fp32 and the formats that have two parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._params.layout import StatePart
from .._torch.dtypes import DTYPES, ENTRY_NAMES
from ..errors import ParameterError

SCALE = _native.SCALE_SUFFIX
REMAINDER = "param" + _native.REMAINDER_SUFFIX


class GroupedFormat(NamedTuple):
    """Codes with a scale for each group of elements in a row."""

    scale_dtype: torch.dtype
    group: int

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[0], -(-math.prod(shape[1:]) // self.group)


#: By the type of their codes.
GROUPED = {
    DTYPES[each["codes"]]: GroupedFormat(DTYPES[each["scales"]], each["group"]) for each in _native.GROUPED_FORMATS
}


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


def in_format(part: StatePart, value: Tensor) -> dict[str, Tensor]:
    """A state's values as the step stores them, by name: as they are, or as codes and scales."""
    if part.dtype not in GROUPED:
        return {part.name: value}
    return dict(zip([part.name, part.name + SCALE], _encode(value.detach(), part.dtype), strict=True))
