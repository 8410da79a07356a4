"""16-bit weights that have become fp32 ones, which can now hold all of their master weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._changes import Changes
from .._torch.distributed import local
from .formats import join_master


@dataclass
class Remainder:
    """A master weight's bits beyond the first 16. They wait for the next step, as the model may be loaded later."""

    label: str
    param: Tensor
    values: Tensor
    #: The types that the parameter may have had.
    dtypes: list[torch.dtype]
    is_added: bool = False

    def add(self, changes: Changes) -> None:
        """Puts the master in the parameter, if that holds 16-bit values. Afterwards it does not, or nothing is left."""
        own = local(self.param).data
        if own.dtype != torch.float32 or own.is_meta or own.shape != self.values.shape:
            return
        fitting = [nearest for dtype in self.dtypes if torch.equal((nearest := own.to(dtype)).float(), own)]
        if len(fitting) == 1:
            changes.add(own.copy_, join_master(f"`{self.label}`", fitting[0], self.values))
        if len(fitting) == 1 or not self.values.any():
            changes.set(self, is_added=True)
