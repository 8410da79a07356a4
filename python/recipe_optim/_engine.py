"""The native step, bound to torch's memory. It holds nothing that lasts, and can be built again at any time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _native, _state
from ._changes import Changes, outside_inference
from ._ranks import Mirror, is_dtensor, local
from ._recipe import DTYPE_NAMES, Recipe, Settings
from ._run import Run, alias
from ._state import State
from ._survey import COUNT, THRESHOLD, Slot, Survey, check_kind, is_freed
from .errors import ParameterError


class _Blocks:
    """What the native step borrows. It keeps this alive, and must not be reachable from here."""

    def __init__(self, variables: Tensor) -> None:
        self.variables = variables
        #: The tables, and then any other zeroed memory.
        self.zeroed: list[Tensor] = []
        self._lent: list[tuple[Tensor, int]] = []

    def lend(self, is_variables: bool, size: int) -> int:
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


class Engine:
    def __init__(self, recipe: Recipe, scales: bool, found: Survey, head_dim: int | None, run: Run) -> None:
        self.device, self.scales, self.specs = found.device, scales, found.specs
        self._gpu = found.device.index if found.device.type == "cuda" else None
        self._blocks = blocks = _Blocks(run.block)
        self._ranks, self._first_group = found.ranks, found.first_group
        ranks = (found.ranks.lane, found.ranks.lanes, found.ranks.group, blocks.zeroed) if found.ranks else None
        self.native = _native.Step(
            recipe.native, found.groups, scales, self.specs, head_dim, self._gpu, blocks.lend, ranks
        )
        offsets, count = self.native.offsets(), len(found.trained)
        self._columns = {COUNT: blocks.at(offsets["counts"], count).view(torch.int64)}
        if found.searches:
            self._columns[THRESHOLD] = blocks.at(offsets["thresholds"], count)
        #: What `opt.state` has views of. Sharing one of those moves them all, and leaves the column where it is.
        self._shown: dict[str, Tensor] = {}
        self.labels = [slot.spec["label"] for slot in found.trained]
        self.norms = blocks.at(offsets["norms"], count)
        self._outside = blocks.at(offsets["outside_scaler"], 2).unbind()
        self._slots: list[Slot] = []
        self._tensors = _native.Tensors(0, ())
        #: By position: dense copies of strided parameters and of gradients, and other ranks' tensors' state.
        self._values: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor] = {}
        self._foreign: dict[int, list[Tensor]] = {}
        #: Tensors that the step cannot work in, each with the one that stands in for it.
        self._staged: list[tuple[Tensor, Tensor]] = []
        #: What completes a step.
        self._after: list[Callable[[], object]] = []
        #: Hyperparameters that the user keeps on the GPU, and their entries in the settings table.
        self._on_device: list[tuple[Tensor, Tensor]] = []
        self._mirror: Mirror | None = None

    def serves(self, found: Survey, scales: bool, run: Run) -> bool:
        same_memory = self._blocks.variables is run.block and not self._blocks.have_moved
        return same_memory and self._ranks is found.ranks and (self.specs, self.scales) == (found.specs, scales)

    def watch(self, watch: _native.ChangeDetector) -> None:
        for tensor in [self._blocks.variables, self._blocks.zeroed[0]]:
            watch.tensor(tensor)

    def bind(self, found: Survey, states: dict[Tensor, State], run: Run) -> None:
        """Points the step at the parameters, and at their conforming state."""
        self._slots, self._tensors = found.slots, _native.Tensors(len(found.slots), (Tensor, nn.Parameter))
        self._values, self._grads, self._staged = {}, {}, []
        kinds = {name: torch.empty(0, dtype=dtype, device="cpu") for dtype, name in DTYPE_NAMES.items()}
        trained = [(position, slot) for position, slot in enumerate(found.slots) if slot.parts is not None]
        changes, coarse = Changes(), []
        for name, column in self._columns.items():
            if name not in self._shown or self._shown[name].data_ptr() != column.data_ptr():
                self._shown[name] = alias(column)
        for n, (position, slot) in enumerate(trained):
            parts = slot.parts or []
            if slot.entry is not None:
                state = states[slot.param]
                arrays = [local(state[part.name]) for part in parts]
                self._bind_numbers(n, state, changes)
                self._bind_param(position, slot, kinds[slot.spec["grad_dtype"]])
            elif (arrays := self._foreign.get(position, [])) == []:
                arrays = self._foreign[position] = [_state.allocate(slot, part, self.device) for part in parts]
            self.native.point(n, [array.data_ptr() for array in arrays])
            if found.is_mirrored:
                whole = [array for array, part in zip(arrays, parts, strict=True) if not part.is_spread]
                whole += [column[n] for column in self._columns.values()]
                coarse += [(tensor, slot.entry is not None) for tensor in whole]
        changes.commit()
        self._mirror = self._mirror_of(found, coarse, run) if found.is_mirrored else None
        self._after = [partial(own.copy_, stand_in) for own, stand_in in self._staged]
        self._after.append(partial(torch.autograd.graph.increment_version, [slot.param for slot in found.own]))
        self._after.append(torch.clear_autocast_cache)

    def _bind_numbers(self, n: int, state: State, changes: Changes) -> None:
        for name, column in self._columns.items():
            number, entry = state[name], column[n]
            if number.device == entry.device and number.data_ptr() == entry.data_ptr():
                continue
            if number.is_cpu and number.is_shared():
                # Other processes count in it too.
                self._staged.append((number, entry))
            else:
                # It may be a view of another entry, so all are read before any is written.
                changes.add(entry.copy_, number.detach().clone())
                changes.add(state.__setitem__, name, self._shown[name][n])

    def _bind_param(self, position: int, slot: Slot, kind: Tensor) -> None:
        param: Any = slot.param
        value = local(param)
        if not slot.in_place:
            self._values[position] = torch.empty(value.shape, dtype=value.dtype, device=self.device)
            self._staged.append((value.detach(), value := self._values[position]))
        if value.numel():
            self._tensors.follow(position, param, value, kind, param.placements if is_dtensor(param) else None)

    def _mirror_of(self, found: Survey, coarse: list[tuple[Tensor, bool]], run: Run) -> Mirror:
        assert found.ranks is not None
        own = range(found.first_group, len(found.groups) - len(found.ranks.later_groups))
        rows = self.native.offsets()["rows"]
        settings = [(self._blocks.at(offset, length), group in own) for group, offset, length in rows]
        restarts = sorted({name for slot in found.trained for name in slot.restarts})
        return Mirror(found.ranks, coarse + settings, [run.view(name) for name in restarts])

    def set_group(self, group: int, settings: Settings) -> bool:
        return self.native.set_group(self._first_group + group, settings)

    def follow_on_device(self, values: list[tuple[int, str, Tensor]]) -> None:
        """From now on each step copies these values of groups into the settings, without a sync."""
        self._on_device = [
            (self._blocks.at(offset, 1), value)
            for group, key, value in values
            for offset in self.native.setting_offsets(self._first_group + group, key)
        ]

    def lend_gradients(self) -> bool:
        """Gets ready for a step, or says that a gradient has another type than the step was built for."""
        for own, stand_in in self._staged:
            stand_in.copy_(own)
        return all(self._stage(position) for position in self._tensors.collect())

    def _stage(self, position: int) -> bool:
        slot = self._slots[position]
        param: Any = slot.param
        what, grad = f"the gradient of `{slot.label}`", param.grad
        check_kind(what, grad)
        if grad.shape != param.shape or grad.device != param.device or is_dtensor(grad) != is_dtensor(param):
            raise ParameterError(f"{what} is {tuple(grad.shape)} on {grad.device}, which does not fit the parameter")
        if DTYPE_NAMES[grad.dtype] != slot.spec["grad_dtype"]:
            return False
        if is_dtensor(grad):
            grad = local(grad.redistribute(param.device_mesh, param.placements))
        if is_freed(grad):
            raise ParameterError(f"the memory of {what} has been freed")
        if position not in self._grads:
            with outside_inference():
                copy = torch.empty_strided(grad.shape, slot.strides, dtype=grad.dtype, device=self.device)
            self._grads[position] = copy
        staged = self._grads[position].copy_(grad.detach())
        self._tensors.lend(position, self._values.get(position, local(param)).data_ptr(), staged.data_ptr())
        return True

    def stream(self) -> int:
        return 0 if self._gpu is None else int(torch._C._cuda_getCurrentRawStream(self._gpu))

    def run(self, outside: tuple[Any, Any] | None, then: list[Callable[[], object]]) -> list[str]:
        """Takes the step and `then` as one, and gives new warnings. `outside` is a scaler's scale and `found_inf`."""
        stream = self.stream()
        if outside is not None or self._on_device or self._mirror:
            self.native.flush(stream)
            for entry, value in self._on_device:
                entry.copy_(value.detach())
            for entry, value in zip(self._outside, outside or (), strict=False):
                if isinstance(value, Tensor):
                    entry.copy_(local(value).reshape(()))
                else:
                    entry.fill_(1 if value is None else value)
            if self._mirror:
                self._mirror.refresh()
        return self.native.run(self._tensors, stream, torch.get_num_threads(), self._after + then)
