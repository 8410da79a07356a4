"""State dicts: the optimizer's own, torch.optim's and GradScaler's. Pickle and deepcopy too."""

import copy
import io
import pickle

import pytest
import torch
from common import bits, loss_of, network, optimizer, train
from recipe_optim import ParameterError, RecipeOptimizer, RecipeWarning
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("device")
SHIPPED = ["adam_fp16", "adam_bf16", "adam_fp32", "sgd_fp16", "adam_mini_bf16", "lamb_fp16", "relora_fp16"]
SHIPPED += ["guarded_fp16", "lion_bf16", "adam_8bit_bf16", "zclip_bf16"]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


def started(name="adam_fp16", seed=0, **keywords):
    model = network(DTYPES[name[-4:]], seed)
    return model, RecipeOptimizer(model, name, **{"steps": 1000} | keywords)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_resumed_run_has_the_same_bits(name):
    reset = {"at": [6], "every": 1000, "match": "*"}
    (model, opt), (other, resumed) = started(name, reset=reset), started(name, 1, reset=reset)
    train(model, opt, range(5), overflow=[3])
    saved = through_a_file({"model": model.state_dict(), "opt": opt.state_dict()})
    other.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["opt"])
    for pair in [(model, opt), (other, resumed)]:
        train(*pair, range(5, 10))
    assert bits(resumed) == bits(opt)
    assert resumed.state_dict()["param_groups"] == opt.state_dict()["param_groups"]
    assert opt.stats().skipped_total >= 1 and any(stats.reset for stats in resumed.history())


def test_loading_copies_in_place_and_rewinds():
    model, opt = started()
    train(model, opt, range(3))
    saved, before = copy.deepcopy((model.state_dict(), opt.state_dict())), (bits(opt), opt.stats())
    moment = opt.state[model[0].weight]["exp_avg"]
    for _ in range(2):
        train(model, opt, range(3, 6), overflow=[4])
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
        assert (bits(opt), opt.stats()) == before
    assert opt.state[model[0].weight]["exp_avg"] is moment


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_trains_on_its_own(clone):
    pair = started()
    train(*pair, range(3), overflow=[1])
    twin, before = clone(pair), bits(pair[1])
    train(*twin, range(3, 6))
    assert bits(pair[1]) == before
    train(*pair, range(3, 6))
    assert (bits(twin[1]), twin[1].stats()) == (bits(pair[1]), pair[1].stats())


def test_parameters_are_matched_by_name():
    model = network()
    named = list(model.named_parameters())
    opt, loaded = optimizer(named), optimizer([(f"module._orig_mod.{name}", p) for name, p in reversed(named)])
    train(model, opt, range(2))
    loaded.load_state_dict(opt.state_dict())
    for p in model.parameters():
        assert_close(loaded.state[p], opt.state[p], rtol=0, atol=0)


def in_torch(model, opt, batches):
    for batch in batches:
        opt.zero_grad()
        loss_of(model, batch).backward()
        opt.step()


@pytest.mark.parametrize(
    ("rule", "peer", "settings"),
    [
        ("adamw", torch.optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}),
        ("sgd", torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_a_run_moves_over_from_torch_and_back(rule, peer, settings):
    unbroken, model = network(), network()
    reference, first, last = (peer(m.parameters(), **settings) for m in (unbroken, model, model))
    in_torch(unbroken, reference, range(9))
    in_torch(model, first, range(3))
    opt = optimizer(model, rule, **settings)
    opt.load_state_dict(through_a_file(first.state_dict()))
    train(model, opt, range(3, 6))
    last.load_state_dict(through_a_file(opt.torch_state_dict()))
    in_torch(model, last, range(6, 9))
    assert_close(model.state_dict(), unbroken.state_dict())
    for ours, theirs in zip(model.parameters(), unbroken.parameters(), strict=True):
        expected = reference.state[theirs]
        # torch makes its count on the default device, and loads it where it lies.
        assert_close({name: last.state[ours][name] for name in expected}, expected, check_device=False)


def test_a_grad_scaler_moves_over_and_back(device):
    model, opt = started(scaler={"growth_interval": 5})
    saved = {"scale": 512.0, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 5, "_growth_tracker": 4}
    opt.load_state_dict(saved)
    train(model, opt, range(2))
    scaler = torch.amp.GradScaler(device)
    scaler.load_state_dict(opt.scaler_state_dict())
    assert scaler.state_dict() == saved | {"scale": 1024, "_growth_tracker": 1}


def test_the_checkpoint_wins_but_for_steps():
    _, opt = started(lr=0.5, clip={"max_norm": 3})
    _, resumed = started(steps=2000)
    with pytest.warns(RecipeWarning) as warned:
        resumed.load_state_dict(opt.state_dict())
    assert sorted(str(warning.message).split()[0] for warning in warned) == ["`clip.max_norm`", "`lr`"]
    assert (resumed.param_groups[0]["lr"], resumed.recipe["clip"]["max_norm"]) == (0.5, 3)
    assert resumed.recipe["schedule"]["steps"] == 2000


def test_state_changes_its_format_on_loading():
    model = network()
    opt, small = optimizer(model), optimizer(model, precision={"state": "int8"})
    train(model, opt, range(3))
    with pytest.warns(RecipeWarning, match="precision.state"):
        small.load_state_dict(opt.state_dict())
    exact, rounded = opt.state[model[0].weight]["exp_avg"], small.torch_state_dict()["state"][0]["exp_avg"]
    assert 0 < (rounded - exact).norm() < 0.02 * exact.norm()


def last_state(saved):
    return saved["state"][max(saved["state"])]


def edit_run(saved, old, new):
    for group in saved["param_groups"]:
        group["recipe"] = group["recipe"].replace(old, new)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: last_state(s).update(exp_avg=torch.zeros(7)), r"`exp_avg` of `3.bias` has the shape \(7,\)"),
        (lambda s: last_state(s).update(exp_avg="x"), "not a dense tensor"),
        (lambda s: last_state(s).update(step=-1), "no count"),
        (lambda s: last_state(s).update(momentum=torch.zeros(3)), "another rule"),
        (lambda s: last_state(s).pop("exp_avg"), "no `exp_avg`"),
        (lambda s: s["param_groups"][0]["param_names"].__setitem__(0, "other"), "`other`"),
        (lambda s: s["param_groups"].pop(), "no parameter called"),
        (lambda s: s.pop("state"), "no state dict"),
        (lambda s: edit_run(s, '"format": 1', '"format": 2'), "format 2"),
        (lambda s: edit_run(s, '"run"', "run"), "damaged"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message):
    model, opt = started()
    train(model, opt, range(2))
    saved = copy.deepcopy(opt.state_dict())
    damage(saved)
    train(model, opt, range(2, 4))
    before = (bits(opt), opt.stats())
    with pytest.raises(ParameterError, match=message):
        opt.load_state_dict(saved)
    assert (bits(opt), opt.stats()) == before
    train(model, opt, [4])
    assert opt.stats().applied == before[1].applied + 1
