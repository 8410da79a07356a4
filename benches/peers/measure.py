"""Checks that contenders agree, and measures their time and memory."""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from contenders import Contender, Recipe
from torch import Tensor
from workloads import Job

CHECKED_STEPS = 3
#: The floor's buffers hold at most this many bytes, which is far past any cache.
LARGEST_BUFFER = 2**31


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def medians(device: str, runs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]], rounds: int) -> dict[str, float]:
    """Milliseconds from each call until the device is idle, after its untimed preparation. Each round is shuffled."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for n in range(rounds):
        for name in random.Random(n).sample(list(runs), len(runs)):
            prepare, run = runs[name]
            prepare()
            wait(device)
            start = time.perf_counter()
            run()
            wait(device)
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def peak_memory(device: str, work: Callable[[], Any]) -> tuple[Any, int]:
    """The work's result, and the most bytes of tensors that it had at once."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return work(), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        result = work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return result, max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def sample(contender: Contender) -> Tensor:
    return torch.cat([param.detach().flatten()[:64].float() for param in contender.weights()])


def warmed(make: Callable[[Job], Contender], job: Job) -> tuple[Contender, Tensor, float]:
    """A contender after a few steps, the change in its weights, and its norm."""
    contender = make(job)
    before = sample(contender)
    for _ in range(CHECKED_STEPS):
        contender.restore()
        norm = contender.step()
    return contender, sample(contender) - before, float(norm)


class Floor:
    """Plain loops over the bytes of the fused step: it reads the gradients twice, and rewrites weights and state."""

    def __init__(self, ours: Recipe) -> None:
        state = [value for own in ours.optimizer.state.values() for value in own.values()]
        read, rewritten = (sum(tensor.nbytes for tensor in tensors) for tensors in (ours.grads, ours.params + state))
        self.bytes = 2 * read + 2 * rewritten
        sizes = {"read": 2 * read, "rewrite": rewritten, "copy": self.bytes // 2}
        #: How many times each loop would have to run.
        self.repeats = {name: max(1, size / LARGEST_BUFFER) for name, size in sizes.items()}
        a, b, c = (torch.rand(min(size, LARGEST_BUFFER) // 4, device=ours.job.device) for size in sizes.values())
        d = c.clone()
        self.loops = {"read": a.sum, "rewrite": b.neg_, "copy": lambda: d.copy_(c)}

    def times(self, measured: dict[str, float]) -> dict[str, float]:
        read, rewrite, copy = (measured[name] * repeats for name, repeats in self.repeats.items())
        return {"bytes": self.bytes, "floor_ms": read + rewrite, "copy_ms": copy}


def race(job: Job, makers: dict[str, Callable[[Job], Contender]], tolerance: float, rounds: int) -> dict[str, Any]:
    """Times contenders against the first. `tolerance` is on the norm, and on the change in the weights."""
    contenders, rows, first = {}, {}, None
    for name, make in makers.items():
        try:
            (contender, change, norm), peak = peak_memory(job.device, lambda make=make: warmed(make, job))
        except ModuleNotFoundError as error:
            rows[name] = {"skipped": f"{error.name} is not installed"}
            continue
        first = first or (change, norm)
        error = max(float((change - first[0]).norm() / first[0].norm()), abs(norm / first[1] - 1))
        if not error <= tolerance + contender.latitude:
            raise SystemExit(f"`{name}` differs from `{next(iter(makers))}` by {error:.2g}, so nothing was timed")
        contenders[name], rows[name] = contender, {"error": error, "peak_bytes_per_element": peak / job.elements}
    floor = Floor(next(iter(contenders.values())))
    runs = {name: (contender.restore, contender.step) for name, contender in contenders.items()}
    times = medians(job.device, runs | {name: (lambda: None, loop) for name, loop in floor.loops.items()}, rounds)
    rows = {name: row | ({"median_ms": times[name]} if name in contenders else {}) for name, row in rows.items()}
    return {"tensors": len(job.shapes), "elements": job.elements, **floor.times(times), "contenders": rows}
