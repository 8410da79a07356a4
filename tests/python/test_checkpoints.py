"""State dicts: the optimizer's own, torch.optim's and GradScaler's. Pickle and deepcopy too."""

import copy
import io
import json
import pickle

import pytest
import torch
from common import bits, loss_of, network, ones, optimizer, step, train
from pytest import approx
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
        (lambda s: last_state(s).pop("step"), "no `step`"),
        (lambda s: last_state(s).update(step=torch.tensor(1.5)), "no count"),
        (lambda s: last_state(s).update(step=torch.tensor(-1)), "no count"),
        (lambda s: edit_run(s, '"grad_norm": ', '"grad_norm": "x", "y": '), "`grad_norm` is 'x'"),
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


COUNTS = "applied calls growth_count overflow_streak settled skip_streak skipped_total stalls step"


@pytest.mark.parametrize("name", COUNTS.split())
def test_every_count_is_checked(name):
    _, opt = started()
    saved = opt.state_dict()
    record = json.loads(saved["param_groups"][0]["recipe"])
    for value in (-1, 0.5, float("nan"), 1e300, "3", None, True):
        saved["param_groups"][0]["recipe"] = json.dumps(record | {"run": record["run"] | {name: value}})
        with pytest.raises(ParameterError, match=f"`{name}` is .* no count"):
            opt.load_state_dict(saved)


def test_a_grad_scalers_dict_is_checked_and_a_disabled_ones_is_nothing(device):
    model, opt = started()
    train(model, opt, range(2))
    before = (bits(opt), opt.stats())
    opt.load_state_dict(torch.amp.GradScaler(device, enabled=False).state_dict())
    with pytest.raises(ParameterError, match="_growth_tracker"):
        opt.load_state_dict(opt.scaler_state_dict() | {"_growth_tracker": 0.5})
    assert (bits(opt), opt.stats()) == before


@pytest.mark.parametrize(("peer", "rule"), [(torch.optim.AdamW, "adam"), (torch.optim.Adam, "adamw")])
def test_a_torch_run_with_the_other_kind_of_decay(peer, rule):
    p = ones(1)
    with pytest.warns(RecipeWarning, match="decoupled.weight.decay"):
        optimizer([p], rule, weight_decay=0.5).load_state_dict(peer([p], 0.1, weight_decay=0.5).state_dict())


@pytest.mark.parametrize("keeps", [False, True])
def test_a_wrappers_entries_are_saved_and_rewound(keeps):
    from timm.optim import Lookahead

    def run(p, wrapper, steps):
        for _ in range(steps):
            p.grad = torch.ones_like(p)
            wrapper.step()

    p = ones(1)
    first = Lookahead(inner := optimizer([p], keep_groups=keeps), k=2)
    early = through_a_file(first.state_dict())
    inner.state["shared"] = {"count": 3}
    run(p, first, 3)
    q = torch.nn.Parameter(p.detach().clone())
    second = Lookahead(other := optimizer([q], keep_groups=keeps), k=2)
    second.load_state_dict(through_a_file(first.state_dict()))
    other.add_param_group({"params": [ones(1)]})
    run(q, second, 3)
    assert (q.item(), other.state["shared"]) == (approx(0.6), {"count": 3})
    first.load_state_dict(early)
    assert not inner.state


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", ["model first", "optimizer first", "converted in place"])
def test_fp32_parameters_take_over_the_master(dtype, order):
    p, q = ones(1, dtype=dtype), torch.nn.Parameter(torch.zeros(1))
    opt, resumed = (optimizer([tensor], "sgd", 1e-3, scaler={"init": 1}) for tensor in (p, q))
    step(opt, {p: 1})
    master = opt.master_weights()["#0"].item()
    if order == "converted in place":
        p.grad, p.data = None, p.data.float()
        q, resumed = p, opt
    else:
        loads = [lambda: q.data.copy_(p), lambda: resumed.load_state_dict(through_a_file(opt.state_dict()))]
        for load in loads if order == "model first" else reversed(loads):
            load()
    step(resumed, {q: 0})
    assert q.item() == master == approx(0.999)


def test_a_master_that_cannot_be_carried_over_is_named():
    p = ones(1, dtype=torch.bfloat16)
    step(opt := optimizer([p], "sgd", 1e-3), {p: 1})
    q = torch.nn.Parameter(torch.tensor([0.3]))
    (other := optimizer([q], "sgd", 1e-3)).load_state_dict(opt.state_dict())
    with pytest.warns(RecipeWarning, match="master weight for `#0`"):
        step(other, {q: 0})
    with pytest.warns(RecipeWarning) as warned:
        optimizer([p], "sgd", 1e-3, precision={"master": "24bit"}).load_state_dict(opt.state_dict())
    assert any("`#0` goes on from its 16-bit values" in str(warning.message) for warning in warned)


def test_an_edited_rule(tmp_path):
    rule, recipe, p = tmp_path / "mine.rule", tmp_path / "recipe.toml", ones(1)
    recipe.write_text('optimizer = { rule = "mine.rule" }')
    rule.write_text("optimizer mine(lr = 1) {\n param = param - lr * grad\n}")
    opt = RecipeOptimizer([p], recipe)
    saved, pickled = opt.state_dict(), pickle.dumps(opt)
    rule.write_text("# A comment is no edit.\n" + rule.read_text())
    RecipeOptimizer([p], recipe).load_state_dict(saved)
    rule.write_text(rule.read_text().replace("- lr", "+ lr"))
    with pytest.warns(RecipeWarning, match="`mine` has been edited"):
        RecipeOptimizer([p], recipe).load_state_dict(saved)
    for running in (pickle.loads(pickled), opt):
        running.set("optimizer.lr", 0.5)
        step(running, {(own := running.param_groups[0]["params"][0]): 1})
        assert own.item() == 0.5
