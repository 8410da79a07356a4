"""Where a tensor's elements lie, and whether native code may use that memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ..errors import ParameterError
from .dtypes import DTYPE_NAMES


def outside_inference() -> AbstractContextManager[Any]:
    """For making tensors that last. It leaves autograd's modes alone if it can, since an interrupt could strand one."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((stride, length) for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1)


def extent(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(stride * (length - 1) for stride, length in _axes(tensor))


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may have one address, as after `expand`."""
    reach = 1
    for stride, length in () if tensor.is_contiguous() else _axes(tensor):
        if stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def span(tensor: Tensor) -> tuple[int, int]:
    """The addresses that its elements lie between."""
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.element_size()


def may_overlap(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether one of the others starts in its storage, or that cannot be told."""
    try:
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        return any(start <= address < end for address in map(Tensor.data_ptr, others))
    except RuntimeError:
        return True


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage has shrunk under a strided tensor. Even torch's own copy would crash on it."""
    needed = (tensor.storage_offset() + extent(tensor)) * tensor.element_size()
    return _is_plain(tensor) and tensor.numel() > 0 and int(needed) > tensor.untyped_storage().nbytes()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """Whether a strided tensor's elements lie at its address, as they are."""
    if not _is_plain(tensor) or tensor.is_neg() or is_freed(tensor):
        return False
    return tensor.numel() == 0 or tensor.data_ptr() != 0


def check_kind(what: str, tensor: Tensor) -> None:
    """Refuses a layout or a type that the step does not take. `what` is the tensor's name in the error."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ParameterError(f"{what} is sparse or nested; only dense tensors work (for nn.Embedding, sparse=False)")
    if tensor.dtype not in DTYPE_NAMES:
        kind = "complex" if tensor.is_complex() else tensor.dtype
        raise ParameterError(f"{what} is {kind}; only float32, bfloat16 and float16 work")


def alias(view: Tensor) -> Tensor:
    """A view of the step's own memory that can be handed out.

    Sharing a CPU tensor moves its storage, and a queue does that from another thread, perhaps during a step. This one
    has a storage of its own at the same address, so it moves alone.
    """
    return from_dlpack(view) if view.is_cpu else view
