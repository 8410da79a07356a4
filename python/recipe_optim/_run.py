"""The run's variables: the scaler, the clock, the statistics and the rules' run-level state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from . import _native
from ._changes import Changes, outside_inference
from ._native import HISTORY
from ._recipe import Recipe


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

    @property
    def native(self) -> _native.VariableNames:
        """It knows what the values mean."""
        return _native.VariableNames(self.names, self.labels)

    def row(self) -> list[float]:
        return self.block[: len(self.names)].tolist()

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, self.row(), strict=True))

    def history(self) -> list[list[float]]:
        return self.native.history(self.block.tolist())

    def export(self) -> dict[str, float | str | None]:
        """The variables, with tensors by name."""
        return self.native.export(self.row())

    def write(
        self,
        changes: Changes,
        values: dict[str, Any],
        arrangement: Arrangement | None = None,
        resumed_under: Recipe | None = None,
    ) -> None:
        """Takes what `export` gave, and forgets the history. What it lacks is 0, or for a rule's state its start."""
        names, labels, device = arrangement or (self.names, self.labels, self.block.device)
        numbers = _native.VariableNames(names, labels).values(values, resumed_under.native if resumed_under else None)
        row = torch.tensor(numbers, dtype=torch.float64, device="cpu")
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
