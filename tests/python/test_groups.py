"""`param_groups` belong to the user: kept as they are, or split with a warning where that can mislead."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from common import bits, custom, ones, optimizer, step
from pytest import approx
from recipe_optim import ParameterError, RecipeError, RecipeOptimizer, RecipeWarning
from recipe_optim._step import controller
from torch import nn
from torch.optim import lr_scheduler

pytestmark = pytest.mark.usefixtures("device")
SPLIT = [{"max_ndim": 1, "weight_decay": 0}]


def layer():
    return [ones(1, 1), ones(1)]


def sgd(params, **keywords):
    return optimizer(params, "sgd", **{"group": SPLIT} | keywords)


def decaying(params, **keywords):
    """Only a decay other than 0 leaves the recipe something to split."""
    return sgd(params, weight_decay=1e-9, **keywords)


def take(opt):
    params = [p for group in opt.param_groups for p in group["params"]]
    step(opt, dict.fromkeys(params, 1))
    return [p.item() for p in params]


@contextmanager
def one_warning(text):
    with pytest.warns(RecipeWarning, match=text) as warned:
        yield
    assert len([warning for warning in warned if warning.category is RecipeWarning]) == 1


def test_kept_groups_are_the_users_own():
    groups = [{"params": layer()[::-1], "lr": 0.5, "note": "mine"}, {"params": []}, {"params": layer(), "lr_scale": 3}]
    params = [list(group["params"]) for group in groups]
    opt = sgd(groups, weight_decay=1, keep_groups=True)
    opt.add_param_group(added := {"params": layer()})
    assert take(opt) == approx([0.5, 0, 0.8, 0.9, 0.8, 0.9])
    opt.load_state_dict(opt.state_dict())
    assert [id(group) for group in opt.param_groups] == [id(group) for group in [*groups, added]]
    assert [list(map(id, group["params"])) for group in groups] == [list(map(id, own)) for own in params]
    filled = {"params", "lr", "momentum", "dampening", "weight_decay", "nesterov"}
    assert [group.keys() ^ filled for group in opt.param_groups] == [{"note"}, set(), {"lr_scale"}, set()]


def test_a_write_reaches_a_whole_kept_group_but_for_overrides():
    opt = decaying(layer(), keep_groups=True)
    opt.param_groups[0]["lr"] = 0.01
    assert take(opt) == approx([0.99, 0.99])
    opt.param_groups[0].update(lr=0.5, weight_decay=1)
    assert take(opt) == approx([0.99 - 0.5 * 1.99, 0.49])


@pytest.mark.parametrize("rule", ["adamw", "adam_mini"])
@pytest.mark.parametrize("given", [{}, {"weight_decay": 0.3, "betas": (0.5, 0.6)}])
def test_kept_and_split_groups_train_alike(rule, given):
    tables = [
        {"match": "slow", "lr_scale": 0.5, "beta2": 0.7},
        {"match": "plain", "rule": "sgd"},
        {"max_ndim": 0, "lr": 0},
    ]
    runs = []
    for keeps in (False, True):
        named = {"w": ones(2, 2), "bias": ones(2), "slow": ones(2, 2), "plain": ones(2), "still": ones()}
        opt = optimizer([{"params": named.items(), **given}], rule, weight_decay=0.1, group=tables, keep_groups=keeps)
        for grad in (1, -3, 2):
            step(opt, dict.fromkeys(named.values(), grad))
            opt.set("optimizer.lr", 0.2)
        runs.append([p.tolist() for p in named.values()])
    assert runs[0] == runs[1]


def test_a_scheduler_with_a_value_for_each_group():
    opt = decaying([{"params": layer()}, {"params": layer()}], keep_groups=True)
    lr_scheduler.OneCycleLR(opt, max_lr=[0.25, 2.5], total_steps=10, cycle_momentum=False)
    assert take(opt) == approx([0.99, 0.99, 0.9, 0.9])


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("is_plateau", [False, True])
def test_a_scheduler_cannot_reach_an_overridden_rate(steps_before, is_plateau):
    opt = sgd(layer(), group=[{"max_ndim": 1, "lr": 0.5}], keep_groups=True)
    for _ in range(steps_before):
        take(opt)
    with one_warning("`#1`.*lr_scale"):
        cut_the_rate(opt) if is_plateau else lr_scheduler.StepLR(opt, 1)
        assert take(opt)[1] == approx(0.5 - 0.5 * steps_before)


def cut_the_rate(opt):
    scheduler = lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    for _ in range(2):
        scheduler.step(1.0)
    return scheduler


def test_a_plateaus_first_cut_on_top_of_a_schedule():
    opt = sgd(layer(), schedule={"rule": "constant"})
    scheduler = cut_the_rate(opt)
    with one_warning("ReduceLROnPlateau.*schedule=False"):
        assert take(scheduler.optimizer) == approx([0.99, 0.99])


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False), (True, True)])
def test_a_scheduler_moves_another_rule_from_its_own_default_rate(first, second):
    recipe = {"optimizer": {"rule": "adamw", "weight_decay": 0}, "group": [{"max_ndim": 1, "rule": "lion"}]}
    params = layer()
    opt, resumed = (RecipeOptimizer(params, recipe, keep_groups=keeps) for keeps in (first, second))
    scheduler = lr_scheduler.ExponentialLR(opt, 0.5)
    take(opt)
    scheduler.step()
    assert take(opt) == approx([1 - 1.5e-3, 1 - 1.5e-4], abs=2e-7)
    resumed.load_state_dict(opt.state_dict())
    assert take(resumed) == approx([1 - 2e-3, 1 - 2e-4], abs=2e-7)


def timm_with_warm_up(opt):
    from timm.scheduler import CosineLRScheduler

    return CosineLRScheduler(opt, 10, warmup_t=2, warmup_lr_init=0.01).step


def quartering(opt):
    scheduler = lr_scheduler.StepLR(opt, 1, 0.25)
    return lambda n: n and scheduler.step()


def by_hand(rate):
    return lambda opt: lambda n: [group.update(lr=rate(n, group)) for group in opt.param_groups]


@pytest.mark.parametrize("owner", ["the recipe", "the user"])
@pytest.mark.parametrize(
    ("schedule", "applies_it"),
    [
        (timm_with_warm_up, True),
        (by_hand(lambda _, group: 0.1 * group["lr_scale"]), True),
        (by_hand(lambda n, _: 0.1 * (1 - n / 4)), False),
        (quartering, False),
    ],
)
def test_only_a_loop_that_applies_lr_scale_again_gets_a_warning(owner, schedule, applies_it):
    groups = [{"params": [p]} for p in layer()]
    (groups[1] if owner == "the user" else (table := {"max_ndim": 1}))["lr_scale"] = 0.25
    opt = sgd(groups, group=SPLIT if owner == "the user" else [table])
    advance = schedule(opt)
    with one_warning("count twice.*keep_groups") if applies_it else nullcontext():
        for n in range(4):
            advance(n)
            weight, bias = take(opt)
    assert applies_it or 1 - bias == approx((1 - weight) / 4, rel=1e-4)


def test_torchs_scheduler_over_one_lr_scale_for_all():
    opt = sgd([{"params": [ones(1)], "lr_scale": 0.5}])
    scheduler = lr_scheduler.StepLR(opt, 1, 0.5)
    take(opt)
    scheduler.step()
    assert take(opt) == approx([0.925])


@pytest.mark.parametrize("is_torch", [False, True])
def test_a_schedulers_lr_scale_in_a_checkpoint_is_not_applied(is_torch):
    def groups():
        return [{"params": [ones(1)], "lr_scale": 0.25}]

    saved, opt = torch.optim.SGD(groups(), 0.1) if is_torch else sgd(groups(), keep_groups=True), sgd(groups())
    with one_warning("`lr_scale` that was left to a scheduler.*keep_groups"):
        opt.load_state_dict(saved.state_dict())
    assert take(opt) == approx([0.9])


def test_an_index_into_groups_that_were_added_after_a_split():
    opt = decaying(layer())
    for _ in range(2):
        opt.add_param_group({"params": [ones(1, 1)]})
    for group in opt.param_groups:
        group["lr"] = 0.2
    take(opt)
    opt.param_groups[2]["lr"] = 0.01
    with one_warning("your 3 parameter groups into 4.*keep_groups"):
        take(opt)


def test_timms_layer_decay():
    from timm.scheduler import CosineLRScheduler

    kept, split = (decaying([{"params": layer(), "lr_scale": 0.25}], keep_groups=keeps) for keeps in (True, False))
    for opt in (kept, split):
        CosineLRScheduler(opt, t_initial=10).step(0)
    assert take(kept) == approx([0.975, 0.975])
    with one_warning("count twice.*keep_groups"):
        take(split)


def test_without_a_scheduler_a_split_group_applies_its_lr_scale():
    assert take(decaying([{"params": layer(), "lr_scale": 0.25}])) == approx([0.975, 0.975])


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("groups", "key", "problem"), [(1, "lr", "only one"), (1, "momentum", "only one"), (2, "weight_decay", "undone")]
)
def test_a_write_that_a_split_spoils_gets_one_warning(steps_before, groups, key, problem):
    opt = decaying(layer())
    for _ in range(steps_before):
        take(opt)
    with one_warning(f"{problem}.*keep_groups"):
        for value in (0.01, 0.02):
            for group in opt.param_groups[:groups]:
                group[key] = value
            take(opt)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_split_that_does_no_harm_gets_no_warning():
    opt = RecipeOptimizer(layer(), "adam_fp32", steps=10, schedule=False)
    scheduler = lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)
    for _ in range(4):
        take(opt)
        scheduler.step()
    assert len(opt.param_groups) == 2 and opt.stats().applied == 4


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    ("rule", "values"),
    [
        ("sgd", {"decoupled_weight_decay": True, "weight_decay": 0.1}),
        ("adamw", {"decoupled_weight_decay": False, "weight_decay": 0.1}),
        ("lion", {"amsgrad": True}),
    ],
)
def test_a_switch_of_torch_that_the_rule_does_not_follow(keeps, rule, values):
    p, key = ones(1), next(iter(values))
    with pytest.raises(RecipeError, match=key):
        optimizer([{"params": [p], **values}], rule, keep_groups=keeps)
    opt = optimizer([{"params": [p], "maximize": False, "foreach": True}], rule, keep_groups=keeps)
    take(opt)
    opt.param_groups[0].update(values)
    with pytest.raises(RecipeError, match=key):
        take(opt)
    assert opt.stats().applied == 1


def test_a_decay_that_no_rule_reads():
    with one_warning("`weight_decay`"):
        custom([{"params": [ones(1)], "weight_decay": 0.1}], "param = param - lr * grad")


@pytest.mark.parametrize("keeps", [False, True])
def test_a_loop_that_schedules_on_top_of_a_schedule(keeps):
    opt = decaying(layer(), schedule={"rule": "constant", "warmup": 10}, keep_groups=keeps)
    with one_warning("schedule=False"):
        for n in range(4):
            for group in opt.param_groups:
                group["lr"] = 0.1 * n / 10
            take(opt)


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, False), (True, True)])
def test_a_checkpoint_loads_either_way(first, second):
    def make(keeps):
        named = {"w": ones(2, 2), "bias": ones(2), "slow": ones(2, 2), "plain": ones(2, 2)}
        tables = [*SPLIT, {"match": "slow", "lr_scale": 0.5}, {"match": "plain", "rule": "sgd", "momentum": 0.5}]
        return list(named.values()), optimizer(named, "adamw", scaler=True, group=tables, keep_groups=keeps)

    (params, opt), (others, resumed) = make(first), make(second)
    count = len(resumed.param_groups)
    for group in opt.param_groups:
        group["lr"] = 0.05
    step(opt, dict.fromkeys(params, 32768))
    for p, other in zip(params, others, strict=True):
        other.data.copy_(p)
    with one_warning("`lr` is 0.05 in the checkpoint"):
        resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    for each, own in [(opt, params), (resumed, others)]:
        step(each, dict.fromkeys(own, -1000))
    assert [p.tolist() for p in params] == [p.tolist() for p in others]
    assert len(resumed.param_groups) == count and resumed.stats() == opt.stats()
    assert not second or not resumed.param_groups[0].keys() & {"lr_scale", "recipe"}


def test_values_that_a_kept_group_cannot_hold_are_named():
    split, kept = decaying(layer()), decaying(layer(), keep_groups=True)
    split.param_groups[1].update(lr=0.3, weight_decay=0.2)
    with pytest.warns(RecipeWarning) as warned:
        kept.load_state_dict(split.state_dict())
    assert sorted(str(warning.message).split(" in the")[0] for warning in warned) == [
        "`lr` is 0.3 for `#1`",
        "`weight_decay` is 0.2 for `#1`",
    ]


def test_torchs_decay_groups_move_into_a_kept_group_and_back():
    params, others = layer(), layer()
    peer = torch.optim.AdamW([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}], 0.1, weight_decay=0.5)
    opt = optimizer(others, "adamw", weight_decay=0.5, group=SPLIT, keep_groups=True)
    opt.load_state_dict(peer.state_dict())
    assert take(opt) == approx([0.85, 0.9])
    with one_warning("another `weight_decay`"):
        opt.torch_state_dict()
    apart = optimizer([{"params": [p]} for p in others], "adamw", weight_decay=0.5, group=SPLIT, keep_groups=True)
    assert [group["weight_decay"] for group in apart.torch_state_dict()["param_groups"]] == [0.5, 0]


def test_a_group_that_is_refused_changes_nothing():
    opt, group = decaying(layer(), keep_groups=True), {"params": iter(layer()), "lr": -1}
    take(opt)
    before = bits(opt)
    with pytest.raises(RecipeError, match="lr"):
        opt.add_param_group(group)
    assert bits(opt) == before and group.keys() == {"params", "lr"}


def test_torchs_state_in_another_order_is_refused_with_a_remedy():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 4))
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    peer = torch.optim.AdamW(groups, 0.1)
    model(torch.ones(2)).sum().backward()
    peer.step()
    with pytest.raises(ParameterError, match=r"`0.bias`.*order.*same parameter groups"):
        optimizer(model, "adamw").load_state_dict(peer.state_dict())
    opt = optimizer([{"params": group["params"]} for group in groups], "adamw")
    opt.load_state_dict(peer.state_dict())
    assert torch.equal(opt.state[model[0].bias]["exp_avg"], peer.state[model[0].bias]["exp_avg"])


@pytest.mark.parametrize("keeps", [False, True])
def test_a_new_number_reaches_a_bound_step_without_binding_it_again(keeps, monkeypatch):
    params = {name: ones(2) for name in "abc"}
    opt = optimizer(params, "sgd", 1, clip={"rule": "value"}, group=[{"match": "c", "lr_scale": 2}], keep_groups=keeps)
    step(opt, dict.fromkeys(params.values(), 0))
    monkeypatch.setattr(type(opt._controller), "lay_out_with", None)
    opt.set("optimizer.lr", 0.5)
    opt.set("clip.limit", 0.25)
    step(opt, dict.fromkeys(params.values(), 1))
    assert [p[0].item() for p in params.values()] == [0.875, 0.875, 0.75]


def test_a_number_that_would_split_a_bound_group_is_refused():
    params = {name: ones(2) for name in "abc"}
    opt = optimizer(params, "sgd", 1, group=[{"match": "c", "lr": 1}])
    step(opt, dict.fromkeys(params.values(), 0))
    with pytest.raises(RecipeError, match="would split"):
        opt.set("optimizer.lr", 0.5)
    step(opt, dict.fromkeys(params.values(), 1))
    assert [p[0].item() for p in params.values()] == [0, 0, 0]


def test_a_setting_per_run_must_change_in_all_groups():
    body = "state speed per run = 1; speed = gain * speed; param = param - lr * speed * grad"
    opt = custom([{"params": [a := ones(1)]}, {"params": [b := ones(1)]}], body, "lr = 1, gain = 2 per run")
    step(opt, {a: 1, b: 1})
    opt.param_groups[1]["gain"] = 3
    with pytest.raises(RecipeError, match="`gain` is 2.* for some parameters and 3"):
        opt.step()
    opt.param_groups[0]["gain"] = 3
    opt.step()
    assert (a.item(), b.item()) == (-7, -7)


def test_an_added_group_is_laid_out_alone_and_still_checked(monkeypatch):
    memory, sizes = torch.ones(40), []
    opt = optimizer([nn.Parameter(memory[:2]), nn.Parameter(memory[2:4])], "sgd", 1)
    lay_out = controller.lay_out_model
    monkeypatch.setattr(controller, "lay_out_model", lambda *given: sizes.append(len(given[2])) or lay_out(*given))
    for n in range(5):
        opt.add_param_group({"params": [ones(1)], "lr": n})
    assert sizes == [2] * 5
    with pytest.raises(ParameterError, match="overlap"):
        opt.add_param_group({"params": [nn.Parameter(memory[3:5])]})
    with pytest.raises(RecipeError, match="lr"):
        opt.add_param_group({"params": [ones(1)], "lr": -1})
    step(opt, {group["params"][0]: 1 for group in opt.param_groups})
    assert [group["params"][0][0].item() for group in opt.param_groups] == [0, 1, 0, -1, -2, -3]


def test_groups_that_share_a_tensor_cannot_be_given_different_values():
    params = {name: ones(1) for name in "ab"}
    opt = optimizer(params, "sgd", 0.25, group=[{"match": "b", "weight_decay": 1}])
    rate = opt.param_groups[0]["lr"] = opt.param_groups[1]["lr"] = torch.tensor(0.25)
    step(opt, dict.fromkeys(params.values(), 0))
    with pytest.raises(RecipeError, match="one tensor as `lr`"):
        opt.set("group.0.lr", 0.5)
    opt.set("optimizer.lr", 0.5)
    step(opt, dict.fromkeys(params.values(), 1))
    assert (rate.item(), [p.item() for p in params.values()]) == (0.5, [0.5, -0.125])


def test_an_added_group_must_agree_on_a_setting_per_run():
    opt = optimizer([ones(2), ones(2, 2)], "prodigy", group=[{"max_ndim": 1, "rule": "adamw"}], keep_groups=True)
    with pytest.raises(RecipeError, match="`d0` is"):
        opt.add_param_group({"params": [ones(2, 2)], "d0": 1e-3})
