"""The run's variables: the scaler, the clock, the statistics and the rules' run-level state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ._native import HISTORY

_OFFENDERS = ("offender", "stall_offender")


class Run:
    """They lie in one tensor, followed by their history, and it outlasts any compiled step."""

    def __init__(self, names: list[str], scale: float) -> None:
        self.names = names
        #: The trained tensors, which an offender counts from 1.
        self.labels: list[str] = []
        self.block = self._zeros(torch.device("cpu"))
        self.write({"scale": scale, "used_scale": scale})

    def _zeros(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(len(self.names) * (1 + HISTORY), dtype=torch.float64, device=device)

    def view(self, name: str) -> Tensor:
        return self.block[self.names.index(name)]

    def label(self, offender: float) -> str | None:
        return self.labels[int(offender) - 1] if 1 <= offender <= len(self.labels) else None

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, self.block[: len(self.names)].tolist(), strict=True))

    def history(self) -> list[dict[str, float]]:
        rows = [dict(zip(self.names, row, strict=True)) for row in self.block.view(-1, len(self.names)).tolist()]
        oldest = max(0, rows[0]["calls"] - HISTORY)
        return sorted((row for row in rows if row["calls"] > oldest), key=lambda row: row["calls"])

    def export(self) -> dict[str, float | str | None]:
        """The variables, with offenders by name."""
        return {name: self.label(value) if name in _OFFENDERS else value for name, value in self.read().items()}

    def write(self, values: Mapping[str, float | str | None]) -> None:
        """Takes what `export` gave, with 0 for what it lacks, and forgets the history."""
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        numbers |= {
            name: self.labels.index(str(values[name])) + 1 for name in _OFFENDERS if values.get(name) in self.labels
        }
        row = torch.tensor([numbers.get(name, 0) for name in self.names], dtype=torch.float64, device="cpu")
        self.block.zero_()[: len(row)] = row

    def arrange(self, names: list[str], labels: list[str], device: torch.device) -> None:
        """Lays the variables out for another step. Views stay good unless the device or the rules change."""
        if self.block.device != device:
            self.block = self.block.to(device)
        if names == self.names and labels[: len(self.labels)] == self.labels:
            self.labels = labels
            return
        values, is_resized = self.export(), len(names) != len(self.names)
        self.names, self.labels = names, labels
        if is_resized:
            self.block = self._zeros(device)
        self.write(values)
