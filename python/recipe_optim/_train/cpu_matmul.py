"""16-bit matrix products on the CPU. Without hardware for them, torch's are tens of times slower than its fp32 ones."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)
_DEFAULTS = {product.default for product in _PRODUCTS}


class _Widened(TorchDispatchMode):
    """Takes each product in fp32 and rounds its result once, as a GPU does."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _DEFAULTS and args[0].dtype in (torch.float16, torch.bfloat16):
            return func(*(operand.float() for operand in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def fast_matmul(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return _Widened() if device.type == "cpu" and dtype != torch.float32 else nullcontext()
