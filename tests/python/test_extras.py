"""`unscale_`, `train` and `eval`, a group outside the clip, and the functions that few rules need."""

import copy
import math

import pytest
import timm.optim
import torch
from common import INF, MODES, bits, custom, loss_of, network, ones, optimizer, param, step, train
from recipe_optim import ParameterError, RecipeOptimizer
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("mode", [None, "eager"])
def test_unscaled_gradients_can_be_clipped_by_hand(mode):
    scaler = {"init": 1024, "growth_interval": 2}
    plain = optimizer(expected := network(), scaler=scaler, clip={"rule": "value", "limit": 0.01})
    train(expected, plain, range(6), overflow=[2])
    opt = optimizer(model := network(), scaler=scaler, step=MODES.get(mode, {}))
    for batch in range(6):
        # A pass that is unscaled and then dropped leaves no trace.
        opt.scale(loss_of(model, 9)).backward()
        opt.unscale_()
        model.zero_grad()
        opt.scale(loss_of(model, batch) * (INF if batch == 2 else 1)).backward()
        opt.unscale_()
        opt.unscale_()
        for p in model.parameters():
            p.grad = p.grad if batch == 2 else p.grad.clamp(-0.01, 0.01)
        opt.step()
    assert (opt.stats().scale, opt.stats().applied) == (plain.stats().scale, 5)
    assert_close(list(model.parameters()), list(expected.parameters()), rtol=0, atol=1e-5)


def test_a_backward_pass_may_follow_unscale():
    opt = optimizer([weight := ones(1)], "sgd", 1, scaler={})
    first, second = opt.scale(weight.sum()), opt.scale(2 * weight.sum())
    first.backward()
    opt.unscale_()
    assert weight.grad.item() == 1
    second.backward()
    opt.step()
    assert weight.item() == -2


def test_timms_adan_hands_over_its_groups_count():
    peer = timm.optim.Adan([weight := ones(1)])
    weight.grad = torch.ones_like(weight)
    peer.step()
    peer.step()
    (opt := optimizer([weight], "adan", 1e-3)).load_state_dict(peer.state_dict())
    assert opt.state[weight]["step"] == 2


def test_fp16_gradients_keep_their_scale():
    opt = optimizer(model := network(torch.float16), scaler={})
    opt.scale(loss_of(model, 0)).backward()
    with pytest.raises(ParameterError, match="float16 gradients would vanish"):
        opt.unscale_()


@pytest.mark.parametrize("mode", [None, "offload"])
def test_a_checkpoint_from_eval_goes_on_with_the_same_bits(mode):
    def start():
        model = network(torch.bfloat16)
        return model, optimizer(model, "schedule_free_adamw", 0.01, step=MODES.get(mode, {}))

    model, unbroken = start()
    train(model, unbroken, range(6))
    model, opt = start()
    opt.eval()
    opt.train()
    train(model, opt, range(3))
    before = model[0].weight.clone()
    opt.eval()
    opt.eval()
    assert not torch.equal(model[0].weight, before)
    with pytest.raises(ParameterError, match=r"opt.train\(\)"):
        train(model, opt, [3])
    saved = copy.deepcopy([model.state_dict(), opt.state_dict()])
    model, opt = start()
    model.load_state_dict(saved[0])
    opt.load_state_dict(saved[1])
    opt.train()
    train(model, opt, range(3, 6))
    assert bits(opt) == bits(unbroken)


@pytest.mark.parametrize(("glob", "expected"), [("head", [-0.6, -0.8, -12]), ("*", [-3, -4, -12])])
def test_a_group_can_stay_out_of_the_clip(glob, expected):
    params = {"body": param([0, 0]), "head": param([0])}
    opt = optimizer(params, "sgd", 1, clip={"rule": "global_norm"}, group=[{"match": glob, "clip": False}])
    step(opt, {params["body"]: [3, 4], params["head"]: [12]})
    assert torch.cat(list(params.values())).tolist() == pytest.approx(expected, rel=1e-5)
    assert opt.stats().grad_norm == 13 and "not clipped" in opt.explain()
    step(opt, {params["body"]: [3, 4], params["head"]: [INF]})
    assert opt.stats().offender == "head"


def test_a_clips_state_and_a_group_outside_it_survive_a_checkpoint():
    source = "clip mine() {\nstate most per tensor = 1\nmost = max(most, amax(grad, tensor))\ngrad = grad / most\n}"
    recipe = {"optimizer": {"rule": "adam"}, "clip": {"source": source}, "group": [{"max_ndim": 1, "clip": False}]}
    train(expected := network(), whole := RecipeOptimizer(expected, recipe), range(4))
    train(model := network(), first := RecipeOptimizer(model, recipe), range(2))
    (second := RecipeOptimizer(model, recipe)).load_state_dict(first.state_dict())
    train(model, second, range(2, 4))
    assert bits(second) == bits(whole) and "clip.most" not in second.state[model[0].bias]


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("grad % 7", lambda x: x % 7),
        ("1 + 2 * grad % -3", lambda x: 1 + 2 * x % -3),
        ("tanh(grad)", math.tanh),
        ("atan2(grad, -2)", lambda x: math.atan2(x, -2)),
        ("grad * numel", lambda x: x * 6),
    ],
)
def test_a_function(text, function):
    values, weight = [-49.0, -2.5, 2.0**-20, 0.75, 21.0, 100.0], ones(2, 3)
    step(custom([weight], f"param = lr * ({text})"), {weight: torch.tensor(values).view(2, 3)})
    assert weight.flatten().tolist() == pytest.approx([function(x) for x in values], rel=1e-6)
