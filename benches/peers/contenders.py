"""The ways to take a guarded step: unscale, check for infs, clip, update, and move the scaler on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from recipe_optim import RecipeOptimizer
from torch import Tensor
from workloads import HEAD_DIM, Job

#: eps is as large as a clipped gradient, or Adam would hide a wrong scale from the check of agreement.
ADAM: dict[str, Any] = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}
MAX_NORM, GROWTH_INTERVAL = 1.0, 10**6


class Contender:
    """A model of its own, and a step that returns the gradients' norm."""

    #: How far it may differ from the others, beyond the race's tolerance.
    latitude = 0.0

    def __init__(self, job: Job) -> None:
        self.job, self.named = job, job.model()
        self.params = list(self.named.values())
        self.grads = [param.grad for param in self.params]

    def step(self) -> Tensor:
        raise NotImplementedError

    def weights(self) -> list[Tensor]:
        return self.params

    def restore(self) -> None:
        """Stands for the backward pass. It is not timed, and all have it, so that all find the same in the cache."""
        torch._foreach_copy_(self.grads, self.job.grads)


class Recipe(Contender):
    def __init__(
        self, job: Job, rule: str = "adamw", hypers: dict[str, Any] = ADAM, groups: Sequence[Any] = (), **precision: str
    ) -> None:
        super().__init__(job)
        recipe = {
            "optimizer": {"rule": rule, **hypers},
            "group": list(groups),
            "precision": {"dtype": job.dtype, **precision},
            "scaler": bool(job.scale) and {"init": job.scale, "growth_interval": GROWTH_INTERVAL},
            "clip": {"rule": "global_norm", "max_norm": MAX_NORM},
        }
        self.optimizer = RecipeOptimizer(self.named, recipe, head_dim=HEAD_DIM)
        self.norm = self.optimizer.live.grad_norm

    def restore(self) -> None:
        super().restore()
        self.optimizer.scale(torch.zeros((), device=self.job.device))

    def step(self) -> Tensor:
        self.optimizer.step()
        return self.norm


class FourBit(Recipe):
    #: Its moments are rounded by up to a quarter.
    latitude = 0.15

    def __init__(self, job: Job) -> None:
        super().__init__(job, state="int4")


class Torch(Contender):
    """GradScaler, clip_grad_norm_ and AdamW. A 16-bit model has fp32 master copies, which are cast to and from."""

    def __init__(self, job: Job, **options: bool) -> None:
        super().__init__(job)
        self.masters = self.params
        if job.dtype != torch.float32:
            self.masters = [param.detach().float() for param in self.params]
            for master in self.masters:
                master.grad = torch.empty_like(master)
        self.master_grads = [master.grad for master in self.masters]
        self.optimizer = torch.optim.AdamW(self.masters, **ADAM, **options)
        self.scaler = torch.amp.GradScaler(
            job.device, job.scale or 1, growth_interval=GROWTH_INTERVAL, enabled=bool(job.scale)
        )
        self.scaler.scale(torch.zeros((), device=job.device))

    @torch.no_grad()
    def step(self) -> Tensor:
        if self.masters is self.params:
            return self.update()
        torch._foreach_copy_(self.master_grads, self.grads)
        norm = self.update()
        torch._foreach_copy_(self.params, self.masters)
        return norm

    def update(self) -> Tensor:
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.masters, MAX_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return norm


class CpuAdam(Torch):
    """The same, with DeepSpeed's CPUAdam as the update."""

    def __init__(self, job: Job) -> None:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        super().__init__(job)
        self.optimizer = DeepSpeedCPUAdam(self.masters, **ADAM)


class CpuAdamAlone(CpuAdam):
    """Only the update is timed. It is handed fp32 gradients that are already clipped, and casts nothing back."""

    def restore(self) -> None:
        super().restore()
        with torch.no_grad():
            torch._foreach_copy_(self.master_grads, self.grads)
            self.norm = torch.nn.utils.clip_grad_norm_(self.masters, MAX_NORM)

    def step(self) -> Tensor:
        self.optimizer.step()
        return self.norm

    def weights(self) -> list[Tensor]:
        return [master.to(self.job.dtype) for master in self.masters]


class Folded(Torch):
    """Fused AdamW, with the unscale and the clip in its `grad_scale`, and the norm as the check for infs."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, fused=True)
        self.scale = torch.tensor(job.scale or 1.0, device=job.device)
        self.streak = torch.zeros((), dtype=torch.int32, device=job.device)

    def update(self) -> Tensor:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.master_grads))) / self.scale
        found_inf = norm.isfinite().logical_not().float()
        self.optimizer.grad_scale = self.scale * ((norm + 1e-6) / MAX_NORM).clamp(min=1)
        self.optimizer.found_inf = found_inf
        self.optimizer.step()
        torch._amp_update_scale_(self.scale, self.streak, found_inf, 2.0, 0.5, GROWTH_INTERVAL)
        return norm


def _scalars(grad: Tensor, scale: Tensor, streak: Tensor, count: Tensor) -> tuple[Tensor, ...]:
    norm = grad.float().square().sum().sqrt() / scale
    ok, (beta1, beta2) = norm.isfinite(), ADAM["betas"]
    factor = (MAX_NORM / (norm + 1e-6)).clamp(max=1) / scale
    count += ok
    streak.copy_(torch.where(ok, streak % GROWTH_INTERVAL + 1, 0))
    scale *= torch.where(ok, torch.where(streak == GROWTH_INTERVAL, 2.0, 1.0), 0.5)
    return norm, ok, factor, ADAM["lr"] / (1 - beta1**count), (1 - beta2**count).rsqrt()


def _elements(grad: Tensor, m: Tensor, v: Tensor, master: Tensor, weight: Tensor | None, *scalars: Tensor) -> None:
    (ok, factor, rate, correction), (beta1, beta2) = scalars, ADAM["betas"]
    g = grad.float() * factor
    new_m, new_v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    new = master * (1 - ADAM["lr"] * ADAM["weight_decay"]) - rate * new_m / (new_v.sqrt() * correction + ADAM["eps"])
    new = torch.where(ok, new, master)
    for old, value in [(m, torch.where(ok, new_m, m)), (v, torch.where(ok, new_v, v)), (master, new), (weight, new)]:
        if old is not None:
            old.copy_(value)


class Compiled(Contender):
    """torch.compile at its best: the model is in flat buffers, and a graph of its own keeps `pow` out of the loop."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        weight, grad = (torch.cat([t.detach().flatten() for t in tensors]) for tensors in (self.params, self.grads))
        sizes = [param.numel() for param in self.params]
        for param, values, grads in zip(self.params, weight.split(sizes), grad.split(sizes), strict=True):
            param.data, param.grad = values.view_as(param), grads.view_as(param)
        self.grads, master = [param.grad for param in self.params], weight.float()
        self.flat = (grad, torch.zeros_like(master), torch.zeros_like(master), master)
        self.weight = None if master is weight else weight
        self.counters = [torch.tensor(value, device=job.device) for value in (job.scale or 1.0, 0, 0.0)]
        self.scalars, self.elements = (torch.compile(f, dynamic=False, fullgraph=True) for f in (_scalars, _elements))

    def step(self) -> Tensor:
        norm, *scalars = self.scalars(self.flat[0], *self.counters)
        self.elements(*self.flat, self.weight, *scalars)
        return norm


class Package(Contender):
    """clip_grad_norm_, then another package's optimizer. Nothing checks for infs."""

    def __init__(self, job: Job, make: Callable[[dict[str, Any]], torch.optim.Optimizer]) -> None:
        super().__init__(job)
        self.optimizer = make(self.named)

    def step(self) -> Tensor:
        norm = torch.nn.utils.clip_grad_norm_(self.params, MAX_NORM)
        self.optimizer.step()
        return norm


def adam_mini(named: dict[str, Any]) -> torch.optim.Optimizer:
    from adam_mini import Adam_mini

    return Adam_mini(named.items(), **ADAM, dim=HEAD_DIM * HEAD_DIM, n_heads=HEAD_DIM, verbose=False)


def flashoptim(named: dict[str, Any]) -> torch.optim.Optimizer:
    from flashoptim import FlashAdamW

    return FlashAdamW(named.values(), **ADAM)


def bitsandbytes(named: dict[str, Any], hypers: dict[str, Any] = ADAM) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(named.values(), **hypers)


def torchao(named: dict[str, Any], hypers: dict[str, Any] = ADAM, kind: str = "8bit") -> torch.optim.Optimizer:
    from torchao import optim

    opt: torch.optim.Optimizer = getattr(optim, f"AdamW{kind}")(named.values(), **hypers)
    return opt
