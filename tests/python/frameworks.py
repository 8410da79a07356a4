"""A small fp16 run in a plain loop, which each framework's integration must equal bit for bit."""

import contextlib
import os
from unittest import mock

import torch
from recipe_optim import RecipeOptimizer
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, BATCH = 16, 8
#: The scale starts too high for fp16, and soon grows too high again.
RECIPE = {
    "optimizer": {"rule": "adamw", "lr": 0.01, "weight_decay": 0.1},
    "scaler": {"init": 2**18, "growth_interval": 3},
    "clip": {"rule": "global_norm", "max_norm": 0.5},
    "schedule": {"rule": "cosine", "warmup": 2},
    "group": [{"match": "*.bias", "weight_decay": 0.0}],
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x, labels):
        predicted = self.layers(x.to(self.layers[0].weight.dtype))
        return {"loss": nn.functional.mse_loss(predicted.float(), labels.float())}


def samples(batches=STEPS):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(batches * BATCH, 8, generator=generator)
    return [{"x": row, "labels": 8 * row.flip(0)} for row in x]


def loader(batches=STEPS):
    return torch.utils.data.DataLoader(samples(batches), batch_size=BATCH)


def plain_run(
    accumulate=1, autocast=torch.float16, dtype=torch.float32, scheduler=None, epochs=1, holds=False, **keywords
):
    """The optimizer after `STEPS` steps. `holds`: the scheduler stands still on a skip."""
    model = Net().to(DEVICE, dtype)
    optimizer = RecipeOptimizer(model, RECIPE, steps=STEPS, **keywords)
    scheduler = scheduler and scheduler(optimizer)
    for n, batch in enumerate([*loader(STEPS * accumulate // epochs)] * epochs, 1):
        with torch.autocast(DEVICE, autocast) if autocast else contextlib.nullcontext():
            loss = model(**{key: value.to(DEVICE, dtype) for key, value in batch.items()})["loss"]
        optimizer.scale(loss / accumulate).backward()
        if n % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            if scheduler and not (holds and optimizer.stats().skipped):
                scheduler.step()
    return optimizer


def assert_eventful(optimizer):
    """The run has overflowed, also after its scale grew, and has clipped."""
    history = optimizer.history()
    assert any(now.skipped and now.applied for now in history)
    assert sum(not now.skipped and now.grad_norm > RECIPE["clip"]["max_norm"] for now in history) >= STEPS // 2


def tensors(optimizer):
    """Weights and their state, by position."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [{key: value.cpu() for key, value in ({"": p.data} | optimizer.state[p]).items()} for p in params]


def assert_same_run(got, wanted, first=0):
    """Each call from number `first` on had the same norm, scale, rate and verdict, and the end is the same."""
    # As text, NaN equals NaN.
    calls = [[repr(stats) for stats in optimizer.history()[first - STEPS :]] for optimizer in (got, wanted)]
    assert calls[0] == calls[1] and len(calls[0]) == STEPS - first
    assert "exp_avg_sq" in tensors(got)[0]
    torch.testing.assert_close(tensors(got), tensors(wanted), rtol=0, atol=0)


def assert_logged(norms, rates, wanted):
    history = wanted.history()
    assert [repr(norm) for norm in norms] == [repr(stats.grad_norm) for stats in history]
    assert rates == [stats.lr for stats in history]


def assert_continues(optimizer, model, stock_optimizer, stock_model, stock_scaler):
    """A run that took over torch's AdamW and GradScaler has ended as theirs did, but for rounding."""
    assert optimizer.stats().scale == stock_scaler.get_scale()
    for ours, theirs in zip(model.parameters(), stock_model.parameters(), strict=True):
        for name in ("step", "exp_avg", "exp_avg_sq"):
            got, wanted = optimizer.state[ours][name].float().cpu(), stock_optimizer.state[theirs][name].cpu()
            # One different rounding to fp16 is 1e-3 of a gradient.
            assert (got - wanted).norm() <= 2e-3 * wanted.norm(), name
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=1e-4)


class Spy(contextlib.ExitStack):
    """Between `start` and `close` it notes operations on gradients, and reads of a tensor by the host."""

    def __init__(self):
        super().__init__()
        self.passes, self.reads = [], []

    def start(self, model):
        spy, params = self, list(model.parameters())

        class Passes(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                grads = {param.grad.data_ptr() for param in params if param.grad is not None}
                if any(isinstance(arg, torch.Tensor) and arg.data_ptr() in grads for arg in tree_leaves(args)):
                    spy.passes.append(str(function))
                return function(*args, **kwargs or {})

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
                    spy.reads.append(function.__name__)
                return function(*args, **kwargs or {})

        self.enter_context(Passes())
        self.enter_context(Reads())


def forget_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def isolated_accelerate():
    """Accelerate keeps its settings in singletons and in the environment."""
    forget_accelerate()
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        forget_accelerate()


def as_on_a_gpu(accelerator):
    """On a CPU, Accelerate takes fp16 to mean fp32. Either way the GradScaler starts and grows as the recipe's does."""
    if accelerator.mixed_precision == "fp16":
        accelerator.native_amp = True
        accelerator.scaler = grad_scaler()
    return accelerator


def grad_scaler():
    scaler = RECIPE["scaler"]
    return torch.amp.GradScaler(DEVICE, init_scale=scaler["init"], growth_interval=scaler["growth_interval"])
