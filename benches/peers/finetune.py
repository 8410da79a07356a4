"""Whole training steps of a pretrained model, with LoRA and in full: tokens a second, and peak memory."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
import transformers
from contenders import bitsandbytes, torchao
from measure import medians, peak_memory, wait
from recipe_optim import RecipeOptimizer
from torch import Tensor, nn
from training import ADAM, WARM_STEPS

RANK = 16
#: A batch's rows and length.
BATCHES = {"cpu": (2, 64), "cuda": (8, 512)}

Named = dict[str, nn.Parameter]
#: Makes the optimizer's part of a step, which includes the clip.
Maker = Callable[[Named], Callable[[], object]]


def recipe(named: Named, state: str) -> Callable[[], object]:
    tables = {"optimizer": {"rule": "adamw", **ADAM}, "clip": {"rule": "global_norm"}, "precision": {"state": state}}
    return RecipeOptimizer(named, tables).step


def clipped(named: Named, make: Callable[[Named], torch.optim.Optimizer]) -> Callable[[], object]:
    opt, params = make(named), list(named.values())
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), opt.step())


CONTENDERS: dict[str, Maker] = {f"recipe, {own} state": partial(recipe, state=own) for own in ("fp32", "fp8", "int8")}
CONTENDERS |= {
    "torch fused": partial(clipped, make=lambda named: torch.optim.AdamW(named.values(), fused=True, **ADAM)),
    "torchao, 8-bit": partial(clipped, make=partial(torchao, hypers=ADAM)),
    "bitsandbytes, 8-bit": partial(clipped, make=partial(bitsandbytes, hypers=ADAM)),
}


class Run:
    """One contender, with fp32 weights of its own under bf16 autocast."""

    def __init__(self, make: Maker, start: nn.Module, tokens: Tensor) -> None:
        self.model, self.tokens = copy.deepcopy(start).to(tokens.device), tokens
        self.update = make({name: param for name, param in self.model.named_parameters() if param.requires_grad})
        self.losses: list[float] = []
        #: The optimizer's milliseconds, straight after each backward pass.
        self.updates: list[float] = []
        for _ in range(WARM_STEPS):
            self.step()

    def step(self) -> None:
        device = self.tokens.device.type
        with torch.autocast(device, torch.bfloat16):
            loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        wait(device)
        start = time.perf_counter()
        self.update()
        wait(device)
        self.updates.append(1e3 * (time.perf_counter() - start))
        self.model.zero_grad()
        self.losses.append(float(loss.detach()))


def _race(start: nn.Module, tokens: Tensor, rounds: int) -> dict[str, Any]:
    runs, rows, device = {}, {}, tokens.device.type
    for name, make in CONTENDERS.items():
        try:
            runs[name], peak = peak_memory(device, partial(Run, make, start, tokens))
            rows[name] = {"peak_mb": peak / 1e6}
        except ModuleNotFoundError as why:
            rows[name] = {"skipped": str(why)}
    times = medians(device, {name: (lambda: None, run.step) for name, run in runs.items()}, rounds)
    falls = {name: run.losses[0] - run.losses[-1] for name, run in runs.items()}
    for name, run in runs.items():
        if not falls[name] > 0.8 * falls["torch fused"] > 0:
            raise SystemExit(f"`{name}` does not learn as `torch fused` does, so its time means nothing")
        step_ms = statistics.median(run.updates[WARM_STEPS:])
        rows[name] |= {"tokens_per_s": 1e3 * tokens.numel() / times[name], "step_ms": step_ms}
    return rows


def race(name: str, device: str, rounds: int) -> dict[str, Any]:
    """`name` is a causal language model's on the Hugging Face Hub, or a folder."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    tokens = torch.randint(model.config.vocab_size, BATCHES[device], device=device)
    full = _race(model, tokens, rounds)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    return {"full": full, "LoRA": _race(adapted, tokens, rounds)}


def show(result: dict[str, Any]) -> None:
    for kind, rows in result.items():
        print(f"{kind:26}{'tokens/s':>10}{'step ms':>10}{'peak MB':>10}")
        for name, row in rows.items():
            text = row.get("skipped") or f"{row['tokens_per_s']:10.1f}{row['step_ms']:10.1f}{row['peak_mb']:10.0f}"
            print(f"  {name:24}{text}", flush=True)
