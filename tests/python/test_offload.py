"""`step.offload`, alone and with `eager` and `release`, beside a plain twin on the CPU."""

import copy
import dataclasses
import io
import os
import pickle
import random

import pytest
import torch
from common import INF, MODES, OFFLOADED, bits, loss_of, network, ones, optimizer, train
from pytest import approx
from recipe_optim import RecipeError, RecipeOptimizer
from torch import nn
from torch.utils.checkpoint import checkpoint

EAGER = MODES["eager"]
each_mode = pytest.mark.parametrize("mode", OFFLOADED)


def numbers(opt):
    """As text, NaN equals NaN."""
    return [repr(dataclasses.replace(stats, previewed=0)) for stats in opt.history()]


class Twins:
    """A model in some mode, and a plain one on the CPU. Both get the same gradients from real backward passes."""

    def __init__(self, mode, recipe="adam_fp16", dtype=torch.float16, make=network, **keywords):
        self.model, keywords = make(dtype), {"steps": 100, "schedule": False} | keywords
        self.twin = copy.deepcopy(self.model).cpu()
        self.opt = RecipeOptimizer(self.model, recipe, step=MODES[mode], **keywords)
        self.plain = RecipeOptimizer(self.twin, recipe, **keywords)
        self.sides = [(self.model, self.opt), (self.twin, self.plain)]

    def backward(self, seed, size=1e-3, overflow=None):
        for model, opt in self.sides:
            generator, loss = torch.Generator("cpu").manual_seed(seed), 0
            for n, p in enumerate(model.parameters()):
                grad = torch.randn(p.shape, generator=generator, device="cpu") * (INF if n == overflow else size)
                loss = loss + (p.float() * grad.to(p.device)).sum()
            opt.scale(loss).backward()

    def each(self, act):
        for model, opt in self.sides:
            act(model, opt)

    def step(self):
        self.each(lambda _, opt: (opt.step(), opt.zero_grad()))
        # The weights are there at once, before anything has waited for the state.
        assert all(a.cpu().equal(b) for a, b in zip(self.model.parameters(), self.twin.parameters(), strict=True))

    def assert_same(self):
        assert bits(self.opt) == bits(self.plain)
        assert numbers(self.opt) == numbers(self.plain)


def test_weights_change_in_the_step_alone_and_every_preview_is_used(device):
    twins = Twins("eager", "adam_bf16", torch.bfloat16, clip=False)
    for seed in range(3):
        before = copy.deepcopy(twins.model.state_dict())
        twins.backward(seed)
        torch.testing.assert_close(twins.model.state_dict(), before, rtol=0, atol=0)
        twins.step()
        assert twins.opt.stats().previewed == 6
    twins.assert_same()
    assert all(value.is_cpu for state in twins.opt.state.values() for value in state.values())


def test_a_kept_state_tensor_is_whole_after_a_flush():
    p = ones(2000, 2000)
    opt = optimizer([p], "sgd", momentum=0.5, step=EAGER)
    opt.init_state()
    kept = opt.state[p]["momentum_buffer"]
    for expected in (1, 1.5, 1.75):
        p.sum().backward()
        opt.step()
        opt.flush()
        assert kept[-1, -1] == expected
        opt.zero_grad()


def test_a_forked_child_has_the_whole_state():
    opt = optimizer([p := ones(2000, 2000)], step=EAGER)
    p.sum().backward()
    opt.step()
    if (child := os.fork()) == 0:
        try:
            os._exit(int(opt.state[p]["exp_avg"][-1, -1] != 0.1))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_where_no_preview_is_used(device):
    def previewed(prepare, **keywords):
        twins = Twins("eager", **keywords)
        prepare(twins)
        twins.step()
        twins.assert_same()
        return twins.opt.stats().previewed

    def by_hand(twins):
        for model, opt in twins.sides:
            opt.scale(torch.ones(()))
            for p in model.parameters():
                p.grad = torch.ones_like(p)

    def accumulating(twins):
        with twins.opt.accumulating():
            twins.backward(0)

    assert previewed(lambda twins: twins.backward(0)) == 6
    assert previewed(lambda twins: twins.backward(0, overflow=0)) == 0
    assert previewed(lambda twins: twins.backward(0), clip={"rule": "global_norm", "max_norm": 1e-6}) == 0
    assert previewed(by_hand) == 0
    assert previewed(accumulating) == 0
    assert previewed(lambda twins: (accumulating(twins), twins.backward(1))) == 6
    assert previewed(lambda twins: (twins.backward(0), twins.backward(1))) == 6


WRITES = {
    "a weight through .data": lambda p, opt: p.data[0, 0].fill_(0.25),
    "two weights swapped": lambda p, opt: p.data[0, :2].copy_(p.data[0, :2].flip(0)),
    "a gradient through .data": lambda p, opt: p.grad.data[-1, -1].fill_(3),
    "a new gradient": lambda p, opt: setattr(p, "grad", torch.ones_like(p)),
    "no gradient": lambda p, opt: setattr(p, "grad", None),
    "a moment": lambda p, opt: opt.state[p]["exp_avg"].data[0, 0].fill_(0.5),
    "a count": lambda p, opt: opt.state[p]["step"].fill_(7),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_after_the_backward_pass_costs_one_preview(device, write):
    twins = Twins("eager")
    for seed in range(3):
        twins.backward(seed)
        if seed == 1:
            twins.each(lambda model, opt: WRITES[write](model[0].weight, opt))
        twins.step()
    twins.assert_same()
    assert [stats.previewed for stats in twins.opt.history()] == [6, 5, 6]


def saved(opt):
    torch.save(opt.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def accumulate(twins, seed):
    with twins.opt.accumulating():
        twins.backward(seed)


def set_rate(twins, seed):
    twins.each(lambda _, opt: opt.param_groups[0].update(lr=1e-3 * (1 + seed % 7)))


def new_memory(twins, seed):
    for model, _ in twins.sides:
        model[0].weight.data = model[0].weight.data.clone()


#: Calls that may come at any time.
CALLS = [
    lambda twins, seed: twins.backward(seed, size=[1e-3, 1e-3, 0.1][seed % 3]),
    lambda twins, seed: twins.backward(seed, overflow=seed % 6),
    accumulate,
    set_rate,
    new_memory,
    lambda twins, seed: twins.each(lambda _, opt: opt.set("clip.max_norm", 1 + seed % 3)),
    lambda twins, seed: twins.each(lambda _, opt: opt.set("clip.max_norm", f"1 + step / {1 + seed}")),
    lambda twins, seed: twins.each(lambda _, opt: opt.zero_grad()),
    lambda twins, seed: twins.each(lambda _, opt: opt.reset_state("0.weight")),
    lambda twins, seed: twins.each(lambda model, _: model[3].weight.data.mul_(0.5)),
    lambda twins, seed: twins.each(lambda _, opt: opt.load_state_dict(saved(twins.plain))),
    lambda twins, seed: twins.assert_same(),
]


@each_mode
@pytest.mark.parametrize("seed", range(3))
def test_random_calls(device, mode, seed):
    twins, dice = Twins(mode, keep_groups=True), random.Random(seed)

    def meddle():
        while dice.random() < 0.45:
            dice.choice(CALLS)(twins, dice.randrange(1000))

    for batch in range(25):
        meddle()
        twins.backward(batch)
        meddle()
        if twins.twin[0].weight.grad is None:
            twins.backward(batch)
        twins.step()
    twins.assert_same()


def awkward(dtype):
    torch.manual_seed(0)
    shapes = {"strided": torch.randn(6, 8)[:, ::2], "turned": torch.randn(5, 3).T, "empty": torch.ones(0, 3)}
    shapes |= {"scalar": torch.ones(()), "last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)}
    return nn.ParameterDict(shapes | {"narrow": torch.randn(70, 70, dtype=dtype)})


@each_mode
def test_awkward_tensors(device, mode):
    twins = Twins(mode, make=awkward, precision={"state": "int8"})
    for seed in range(3):
        twins.backward(seed)
        twins.backward(seed + 10)
        twins.step()
    twins.assert_same()


@pytest.mark.parametrize("mode", ["offload", "eager"])
@pytest.mark.parametrize("unscales", [False, True])
def test_an_outside_grad_scaler(mode, unscales):
    runs = []
    for step in (MODES[mode], {}):
        model, scaler = network(), torch.amp.GradScaler("cpu", 1024, growth_interval=3)
        opt = optimizer(model, step=step)
        for batch in range(9):
            scaler.scale(loss_of(model, batch) * (INF if batch == 4 else 1)).backward()
            if unscales:
                scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        runs.append((bits(opt), numbers(opt), scaler.get_scale()))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("source", [*MODES, None])
def test_a_checkpoint_of_any_mode_loads_in_any_other(source):
    def new(mode):
        model = network(torch.bfloat16)
        return model, RecipeOptimizer(model, "adam_8bit_bf16", steps=30, clip=False, step=MODES.get(mode, {}))

    train(*(whole := new(None)), range(4))
    train(*(first := new(source)), range(2))
    for target in [*MODES, None]:
        model, opt = new(target)
        before = opt.recipe["step"]
        model.load_state_dict(first[0].state_dict())
        opt.load_state_dict(saved(first[1]))
        train(model, opt, range(2, 4))
        assert bits(opt) == bits(whole[1]) and opt.recipe["step"] == before, target
    train(*(thawed := pickle.loads(pickle.dumps(first))), range(2, 4))
    assert bits(thawed[1]) == bits(whole[1])
    assert thawed[1].stats().previewed == (6 if "eager" in MODES.get(source, {}) else 0)


def test_the_keys_are_checked_and_fixed():
    with pytest.raises(RecipeError, match=r"step\.eager.*step\.offload"):
        optimizer([ones(1)], step={"eager": True})
    opt = optimizer([ones(1)], step=MODES["offload"])
    for key, value in {"offload": False, "eager": True, "release": True, "bucket": 7}.items():
        with pytest.raises(RecipeError, match=rf"step\.{key}"):
            opt.set(f"step.{key}", value)


def test_a_model_that_the_host_cannot_hold_is_refused_at_set_up():
    params = [nn.Parameter(torch.empty(25_000, 40_000, dtype=torch.bfloat16, device="meta")) for _ in range(4000)]
    with pytest.raises(RuntimeError, match=r"needs 56\.0 TB of host memory .* is available"):
        RecipeOptimizer(params, "adam_offload_bf16", steps=100)


def test_explain_has_the_bytes_that_the_state_takes():
    model = nn.Linear(1000, 1000, bias=False).bfloat16()
    opt = RecipeOptimizer(model, "adam_offload_bf16", steps=100)
    assert "That is 4 bytes for each parameter on the device, and 14 on the host." in opt.explain()
    opt.init_state()
    # The other four are the copies of the weights and the gradient.
    assert sum(value.nbytes for value in opt.state[model.weight].values()) == approx(10e6, abs=16)


# Faults that other offloading optimizers have had. Weights start at 1, and the rate is 0.1.


def backward(p, *grad):
    (p * torch.tensor(grad)).sum().backward()


@each_mode
def test_an_overflow_changes_no_bit(device, mode):
    opt = optimizer([p := ones(3)], step=MODES[mode])
    opt.init_state()
    before = bits(opt)
    backward(p, INF, 0.2, 0.3)
    opt.step()
    assert bits(opt) == before
    opt.zero_grad()
    backward(p, 1.0)
    opt.step()
    assert p.tolist() == approx([0.9] * 3)


def test_an_overflow_in_the_last_bucket_changes_no_bit(device):
    twins = Twins("eager")
    twins.backward(0)
    twins.step()
    before = bits(twins.opt)
    for overflow in range(6):
        twins.backward(1, overflow=overflow)
        twins.step()
        assert bits(twins.opt) == before


@each_mode
def test_each_group_has_its_own_rate(device, mode):
    a, b = ones(1), ones(1)
    opt = optimizer([{"params": [a]}, {"params": [b], "lr": 0.2}], "sgd", step=MODES[mode])
    (a + b).sum().backward()
    opt.step()
    assert [a.item(), b.item()] == approx([0.9, 0.8])


@each_mode
def test_two_backward_passes_add_up(device, mode):
    opt = optimizer([p := ones(1)], "sgd", step=MODES[mode])
    backward(p, 1.0)
    backward(p, 2.0)
    opt.step()
    assert p.item() == approx(0.7)


@each_mode
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_weight_that_is_written_through_data_is_the_one_that_is_stepped(device, mode, steps_before):
    opt = optimizer([p := ones(1)], "sgd", step=MODES[mode])
    for step in range(steps_before + 1):
        if step == steps_before:
            p.data.fill_(5)
        backward(p, 1.0)
        opt.step()
        opt.zero_grad()
    assert p.item() == approx(4.9)


@each_mode
def test_the_next_forward_pass_reads_the_new_weights(device, mode):
    """The Rust tests delay the upload itself. Here it is long."""
    opt = optimizer([p := ones(2000, 2000)], "sgd", step=MODES[mode])
    p.sum().backward()
    opt.step()
    assert p.max().item() == approx(0.9)


def hooked_twice(p):
    """The weight is used inside and outside a reentrant checkpoint."""
    start = torch.ones(1, requires_grad=True)
    (checkpoint(lambda x: x * p, start, use_reentrant=True) + 2 * p).sum().backward()


@each_mode
def test_a_hook_that_fires_twice_steps_once_on_the_sum(device, mode):
    opt = optimizer([p := ones(1)], "sgd", step=MODES[mode])
    hooked_twice(p)
    opt.step()
    assert (p.item(), opt.state[p]["step"].item()) == (approx(0.7), 1)


@pytest.mark.parametrize("mode", [None, "eager"])
def test_a_small_second_moment_does_not_become_zero(mode):
    opt = optimizer([p := ones(64, 64)], precision={"state": "int8"}, step=MODES.get(mode, {}))
    for rest in (0.001, 0.0):
        before = p.detach().clone()
        backward(p, 1.0, *[rest] * 63)
        opt.step()
        opt.zero_grad()
    # It is 0.067 in fp32. Each of the two moments has been rounded to one of 8 bits' codes.
    assert (p - before)[:, 1:].abs().max() < 0.15 and (p - before)[:, 1:].abs().mean() < 0.08
