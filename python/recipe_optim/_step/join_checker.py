"""Notices DDP's `join()` around a step that it leaves out."""

import gc
import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from .._params.registry import ParamRegistry
from .._torch.distributed import has_several_ranks
from .misuse import MisuseChecker


def find_ddp(registry: ParamRegistry) -> Any:
    """The DDP wrapper that has the optimizer's parameters, if any. Nothing leads from those to it, so this is slow."""
    model = registry.model
    if isinstance(model, DistributedDataParallel):
        return model
    ours = {id(entry.param) for entry in registry.entries}
    wrappers = (found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel))
    wrappers = (found for found in wrappers if "_join_config" in vars(found) and "_modules" in vars(found))
    return next((found for found in wrappers if any(id(param) in ours for param in found.parameters())), None)


class JoinChecker:
    """Notices a step inside a `Join` that the optimizer is not part of."""

    def __init__(self) -> None:
        self._has_looked = False
        self._ddp: weakref.ref[Any] | None = None

    def check(self, registry: ParamRegistry, is_sharded: bool, misuse: MisuseChecker) -> None:
        """Comes before each step. Only the first call looks for the DDP wrapper."""
        if not self._has_looked:
            ddp = find_ddp(registry) if has_several_ranks() and not is_sharded else None
            self._ddp, self._has_looked = None if ddp is None else weakref.ref(ddp), True
        if self._ddp is not None and (ddp := self._ddp()) is not None and ddp._join_config.enable:
            misuse.warn_once(
                "the model is in a join() without the optimizer, so ranks with fewer inputs will be left with another "
                "state, scale and clock. Write `with Join([model, opt]):`"
            )
