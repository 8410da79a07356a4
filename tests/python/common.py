"""What several test files need."""

import torch
from recipe_optim import RecipeOptimizer
from torch import nn

INF, NAN = float("inf"), float("nan")


def param(values, dtype=torch.float32):
    return nn.Parameter(torch.tensor(values, dtype=dtype))


def ones(*shape, dtype=torch.float32):
    return nn.Parameter(torch.ones(shape, dtype=dtype))


def optimizer(params, rule="adam", lr=0.1, **keywords):
    return RecipeOptimizer(params, {"optimizer": {"rule": rule, "lr": lr}}, **keywords)


def custom(params, body, hypers="lr = 1", **keywords):
    """An optimizer with a rule of its own, whose lines are separated by semicolons."""
    source = f"optimizer mine({hypers}) {{\n" + body.replace(";", "\n") + "\n}"
    return RecipeOptimizer(params, {"optimizer": {"source": source}}, **keywords)


def step(opt, grads):
    """Takes a step with these gradients, which are already scaled. The other parameters have none."""
    opt.zero_grad()
    opt.scale(torch.zeros(()))
    for tensor, grad in grads.items():
        tensor.grad = grad if torch.is_tensor(grad) else torch.tensor(grad).to(tensor).expand_as(tensor).clone()
    opt.step()


def network(dtype=torch.float32, seed=0):
    """Its first matrix is large enough for int8 state."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(65, 72), nn.LayerNorm(72), nn.Tanh(), nn.Linear(72, 3)).to(dtype)


def loss_of(model, batch):
    first = next(model.parameters())
    inputs = torch.randn(8, 65, generator=torch.Generator("cpu").manual_seed(batch), device="cpu")
    return (model(inputs.to(first.device, first.dtype)).float() - 1).square().mean()


def train(model, opt, batches, overflow=()):
    for batch in batches:
        opt.zero_grad()
        opt.scale(loss_of(model, batch) * (INF if batch in overflow else 1)).backward()
        opt.step()


def bits(opt):
    """Every byte of the parameters and their state."""
    tensors = {}
    for n, tensor in enumerate(p for group in opt.param_groups for p in group["params"]):
        tensors |= {(n, name): value for name, value in {"param": tensor, **opt.state.get(tensor, {})}.items()}
    return {key: as_bytes(value) for key, value in tensors.items()}


def whole(tensor):
    """A tensor on the CPU, with all its shards. Collectives cannot move int16."""
    tensor = tensor.int() if tensor.dtype == torch.int16 else tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()


def as_bytes(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


#: The `[step]` tables, by name.
MODES = {
    "offload": {"offload": True, "bucket": 100},
    "eager": {"offload": True, "eager": True, "bucket": 1},
    "offload+release": {"offload": True, "release": True},
    "eager+release": {"offload": True, "eager": True, "release": True, "bucket": 100},
    "release": {"release": True},
}
OFFLOADED = [name for name, mode in MODES.items() if "offload" in mode]
