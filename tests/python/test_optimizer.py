"""The optimizer among torch's other parts."""

import subprocess
import sys
import threading
import time

import pytest
import torch
from common import INF, bits, loss_of, network, ones, optimizer, step, train
from pytest import approx
from recipe_optim import ParameterError, RecipeError, RecipeOptimizer, RecipeWarning
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

ADAMW = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


def assert_same_run(model, opt, twin, reference):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs)
        for name in ("exp_avg", "exp_avg_sq"):
            assert_close(opt.state[ours][name], reference.state[theirs][name])


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.02, total_steps=12),
        lambda opt: lr_scheduler.CosineAnnealingLR(opt, 8),
        lambda opt: lr_scheduler.LambdaLR(opt, lambda n: n / 10),
    ],
)
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_torch_schedulers(device, schedule, kind):
    model, twin = network(), network()
    opt = optimizer(model, "adamw", **ADAMW | {"lr": kind(0.01)})
    reference = torch.optim.AdamW(twin.parameters(), **ADAMW)
    for net, each in [(model, opt), (twin, reference)]:
        scheduler = schedule(each)
        for batch in range(10):
            each.zero_grad()
            loss_of(net, batch).backward()
            each.step()
            scheduler.step()
    assert_same_run(model, opt, twin, reference)


def test_under_a_grad_scaler(device):
    model, twin = network(), network()
    opt, reference = optimizer(model, "adamw", **ADAMW), torch.optim.AdamW(twin.parameters(), **ADAMW)
    for net, each in [(model, opt), (twin, reference)]:
        scaler = torch.amp.GradScaler(device, 64, growth_interval=2)
        for batch in range(8):
            each.zero_grad()
            scaler.scale(loss_of(net, batch) * (INF if batch == 3 else 1)).backward()
            scaler.step(each)
            scaler.update()
    assert_same_run(model, opt, twin, reference)
    assert [stats.skipped for stats in opt.history()] == [batch == 3 for batch in range(8)]


def test_a_group_added_later(device):
    model, twin = network(), network()
    opt = optimizer(model[0].parameters(), "adamw", **ADAMW)
    reference = torch.optim.AdamW(twin[0].parameters(), **ADAMW)
    for net, each in [(model, opt), (twin, reference)]:
        for batch in range(6):
            if batch == 3:
                each.add_param_group({"params": []})
                each.add_param_group({"params": net[1:].parameters(), "lr": 0.03, "betas": (0.5, 0.9)})
            net.zero_grad()
            loss_of(net, batch).backward()
            each.step()
    assert_same_run(model, opt, twin, reference)


def test_precedence_and_the_split_of_groups():
    model = network()
    groups = [{"params": model[0].named_parameters("a"), "weight_decay": 0.3, "note": "mine"}]
    groups.append({"params": model[3].named_parameters("b")})
    with pytest.warns(RecipeWarning, match="your 2 parameter groups into 4.*keep_groups"):
        opt = RecipeOptimizer(groups, "adam_fp32", steps=100, weight_decay=0.2)
    found = [(group["param_names"], group["weight_decay"], group.get("note")) for group in opt.param_groups]
    assert found == [
        (["a.weight"], 0.3, "mine"),
        (["a.bias"], 0, "mine"),
        (["b.weight"], 0.2, None),
        (["b.bias"], 0, None),
    ]
    assert "b.bias" in opt.explain()


def test_a_compiled_model_and_step(device):
    model, twin = network(), network()
    compiled = torch.compile(model, backend="aot_eager")
    opt, reference = (optimizer(net, scaler=True) for net in (compiled, twin))
    take = torch.compile(opt.step, backend="aot_eager")
    for batch in range(3):
        opt.zero_grad()
        opt.scale(loss_of(compiled, batch)).backward()
        take()
    train(twin, reference, range(3))
    assert opt.grad_norms() == approx(reference.grad_norms(), rel=1e-4)


def test_a_closure_and_hooks(device):
    p, calls = ones(1), []
    opt = optimizer([p], "sgd", 0.25)
    opt.register_step_post_hook(lambda *_: calls.append(p.item()))

    def closure():
        (loss := p.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert opt.step(closure) == 1
    assert calls == [0.5]


def test_autograd_and_autocast_see_the_update(device):
    layer, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1, requires_grad=True)
    opt = optimizer(layer, "sgd", 1)
    stale = layer(x).sum()
    with torch.autocast(device, torch.bfloat16):
        before = layer(x).item()
        step(opt, {layer.weight: 1})
        assert layer(x).item() == approx(before - 1, abs=0.02)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_parameters_that_move_between_steps(device):
    p = nn.Parameter(torch.zeros(2, 2))
    opt, grad = optimizer([p], "sgd", 1, momentum=0.5), torch.tensor([[1.0, 2], [3, 4]])
    step(opt, {p: grad})
    p.data = p.data.t()
    step(opt, {p: grad})
    assert torch.equal(p, -grad.t() - 1.5 * grad)
    p.data = torch.zeros(2, 2, dtype=torch.bfloat16)
    step(opt, {p: grad.bfloat16()})
    assert torch.equal(p.float(), -1.75 * grad)


def test_channels_last_is_updated_in_place_like_any_other(device):
    runs = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        p = nn.Parameter(torch.randn(4, 3, 2, 2).to(memory_format=layout))
        opt = optimizer([p], clip={"rule": "agc"})
        for grad in torch.randn(3, 4, 3, 2, 2):
            step(opt, {p: grad.to(memory_format=layout)})
        assert opt.state[p]["exp_avg"].stride() == p.stride()
        runs.append(opt.state[p])
    assert_close(*runs)


def test_a_parameter_that_is_unfrozen_later(device):
    a, b = ones(1), ones(0, 3)
    late = ones(1).requires_grad_(False)
    opt = optimizer([a, b, late])
    step(opt, {a: 1, b: torch.ones(0, 3)})
    step(opt, {a: 1, late.requires_grad_(): 1})
    assert [a.item(), late.item()] == approx([0.8, 0.9])


def test_set(device):
    p = ones(1)
    opt = optimizer([p], "sgd", 1, clip={"rule": "global_norm"})
    step(opt, {p: 8})
    opt.set("clip.max_norm", 2)
    opt.set("optimizer.lr", 0.5)
    with pytest.raises(RecipeError, match="max_norm"):
        opt.set("clip.max_nrom", 3)
    with pytest.raises(RecipeError, match="other state"):
        opt.set("optimizer.momentum", 0.9)
    step(opt, {p: 8})
    assert (p.item(), opt.param_groups[0]["lr"]) == (approx(-1, abs=1e-5), 0.5)


def test_reset_state_of_some(device):
    model = network()
    opt = optimizer(model)
    train(model, opt, range(2))
    opt.reset_state(["0.weight", model[3].bias])
    assert [bool(opt.state[p]["exp_avg"].any()) for p in model.parameters()] == [False, True, True, True, True, False]
    with pytest.raises(ParameterError, match="`nothing`"):
        opt.reset_state("nothing")


def test_swapped(device):
    model = network(torch.bfloat16)
    opt = optimizer(model, "adamw_ema")
    train(model, opt, range(3))
    before, weight = bits(opt), model[0].weight
    with opt.swapped("average"):
        assert torch.equal(weight, opt.state[weight]["average"].bfloat16()) and bits(opt) != before
        with pytest.raises(ParameterError, match="swapped"):
            opt.step()
    assert bits(opt) == before


def test_history_keeps_the_last_calls(device):
    p = ones(1)
    opt = optimizer([p], clip={"rule": "tensor_norm"})
    for n in range(1030):
        step(opt, {p: n})
    history = opt.history()
    assert [stats.grad_norm for stats in history] == list(range(6, 1030))
    assert history[-1] == opt.stats() and "dropped" in history[-1].reports


def test_the_bits_do_not_depend_on_the_threads():
    runs, threads = [], torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        torch.manual_seed(0)
        p = ones(1000, 1000)
        opt = optimizer([p], "lamb", clip={"rule": "global_norm"})
        step(opt, {p: torch.randn_like(p)})
        runs.append(bits(opt))
    torch.set_num_threads(threads)
    assert runs[0] == runs[1]


def test_other_threads_run_during_a_step():
    p = ones(1 << 24)
    opt, seen, stop = optimizer([p], "sgd", 1), [], threading.Event()
    step(opt, {p: 1})
    values = p.detach().numpy()

    def look():
        while not stop.is_set():
            sample = values[:: 1 << 16].tolist()
            if min(sample) != max(sample):
                seen.append(sample)
            time.sleep(1e-4)

    (looker := threading.Thread(target=look)).start()
    for _ in range(200):
        opt.step()
        if seen:
            break
    stop.set()
    looker.join()
    assert seen, "no half-finished step was ever visible"


def test_the_command_needs_no_torch():
    code = "import sys; from recipe_optim.__main__ import main; status = main(); print(status, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "check", "adam_fp16"], text=True)
    assert "adamw" in output and output.endswith("0 False\n")
