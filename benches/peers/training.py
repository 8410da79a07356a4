"""Whole training steps of a bf16 Llama, with the optimizer on the device and in each way of offloading it."""

import copy
import ctypes
import gc
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measure import medians, peak_memory, wait
from recipe_optim import RecipeOptimizer
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

ADAM: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
#: The norm is checked in every step, and the clip does not act, as in most steps of a healthy run.
MAX_NORM = 100.0
#: Layers, width, key-value heads, hidden width and vocabulary, and then the batch's rows and length.
#: The small batch leaves most of a step on the CPU to the optimizer.
SIZES = {
    "llama": ((22, 2048, 4, 5632, 32000), (8, 2048)),
    "small": ((8, 768, 4, 2048, 8000), (1, 32)),
    "tiny": ((2, 64, 1, 128, 256), (2, 16)),
}
WARM_STEPS = 2

#: The optimizer's part of a training step, which ends with no gradients left.
Update = Callable[[], object]


class Unavailable(Exception):
    """A contender cannot run on this device."""


def recipe(model: nn.Module, clips: bool = True, **step: bool) -> Update:
    clip = clips and {"rule": "global_norm", "max_norm": MAX_NORM}
    opt = RecipeOptimizer(model, {"optimizer": {"rule": "adamw", **ADAM}, "clip": clip, "step": step})
    return lambda: (opt.step(), opt.zero_grad())


def torchao(model: nn.Module) -> Update:
    """It has no master weights, no check for infs and no clip."""
    if next(model.parameters()).is_cpu:
        raise Unavailable("it needs a GPU")
    from torchao.optim import CPUOffloadOptimizer

    opt = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, fused=True, **ADAM)
    return lambda: (opt.step(), opt.zero_grad())


def fsdp2(model: Any) -> Update:
    """fp32 shards on the host, on one rank."""
    device = next(model.parameters()).device
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    model.float()
    policies = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(device.type == "cuda"),
    }
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=init_device_mesh(device.type, (1,)), **policies)
    opt = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
    return lambda: (nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM), opt.step(), opt.zero_grad())


def deepspeed(model: nn.Module) -> Update:
    """CPUAdam on fp32 copies, with the norm taken on the device. It is not DeepSpeed's engine, which overlaps copies."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    params = list(model.parameters())
    on_host = partial(torch.empty_like, dtype=torch.float32, device="cpu", pin_memory=params[0].is_cuda)
    masters = [on_host(param).copy_(param.detach()) for param in params]
    for master in masters:
        master.grad = on_host(master)
    opt = DeepSpeedCPUAdam(masters, **ADAM)

    @torch.no_grad()
    def update() -> None:
        if nn.utils.get_total_norm([param.grad for param in params]) > MAX_NORM:
            nn.utils.clip_grad_norm_(params, MAX_NORM)
        for param, master in zip(params, masters, strict=True):
            master.grad.copy_(param.grad)
            param.grad = None
        opt.step()
        for param, master in zip(params, masters, strict=True):
            param.copy_(master)

    return update


CONTENDERS: dict[str, Callable[[Any], Update]] = {
    "no offload": recipe,
    "release": partial(recipe, clips=False, release=True),
    "offload": partial(recipe, offload=True),
    "offload, eager": partial(recipe, offload=True, eager=True),
    "offload, eager, release": partial(recipe, offload=True, eager=True, release=True),
    "torchao": torchao,
    "FSDP2": fsdp2,
    "DeepSpeed CPUAdam": deepspeed,
}


def resident() -> int:
    """The process's anonymous and pinned host memory, after all that is free has gone back to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(1024 * int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))


class Run:
    """One contender with a model of its own. Making it measures its memory, on a batch with hardly any activations."""

    def __init__(self, make: Callable[[Any], Update], start: nn.Module, tokens: Tensor) -> None:
        self.tokens, device = tokens, tokens.device.type
        count, host, held = sum(param.numel() for param in start.parameters()), resident(), self._on_gpu()
        self.model = copy.deepcopy(start).to(device)
        self.update = make(self.model)
        for _ in range(WARM_STEPS):
            self.step(tokens[:1, :2])
        # Backward passes have ended, so what is left on a GPU lasts. On a CPU the weights stand for that.
        lasting = self._on_gpu() - held if device == "cuda" else 2 * count
        beside = resident() - host - (lasting if device == "cpu" else 0)
        _, gradients = peak_memory(device, lambda: self.step(tokens[:1, :2]))
        self.bytes = {"lasting": lasting / count, "in_a_step": gradients / count, "host": beside / count}
        self.losses: list[float] = []

    def _on_gpu(self) -> int:
        return torch.cuda.memory_allocated() if self.tokens.is_cuda else 0

    def step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.update()
        return loss.detach()

    def train(self) -> None:
        """A step on the whole batch, until the device is idle."""
        self.losses.append(float(self.step(self.tokens)))
        wait(self.tokens.device.type)


def in_turns(makers: dict[str, Callable[[], Run]], rounds: int) -> dict[str, dict[str, Any]]:
    """Each contender's median time and bytes, and the fall of its loss. Each round is shuffled."""
    runs, rows = {}, {}
    for name, make in makers.items():
        try:
            runs[name] = make()
            rows[name] = {"bytes": runs[name].bytes}
        except (ModuleNotFoundError, Unavailable) as why:
            rows[name] = {"skipped": str(why)}
    # An untimed step comes first, so that each timed one has the background work of the last in it.
    steps = {name: (run.train, run.train) for name, run in runs.items()}
    for name, median in medians("cpu", steps, rounds).items():
        rows[name] |= {"median_ms": median, "fall": runs[name].losses[0] - runs[name].losses[-1]}
    return rows


def race(size: str, device: str, rounds: int) -> dict[str, Any]:
    """The first contender runs twice, which shows the noise."""
    (layers, width, shared_heads, hidden, vocabulary), batch = SIZES[size]
    shape = {"hidden_size": width, "intermediate_size": hidden, "num_key_value_heads": shared_heads}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_hidden_layers=layers, num_attention_heads=width // 64, use_cache=False, **shape
    )
    torch.manual_seed(0)
    start = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens, rows = torch.randint(vocabulary, batch, device=device), {}
    # What torch allocates once, in the first run, is no contender's.
    Run(recipe, start, tokens)
    makers = CONTENDERS | {"no offload, again": recipe}
    # A GPU has room for only one at a time.
    for names in [[name] for name in makers] if device == "cuda" else [list(makers)]:
        rows |= in_turns({name: partial(Run, makers[name], start, tokens) for name in names}, rounds)
    for name, row in rows.items():
        # Without master weights, most of an update of 1e-4 is rounded away.
        if "fall" in row and not row["fall"] > (0.2 if name == "torchao" else 0.9) * rows["no offload"]["fall"] > 0:
            raise SystemExit(f"`{name}` does not learn as `no offload` does, so its time means nothing")
    sizes = sorted(param.numel() for param in start.parameters())
    return {
        "elements": sum(sizes),
        "two_largest": 2 * sum(sizes[-2:]) / sum(sizes),
        "tokens": tokens.numel(),
        "contenders": rows,
    }


def show(result: dict[str, Any]) -> None:
    print(f"Training steps: {result['elements']:,} parameters, {result['tokens']:,} tokens")
    print("  Bytes for each parameter: on the device between steps, more in a step, and on the host. On a CPU the")
    print(f"  weights are the device. The two largest gradients are {result['two_largest']:.2f}.")
    first = result["contenders"]["no offload"]["median_ms"]
    for name, row in result["contenders"].items():
        sizes = "".join(f"{size:7.2f}" for size in row.get("bytes", {}).values())
        text = row.get("skipped") or f"{row['median_ms']:9.1f} ms {row['median_ms'] / first:6.2f}x{sizes}"
        print(f"  {name:26}{text}", flush=True)
