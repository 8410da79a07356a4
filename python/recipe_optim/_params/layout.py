"""The state tensors that each parameter needs, as the native module works them out."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._config.recipe import Recipe
from .._config.values import Settings
from .._torch.distributed import Placements, is_fsdp1, local, placed, placements_of, sharded_like
from .._torch.dtypes import DTYPES
from .._torch.memory import extent
from ..errors import ParameterError, RecipeError
from .ranks import Ranks, Spec, own_shard
from .registry import ParamEntry

#: The numbers that each parameter has, which a built step keeps in columns of its own memory.
COUNT, THRESHOLD = "step", "reset.threshold"


class StatePart(NamedTuple):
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
class ParamLayout:
    """One parameter and the tensors of its state. One that another rank holds has no entry."""

    spec: Spec
    entry: ParamEntry | None
    #: For a DTensor, those of its state, and of the elements that the step works on.
    placements: Placements | None = None
    #: None if the recipe freezes it.
    parts: list[StatePart] | None = None
    #: Whether the step can work in the parameter's own memory.
    in_place: bool = True
    #: For the rule's state that does not start at 0: a number, "param" or "computed".
    starts: dict[str, float | str] = field(default_factory=dict)
    #: The variables that restart its rule's run-level state.
    restarts: list[str] = field(default_factory=list)
    #: Parameters with the same number here get their settings from the same sources.
    choice: int = 0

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
    def is_moved(self) -> bool:
        """Whether the step needs whole rows that the parameter's own shards lack, so that ranks must trade elements."""
        return self.entry is not None and self.placements != placements_of(self.param)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the elements that the step works on, on this rank."""
        if not self.is_moved:
            return tuple(local(self.param).shape)
        start, end = self.spec["shard"]
        return end - start, *self.param.shape[1:]

    def own_part(self, tensor: Tensor) -> Tensor:
        """Those elements, of a tensor that is like the parameter. If they are moved, every rank must ask."""
        return local(placed(tensor, self.placements))

    def spread(self, part: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """The way back: this rank's part as one of a whole tensor, with the state's placements."""
        return sharded_like(self.param, part, shape or self.param.shape, self.placements)

    def like_param(self, tensor: Tensor) -> Tensor:
        """A tensor that `spread` has made, with the parameter's placements."""
        return placed(tensor, placements_of(self.param))

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of the elements that the step works on, and of their state."""
        return local(self.param).stride() if self.in_place else torch.empty(self.shape, device="meta").stride()


class VariableLayout(NamedTuple):
    """The variables that a step has, and where they lie."""

    names: list[str]
    #: The trained tensors, which a variable that names one counts from 1.
    labels: list[str]
    device: torch.device


@dataclass
class ModelLayout:
    """What a recipe makes of an optimizer's parameters: all that is needed to allocate state and build the step."""

    param_device: torch.device
    params: list[ParamLayout]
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
    is_offloaded: bool = False
    #: What offload needs.
    host_bytes: int = 0

    @property
    def device(self) -> torch.device:
        """Where the state lies, and the step runs."""
        return torch.device("cpu") if self.is_offloaded else self.param_device

    @property
    def specs(self) -> list[Spec]:
        return [layout.spec for layout in self.params]

    @property
    def variable_layout(self) -> VariableLayout:
        return VariableLayout(self.variables, [layout.spec["label"] for layout in self.trained], self.device)

    @property
    def numbers(self) -> list[str]:
        """The names in each parameter's state that the step keeps in its own columns."""
        return [COUNT, THRESHOLD] if self.searches else [COUNT]

    @property
    def trained(self) -> list[ParamLayout]:
        """In the order of the native step's columns."""
        return [layout for layout in self.params if layout.parts is not None]

    @cached_property
    def repeats(self) -> set[ParamEntry | None]:
        """The entries that get their settings as an earlier one does, whatever the recipe's numbers are."""
        firsts: dict[tuple[int, int], ParamEntry | None] = {}
        own = ((layout.entry, (layout.choice, id(layout.entry.given))) for layout in self.own if layout.entry)
        return {entry for entry, key in own if firsts.setdefault(key, entry) is not entry}

    @property
    def own(self) -> list[ParamLayout]:
        return [layout for layout in self.trained if layout.entry is not None]


def _with_other_ranks(
    recipe: Recipe, own: list[ParamLayout], ranks: Ranks, groups: int, has_all_groups: bool
) -> list[ParamLayout]:
    """Without all ranks' groups, another rank's tensor goes in one of this rank's, whose values it never uses."""
    earlier, remaining, layouts = len(ranks.earlier_groups), zip(own, ranks.labels, strict=True), []
    for n, other in enumerate(ranks.specs):
        placement = ranks.placement(n) if recipe.multiplies else {}
        if other is None:
            layout, label = next(remaining)
            spec: Spec = layout.spec | placement | {"label": label, "shard": own_shard(layout.spec)}
            layouts.append(replace(layout, spec=spec | {"group": spec["group"] + earlier * has_all_groups}))
            continue
        first, spec = other
        group = (
            spec["group"] + first + groups * (first >= earlier) if has_all_groups else min(spec["group"], groups - 1)
        )
        layouts.append(ParamLayout(spec | placement | {"group": group}, None))
    return layouts


def lay_out_model(
    recipe: Recipe,
    groups: list[Settings],
    own: list[ParamLayout],
    device: torch.device,
    ranks: Ranks | None,
    head_dim: int | None,
) -> ModelLayout:
    """Lays out this rank's parameters, together with those of ranks that hold others."""
    if ranks is None:
        return _ask_for_layout(recipe, ModelLayout(device, own, None, groups), head_dim)
    if ranks.earlier_groups or ranks.later_groups:
        layouts = _with_other_ranks(recipe, own, ranks, len(groups), True)
        every = ranks.earlier_groups + groups + ranks.later_groups
        found = _ask_for_layout(
            recipe, ModelLayout(device, layouts, ranks, every, len(ranks.earlier_groups), True), head_dim
        )
        if found.is_mirrored:
            return found
    return _ask_for_layout(
        recipe, ModelLayout(device, _with_other_ranks(recipe, own, ranks, len(groups), False), ranks, groups), head_dim
    )


def _place(layout: ParamLayout, is_pointwise: bool, recipe: Recipe) -> None:
    """Decides where the step works on a tensor whose shards are not whole rows."""
    if is_pointwise:
        layout.placements = placements_of(layout.param)
        layout.spec = layout.spec | {"own_shape": list(layout.shape)}
        layout.parts = [part._replace(shape=layout.shape) if part.is_spread else part for part in layout.parts or ()]
    elif recipe.mode.has_hooks:
        raise RecipeError(
            f"`{layout.label}` has the placements {placements_of(layout.param)}, and this recipe needs its rows whole. "
            "The ranks cannot trade them during a backward pass, so turn `step.eager` and `step.release` off"
        )
    else:
        layout.in_place = False


def _ask_for_layout(recipe: Recipe, model_layout: ModelLayout, head_dim: int | None) -> ModelLayout:
    if not model_layout.params:
        raise ParameterError("there is no trainable parameter: none of those given has requires_grad=True")
    answer = recipe.native.layout(model_layout.groups, model_layout.specs, head_dim)
    model_layout.variables, model_layout.searches = answer["variables"], answer["searches"]
    model_layout.warnings, model_layout.explanation = answer["warnings"], answer["explanation"]
    model_layout.is_offloaded, model_layout.host_bytes = recipe.mode.offload, answer["host_bytes"]
    for tensor in answer["tensors"]:
        layout = model_layout.params[tensor["position"]]
        layout.parts = [
            StatePart(p["name"], DTYPES[p["dtype"]], tuple(p["shape"]), p["per"], p["resets"]) for p in tensor["parts"]
        ]
        layout.starts = {part["name"]: part["start"] for part in tensor["parts"] if part["start"] is not None}
        layout.restarts, layout.choice = tensor["restarts"], tensor["choice"]
        if layout.is_moved:
            _place(layout, tensor["is_pointwise"], recipe)
        if layout.in_place and layout.entry is not None and not (value := local(layout.param)).is_contiguous():
            # Elements may be in any order, if that keeps together what is reduced or quantised together.
            keeps_rows = not tensor["by_row"] or value.stride(0) * value.shape[0] == value.numel()
            is_quantised = any(part.per == "group" for part in layout.parts)
            needs_order = is_quantised or tensor["in_order"] or model_layout.ranks
            layout.in_place = extent(value) == value.numel() and keeps_rows and not needs_order
    model_layout.is_mirrored &= answer["coupled"] or any(layout.restarts for layout in model_layout.params)
    coarse = [part.name for layout in model_layout.trained for part in layout.parts or () if not part.is_spread]
    if coarse and model_layout.ranks and is_fsdp1(layout.param for layout in model_layout.own):
        model_layout.warnings.append(
            f"FullyShardedDataParallel can only gather state that has a value for each element, and `{coarse[0]}` does "
            "not, so its optim_state_dict will fail. Save opt.state_dict() on each rank, or use FSDP2"
        )
    return model_layout
