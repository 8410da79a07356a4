"""LoRA adapters, and ReLoRA's merge and restart (Lialin et al., 2023)."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .failures import UsageError
from .sharding import assign, whole

_ADAPTER = "default"


def _full_rank(layer: Any) -> int:
    """A quantized layer's weight is packed, and has another shape."""
    return int(min(layer.weight.shape) if isinstance(layer, Conv1D) else min(layer.in_features, layer.out_features))


class Adapters:
    """An adapter on every linear layer but the output layer. All other weights are frozen."""

    def __init__(self, model: Any, rank: int) -> None:
        linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
        linear = {name: layer for name, layer in linear.items() if layer is not model.get_output_embeddings()}
        if not linear:
            raise UsageError("--lora adapts linear layers, and this model has none")
        if rank > (most := max(_full_rank(layer) for layer in linear.values())):
            raise UsageError(f"--lora is {rank}, and no layer of this model has a rank above {most}")
        #: By layer: whether its weight is stored [in, out].
        self._is_transposed = {name: isinstance(layer, Conv1D) for name, layer in linear.items()}
        # With alpha equal to the rank, an adapter adds just B A.
        self._config = config = peft.LoraConfig(
            r=rank, lora_alpha=rank, target_modules=list(linear), fan_in_fan_out=any(self._is_transposed.values())
        )
        peft.inject_adapter_in_model(config, model, _ADAPTER)
        kind = peft.tuners.lora.LoraLayer if getattr(model, "is_quantized", False) else peft.tuners.lora.Linear
        if strays := [name for name in linear if not isinstance(model.get_submodule(name), kind)]:
            raise UsageError(f"--lora cannot merge the kind of adapter that peft makes for `{strays[0]}`")

    @staticmethod
    def _names(layer: str) -> tuple[str, str, str]:
        return f"{layer}.base_layer.weight", f"{layer}.lora_A.{_ADAPTER}.weight", f"{layer}.lora_B.{_ADAPTER}.weight"

    def _merged(self, layer: str, tensors: Mapping[str, Tensor]) -> Tensor:
        # peft's own merge rounds twice in 16 bits, and on the CPU replaces the adapters' memory.
        weight, a, b = (whole(tensors[name]) for name in self._names(layer))
        delta = b.float() @ a.float()
        return (weight.float() + (delta.T if self._is_transposed[layer] else delta)).to(weight.dtype)

    def restart(self, tensors: Mapping[str, Tensor], seed: int) -> list[str]:
        """Moves what the adapters have learnt into the weights, whose names it gives, and starts them afresh.

        Doing so again with the same seed changes nothing.
        """
        generator = torch.Generator().manual_seed(seed)
        for layer in self._is_transposed:
            weight, a, b = (tensors[name] for name in self._names(layer))
            assign(weight, self._merged(layer, tensors))
            assign(a, nn.init.kaiming_uniform_(torch.empty(a.shape), math.sqrt(5), generator=generator))
            assign(b, torch.zeros(b.shape))
        return [self._names(layer)[0] for layer in self._is_transposed]

    def save(self, folder: Path | None, base: str, tensors: Mapping[str, Tensor]) -> None:
        """Writes the adapters as peft does. Every rank calls it, and those with no folder only send their shards."""
        names = [name for layer in self._is_transposed for name in self._names(layer)[1:]]
        state = {f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}": whole(tensors[name]).cpu() for name in names}
        if folder is not None:
            self._config.base_model_name_or_path, self._config.task_type = base, "CAUSAL_LM"
            self._config.save_pretrained(str(folder))
            save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})

    def fold(self, name: str, tensors: Mapping[str, Tensor]) -> tuple[str, Tensor] | None:
        """A tensor's name and value in the model without adapters; None for an adapter's own."""
        if ".lora_A." in name or ".lora_B." in name:
            return None
        layer, is_weight = name.removesuffix(".base_layer.weight"), name.endswith(".base_layer.weight")
        return name.replace(".base_layer.", "."), self._merged(layer, tensors) if is_weight else tensors[name]
