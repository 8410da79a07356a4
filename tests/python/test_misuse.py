"""Mistakes get an error or a warning that names them, and cost nothing."""

import pytest
import torch
from common import bits, loss_of, network, ones, optimizer, step, train
from recipe_optim import ParameterError, RecipeError, RecipeOptimizer, RecipeWarning
from torch import nn

pytestmark = pytest.mark.usefixtures("device")


def test_a_forgotten_scale():
    model = network()
    opt = optimizer(model, scaler=True)
    loss_of(model, 0).backward()
    with pytest.warns(RecipeWarning, match=r"opt.scale\(\) was not called") as warned:
        opt.step()
    assert warned[0].filename == __file__


def test_two_scalers(device):
    model, scaler = network(), torch.amp.GradScaler(device, 4)
    opt = optimizer(model, scaler=True)
    before = bits(opt)
    scaler.scale(opt.scale(loss_of(model, 0))).backward()
    with pytest.raises(RecipeError, match="two scalers"):
        scaler.step(opt)
    assert bits(opt) == before


def test_a_leftover_clip():
    model = network()
    opt = optimizer(model, scaler=True)
    opt.scale(loss_of(model, 0)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.warns(RecipeWarning, match="clip_grad_norm_"):
        opt.step()


def test_an_fp16_loss_under_a_high_cap():
    with pytest.warns(RecipeWarning, match="loss is float16"):
        optimizer([ones(1)], scaler=True).scale(torch.ones((), dtype=torch.float16))


def test_two_schedules():
    p = ones(1)
    opt = optimizer([p], schedule={"rule": "constant"})
    torch.optim.lr_scheduler.StepLR(opt, 1)
    with pytest.raises(RecipeError, match="schedule=False"):
        step(opt, {p: 1})


def test_replaced_parameters_are_refused_until_rebound():
    model, twin = network(), network()
    opt, reference = optimizer(model), optimizer(twin)
    train(model, opt, range(2))
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    with pytest.raises(ParameterError, match=r"replaced its parameter `0.weight`.*rebind"):
        train(model, opt, [2])
    opt.rebind(model)
    train(model, opt, [2])
    train(twin, reference, range(3))
    assert bits(opt) == bits(reference)


def test_a_new_layer_is_noticed():
    model = network()
    opt = optimizer(model)
    train(model, opt, [0])
    model.append(nn.Linear(3, 3))
    with pytest.warns(RecipeWarning, match="new trainable parameter `4.weight`"):
        train(model, opt, [1])
    opt.rebind(model)
    train(model, opt, [2])
    assert opt.state[model[4].weight]["step"] == 1


def test_a_sparse_gradient():
    table = nn.Embedding(5, 2, sparse=True)
    opt = optimizer(table)
    before = bits(opt)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ParameterError, match="gradient of `weight` is sparse"):
        opt.step()
    assert bits(opt) == before


def test_a_gradient_that_turns_sparse_later():
    p = ones(4)
    opt = optimizer([p])
    step(opt, {p: 1})
    with pytest.raises(ParameterError, match="sparse"):
        step(opt, {p: torch.ones(4).to_sparse()})


def test_several_devices(device):
    other = nn.Parameter(torch.ones(1, device="cpu" if device == "cuda" else "meta"))
    with pytest.raises(ParameterError, match=r"`b`.* (cpu|meta)"):
        optimizer({"a": ones(1), "b": other}).step()


def halves():
    whole = torch.ones(6)
    return [nn.Parameter(whole[:4]), nn.Parameter(whole[2:])]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ones(2, dtype=torch.complex64)], "complex"),
        (lambda: [ones(2, dtype=torch.float64)], "float64"),
        (lambda: [torch.ones(2).to_sparse().requires_grad_()], "sparse"),
        (lambda: [torch.ones(1).expand(4).requires_grad_()], "overlapping"),
        (halves, "overlap in memory"),
        (lambda: [ones(2) * 2], "not a leaf"),
        (lambda: {ones(2)}, "ordered"),
        (list, "no trainable"),
        (lambda: [3], "must be a tensor"),
        (lambda: None, "ordered"),
        (lambda: [{"lr": 1}], "`params`"),
        (lambda: [{"params": [p := ones(1)]}, {"params": [p]}], "more than one"),
        (lambda: [("a", ones(1)), ("a", ones(1))], "two parameters are called `a`"),
    ],
)
def test_wrong_parameters(make, message):
    with pytest.raises(ParameterError, match=message):
        optimizer(make())


@pytest.mark.parametrize(
    ("recipe", "keywords", "message"),
    [
        ("adam_fp61", {}, "adam_fp16"),
        (None, {}, "a path, a library name or a dict"),
        ({}, {}, "optimizer"),
        ("adam_fp32", {"weight_decai": 0.1}, "weight_decay"),
        ("adam_fp32", {"betas": (1, 0.9)}, "beta1"),
        ("adam_fp32", {"lr": float("nan")}, "lr"),
        ("adam_fp32", {"lr": object()}, "lr"),
        ("adam_fp32", {"steps": None}, "steps"),
        ("adam_fp32", {"steps": 1.5}, "steps"),
        ("adam_fp32", {"group": [{"match": "bias", "lr": 0}]}, "name"),
    ],
)
def test_wrong_recipes(recipe, keywords, message):
    with pytest.raises(RecipeError, match=message):
        RecipeOptimizer([ones(2)], recipe, **{"steps": 100} | keywords)


def test_a_wrong_value_in_a_group_can_be_put_right():
    p = ones(1)
    opt = optimizer([p], "sgd")
    step(opt, {p: 0})
    opt.param_groups[0]["lr"] = -1
    with pytest.raises(RecipeError, match="lr"):
        step(opt, {p: 1})
    opt.param_groups[0]["lr"] = 1
    step(opt, {p: 1})
    assert p.item() == 0


def free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda p, state: free(p),
        lambda p, state: free(p.grad),
        lambda p, state: (setattr(p, "grad", torch.ones(2, 1 << 18)[1]), free(p.grad)),
        lambda p, state: setattr(p.grad, "data", torch.ones(3)),
        lambda p, state: setattr(p, "data", torch.ones(1 << 20)),
        lambda p, state: free(state["exp_avg"]),
        lambda p, state: state["exp_avg"].resize_(3),
        lambda p, state: state.update(exp_avg=[1]),
        lambda p, state: state.update(step="many"),
    ],
)
def test_memory_that_is_no_longer_there_is_not_touched(meddle):
    p = ones(1 << 18)
    opt = optimizer([p])
    step(opt, {p: 1})
    meddle(p, opt.state[p])
    with pytest.raises(ParameterError) as raised:
        opt.step()
    assert "#0" in str(raised.value)
