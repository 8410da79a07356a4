"""A rule of the user's means what it says, whatever happens to its state between steps."""

import pytest
import torch
from common import bits, custom, ones, optimizer, step
from pytest import approx
from recipe_optim import RecipeOptimizer, RecipeWarning

pytestmark = pytest.mark.usefixtures("device")
#: On a GPU the step's check is this many calls late.
LAG = 32
COUNTING = "state d per run; d = d + 1; param = param - lr * d * grad; report d = d"
#: Its limit halves at each step, from 8.
CLIP = {"source": "clip c() {\nstate top per tensor = 8\ntop = top / 2\ngrad = min(grad, top)\n}"}


def torch_run(p):
    peer, p.grad = torch.optim.SGD([p], 0, momentum=0.5), torch.ones_like(p)
    peer.step()
    return peer.state_dict()


@pytest.mark.parametrize("has_run", [False, True])
def test_run_state_starts_after_a_torch_state_dict(has_run):
    p = ones(1)
    body = "state momentum_buffer; momentum_buffer = momentum_buffer + grad; state limit per run = 5;"
    opt = custom([p], body + "param = param - lr * limit; report limit = limit; limit = limit + 1", "lr = 0")
    if has_run:
        step(opt, {p: 1})
    opt.load_state_dict(torch_run(p))
    step(opt, {p: 1})
    assert (opt.stats().reports["limit"], opt.stats().step) == (5, 2)


def test_a_clips_state_starts_after_a_torch_state_dict():
    p = ones(1)
    opt = optimizer([p], "sgd", 0, momentum=0.5, clip=CLIP)
    opt.load_state_dict(torch_run(p))
    step(opt, {p: 100})
    assert opt.state[p]["momentum_buffer"].item() == 4.5


def test_run_state_starts_when_its_rule_first_gets_a_tensor():
    a, b = ones(1), ones(1)
    source = "optimizer late(lr = 1) {\nstate d per run = 0.25\nparam = param - lr * d * grad\nd = 2 * d\n}"
    with pytest.warns(RecipeWarning, match="matches no parameter"):
        opt = optimizer({"a": a}, "sgd", 1, group=[{"match": "b", "source": source}])
    step(opt, {a: 1})
    opt.add_param_group({"params": [("b", b)]})
    step(opt, {a: 1, b: 1})
    assert b.item() == 0.75
    step(opt, {a: 1, b: 1})
    assert b.item() == 0.25


@pytest.mark.parametrize("how", ["reset_state", "clear", "checkpoint"])
def test_a_reset_by_hand_equals_the_recipes(how):
    runs = []
    for reset in ({"at": [2]}, False):
        opt = custom([p := ones(1)], COUNTING, reset=reset)
        for _ in range(2):
            step(opt, {p: 1})
        if not reset:
            opt.state.clear() if how == "clear" else opt.reset_state()
        if how == "checkpoint":
            saved, opt = opt.state_dict(), custom([p], COUNTING, reset=reset)
            opt.load_state_dict(saved)
        step(opt, {p: 1})
        runs.append((opt.stats().reports["d"], bits(opt)))
    assert runs[0] == runs[1] and runs[0][0] == 1


@pytest.mark.parametrize("is_old", [False, True])
def test_a_reset_leaves_the_clips_state(is_old):
    p = ones(1)
    opt = optimizer([p], "sgd", 1, clip=CLIP)
    step(opt, {p: 100})
    if is_old:
        del (saved := opt.state_dict())["state"][0]["started.clip"]
        opt.load_state_dict(saved)
    opt.reset_state()
    step(opt, {p: 100})
    assert p.item() == 1 - 4 - 2


@pytest.mark.parametrize("level", ["", "per tensor"])
@pytest.mark.parametrize(("start", "expected"), [("3", 3), ("2 * gain", 8), ("param", 1)])
def test_deleted_state_restarts_at_its_start(level, start, expected):
    p, start = ones(1), "1" if level and start == "param" else start
    body = f"state v {level} = {start}; state n; v = v + 1; n = n + gain; param = param - lr * v * n"
    opt = custom([p], body, "lr = 0, gain = 4")
    step(opt, {p: 1})
    del opt.state[p]["v"]
    step(opt, {p: 1})
    assert [opt.state[p][name].item() for name in ("v", "n", "step")] == [expected + 1, 8, 2]


def test_deleted_state_with_a_computed_start_restarts_the_parameter():
    p = ones(4)
    opt = custom([p], "state v per tensor = norm(param, tensor); v = v + 1; param = param - lr * v", "lr = 0")
    step(opt, {p: 1})
    del opt.state[p]["v"]
    with pytest.warns(RecipeWarning, match="`v` of `#0` is missing"):
        step(opt, {p: 1})
    assert [opt.state[p][name].item() for name in ("v", "step")] == [3, 1]


@pytest.mark.parametrize("resets", [False, True])
def test_a_clips_deleted_state_restarts(resets):
    p = ones(1)
    opt = optimizer([p], "sgd", 1, clip=CLIP)
    step(opt, {p: 100})
    if resets:
        opt.reset_state()
    del opt.state[p]["clip.top"]
    step(opt, {p: 100})
    assert p.item() == 1 - 4 - 4


def until_checked(opt, grads):
    for _ in range(LAG + 2):
        step(opt, grads)


def test_divergence_is_named_warned_of_once_and_undone_by_a_load():
    a, b = ones(1), ones(1)
    opt = custom({"a": a, "b": b}, "param = param - lr / grad")
    step(opt, {a: 2, b: 2})
    saved = opt.state_dict()
    for _ in range(2):
        assert opt.stats().diverged is None
        with pytest.warns(RecipeWarning, match="diverged.*`b`") as warned:
            until_checked(opt, {a: 1, b: 0})
        assert len(warned) == 1 and opt.stats().diverged == opt.history()[-1].diverged == "b"
        b.data.fill_(1)
        opt.load_state_dict(saved)


def test_steps_past_the_end_of_a_schedule():
    p = ones(1)
    opt = optimizer([p], "sgd", schedule={"rule": "linear", "steps": 2})
    for _ in range(2):
        step(opt, {p: 1})
    with pytest.warns(RecipeWarning, match="schedule has ended"):
        until_checked(opt, {p: 1})
    assert p.item() == approx(0.85)


def test_the_compilers_warnings():
    with pytest.warns(RecipeWarning, match="weight_decay"):
        custom([ones(1)], "param = param - lr * grad", "lr = 1, weight_decay = 0.1")
    with pytest.warns(RecipeWarning, match="`m`"):
        custom([ones(1)], "state m; param = param - lr * (grad + m)")
    with pytest.warns(RecipeWarning, match="warm"):
        optimizer([ones(1)], schedule={"rule": "cosine", "warmup": 20}, steps=10)


@pytest.mark.parametrize("keep_groups", [False, True])
@pytest.mark.parametrize("given", [{}, {"b": 0.04}])
def test_a_derived_default_follows_a_value_in_its_group(keep_groups, given):
    p = ones(1)
    source = "optimizer own(lr = 1, b = 0.01, root = sqrt(b)) { param = param - lr * root * grad }"
    opt = RecipeOptimizer([{"params": [p], **given}], {"optimizer": {"source": source}}, keep_groups=keep_groups)
    step(opt, {p: 0})
    opt.param_groups[0]["b"] = 0.0025
    step(opt, {p: 1})
    assert p.item() == approx(0.95)
    opt.param_groups[0]["root"] = 0.5
    step(opt, {p: 1})
    assert p.item() == approx(0.45)


def test_a_checkpoints_number_in_place_of_a_formula_gives_one_warning():
    p = ones(1)
    saved = optimizer([p], "sgd", 0.1).state_dict()
    opt = optimizer([p], "sgd", "1 / (step + 1)")
    with pytest.warns(RecipeWarning, match="the checkpoint's is used") as caught:
        opt.load_state_dict(saved)
    step(opt, {p: 1})
    assert (len(caught), p.item()) == (1, approx(0.9))
