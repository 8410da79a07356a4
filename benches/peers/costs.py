"""The step's own costs: how it grows, the host's time, scratch memory and the first step."""

import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from contenders import Recipe
from measure import medians, peak_memory, wait
from recipe_optim import RecipeOptimizer
from workloads import Job, Shapes, named, uniform


def ours(shapes: Shapes, device: str) -> Recipe:
    return Recipe(Job(shapes, device, torch.float16, 1024))


def growth(device: str, rounds: int) -> list[dict[str, Any]]:
    """Ten times the elements, and ten times the tensors, from sizes that are past the cache."""
    size, rows = 4 if device == "cuda" else 1, []
    for tensors, elements in [([100, 100], [160_000, 1_600_000]), ([400, 4000], [40_000, 40_000])]:
        pair = [ours(uniform(count, size * each), device) for count, each in zip(tensors, elements, strict=True)]
        times = medians(device, {str(n): (own.restore, own.step) for n, own in enumerate(pair)}, rounds)
        rows.append({"tensors": tensors, "elements": [own.job.elements for own in pair], "ms": list(times.values())})
    return rows


def host_time(device: str, tensors: int, rounds: int) -> float:
    """Microseconds in `opt.step()` after a real backward pass, on tensors so small that the rest is nothing."""
    own, times = ours(uniform(tensors, 8), device), []
    for _ in range(rounds):
        own.optimizer.zero_grad()
        own.optimizer.scale(torch.cat(own.params).float().square().mean()).backward()
        wait(device)
        start = time.perf_counter()
        own.optimizer.step()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def scratch_share(device: str) -> float:
    """What the first step allocates beyond the state, as a share of the state."""
    own = ours(named("gpt2", device), device)
    own.restore()
    _, peak = peak_memory(device, own.step)
    state = sum(value.nbytes for values in own.optimizer.state.values() for value in values.values())
    return peak / state - 1


def first_step(device: str) -> dict[str, dict[str, float]]:
    """Milliseconds of a new process's first step beyond an ordinary one, with an empty kernel cache and a full one.

    `zeros` is how much of that any optimizer pays: what torch takes to make as much state again.
    """
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, __file__, device], os.environ | {"RECIPE_CACHE_DIR": cache}
        return {name: json.loads(subprocess.check_output(command, env=env)) for name in ("cold", "warm")}


def _first_step(device: str) -> dict[str, float]:
    own, times = ours(named("lora", device), device), []
    # torch's own first calls load its kernels.
    torch.zeros(8, dtype=torch.float64, device=device).clone()
    # The imports leave a full collection due, which whoever allocates next would pay for.
    gc.collect()
    for _ in range(2):
        times += medians(device, {"step": (own.restore, own.step)}, 1).values()
    state, held = [value for values in own.optimizer.state.values() for value in values.values()], []
    zeros = medians(device, {"zeros": (lambda: None, lambda: held.extend(map(torch.zeros_like, state)))}, 1)
    return {"set-up": times[0] - times[1], **zeros}


def edits(device: str, rounds: int) -> dict[str, float]:
    """Milliseconds of a step on `lora`, of `opt.set` beside it, and of 300 calls of `add_param_group`."""
    own, rates = ours(named("lora", device), device), itertools.count(1)
    runs = {"step": own.step, "set": lambda: own.optimizer.set("optimizer.lr", 1e-4 * next(rates))}
    own.restore()
    own.step()
    times = medians(device, {name: (own.restore, run) for name, run in runs.items()}, rounds)

    def add_groups(make: Callable[[Any], torch.optim.Optimizer]) -> None:
        opt = make([torch.ones(4, device=device, requires_grad=True)])
        for _ in range(300):
            opt.add_param_group({"params": [torch.ones(4, device=device, requires_grad=True)]})

    makers = {"groups": partial(RecipeOptimizer, recipe="adam_fp32", steps=10), "torch's groups": torch.optim.AdamW}
    return times | medians(
        device, {name: (lambda: None, partial(add_groups, make)) for name, make in makers.items()}, 3
    )


def all_costs(device: str, rounds: int) -> dict[str, Any]:
    return {
        "growth": growth(device, rounds),
        "host_us": {tensors: host_time(device, tensors, rounds) for tensors in (1, 400, 4000)},
        "edits_ms": edits(device, rounds),
        "scratch_share": scratch_share(device),
        "first_step_ms": first_step(device),
    }


if __name__ == "__main__":
    print(json.dumps(_first_step(sys.argv[1])))
