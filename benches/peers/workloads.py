"""The models that steps are timed on. They are those of `recipe bench`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

Shapes = dict[str, tuple[int, ...]]
HEAD_DIM = 64


def gpt2(layers: int, d: int) -> Shapes:
    parts = {"ln_1": (d,), "attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
    parts |= {"ln_2": (d,), "mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
    modules = {f"h.{n}.{part}": shape for n in range(layers) for part, shape in parts.items()} | {"ln_f": (d,)}
    shapes: Shapes = {"wte.weight": (50257, d), "wpe.weight": (1024, d)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def llama(layers: int, d: int, kv: int, hidden: int, vocabulary: int) -> Shapes:
    parts = {f"self_attn.{name}_proj": (rows, d) for name, rows in zip("qkvo", (d, kv, kv, d), strict=True)}
    parts |= {"mlp.gate_proj": (hidden, d), "mlp.up_proj": (hidden, d), "mlp.down_proj": (d, hidden)}
    parts |= {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
    shapes = {f"layers.{n}.{part}.weight": shape for n in range(layers) for part, shape in parts.items()}
    return {"embed_tokens.weight": (vocabulary, d), **shapes, "norm.weight": (d,), "lm_head.weight": (vocabulary, d)}


def lora() -> Shapes:
    shapes: Shapes = {}
    for n, rank in enumerate([4, 8, 12, 16] * 50):
        shapes |= {f"layers.{n}.lora_A.weight": (rank, 1024), f"layers.{n}.lora_B.weight": (1024, rank)}
    return shapes


def uniform(tensors: int, elements: int) -> Shapes:
    return {f"w{n}": (elements,) for n in range(tensors)}


def named(name: str, device: str) -> Shapes:
    return {
        "gpt2": gpt2(12, 768) if device == "cuda" else gpt2(6, 400),
        "lora": lora(),
        "llama": llama(22, 2048, 256, 5632, 32000),
        "tiny": llama(2, 64, 64, 128, 256),
    }[name]


@dataclass
class Job:
    """What every contender has to do. The gradients are random, already scaled, and large enough to be clipped."""

    shapes: Shapes
    device: str
    dtype: torch.dtype
    #: The loss scale, which stands still. None is no scaler.
    scale: float | None

    def __post_init__(self) -> None:
        self.grads = self._random(1, 0.01 * (self.scale or 1))
        self.elements = sum(grad.numel() for grad in self.grads)

    def _random(self, seed: int, size: float) -> list[Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        tensors = (torch.empty(shape, dtype=self.dtype, device=self.device) for shape in self.shapes.values())
        return [tensor.normal_(0, size, generator=generator) for tensor in tensors]

    def model(self) -> dict[str, nn.Parameter]:
        """The same weights each time, with gradients of their own."""
        params = [nn.Parameter(weight) for weight in self._random(0, 0.02)]
        for param, grad in zip(params, self.grads, strict=True):
            param.grad = grad.clone()
        return dict(zip(self.shapes, params, strict=True))
