"""Checks the tensors that an optimizer holds, and works out the state that they need."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from . import _ranks
from ._ranks import Ranks, Spec, is_dtensor, local
from ._recipe import DTYPE_NAMES, Recipe, Settings
from ._roster import Entry
from ._run import Arrangement
from .errors import ParameterError

#: The numbers that each parameter has, which a built step keeps in columns of its own memory.
COUNT, THRESHOLD = "step", "reset.threshold"

_STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_STORED |= {"I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}


class Part(NamedTuple):
    """A tensor of a parameter's state."""

    name: str
    dtype: torch.dtype
    #: The shape on this rank.
    shape: tuple[int, ...]
    #: "element", "group" (the scales of int8 state), or a coarser level, which every rank holds whole.
    per: str
    #: Whether it is the optimizer rule's own.
    resets: bool

    @property
    def is_spread(self) -> bool:
        """Whether it is sharded as its parameter is."""
        return self.per in ("element", "group")


@dataclass(eq=False)
class Slot:
    """A parameter that the native step is told about. Another rank's has no entry."""

    spec: Spec
    entry: Entry | None
    #: None if the recipe freezes it.
    parts: list[Part] | None = None
    #: Whether the step can work in the parameter's own memory.
    in_place: bool = True
    #: For the rule's state that does not start at 0: a number, "param" or "computed".
    starts: dict[str, float | str] = field(default_factory=dict)
    #: The variables that restart its rule's run-level state.
    restarts: list[str] = field(default_factory=list)

    @property
    def param(self) -> Tensor:
        assert self.entry is not None
        return self.entry.param

    @property
    def label(self) -> str:
        assert self.entry is not None
        return self.entry.label

    @property
    def names(self) -> set[str]:
        """Those that its state may have."""
        return {COUNT, THRESHOLD, *(part.name for part in self.parts or ())}

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of the elements that the step works on, and of their state."""
        own = local(self.param)
        return own.stride() if self.in_place else torch.empty(own.shape, device="meta").stride()


@dataclass
class Survey:
    device: torch.device
    slots: list[Slot]
    ranks: Ranks | None
    #: The groups that the native step is told about, and where this rank's own begin.
    groups: list[Settings]
    first_group: int = 0
    #: Whether the step needs the settings, counts and coarse state of tensors that other ranks hold.
    is_mirrored: bool = False
    variables: list[str] = field(default_factory=list)
    searches: bool = False
    warnings: list[str] = field(default_factory=list)
    explanation: str = ""

    @property
    def specs(self) -> list[Spec]:
        return [slot.spec for slot in self.slots]

    @property
    def arrangement(self) -> Arrangement:
        return Arrangement(self.variables, [slot.spec["label"] for slot in self.trained], self.device)

    @property
    def numbers(self) -> list[str]:
        """The names in each parameter's state that the step keeps in its own columns."""
        return [COUNT, THRESHOLD] if self.searches else [COUNT]

    @property
    def trained(self) -> list[Slot]:
        """In the order of the native step's columns."""
        return [slot for slot in self.slots if slot.parts is not None]

    @property
    def own(self) -> list[Slot]:
        return [slot for slot in self.trained if slot.entry is not None]


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((stride, length) for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1)


def extent(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(stride * (length - 1) for stride, length in _axes(tensor))


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 1
    for stride, length in () if tensor.is_contiguous() else _axes(tensor):
        if stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def span(tensor: Tensor) -> tuple[int, int]:
    """The addresses that its elements lie between."""
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.element_size()


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage has shrunk under a strided tensor. Even torch's own copy would crash on it."""
    needed = (tensor.storage_offset() + extent(tensor)) * tensor.element_size()
    return _is_plain(tensor) and tensor.numel() > 0 and int(needed) > tensor.untyped_storage().nbytes()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """Whether a strided tensor's elements lie at its address, as they are."""
    if not _is_plain(tensor) or tensor.is_neg() or is_freed(tensor):
        return False
    return tensor.numel() == 0 or tensor.data_ptr() != 0


def check_kind(what: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ParameterError(f"{what} is sparse or nested; only dense tensors work (for nn.Embedding, sparse=False)")
    if tensor.dtype not in DTYPE_NAMES:
        kind = "complex" if tensor.is_complex() else tensor.dtype
        raise ParameterError(f"{what} is {kind}; only float32, bfloat16 and float16 work")


def _grad_dtype(entry: Entry, seen: Mapping[int, torch.dtype]) -> torch.dtype:
    param = entry.param
    if param.grad is not None:
        check_kind(f"the gradient of `{entry.label}`", param.grad)
        return param.grad.dtype
    declared = getattr(param, "grad_dtype", None) if param.is_leaf else None
    return declared if declared in DTYPE_NAMES else seen.get(entry.position, param.dtype)


def describe(groups: list[list[Entry]], held: Iterable[Tensor], seen: Mapping[int, torch.dtype]) -> list[Slot]:
    """This rank's parameters that are trainable, have a gradient or are in `held`. `seen` has earlier gradients' types."""
    keep = {id(param) for param in held} | {id(e.param) for group in groups for e in group if e.param.grad is not None}
    listed = [(e, n) for n, group in enumerate(groups) for e in group if e.param.requires_grad or id(e.param) in keep]
    mesh = _ranks.mesh_ranks(entry.param for entry, _ in listed)
    slots = []
    for entry, group in sorted(listed, key=lambda pair: pair[0].position):
        param, label = entry.param, entry.label
        check_kind(f"`{label}`", param)
        spec: Spec = {"label": label, "names": list(entry.names), "shape": list(param.shape), "group": group}
        spec |= {"dtype": DTYPE_NAMES[param.dtype], "grad_dtype": DTYPE_NAMES[_grad_dtype(entry, seen)]}
        spec |= {"shard": None, "copies": len(mesh or [0])}
        if is_dtensor(param):
            if _ranks.mesh_ranks([param]) != mesh:
                raise ParameterError(f"`{label}` is on another device mesh than the other parameters")
            rows, shards = _ranks.shard_of(label, param)
            spec |= {"shard": [rows.start, rows.start + len(rows)], "copies": spec["copies"] // shards}
        slots.append(Slot(spec, entry))
    return slots


def device_of(slots: list[Slot]) -> torch.device:
    """The one device of these parameters, whose memory it checks."""
    for slot in slots:
        own = local(slot.param)
        if own.device.type not in ("cpu", "cuda"):
            raise ParameterError(f"`{slot.label}` is on the device {own.device}; only cpu and cuda work")
        if own.device != (first := local(slots[0].param).device):
            raise ParameterError(
                f"`{slots[0].label}` is on {first} and `{slot.label}` on {own.device}; an optimizer serves one device"
            )
        if not has_memory(own):
            raise ParameterError(f"`{slot.label}` is a {type(own).__name__} without plain memory of its own")
        if overlaps_itself(own):
            raise ParameterError(f"`{slot.label}` has overlapping elements, as an expanded tensor does")
    dense = [(span(own), slot.label) for slot in slots if extent(own := local(slot.param)) == own.numel() > 0]
    for ((_, end), first_label), ((start, _), label) in pairwise(sorted(dense)):
        if start < end:
            raise ParameterError(f"`{first_label}` and `{label}` overlap in memory; tie weights as one Parameter")
    return local(slots[0].param).device if slots else torch.device("cpu")


def _with_other_ranks(own: list[Slot], ranks: Ranks, groups: int, has_all_groups: bool) -> list[Slot]:
    """Without all ranks' groups, another rank's tensor goes in one of this rank's, whose values it never uses."""
    earlier, remaining, slots = len(ranks.earlier_groups), zip(own, ranks.labels, strict=True), []
    for other in ranks.specs:
        if other is None:
            slot, label = next(remaining)
            spec: Spec = slot.spec | {
                "label": label,
                "shard": slot.spec["shard"] or [0, (slot.spec["shape"] or [1])[0]],
            }
            slots.append(Slot(spec | {"group": spec["group"] + earlier * has_all_groups}, slot.entry))
            continue
        first, spec = other
        group = (
            spec["group"] + first + groups * (first >= earlier) if has_all_groups else min(spec["group"], groups - 1)
        )
        slots.append(Slot(spec | {"group": group}, None))
    return slots


def survey(
    recipe: Recipe,
    groups: list[Settings],
    own: list[Slot],
    device: torch.device,
    ranks: Ranks | None,
    head_dim: int | None,
) -> Survey:
    if ranks is None:
        return _lay_out(recipe, Survey(device, own, None, groups), head_dim)
    if ranks.earlier_groups or ranks.later_groups:
        slots, every = (
            _with_other_ranks(own, ranks, len(groups), True),
            ranks.earlier_groups + groups + ranks.later_groups,
        )
        found = _lay_out(recipe, Survey(device, slots, ranks, every, len(ranks.earlier_groups), True), head_dim)
        if found.is_mirrored:
            return found
    return _lay_out(recipe, Survey(device, _with_other_ranks(own, ranks, len(groups), False), ranks, groups), head_dim)


def _lay_out(recipe: Recipe, found: Survey, head_dim: int | None) -> Survey:
    if not found.slots:
        raise ParameterError("there is no trainable parameter: none of those given has requires_grad=True")
    layout = recipe.native.layout(found.groups, found.specs, head_dim)
    found.variables, found.searches = layout["variables"], layout["searches"]
    found.warnings, found.explanation = layout["warnings"], layout["explanation"]
    for tensor in layout["tensors"]:
        slot = found.slots[tensor["position"]]
        slot.parts = [
            Part(p["name"], _STORED[p["dtype"]], tuple(p["shape"]), p["per"], p["resets"]) for p in tensor["parts"]
        ]
        slot.starts = {part["name"]: part["start"] for part in tensor["parts"] if part["start"] is not None}
        slot.restarts = tensor["restarts"]
        if slot.entry is not None and not (value := local(slot.param)).is_contiguous():
            # Elements may be in any order, if that keeps together what is reduced or quantised together.
            keeps_rows = not tensor["by_row"] or value.stride(0) * value.shape[0] == value.numel()
            is_quantised = any(part.per == "group" for part in slot.parts)
            slot.in_place = extent(value) == value.numel() and keeps_rows and not is_quantised and not found.ranks
    found.is_mirrored &= layout["coupled"] or any(slot.restarts for slot in found.slots)
    coarse = [part.name for slot in found.trained for part in slot.parts or () if not part.is_spread]
    if coarse and found.ranks and _ranks.is_fsdp1(slot.param for slot in found.own):
        found.warnings.append(
            f"FullyShardedDataParallel can only gather state that has a value for each element, and `{coarse[0]}` does "
            "not, so its optim_state_dict will fail. Save opt.state_dict() on each rank, or use FSDP2"
        )
    return found
