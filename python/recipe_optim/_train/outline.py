"""A model's parameters from its config alone, for `recipe check --model`. No weight is loaded or allocated."""

from typing import Any

import torch
import transformers

from .._torch.dtypes import DTYPE_NAMES, DTYPES
from .._torch.modules import find_head_dim, named_parameters
from .base_model import load_pretrained
from .failures import RunError


def outline(name: str, dtype: str, lora: int | None) -> dict[str, Any]:
    """What `trainer/outline.rs` reads. The model is of the class that its config names, or else a causal one."""
    config = load_pretrained(name, "config of", transformers.AutoConfig)
    if getattr(config, "quantization_config", None):
        raise RunError(f"{name} is quantized, and its config does not say how many bytes its weights take")
    kind = getattr(transformers, next(iter(config.architectures or ()), "AutoModelForCausalLM"), None)
    build = getattr(kind, "_from_config", transformers.AutoModelForCausalLM.from_config)
    with torch.device("meta"):
        model = build(config, dtype=DTYPES[dtype])
        if lora is not None:
            from .lora import Adapters

            Adapters(model, lora)
    names: dict[torch.Tensor, list[str]] = {}
    for own, param in named_parameters(model):
        names.setdefault(param, []).append(own)
    found: dict[str, Any] = {"trained": [], "frozen": [], "head_dim": find_head_dim(model)}
    for param, aliases in names.items():
        types = dict.fromkeys(["dtype", "grad_dtype"], DTYPE_NAMES.get(param.dtype, "fp32"))
        spec = {"label": aliases[0], "names": aliases, "shape": list(param.shape), "group": 0, "copies": 1}
        found["trained" if param.requires_grad else "frozen"].append(spec | types)
    return found
