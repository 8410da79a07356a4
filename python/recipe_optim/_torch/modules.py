"""A module's parameters and their names."""

import inspect
from typing import Any

from torch import Tensor, nn

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


def plain_name(name: str) -> str:
    """A name without what torch.compile, DDP and other wrappers add to it."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    while len(parts) > 1 and parts[0] == "module":
        del parts[0]
    return ".".join(parts)


def named_parameters(model: nn.Module) -> list[tuple[str, Tensor]]:
    """A tied weight comes once for each of its names."""
    return list(model.named_parameters(remove_duplicate=False))


def module_behind(params: Any) -> nn.Module | None:
    """The module, if these are a module or all that its `parameters()` or `named_parameters()` has yet to give."""
    if isinstance(params, nn.Module):
        return params
    if inspect.isgenerator(params) and params.gi_code.co_name in ("parameters", "named_parameters"):
        arguments = inspect.getgeneratorlocals(params)
        is_all = inspect.getgeneratorstate(params) == inspect.GEN_CREATED and arguments.get("recurse", True)
        if is_all and isinstance(module := arguments.get("self"), nn.Module):
            return module
    return None


def find_head_dim(model: nn.Module) -> int | None:
    """The size of an attention head, from a Hugging Face config."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        size, width, heads = (getattr(config, key, None) for key in ("head_dim", "hidden_size", "num_attention_heads"))
        if isinstance(size, int):
            return size
        if isinstance(width, int) and isinstance(heads, int) and heads > 0:
            return width // heads
    return None
