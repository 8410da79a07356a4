"""The run's variables: the scaler, the clock, the statistics and the rules' run-level state."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._changes import Changes
from .._config.recipe import Recipe
from .._native import HISTORY
from .._params.layout import VariableLayout
from .._torch.memory import outside_inference


class RunVariables:
    """The variables in one f64 tensor, followed by their history. It outlasts any compiled step."""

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
        variable_layout: VariableLayout | None = None,
        resumed_under: Recipe | None = None,
    ) -> None:
        """Takes what `export` gave, and forgets the history. What it lacks is 0, or for a rule's state its start."""
        names, labels, device = variable_layout or (self.names, self.labels, self.block.device)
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

    def arrange(self, changes: Changes, variable_layout: VariableLayout) -> None:
        """Lays the variables out for another step. Views stay good unless the device or the rules change."""
        names, labels, device = variable_layout
        if names == self.names and labels[: len(self.labels)] == self.labels:
            with outside_inference():
                changes.set(self, labels=labels, block=self.block.to(device))
        else:
            self.write(changes, self.export(), variable_layout)


def _zeros(names: list[str], device: torch.device) -> Tensor:
    with outside_inference():
        return torch.zeros(len(names) * (1 + HISTORY), dtype=torch.float64, device=device)
