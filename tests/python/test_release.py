"""`step.release`, and the hooks that it shares with `step.eager`."""

import copy
import gc
import weakref

import pytest
import torch
from common import INF, MODES, bits, loss_of, network, ones, optimizer, train
from pytest import approx
from recipe_optim import RecipeError, RecipeOptimizer, RecipeWarning, StalledError
from test_offload import hooked_twice, numbers
from torch import nn

RELEASE = MODES["release"]
releasing = pytest.mark.parametrize("mode", ["release", "offload+release", "eager+release"])
hooked = pytest.mark.parametrize("mode", ["release", "eager", "eager+release"])


@releasing
def test_the_backward_pass_leaves_no_gradient(device, mode):
    model = network()
    opt, before = optimizer(model, step=MODES[mode]), copy.deepcopy(model)
    loss_of(model, 0).backward()
    assert all(p.grad is None for p in model.parameters())
    has_moved = [not a.equal(b) for a, b in zip(model.parameters(), before.parameters(), strict=True)]
    assert has_moved == [mode == "release"] * 6 and opt.stats().step == 0
    opt.step()
    assert (opt.stats().step, opt.stats().applied) == (1, 1) and not model[0].weight.equal(before[0].weight)


@pytest.mark.parametrize(
    ("recipe", "dtype", "clip"),
    [
        ("adam_fp16", torch.float16, False),
        ("lamb_fp16", torch.float16, {"rule": "tensor_norm", "max_norm": 0.1}),
        ("adam_mini_bf16", torch.bfloat16, {"rule": "agc"}),
        ("adam_8bit_bf16", torch.bfloat16, {"rule": "value", "limit": 0.01}),
    ],
)
def test_alone_it_gives_the_ordinary_bits(device, recipe, dtype, clip):
    runs = []
    for step in (RELEASE, {}):
        model = network(dtype)
        opt = RecipeOptimizer(model, recipe, steps=30, clip=clip, reset={"every": 3}, scaler={"init": 64}, step=step)
        train(model, opt, range(7), overflow=[4])
        runs.append((bits(opt), numbers(opt), opt.grad_norms()))
    assert runs[0] == runs[1]


def test_a_tensor_that_overflows_is_one_without_a_gradient(device):
    a, b = ones(1), ones(1)
    opt = optimizer([("a", a), ("b", b)], "sgd", scaler={"init": 8}, step=RELEASE | {"max_skips": 3})
    for call in (1, 2):
        opt.scale((a + b * INF).sum()).backward()
        opt.step()
        stats = opt.stats()
        assert (stats.skipped, stats.offender, stats.scale, stats.applied) == (True, "b", 8 / 2**call, call)
    assert [a.item(), b.item()] == approx([0.8, 1])
    with pytest.raises(StalledError, match="`b`"):
        opt.scale((a + b * INF).sum()).backward()
        opt.step()
        opt.stats()


@pytest.mark.parametrize(("mode", "most"), [("release", 1), ("offload+release", 2), ("eager+release", 2)])
def test_few_gradients_exist_at_once(device, mode, most):
    model, storages, counts = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(12))), [], []

    def count(p):
        storages.append(weakref.ref(p.grad.untyped_storage()))
        counts.append(sum(storage() is not None for storage in storages))

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(count)
    opt = optimizer(model, step=MODES[mode] | {"bucket": 1})
    for _ in range(2):
        model(torch.ones(1, 16)).sum().backward()
        assert all(storage() is None for storage in storages)
        opt.step()
    assert (len(counts), max(counts)) == (24, most)


def test_a_second_backward_pass_before_the_step_is_refused(device):
    opt = optimizer([p := ones(1)], step=RELEASE)
    p.sum().backward()
    for _ in range(3):
        with pytest.raises(ValueError, match=r"second gradient before step\(\).*step\.offload"):
            p.sum().backward()
    opt.step()
    assert (p.item(), opt.state[p]["step"].item()) == (approx(0.9), 1)


def test_a_hook_that_fires_twice_suggests_the_other_checkpoint(device):
    opt = optimizer([p := ones(1)], step=RELEASE)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        hooked_twice(p)
    del opt


def test_what_needs_every_gradient_is_refused_with_a_remedy():
    with pytest.raises(RecipeError, match=r"(?s)`global_norm` needs a reduction over `all`.*offload.*tensor_norm"):
        RecipeOptimizer([ones(1)], "adam_fp32", steps=100, step=RELEASE)
    with pytest.raises(RecipeError, match="`skip if`"):
        optimizer([ones(1)], clip={"source": "clip mine() { skip if norm(grad, all) > 1 }"}, step=RELEASE)
    opt = optimizer([ones(1)], step=RELEASE)
    with pytest.raises(RecipeError, match="`global_norm`"):
        opt.set("clip.rule", "global_norm")
    with pytest.raises(RecipeError, match=r"cannot accumulate.*step\.offload"), opt.accumulating():
        pass


@releasing
@pytest.mark.parametrize("combine", [lambda loss: loss, lambda loss: (loss + loss) / 4], ids=["alone", "averaged"])
def test_a_grad_scaler_is_refused_before_a_weight_changes(mode, combine):
    opt, scaler = optimizer([p := ones(1)], step=MODES[mode]), torch.amp.GradScaler("cpu")
    with pytest.raises(RecipeError, match="Remove the GradScaler"):
        combine(scaler.scale(p.sum())).backward()
    assert p.item() == 1 and opt.stats().step == 0


def test_half_a_step_is_neither_saved_nor_changed():
    opt = optimizer([p := ones(1)], step=RELEASE)
    start = opt.state_dict()
    p.sum().backward()
    calls = [opt.state_dict, opt.torch_state_dict, opt.reset_state, lambda: copy.deepcopy(opt)]
    calls += [lambda: opt.load_state_dict(start), lambda: opt.set("optimizer.lr", 1)]
    for call in calls:
        with pytest.raises(ValueError, match=r"call step\(\) first"):
            call()
    opt.param_groups[0]["lr"] = 0.2
    with pytest.warns(RecipeWarning, match="one step late"):
        opt.step()
    p.sum().backward()
    assert p.item() == approx(0.7)


@releasing
def test_a_gradient_that_no_hook_saw_is_stepped(device, mode):
    a, b = ones(1), ones(1)
    opt = optimizer([a, b], "sgd", step=MODES[mode])
    a.sum().backward()
    b.grad = torch.full_like(b, 2)
    opt.step()
    assert [a.item(), b.item(), opt.stats().grad_norm] == approx([0.9, 0.8, 5**0.5])


@pytest.mark.parametrize("mode", ["offload+release", "eager+release"])
def test_zero_grad_discards_the_hosts_sums(device, mode):
    opt = optimizer([p := ones(1)], "sgd", step=MODES[mode])
    (5 * p).sum().backward()
    opt.zero_grad()
    p.sum().backward()
    opt.step()
    assert p.item() == approx(0.9)


@pytest.mark.parametrize("mode", ["offload+release", "eager+release"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_modules_zero_grad_reaches_its_own_sums(device, mode, set_to_none):
    runs = []
    for step in (MODES[mode], {}):
        opt = optimizer(model := network(), "adamw", step=step)
        loss_of(model, 0).backward()
        model[0].zero_grad(set_to_none)
        opt.step()
        opt.zero_grad()
        loss_of(model, 1).backward()
        model.zero_grad(set_to_none)
        loss_of(model, 2).backward()
        opt.step()
        runs.append(bits(opt))
    assert runs[0] == runs[1]


def test_zero_grad_cannot_take_a_released_update_back():
    for clears in (lambda model, opt: opt.zero_grad(), lambda model, opt: model.zero_grad()):
        opt = optimizer(model := network(), step=RELEASE)
        loss_of(model, 0).backward()
        network().zero_grad()
        with pytest.warns(RecipeWarning, match="cannot be discarded"):
            clears(model, opt)
        opt.step()


@releasing
def test_another_optimizer_that_finds_no_gradients_gets_a_warning(mode):
    opt = optimizer([p := ones(1)], step=MODES[mode])
    p.sum().backward()
    torch.optim.SGD([ones(1)]).step()
    with pytest.warns(RecipeWarning, match=r"SGD.step\(\) has been called for parameters whose gradients another"):
        torch.optim.SGD([p]).step()
    opt.step()


@pytest.mark.parametrize("mode", ["offload+release", "eager+release"])
def test_the_hosts_sum_follows_a_change_of_strides(device, mode):
    nn.init.zeros_((model := nn.Conv2d(2, 1, 2, bias=False)).weight)
    opt = optimizer(model, "sgd", lr=1, step=MODES[mode])
    (model.weight * torch.arange(8.0).view(1, 2, 2, 2)).sum().backward()
    model.to(memory_format=torch.channels_last)
    opt.step()
    assert model.weight.flatten().tolist() == [-n for n in range(8)]


@hooked
@pytest.mark.parametrize("loads", [False, True])
def test_weights_take_their_remainders_after_the_backward_pass(mode, loads):
    runs = []
    for step in (MODES[mode], {}):
        train(model := network(torch.bfloat16), opt := optimizer(model, step=step), range(2))
        if loads:
            weights, state = model.state_dict(), opt.state_dict()
            (opt := optimizer(model := network(), step=step)).load_state_dict(state)
            model.load_state_dict(weights)
        train(model.float(), opt, range(2, 4))
        runs.append(bits(opt))
    assert runs[0] == runs[1]


def is_hooked(mode, opt, params):
    """Takes a step, and says whether the hooks have served all of these."""
    sum(p.sum() for p in params).backward()
    are_freed = all(p.grad is None for p in params)
    opt.step()
    opt.zero_grad()
    return are_freed if "release" in mode else opt.stats().previewed == len(params)


@hooked
def test_hooks_follow_new_groups_thawed_tensors_and_a_rebind(mode):
    model = nn.ParameterDict({"a": ones(1), "frozen": ones(1).requires_grad_(False)})
    opt = optimizer(model, "sgd", step=MODES[mode])
    assert is_hooked(mode, opt, [model["a"]])
    opt.add_param_group({"params": [("late", late := ones(1))]})
    assert is_hooked(mode, opt, [model["a"], late])
    model["frozen"].requires_grad_()
    is_hooked(mode, opt, [model["frozen"]])
    assert is_hooked(mode, opt, [model["frozen"]])
    assert [p.item() for p in (*model.values(), late)] == approx([0.8, 0.8, 0.9])

    opt = optimizer(model, "sgd", step=MODES[mode])
    old, model["a"] = model["a"], ones(1)
    opt.rebind(model)
    assert is_hooked(mode, opt, [model["a"]])
    old.sum().backward()
    assert old.grad is not None and [old.item(), model["a"].item()] == approx([0.8, 0.9])


@hooked
@pytest.mark.parametrize("newer", ["release", None])
def test_hooks_give_way_to_a_newer_optimizer(mode, newer):
    older = optimizer([p := ones(1)], "sgd", lr=0.5, step=MODES[mode])
    opt = optimizer([p], "sgd", step=MODES.get(newer, {}))
    p.sum().backward()
    opt.step()
    assert p.item() == approx(0.9) and older.stats().step == 0


@hooked
def test_hooks_do_not_keep_their_optimizer(mode):
    gc.disable()
    try:
        opt = optimizer([p := ones(1)], "sgd", step=MODES[mode])
        assert is_hooked(mode, opt, [p])
        reference = weakref.ref(opt)
        del opt
        assert reference() is None
    finally:
        gc.enable()
    p.sum().backward()
    assert (p.item(), p.grad.item()) == (approx(0.9), 1) and not p._post_accumulate_grad_hooks


@hooked
def test_a_compiled_model(mode):
    runs = []
    for step in (MODES[mode], {}):
        model = network()
        train(torch.compile(model, backend="aot_eager"), opt := optimizer(model, step=step), range(3))
        runs.append(bits(opt))
    assert runs[0] == runs[1]
