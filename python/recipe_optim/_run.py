"""The run's variables: the scaler, the clock, the statistics and the rules' run-level state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from . import _native
from ._changes import Changes, outside_inference
from ._native import HISTORY

#: The variables that name a tensor.
TENSOR_NAMES = ("offender", "stall_offender", "diverged")


def alias(view: Tensor) -> Tensor:
    """A view of the step's own memory that can be handed out.

    Sharing a CPU tensor moves its storage, and a queue does that from another thread, perhaps during a step. This one
    has a storage of its own at the same address, so it moves alone.
    """
    return from_dlpack(view) if view.is_cpu else view


class Arrangement(NamedTuple):
    names: list[str]
    #: The trained tensors, which a variable that names one counts from 1.
    labels: list[str]
    device: torch.device


class Run:
    """They lie in one tensor, followed by their history, and it outlasts any compiled step."""

    def __init__(self, names: list[str], scale: float) -> None:
        self.names = names
        self.labels: list[str] = []
        self.block = _zeros(names, torch.device("cpu"))
        self.write(changes := Changes(), {"scale": scale, "used_scale": scale})
        changes.commit()

    def __getstate__(self) -> dict[str, Any]:
        # multiprocessing's pickler would move the block itself.
        with outside_inference():
            return self.__dict__ | {"block": self.block.clone()}

    def view(self, name: str) -> Tensor:
        return self.block[self.names.index(name)]

    def label(self, code: float) -> str | None:
        return self.labels[int(code) - 1] if 1 <= code <= len(self.labels) else None

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, self.block[: len(self.names)].tolist(), strict=True))

    def history(self) -> list[dict[str, float]]:
        rows = [dict(zip(self.names, row, strict=True)) for row in self.block.view(-1, len(self.names)).tolist()]
        oldest = max(0, rows[0]["calls"] - HISTORY)
        return sorted((row for row in rows if row["calls"] > oldest), key=lambda row: row["calls"])

    def export(self) -> dict[str, float | str | None]:
        """The variables, with tensors by name."""
        return {name: self.label(value) if name in TENSOR_NAMES else value for name, value in self.read().items()}

    def write(self, changes: Changes, values: Mapping[str, Any], arrangement: Arrangement | None = None) -> None:
        """Takes what `export` gave, and forgets the history. What it lacks is 0, or for a rule's state its start."""
        names, labels, device = arrangement or (self.names, self.labels, self.block.device)
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        numbers |= {name: labels.index(values[name]) + 1 for name in TENSOR_NAMES if values.get(name) in labels}
        restarted = zip(names, _native.restarted(names), strict=True)
        numbers |= {name: 1 for name, state in restarted if state is not None and state not in values}
        row = torch.tensor([numbers.get(name, 0) for name in names], dtype=torch.float64, device="cpu")
        block = self.block if (len(names), device) == (len(self.names), self.block.device) else _zeros(names, device)
        changes.add(block.zero_)
        changes.add(block[: len(row)].copy_, row)
        changes.set(self, names=names, labels=labels, block=block)

    def restart(self, changes: Changes, restarts: list[str]) -> None:
        """Has the next applied step start the run-level states that these variables stand for."""
        for name in restarts:
            changes.add(self.view(name).fill_, 1)

    def arrange(self, changes: Changes, arrangement: Arrangement) -> None:
        """Lays the variables out for another step. Views stay good unless the device or the rules change."""
        names, labels, device = arrangement
        if names == self.names and labels[: len(self.labels)] == self.labels:
            with outside_inference():
                changes.set(self, labels=labels, block=self.block.to(device))
        else:
            self.write(changes, self.export(), arrangement)


def _zeros(names: list[str], device: torch.device) -> Tensor:
    with outside_inference():
        return torch.zeros(len(names) * (1 + HISTORY), dtype=torch.float64, device=device)
