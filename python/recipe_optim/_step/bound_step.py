"""The native step, bound to torch's memory. It holds nothing that lasts, and can be built again at any time."""

import ctypes
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._changes import Changes
from .._config.recipe import Recipe
from .._config.values import Settings
from .._params.layout import COUNT, THRESHOLD, ModelLayout, ParamLayout
from .._state.access import State
from .._state.conform import allocate_part, zero_new
from .._state.variables import RunVariables
from .._torch.distributed import collective_device, copy_shards, is_dtensor, local
from .._torch.dtypes import DTYPE_NAMES
from .._torch.memory import alias, check_kind, is_freed, outside_inference
from .._torch.threads import lend_threads
from ..errors import ParameterError
from .mirror import Mirror


class _Blocks:
    """What the native step borrows. It keeps this alive, and must not be reachable from here."""

    def __init__(self, variables: Tensor) -> None:
        self.variables = variables
        #: The tables, and then any other zeroed memory.
        self.zeroed: list[Tensor] = []
        self._lent: list[tuple[Tensor, int]] = []

    def lend(self, is_variables: bool, size: int) -> int:
        """The address of the run's variables, or of `size` new bytes of zeros."""
        block = self.variables
        if is_variables:
            assert size == block.nbytes
        else:
            with outside_inference():
                self.zeroed.append(block := torch.zeros(-(-size // 8), dtype=torch.float64, device=block.device))
            if block.is_cuda:
                # The step may use it on another stream.
                torch.cuda.synchronize(block.device)
        self._lent.append((block, block.data_ptr()))
        return block.data_ptr()

    @property
    def have_moved(self) -> bool:
        return any(block.data_ptr() != address for block, address in self._lent)

    def at(self, offset: int, count: int) -> Tensor:
        return self.zeroed[0][offset // 8 : offset // 8 + count]


class BoundStep:
    """A compiled step with the addresses of the parameters and their state. It copies what it cannot use in place."""

    def __init__(
        self, recipe: Recipe, scales: bool, model_layout: ModelLayout, head_dim: int | None, variables: RunVariables
    ) -> None:
        lend_threads()
        self.device, self.scales, self.specs = model_layout.device, scales, model_layout.specs
        self.mode, self.param_device = recipe.mode, model_layout.param_device
        self._gpu = self.param_device.index if self.param_device.type == "cuda" else None
        self._blocks = blocks = _Blocks(variables.block)
        self._ranks, self._first_group = model_layout.ranks, model_layout.first_group
        ranks = self._ranks
        sharding = None
        if ranks is not None:
            adds_on = collective_device(ranks.group, self.device)
            # Rows pass between any ranks of the group. Sums need only tell apart those that share a tensor.
            place = (
                (ranks.group.rank(), ranks.group.size()) if recipe.multiplies else (ranks.mesh_rank, ranks.largest_mesh)
            )
            sharding = (*place, ranks.group, adds_on, blocks.zeroed)
        self.native = _native.Step(
            recipe.native, model_layout.groups, scales, self.specs, head_dim, self._gpu, blocks.lend, sharding
        )
        offsets, count = self.native.offsets(), len(model_layout.trained)
        self._columns = {COUNT: blocks.at(offsets["counts"], count).view(torch.int64)}
        if model_layout.searches:
            self._columns[THRESHOLD] = blocks.at(offsets["thresholds"], count)
        #: What `opt.state` has views of. Sharing one of those moves them all, and leaves the column where it is.
        self._shown: dict[str, Tensor] = {}
        self.labels = [layout.spec["label"] for layout in model_layout.trained]
        self.norms = blocks.at(offsets["norms"], count)
        self._outside = blocks.at(offsets["outside_scaler"], 2).unbind()
        self._layouts: list[ParamLayout] = []
        self._tensors = _native.Tensors(0, ())
        #: By position: dense copies of strided parameters and of gradients, and other ranks' tensors' state.
        self._values: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor] = {}
        self._foreign: dict[int, list[Tensor]] = {}
        #: By position: tensors that the step cannot work in, each with the one that stands in for it.
        self._staged: dict[int, list[tuple[Tensor, Tensor]]] = {}
        #: By a trained parameter's id: its number among those, and its position among all.
        self.places: dict[int, tuple[int, int]] = {}
        #: Gradients that a copy to the host may still be reading, oldest first.
        self._in_flight: dict[object, Tensor] = {}
        #: Under release, by position: the shape, strides and type that a gradient has for the step.
        self._gradients_like: dict[int, Tensor] = {}
        #: The stream that a released step was last queued on.
        self._stream: torch.cuda.Stream | None = None
        #: What completes a step.
        self._after: list[Callable[[], object]] = []
        #: Hyperparameters that the user keeps on the GPU, and their entries in the settings table.
        self._on_device: list[tuple[Tensor, Tensor]] = []
        self._mirror: Mirror | None = None

    def serves(self, model_layout: ModelLayout, scales: bool, variables: RunVariables) -> bool:
        """Whether it can be bound to this layout without being compiled again."""
        same_memory = self._blocks.variables is variables.block and not self._blocks.have_moved
        return (
            same_memory
            and self._ranks is model_layout.ranks
            and (self.specs, self.scales, self.param_device) == (model_layout.specs, scales, model_layout.param_device)
        )

    def watch(self, watch: _native.ChangeDetector) -> None:
        for tensor in [self._blocks.variables, self._blocks.zeroed[0]]:
            watch.tensor(tensor)

    def bind(self, model_layout: ModelLayout, states: dict[Tensor, State], variables: RunVariables) -> None:
        """Points the step at the parameters, and at their conforming state."""
        self._layouts = model_layout.params
        self._tensors = _native.Tensors(len(self._layouts), (Tensor, nn.Parameter))
        self._values, self._grads, self._staged, self.places = {}, {}, {}, {}
        kinds = {name: torch.empty(0, dtype=dtype, device="cpu") for dtype, name in DTYPE_NAMES.items()}
        trained = [
            (position, layout) for position, layout in enumerate(model_layout.params) if layout.parts is not None
        ]
        changes, coarse, kept = Changes(), [], []
        numbered = [(n, position, states[own.param]) for n, (position, own) in enumerate(trained) if own.entry]
        for name in self._columns:
            self._bind_numbers(name, numbered, changes)
        for n, (position, layout) in enumerate(trained):
            parts = layout.parts or []
            if layout.entry is not None:
                state = states[layout.param]
                arrays = [local(state[part.name]) for part in parts]
                self.places[id(layout.param)] = n, position
                kept += arrays
                self._bind_param(position, layout, kinds[layout.spec["grad_dtype"]])
            elif (arrays := self._foreign.get(position, [])) == []:
                arrays = [allocate_part(layout, part, self.device) for part in parts]
                zero_new(arrays)
                self._foreign[position] = arrays
            self.native.point(n, [array.data_ptr() for array in arrays])
            if model_layout.is_mirrored:
                whole = [array for array, part in zip(arrays, parts, strict=True) if not part.is_spread]
                whole += [column[n] for column in self._columns.values()]
                coarse += [(tensor, layout.entry is not None) for tensor in whole]
        if self.mode.eager:
            # Aliases, because `.data = ` would take the memory from the tensors themselves.
            self.native.kept = [array.detach() for array in kept + [a for own in self._foreign.values() for a in own]]
        changes.commit()
        self._mirror = self._mirror_of(model_layout, coarse, variables) if model_layout.is_mirrored else None
        self._after = [partial(copy_shards, *pair) for pairs in self._staged.values() for pair in pairs]
        self._after.append(
            partial(torch.autograd.graph.increment_version, [layout.param for layout in model_layout.own])
        )
        self._after.append(torch.clear_autocast_cache)

    def _bind_numbers(self, name: str, states: list[tuple[int, int, State]], changes: Changes) -> None:
        """Moves the numbers of this name into their column. Each state comes with its tensor's number and position."""
        column = self._columns[name]
        if name not in self._shown or self._shown[name].data_ptr() != column.data_ptr():
            self._shown[name] = alias(column)
        shown, start, device, moved = self._shown[name].unbind(), column.data_ptr(), column.device, {}
        for n, position, state in states:
            number = state[name]
            if number.data_ptr() == start + n * column.itemsize and number.device == device:
                continue
            if number.is_cpu and number.is_shared():
                # Other processes count in it too.
                self._staged.setdefault(position, []).append((number, column[n]))
            else:
                moved[n] = number
                changes.add(state.__setitem__, name, shown[n])
        if moved:
            # One may be a view of another entry, so all are read before any is written.
            on_host = all(number.is_cpu for number in moved.values())
            values = torch.stack([number if on_host else number.to(device) for number in moved.values()])
            changes.add(column.index_copy_, 0, torch.tensor(list(moved), device=device), values.detach().to(device))

    def _bind_param(self, position: int, layout: ParamLayout, kind: Tensor) -> None:
        param: Any = layout.param
        value = local(param)
        if not layout.in_place:
            self._values[position] = value = torch.empty(layout.shape, dtype=value.dtype, device=self.param_device)
            self._staged.setdefault(position, []).append((param.detach(), layout.spread(value)))
        if self.mode.release:
            self._gradients_like[position] = torch.empty_like(value, dtype=kind.dtype, device="meta")
        # A rank with an empty shard still has to take part when a gradient is redistributed.
        if value.numel() or is_dtensor(param):
            self._tensors.follow(position, param, value, kind, layout.placements)

    def _mirror_of(
        self, model_layout: ModelLayout, coarse: list[tuple[Tensor, bool]], variables: RunVariables
    ) -> Mirror:
        assert model_layout.ranks is not None
        own = range(model_layout.first_group, len(model_layout.groups) - len(model_layout.ranks.later_groups))
        rows = self.native.offsets()["rows"]
        settings = [(self._blocks.at(offset, length), group in own) for group, offset, length in rows]
        restarts = sorted({name for layout in model_layout.trained for name in layout.restarts})
        return Mirror(model_layout.ranks, coarse + settings, [variables.view(name) for name in restarts])

    def set_group(self, group: int, settings: Settings) -> bool:
        return self.native.set_group(self._first_group + group, settings)

    def follow_on_device(self, values: list[tuple[int, str, Tensor]]) -> None:
        """From now on each step copies these values of groups into the settings, without a sync."""
        self._on_device = [
            (self._blocks.at(offset, 1), value)
            for group, key, value in values
            for offset in self.native.setting_offsets(self._first_group + group, key)
        ]

    def lend_gradients(self, only: int | None = None) -> bool:
        """Gets ready for a step of all positions or of one, or says that a gradient has a type that it cannot take."""
        for pairs in self._staged.values() if only is None else [self._staged.get(only, [])]:
            for own, stand_in in pairs:
                copy_shards(stand_in, own)
        return all(self._stage(position) for position in self._tensors.collect(only))

    def _stage(self, position: int) -> bool:
        layout = self._layouts[position]
        param: Any = layout.param
        what, grad = f"the gradient of `{layout.label}`", param.grad
        check_kind(what, grad)
        if grad.shape != param.shape or grad.device != param.device or is_dtensor(grad) != is_dtensor(param):
            raise ParameterError(f"{what} is {tuple(grad.shape)} on {grad.device}, which does not fit the parameter")
        if DTYPE_NAMES[grad.dtype] != layout.spec["grad_dtype"]:
            return False
        if is_dtensor(grad) and grad.device_mesh != param.device_mesh:
            raise ParameterError(f"{what} is on another device mesh than the parameter")
        grad = layout.own_part(grad)
        if is_freed(grad):
            raise ParameterError(f"the memory of {what} has been freed")
        if position not in self._grads:
            with outside_inference():
                copy = torch.empty_strided(grad.shape, layout.strides, dtype=grad.dtype, device=self.param_device)
            self._grads[position] = copy
        staged = self._grads[position].copy_(grad.detach())
        self._tensors.lend(position, self._values.get(position, local(param)).data_ptr(), staged.data_ptr())
        return True

    def stream(self) -> int:
        if self._gpu is None:
            return 0
        if self.mode.is_per_tensor and (current := torch.cuda.current_stream(self._gpu)) != self._stream:
            # Hooks may run on several streams, and all of them work in the same tables.
            if self._stream is not None:
                current.wait_stream(self._stream)
            self._stream = current
        return int(torch._C._cuda_getCurrentRawStream(self._gpu))

    def write_settings(self, outside: tuple[Any, Any] | None) -> None:
        """Puts in the settings that are tensors. `outside` is a scaler's scale and `found_inf`."""
        if outside is not None or self._on_device:
            self.native.flush(self.stream())
            for entry, value in self._on_device:
                entry.copy_(value.detach())
            for entry, value in zip(self._outside, outside or (), strict=False):
                if isinstance(value, Tensor):
                    entry.copy_(local(value).reshape(()))
                else:
                    entry.fill_(1 if value is None else value)

    def run(self, then: list[Callable[[], object]], previewed: deque[int] | None) -> list[str]:
        """Takes the step and `then` as one, and gives new warnings."""
        stream = self.stream()
        if self._mirror:
            self.native.flush(stream)
            self._mirror.refresh()
        warnings = self.native.run(self._tensors, stream, torch.get_num_threads(), self._after + then, previewed)
        self._in_flight.clear()
        return warnings

    def run_if_intact(
        self, watches: tuple[_native.ChangeDetector, _native.ChangeDetector], then: list[Callable[[], object]]
    ) -> list[str] | None:
        """The whole of a step in one native call. None says that it needs preparing, and has not been taken."""
        if self.scales or self.mode.has_hooks or self._staged or self._grads or self._on_device or self._mirror:
            return None
        threads = torch.get_num_threads()
        return self.native.run_if_intact(watches, self._tensors, self.stream(), threads, self._after + then)

    def offer(self, param: Tensor, is_last: bool) -> None:
        """Starts on one parameter's gradient, which has been lent. Under release it takes that from the parameter."""
        (_, position), then = self.places[id(param)], Changes()
        if self.mode.offload and local(param).numel():
            assert param.grad is not None
            grad = self._grads.get(position, local(param.grad).detach())
            then.add(self._in_flight.__setitem__, object() if self.mode.release else position, grad)
        if self.mode.is_per_tensor:
            for own, stand_in in self._staged.get(position, ()):
                then.add(copy_shards, own, stand_in)
            # Autograd then refuses any later use of the old weights in this pass.
            then.add(torch.autograd.graph.increment_version, param)
            then.add(torch.clear_autocast_cache)
        if self.mode.release:
            then.set(param, grad=None)
            then.drop(self._grads, position)
        threads = torch.get_num_threads()
        self.native.offer(self._tensors, self.places[id(param)], self.stream(), threads, is_last, then.actions)

    def land(self, is_end: bool) -> None:
        """Frees the released gradients that have reached the host, which at the end of a backward pass all have."""
        landed = self.native.land(is_end)
        for key in list(islice(self._in_flight, None if is_end and self.mode.release else landed)):
            del self._in_flight[key]

    def zero_released(self, params: list[Tensor], set_to_none: bool) -> None:
        params = [param for param in params if id(param) in self.places]
        if set_to_none or not self.mode.release:
            self.native.drop_gradients([self.places[id(param)][0] for param in params])
        else:
            for param in params:
                if (
                    self.held_gradient(param, False) is not None
                    and (own := self.held_gradient(param, True)) is not None
                ):
                    own.zero_()
        self.land(True)
        self._in_flight.clear()

    def reordered(self, model_layout: ModelLayout) -> list[Tensor]:
        """Under release, the parameters whose elements lie in another order in this layout."""
        places = [(layout, self.places.get(id(layout.param))) for layout in model_layout.own if self.mode.release]
        return [own.param for own, at in places if at and self._gradients_like[at[1]].stride() != tuple(own.strides)]

    def held_gradient(self, param: Tensor, adopt: bool) -> Tensor | None:
        """A view of the host's sum of a parameter's released gradients, if any. With `adopt`, the caller fills it."""
        n, position = self.places[id(param)]
        if (address := self.native.held_gradient(n, adopt)) is None:
            return None
        like = self._gradients_like[position]
        memory = (ctypes.c_char * like.nbytes).from_address(address)
        return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())

    @property
    def params(self) -> list[Tensor]:
        """Those that it trains."""
        return [self._layouts[position].param for _, position in self.places.values()]
