"""Checks that the step can work on these parameters, and describes them for the native module."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._torch.distributed import by_rows, is_dtensor, local, mesh_ranks, own_rows, shard_count
from .._torch.dtypes import DTYPE_NAMES
from .._torch.memory import check_kind, extent, has_memory, overlaps_itself, span
from ..errors import ParameterError
from .layout import ParamLayout
from .ranks import Spec
from .registry import ParamEntry


def _grad_dtype(entry: ParamEntry, seen: Mapping[int, torch.dtype]) -> torch.dtype:
    param = entry.param
    if param.grad is not None:
        check_kind(f"the gradient of `{entry.label}`", param.grad)
        return param.grad.dtype
    declared = getattr(param, "grad_dtype", None) if param.is_leaf else None
    return declared if declared in DTYPE_NAMES else seen.get(entry.position, param.dtype)


def describe_params(
    groups: list[list[ParamEntry]], held: Iterable[Tensor], seen: Mapping[int, torch.dtype]
) -> list[ParamLayout]:
    """This rank's parameters that are trainable, have a gradient or are in `held`.

    `seen` has the types of earlier gradients, by position.
    """
    keep = {id(param) for param in held} | {id(e.param) for group in groups for e in group if e.param.grad is not None}
    listed = [(e, n) for n, group in enumerate(groups) for e in group if e.param.requires_grad or id(e.param) in keep]
    mesh = mesh_ranks(entry.param for group in groups for entry in group)
    layouts = []
    for entry, group in sorted(listed, key=lambda pair: pair[0].position):
        param, label = entry.param, entry.label
        check_kind(f"`{label}`", param)
        spec: Spec = {"label": label, "names": list(entry.names), "shape": list(param.shape), "group": group}
        spec |= {"dtype": DTYPE_NAMES[param.dtype], "grad_dtype": DTYPE_NAMES[_grad_dtype(entry, seen)]}
        spec |= {"shard": None, "copies": len(mesh or [0])}
        layout = ParamLayout(spec, entry)
        if is_dtensor(param):
            _describe_shard(layout)
        layouts.append(layout)
    return layouts


def _describe_shard(layout: ParamLayout) -> None:
    """It takes the rows that the step would work on. The layout may later find that any shard will do."""
    param: Any = layout.param
    layout.spec["copies"] //= shard_count(layout.label, param)
    layout.placements = by_rows(param.device_mesh, tuple(param.placements))
    layout.spec["shard"] = own_rows(param.device_mesh, layout.placements, param.shape[0] if param.ndim else 1)
    start, end = layout.spec["shard"]
    if param.ndim and not layout.is_moved and (shape := local(param).shape) != (end - start, *param.shape[1:]):
        raise ParameterError(f"the shard of `{layout.label}` has the shape {tuple(shape)}, not that of a chunk")


def device_of(layouts: list[ParamLayout]) -> torch.device:
    """The one device of these parameters, whose memory it checks."""
    for layout in layouts:
        own = local(layout.param)
        if own.device.type not in ("cpu", "cuda"):
            raise ParameterError(f"`{layout.label}` is on the device {own.device}; only cpu and cuda work")
        if own.device != (first := local(layouts[0].param).device):
            raise ParameterError(
                f"`{layouts[0].label}` is on {first} and `{layout.label}` on {own.device}; "
                "an optimizer serves one device"
            )
        if not has_memory(own):
            raise ParameterError(f"`{layout.label}` is a {type(own).__name__} without plain memory of its own")
        if overlaps_itself(own):
            raise ParameterError(f"`{layout.label}` has overlapping elements, as an expanded tensor does")
    dense = [(span(own), layout.label) for layout in layouts if extent(own := local(layout.param)) == own.numel() > 0]
    for ((_, end), first_label), ((start, _), label) in pairwise(sorted(dense)):
        if start < end:
            raise ParameterError(f"`{first_label}` and `{label}` overlap in memory; tie weights as one Parameter")
    return local(layouts[0].param).device if layouts else torch.device("cpu")
