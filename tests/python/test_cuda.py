"""What only a real GPU can show: graphs, streams and the absence of syncs."""

import pytest
import torch
from common import INF, bits, network, ones, optimizer, step, train
from recipe_optim import RecipeError, RecipeOptimizer

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def test_a_captured_step_follows_the_schedule_and_the_scaler(device):
    runs = []
    for captures in (False, True):
        torch.manual_seed(0)
        p = ones(300, 500, dtype=torch.float16)
        opt = RecipeOptimizer([p], "adam_fp16", steps=30, scaler={"growth_interval": 4}, reset={"at": [7]}, group=[])
        grads = 100 * torch.randn(30, 300, 500, dtype=torch.float16)
        grads[12, 5, 5] = INF
        step(opt, {p: grads[0].clone()})

        def take(opt=opt):
            opt.scale(torch.zeros(()))
            opt.step()

        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                take()
        for n, grad in enumerate(grads[1:]):
            if n == 20:
                opt.set("clip.max_norm", 0.5)
            p.grad.copy_(grad)
            graph.replay() if captures else take()
        runs.append((bits(opt), [(s.lr, s.scale, s.applied, s.reset) for s in opt.history()]))
    assert runs[0] == runs[1] and opt.stats().skipped_total == 1


def test_the_first_step_cannot_be_captured(device):
    p = ones(3)
    opt, p.grad = optimizer([p]), torch.ones(3)
    with pytest.raises(RecipeError, match="ordinary step first"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        p.grad.mul_(2)
        opt.step()


def test_the_step_is_queued_on_the_current_stream(device):
    p = ones(1 << 20)
    opt = optimizer([p], "sgd", 1)
    step(opt, {p: 0})
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        p.grad.fill_(3)
        opt.param_groups[0]["lr"] = 2
        opt.step()
        assert not stream.query(), "the step waited for the GPU"
        assert p.unique().tolist() == [-5]


def test_a_steady_step_is_one_kernel_and_allocates_nothing(device):
    model = network(torch.float16)
    opt = RecipeOptimizer(model, "adam_fp16", steps=100)
    train(model, opt, range(3))
    opt.scale(torch.zeros(()))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        opt.step()
        torch.cuda.synchronize()
    assert len([event for event in profile.events() if event.device_type.name == "CUDA"]) == 1
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_a_model_moves_to_the_gpu_and_back_with_the_same_bits(device):
    runs = []
    for places in (["cpu"] * 3, ["cpu", "cuda", "cpu"]):
        with torch.device("cpu"):
            model = network(torch.bfloat16)
            opt = optimizer(model, "adamw")
            for place in places:
                grads = {p: torch.randn(p.shape).to(place, p.dtype) for p in model.to(place).parameters()}
                step(opt, grads)
        runs.append(bits(opt))
    assert runs[0] == runs[1]
