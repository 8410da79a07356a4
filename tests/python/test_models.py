"""Models that change under the optimizer, and gradients of unusual kinds."""

import pytest
import torch
from common import INF, ones, optimizer, step
from pytest import approx
from recipe_optim import ParameterError, RecipeWarning
from torch import nn

pytestmark = pytest.mark.usefixtures("device")


def take(model, opt):
    """How far a step moves each parameter."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    step(opt, dict.fromkeys(model.parameters(), 1))
    return {name: (before[name] - p).mean().item() for name, p in model.named_parameters()}


def grow_data(model):
    model.embed.weight.data = torch.zeros(7, 2)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    ("change", "counts"),
    [
        (lambda model: setattr(model, "head", nn.Linear(2, 5)), [2, 1, 1]),
        (lambda model: setattr(model, "head", nn.Linear(2, 3, bias=False)), [2, 2]),
        (lambda model: setattr(model, "head", nn.Sequential(nn.Linear(2, 5))), [2, 1, 1]),
        (grow_data, [1, 2, 2]),
    ],
)
def test_the_remedy_for_a_changed_model_works(keeps, change, counts):
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3)})
    opt = optimizer(model, keep_groups=keeps)
    take(model, opt)
    change(model)
    with pytest.raises(ParameterError, match=r"rebind\(model\)"):
        take(model, opt)
    opt.rebind(model)
    assert take(model, opt) == approx(dict.fromkeys(model.state_dict(), 0.1), rel=1e-5)
    assert [opt.state[p]["step"].item() for p in model.parameters()] == counts and len(opt.state) == len(counts)
    opt.load_state_dict(opt.state_dict())


@pytest.mark.parametrize("listed", [nn.Module.parameters, nn.Module.named_parameters])
def test_rebind_follows_the_module_whose_parameters_were_given(listed):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(1, 1)), "other": nn.Linear(1, 1)})
    opt, body = optimizer(listed(model.body)), model.body

    def trained():
        return [name for name, move in take(model, opt).items() if move and name.endswith("bias")]

    body.append(nn.Linear(1, 1))
    opt.rebind(body)
    assert trained() == ["body.0.bias", "body.1.bias"]
    body.append(nn.Linear(1, 1))
    with pytest.warns(RecipeWarning, match=r"`2.weight`; opt.rebind"):
        trained()
    opt.rebind(body)
    assert trained() == ["body.0.bias", "body.1.bias", "body.2.bias"]
    del body[2]
    opt.rebind(model)
    assert trained() == ["body.0.bias", "body.1.bias"] and len(opt.state) == 4


def test_rebind_says_what_an_optimizer_made_from_a_list_leaves_out():
    model = nn.Sequential(nn.Linear(1, 1))
    opt = optimizer(list(model.named_parameters()))
    for name in ("1", "2"):
        model.append(nn.Linear(1, 1))
        with pytest.warns(RecipeWarning, match=f"`{name}.weight`.*add_param_group"):
            opt.rebind(model) if name == "1" else take(model, opt)
        opt.add_param_group({"params": model[-1].named_parameters(name)})
        assert all(take(model, opt).values())


def test_a_parameter_that_is_frozen_between_backward_and_the_first_step():
    a, b = ones(1), ones(1)
    opt = optimizer([a, b], "sgd")
    (a + b).sum().backward()
    a.requires_grad_(False)
    opt.step()
    assert [a.item(), b.item()] == approx([0.9, 0.9])


def test_a_frozen_parameter_that_is_given_a_gradient():
    a, b = ones(1).requires_grad_(False), ones(1)
    opt = optimizer([a, b], "sgd")
    step(opt, {b: 1})
    step(opt, {a: 1, b: 1})
    assert [a.item(), b.item()] == approx([0.9, 0.8])


def negated(size):
    """-1, as a view of memory that holds 1."""
    return torch.complex(torch.zeros(size), torch.ones(size)).conj().imag


@pytest.mark.parametrize("size", [1, 3])
def test_negated_views(size):
    p = ones(size)
    opt = optimizer([p], "sgd", 0.5, momentum=0.5)
    step(opt, {p: negated(size)})
    assert p.tolist() == [1.5] * size
    opt.state[p]["momentum_buffer"] = negated(size)
    step(opt, {p: 0})
    assert p.tolist() == [1.75] * size
    p.data = negated(size)
    with pytest.raises(ParameterError, match="#0"):
        step(opt, {p: 1})


def test_a_lazy_module():
    model = nn.LazyLinear(2)
    with pytest.raises(ParameterError, match="`weight`.*forward pass"):
        optimizer(model)
    model(torch.ones(3))
    assert take(model, optimizer(model)) == approx({"weight": 0.1, "bias": 0.1})


def test_the_scale_in_use_is_a_grad_scalers(device):
    p, scaler = ones(1), torch.amp.GradScaler(device, 64, growth_interval=2)
    opt, scales = optimizer([p], scaler=True), []
    for grad in (1, 1, INF, 1):
        opt.zero_grad()
        scaler.scale((p * grad).sum()).backward()
        scaler.step(opt)
        scaler.update()
        scales.append(opt.stats().scale)
    assert scales == [stats.scale for stats in opt.history()] == [64, 128, 64, 64]
