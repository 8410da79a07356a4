"""Faults that other optimizers have shipped, each with its right value."""

import pytest
import torch
from common import INF, NAN, bits, ones, optimizer, param, step
from pytest import approx
from recipe_optim import ParameterError, RecipeOptimizer, RecipeWarning, StalledError

pytestmark = pytest.mark.usefixtures("device")
CLIP = {"rule": "global_norm", "max_norm": 1}
#: On a GPU a stall is raised this many calls late.
LAG = 32


def test_moments_replaced_between_steps():
    p = ones(5, dtype=torch.float16)
    opt = optimizer([p], scaler={"init": 8, "growth_interval": 3})
    step(opt, {p: 8})
    step(opt, {p: 8})
    for name in ("exp_avg", "exp_avg_sq"):
        opt.state[p][name] = torch.zeros_like(p)
    step(opt, {p: 8})
    assert opt.state[p]["exp_avg"].tolist() == approx([0.1] * 5)
    assert opt.state[p]["exp_avg_sq"].tolist() == approx([0.001] * 5)
    assert (opt.stats().scale, opt.stats().applied) == (16, 3)


def test_nothing_is_trainable():
    with pytest.raises(ParameterError, match="no trainable parameter"):
        RecipeOptimizer(torch.nn.Linear(2, 2).requires_grad_(False), "adam_fp16", steps=100)


def test_no_gradient_ever_arrives():
    opt = optimizer([ones(2)], step={"max_skips": 3})
    with pytest.warns(RecipeWarning, match="Likely causes"):
        opt.step()
    with pytest.raises(StalledError, match="gradient"):
        for _ in range(2 + LAG):
            opt.step()


def test_the_cap_holds_and_hides_no_backoff():
    p = ones(2)
    opt, used = optimizer([p], scaler={"init": 1024, "cap": 1500, "growth_interval": 2}), []
    for grad in [1, 1, 1, 1, INF, 1]:
        used.append(opt.scale(torch.ones(())).item())
        step(opt, {p: grad})
        assert opt.live.scale == used[-1]
    assert used == [1024, 1024, 1500, 1500, 1500, 750]


def test_an_inf_in_the_last_tensor_changes_nothing():
    params = [ones(3) for _ in range(200)]
    opt, clean = optimizer(params), dict.fromkeys(params, 1)
    step(opt, clean)
    before = bits(opt)
    step(opt, clean | {params[-1]: [INF, 0.2, 0.3]})
    assert bits(opt) == before
    assert (opt.stats().skipped, opt.stats().offender) == (True, "#199")
    step(opt, clean)
    assert torch.cat(params).tolist() == approx([0.8] * 600)


def test_adam_mini_state_before_any_gradient():
    opt = optimizer({"mlp.weight": (p := ones(4, 6))}, "adam_mini")
    opt.init_state()
    assert {name: value.numel() for name, value in opt.state[p].items()} == {"step": 1, "m": 24, "vmean": 4}


def test_a_gradient_in_another_order():
    p, q = torch.zeros(2, 3), torch.zeros(1, 2, 2, 2).to(memory_format=torch.channels_last)
    grads = {p: torch.tensor([[1.0, 4], [2, 5], [3, 6]]).t(), q: torch.arange(8.0).view(1, 2, 2, 2)}
    step(optimizer([p.requires_grad_(), q.requires_grad_()], "sgd", 1), grads)
    assert torch.equal(p, -grads[p]) and torch.equal(q, -grads[q])


def test_a_strided_parameter():
    buffer = torch.zeros(8)
    p = torch.nn.Parameter(buffer[::2])
    step(optimizer([p], lr=1), {p: 1})
    assert buffer.tolist() == approx([-1, 0] * 4)


def test_the_stride_of_an_axis_of_one_does_not_matter():
    p = ones(2, 1, 3)
    step(optimizer([p], "sgd", 1), {p: torch.ones(6).as_strided((2, 1, 3), (3, 1, 1))})
    assert not p.any()


@pytest.mark.parametrize("offset", range(8))
def test_misaligned_tensors(offset):
    buffer = torch.ones(40, dtype=torch.bfloat16)
    p = torch.nn.Parameter(buffer[1:34])
    step(optimizer([p], "sgd", 0.5), {p: torch.ones_like(buffer)[offset : offset + 33]})
    assert buffer.tolist() == [1] + [0.5] * 33 + [1] * 6


def test_a_weight_listed_twice():
    p = ones(2)
    opt = optimizer([p, p], "sgd", 1)
    step(opt, {p: [3, 4]})
    assert (opt.stats().grad_norm, p.tolist()) == (5, [-2, -3])


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_mixed_types_in_one_group():
    params = [ones(9, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float32)]
    params[0].grad_dtype = None
    opt = optimizer(params, lr=0.125, scaler={"init": 1})
    step(opt, dict.fromkeys(params, 1) | {params[0]: torch.ones(9, dtype=torch.bfloat16)})
    assert [value for p in params for value in p.tolist()] == approx([0.875] * 36)


def test_small_updates_add_up_in_the_master():
    p = ones(1, dtype=torch.bfloat16)
    opt = optimizer([p], lr=1e-3)
    for _ in range(100):
        step(opt, {p: 1})
    assert p.item() == 0.8984375
    assert opt.master_weights()["#0"].item() == approx(0.9, rel=1e-5)


@pytest.mark.parametrize("state", ["bf16", "int8", "fp8"])
def test_a_small_second_moment_decays(state):
    p = ones(64, 128)
    opt = optimizer([p], precision={"state": state})
    opt.state[p] = {"step": 1, "exp_avg_sq": torch.ones_like(p)}
    p.grad = torch.zeros_like(p)
    for _ in range(1000):
        opt.step()
    assert opt.state[p]["exp_avg_sq"].element_size() < 4
    assert opt.torch_state_dict()["state"][0]["exp_avg_sq"].mean().item() == approx(0.368, rel=0.02)


def test_a_24_bit_master_keeps_tiny_updates():
    p = ones(8192, dtype=torch.bfloat16)
    opt = optimizer([p], "sgd", 2e-5, precision={"master": "24bit"})
    p.grad = torch.ones_like(p)
    for _ in range(1000):
        opt.step()
    assert opt.master_weights()["#0"].mean().item() == approx(0.98, abs=1e-4)


def test_a_gradient_whose_square_overflows():
    p = ones(2)
    opt = optimizer([p], clip=CLIP | {"max_norm": INF})
    step(opt, {p: 1e25})
    assert opt.stats().skipped and not opt.state[p]["exp_avg_sq"].any()


def test_each_tensor_has_its_own_count():
    a, b = ones(1), ones(1)
    opt = optimizer([a, b])
    for grads in [{a: 1}, {a: 1}, {a: 1, b: 1}]:
        step(opt, grads)
    assert [a.item(), b.item()] == approx([0.7, 0.9])
    assert [opt.state[p]["step"] for p in (a, b)] == [3, 1]


def test_the_count_passes_two_to_the_24():
    p = ones(1)
    opt = optimizer([p])
    opt.init_state()
    opt.state[p]["step"].fill_(2**24)
    step(opt, {p: 1})
    assert opt.state[p]["step"].item() == 16777217


def test_huge_gradients_have_a_finite_norm():
    p = ones(4)
    opt = optimizer([p], "sgd", clip=CLIP)
    step(opt, {p: 1e20})
    assert (opt.stats().grad_norm, p.tolist()) == (approx(2e20), approx([0.95] * 4))


def test_the_clip_sees_unscaled_gradients():
    p = param([0, 0])
    opt = optimizer([p], "sgd", 1, clip=CLIP, scaler={"init": 1024})
    step(opt, {p: [3 * 1024, 4 * 1024]})
    assert (opt.stats().grad_norm, p.tolist()) == (5, approx([-0.6, -0.8]))
    assert (opt.grad_norms(), opt.live.grad_norm.item(), p.grad.tolist()) == ({"#0": 5}, 5, [3072, 4096])


def test_a_nan_without_a_scaler_is_skipped_and_named():
    a, b = (ones(3, dtype=torch.bfloat16) for _ in range(2))
    opt = optimizer({"a": a, "b": b})
    step(opt, {a: 1, b: [1, NAN, 1]})
    assert (opt.stats().skipped, opt.stats().offender, opt.live.skipped.item()) == (True, "b", 1)
    step(opt, {a: 0, b: 0})
    assert (opt.stats().skipped, opt.stats().grad_norm, opt.stats().applied) == (False, 0, 1)


def test_the_scale_stops_at_the_default_cap():
    p = ones(1)
    opt = optimizer([p], scaler={"init": 65536, "growth_interval": 1})
    for _ in range(150):
        step(opt, {p: 0})
    assert opt.stats().scale == 2**24


def test_the_scale_rests_at_the_floor():
    p = ones(1)
    opt, stalls = optimizer({"w": p}, scaler=True), []
    for grad in [NAN] * 200 + [1]:
        try:
            step(opt, {p: grad})
        except StalledError as error:
            stalls.append(str(error))
    assert stalls and "`w`" in stalls[0]
    assert (opt.history()[-1].scale, p.item()) == (1, approx(0.9))


def test_an_overflow_in_the_unscaling():
    p = ones(1)
    opt = optimizer([p], scaler={"init": 0.25, "floor": 0.25})
    step(opt, {p: 2e38})
    assert opt.stats().skipped and p.item() == 1


@pytest.mark.parametrize("unscale", [False, True])
def test_an_outside_scaler(device, unscale):
    p, idle = ones(3), ones(3)
    opt, other, scaler = optimizer([p], scaler=True), optimizer([idle]), torch.amp.GradScaler(device, 1024)
    scaler.scale(p.sum()).backward()
    if unscale:
        scaler.unscale_(opt)
    scaler.step(opt)
    with pytest.warns(RecipeWarning, match="gradient"):
        scaler.step(other)
    scaler.update()
    assert (p.tolist(), opt.state[p]["exp_avg"].tolist()) == (approx([0.9] * 3), approx([0.1] * 3))
    assert (idle.tolist(), opt.stats().scale, opt.scaler_state_dict()["scale"]) == ([1] * 3, 1024, 32768)


def test_a_skip_delays_the_schedule():
    p = ones(1)
    opt = optimizer([p], "sgd", 1, schedule={"rule": "linear", "steps": 4})
    step(opt, {p: INF})
    step(opt, {p: 1})
    assert (opt.stats().lr, p.item()) == (1, 0)


def test_fp16_gradients_are_unscaled():
    p = ones(1, dtype=torch.float16)
    step(optimizer([p], "sgd", 0.125, scaler={"init": 8}), {p: 8})
    assert p.item() == 0.875


def test_loading_does_not_cast_the_state():
    p, q = (ones(2, dtype=torch.float16) for _ in range(2))
    opt, loaded = optimizer([p], scaler=True), optimizer([q], scaler=True)
    opt.init_state()
    opt.state[p]["exp_avg_sq"].fill_(1e-10)
    loaded.load_state_dict(opt.state_dict())
    assert bits(loaded) == bits(opt) and loaded.state[q]["exp_avg_sq"].dtype == torch.float32


@pytest.mark.parametrize("value", [1.0, 4.0, 5.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_loaded_weights_are_not_reverted(dtype, value):
    p = ones(1000, dtype=dtype)
    opt = optimizer([p], lr=0.01, scaler={"init": 1})
    for _ in range(5):
        step(opt, {p: torch.randn_like(p)})
    p.detach().fill_(value)
    opt.param_groups[0]["lr"] = 0
    step(opt, {p: 1})
    assert p.unique().tolist() == [value]


@pytest.mark.parametrize("reset", [{}, {"mode": "random", "ratio": 0.9}, {"mode": "magnitude", "ratio": 0.9}])
def test_no_reset_makes_a_jump(reset):
    p = ones(64, 128)
    opt = optimizer([p], lr=0.01, reset={"at": [20], **reset}, step={"clock": "attempted"})
    for _ in range(20):
        step(opt, {p: torch.randn_like(p)})
    before = p.detach().clone()
    step(opt, {p: 0})
    assert opt.stats().reset and (p - before).abs().max() < 0.03
    assert (opt.state[p]["exp_avg"] == 0).float().mean() > 0.85


def test_the_growth_count_is_resumed():
    p = ones(1)
    first, second = (optimizer([p], scaler={"init": 1024, "growth_interval": 2}) for _ in range(2))
    step(first, {p: 1})
    second.load_state_dict(first.state_dict())
    step(second, {p: 1})
    assert second.stats().scale == 2048


@pytest.mark.parametrize("how", ["schedule", "reset_state", "clear"])
@pytest.mark.parametrize("state", ["fp32", "bf16", "int8", "fp8", "int4"])
def test_a_zero_reset_starts_afresh(state, how):
    p = ones(64, 128)
    opt = optimizer([p], precision={"state": state}, reset=how == "schedule" and {"at": [5]})
    for _ in range(5):
        step(opt, {p: 1})
    p.detach().fill_(1)
    {"schedule": lambda: None, "reset_state": opt.reset_state, "clear": opt.state.clear}[how]()
    step(opt, {p: -1})
    assert p.unique().tolist() == approx([1.1])


def test_int8_state_of_an_odd_shape_resumes():
    p, q = ones(17, 241), ones(17, 241)
    opt, resumed = (optimizer([tensor], precision={"state": "int8"}) for tensor in (p, q))
    for _ in range(3):
        step(opt, {p: torch.randn_like(p)})
    q.detach().copy_(p)
    resumed.load_state_dict(opt.state_dict())
    for grad in torch.randn(3, 17, 241):
        step(opt, {p: grad})
        step(resumed, {q: grad})
    assert bits(resumed) == bits(opt) and opt.state[p]["exp_avg"].dtype == torch.int8
