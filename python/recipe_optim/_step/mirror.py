"""Copies small tensors, such as settings and counts, from the rank that owns them to all others."""

import torch
from torch import Tensor

from .._params.ranks import Ranks


class Mirror:
    """Tensors that every rank has a copy of. `refresh` takes each from its owner, in one all-reduce."""

    def __init__(self, ranks: Ranks, tensors: list[tuple[Tensor, bool]], flags: list[Tensor]) -> None:
        """`tensors` come with whether they are this rank's. A flag is raised on all ranks if it is on any."""
        flat = [tensor.view(-1) for tensor in [*(tensor for tensor, _ in tensors), *flags]]
        self._ranks, self._flags = ranks, flags
        self._buffer = torch.zeros(sum(map(len, flat)), dtype=torch.float64, device=flat[0].device)
        pairs = list(zip(flat, self._buffer.split(list(map(len, flat))), strict=True))
        sends = [is_own and ranks.mesh_rank == 0 for _, is_own in tensors]
        both_ways = pairs[len(sends) :]
        self._sent = [pair for pair, is_sent in zip(pairs, sends, strict=False) if is_sent] + both_ways
        self._received = [pair for pair, is_sent in zip(pairs, sends, strict=False) if not is_sent] + both_ways

    def refresh(self) -> None:
        """Every rank must call it."""
        self._buffer.zero_()
        for tensor, place in self._sent:
            place.copy_(tensor)
        self._ranks.add(self._buffer)
        for tensor, place in self._received:
            tensor.copy_(place)
        for flag in self._flags:
            flag.clamp_(max=1)
