"""The native step, bound to torch's memory. It holds nothing that lasts, and can be built again at any time."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from . import _native, _state
from ._ranks import Ranks, is_dtensor, local
from ._recipe import DTYPE_NAMES, Recipe, Settings
from ._run import Run
from ._state import COUNT, THRESHOLD, State
from ._survey import Slot, Survey, check_kind, is_freed
from .errors import ParameterError, _warn


class _Blocks:
    """What the native step borrows. It keeps this alive, and must not be reachable from here."""

    def __init__(self, variables: Tensor, ranks: Ranks | None) -> None:
        self.variables, self.ranks = variables, ranks
        self.tables = variables

    def lend(self, is_variables: bool, size: int) -> int:
        device = self.variables.device
        if is_variables:
            assert size == self.variables.nbytes
            return self.variables.data_ptr()
        self.tables = torch.zeros(size // 8, dtype=torch.float64, device=device)
        if device.type == "cuda":
            # The tables are written on another stream.
            torch.cuda.synchronize(device)
        return self.tables.data_ptr()

    def at(self, offset: int, count: int) -> Tensor:
        return self.tables[offset // 8 : offset // 8 + count]

    def reduce(self, address: int, count: int) -> None:
        assert self.ranks is not None
        self.ranks.add(self.at(address - self.tables.data_ptr(), count))


class Engine:
    def __init__(
        self, recipe: Recipe, groups: list[Settings], scales: bool, found: Survey, head_dim: int | None, run: Run
    ) -> None:
        self.device, self.scales, self.specs = found.device, scales, found.specs
        self._gpu = found.device.index if found.device.type == "cuda" else None
        self._blocks = blocks = _Blocks(run.block, found.ranks)
        ranks = (found.ranks.lane, found.ranks.lanes, blocks.reduce) if found.ranks else None
        self.native = _native.Step(recipe.native, groups, scales, self.specs, head_dim, self._gpu, blocks.lend, ranks)
        offsets, count = json.loads(self.native.offsets()), len(found.trained)
        self._columns = {
            COUNT: blocks.at(offsets["counts"], count).view(torch.int64).unbind(),
            THRESHOLD: blocks.at(offsets["thresholds"], count).unbind() if found.searches else (),
        }
        self.labels = [slot.spec["label"] for slot in found.trained]
        self.norms = blocks.at(offsets["norms"], count)
        self._outside = blocks.at(offsets["outside_scaler"], 2).unbind()
        self._slots: list[Slot] = []
        self._params: list[Tensor] = []
        self._tensors = _native.Tensors(0, ())
        #: By position: dense copies of strided parameters and of gradients, and other ranks' tensors' state.
        self._values: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor] = {}
        self._foreign: dict[int, list[Tensor]] = {}
        #: Hyperparameters that the user keeps on the GPU, and their entries in the settings table.
        self._on_device: list[tuple[Tensor, Tensor]] = []

    def serves(self, found: Survey, scales: bool, run: Run) -> bool:
        same_memory = self._blocks.variables is run.block and self._blocks.ranks is found.ranks
        return same_memory and (self.specs, self.scales) == (found.specs, scales)

    def bind(self, found: Survey, states: dict[Tensor, State]) -> None:
        """Points the step at the parameters, and at their conforming state."""
        self._slots, self._params = found.slots, [slot.param for slot in found.own]
        self._tensors = _native.Tensors(len(found.slots), (Tensor, nn.Parameter))
        self._values, self._grads = {}, {}
        kinds = {name: torch.empty(0, dtype=dtype, device="cpu") for dtype, name in DTYPE_NAMES.items()}
        trained = [(position, slot) for position, slot in enumerate(found.slots) if slot.parts is not None]
        moves: list[tuple[Tensor, Tensor]] = []
        for n, (position, slot) in enumerate(trained):
            if slot.entry is None:
                if position not in self._foreign:
                    self._foreign[position] = [_state.allocate(slot, part, self.device) for part in slot.parts or ()]
                self.native.point(n, [tensor.data_ptr() for tensor in self._foreign[position]])
                continue
            param: Any = slot.param
            state, value = states[param], local(param)
            self.native.point(n, [local(state[part.name]).data_ptr() for part in slot.parts or ()])
            for name, column in self._columns.items():
                if column and state[name] is not column[n]:
                    # It may be a view of another entry, so all are read before any is written.
                    moves.append((column[n], state[name].clone()))
                    state[name] = column[n]
            if not slot.in_place:
                value = self._values[position] = torch.empty(value.shape, dtype=value.dtype, device=self.device)
            if value.numel():
                placements = param.placements if is_dtensor(param) else None
                self._tensors.follow(position, param, value, kinds[slot.spec["grad_dtype"]], placements)
        for entry, number in moves:
            entry.copy_(number)

    def follow_on_device(self, values: list[tuple[int, str, Tensor]]) -> None:
        """From now on each step copies these values of groups into the settings, without a sync."""
        entries = (
            (offset, value) for group, key, value in values for offset in self.native.setting_offsets(group, key)
        )
        self._on_device = [(self._blocks.at(offset, 1), value) for offset, value in entries]

    def lend_gradients(self) -> bool:
        """Gets ready for a step, or says that a gradient has another type than the step was built for."""
        for position, value in self._values.items():
            value.copy_(local(self._slots[position].param).detach())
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
            self._grads[position] = torch.empty_strided(grad.shape, slot.strides, dtype=grad.dtype, device=self.device)
        staged = self._grads[position].copy_(grad.detach())
        self._tensors.lend(position, self._values.get(position, local(param)).data_ptr(), staged.data_ptr())
        return True

    def stream(self) -> int:
        return 0 if self._gpu is None else int(torch._C._cuda_getCurrentRawStream(self._gpu))

    def run(self, outside: tuple[Any, Any] | None) -> None:
        """Takes the step. `outside` is a GradScaler's `grad_scale` and `found_inf`."""
        stream = self.stream()
        if outside is not None or self._on_device:
            self.native.flush(stream)
            for entry, value in self._on_device:
                entry.copy_(value.detach())
            for entry, value in zip(self._outside, outside or (), strict=False):
                if isinstance(value, Tensor):
                    entry.copy_(local(value).reshape(()))
                else:
                    entry.fill_(1 if value is None else value)
        try:
            warnings = self.native.run(self._tensors, stream, torch.get_num_threads())
        finally:
            # A stall is raised after the call's work, and on a GPU that call may have been applied.
            for position, value in self._values.items():
                local(self._slots[position].param).detach().copy_(value)
            torch.autograd.graph.increment_version(self._params)
            torch.clear_autocast_cache()
        for warning in warnings:
            _warn(warning)
