"""The modes of `[step]` on several ranks."""

import pytest
import torch
import torch.distributed as dist
from common import INF, MODES, as_bytes, bits, loss_of, network, ones, optimizer, train
from processes import on_ranks
from recipe_optim import RecipeError, RecipeOptimizer, RecipeWarning
from recipe_optim._torch.distributed import local, sharded_like
from test_fsdp import llama
from test_offload import numbers
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def shards(opt):
    return [
        {name: as_bytes(local(value)) for name, value in {"": p, **opt.state[p]}.items()}
        for group in opt.param_groups
        for p in group["params"]
    ]


def fsdp_run(rank, recipe, dtype, mode, clip):
    """Halfway, the state goes through a distributed checkpoint's state dict into a new optimizer."""
    model, step = llama(dtype, "cpu", True), MODES.get(mode, {})
    parts, history, opt = 1 if clip["rule"] == "tensor_norm" else 2, [], None
    for batches in (range(3), range(3, 6)):
        saved = opt and get_optimizer_state_dict(model, opt)
        opt = RecipeOptimizer(model, recipe, steps=20, schedule={"warmup": 1}, clip=clip, step=step)
        if saved:
            set_optimizer_state_dict(model, opt, saved)
        for batch in batches:
            for part in range(parts):
                tokens = (torch.arange(24).view(2, 12) * (batch + 1) + rank + part) % 61
                overflows = batch == 1 and rank == 1
                opt.scale(model(tokens, labels=tokens).loss * (INF if overflows else 1)).backward()
            assert all((p.grad is None) == ("release" in step) for p in model.parameters())
            opt.step()
            opt.zero_grad()
        history += numbers(opt)
    return (shards(opt), history), opt.stats().previewed


def under_fsdp(rank):
    cases = [
        ("adam_fp16", torch.float16, {"rule": "global_norm", "max_norm": 1000}, ["offload", "eager"]),
        ("adam_fp32", torch.float32, {"rule": "global_norm", "max_norm": 1000}, ["offload+release", "eager+release"]),
        ("adam_mini_bf16", torch.bfloat16, {"rule": "tensor_norm", "max_norm": 0.1}, ["release", "eager+release"]),
    ]
    for recipe, dtype, clip, modes in cases:
        expected, _ = fsdp_run(rank, recipe, dtype, None, clip)
        for mode in modes:
            found, previewed = fsdp_run(rank, recipe, dtype, mode, clip)
            assert found == expected, (recipe, mode)
            assert previewed == (21 if "eager" in mode else 0) or recipe == "adam_mini_bf16", (recipe, mode, previewed)


def with_the_offload_policy(rank):
    runs = []
    for keywords in ({"offload_policy": CPUOffloadPolicy(pin_memory=False)}, {}):
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)), **keywords)
        train(model, opt := optimizer(model, precision={"state": "int8"}, clip={"rule": "global_norm"}), range(3))
        runs.append(shards(opt))
    assert runs[0] == runs[1] and "exp_avg.scale" in runs[0][0]


def on_a_mesh_of_another_device(rank):
    """A `meta` mesh stands for a GPU's, since `DTensor.from_local` moves a tensor to either."""
    mesh = DeviceMesh("meta", [0, 1], _init_backend=False)
    param = DTensor.from_local(torch.ones(2, 3, device="meta"), mesh, [Shard(0)], shape=(4, 3), stride=(3, 1))
    state = sharded_like(param, own := torch.zeros(2, 3, dtype=torch.int8), (4, 3))
    assert local(state).is_cpu and local(state).data_ptr() == own.data_ptr() and state.shape == (4, 3)


def under_ddp(rank):
    runs = []
    for mode in ("eager", "offload", None):
        model = DistributedDataParallel(network())
        opt = optimizer(model, step=MODES.get(mode, {}))
        train(model, opt, range(rank, 6, 2))
        assert opt.stats().previewed == 0
        runs.append(bits(opt))
    assert runs[0] == runs[1] == runs[2]

    for mode in ("release", "eager+release"):
        with pytest.raises(RecipeError, match="does not work with DDP"):
            optimizer(model, step=MODES[mode])
        with pytest.raises(RecipeError, match="`process_group`"):
            optimizer([ones(1)], process_group=dist.group.WORLD, step=MODES[mode])
        # The model may also be wrapped after the optimizer is made.
        opt = optimizer(inner := network(), step=MODES[mode])
        wrapped, before = DistributedDataParallel(inner), bits(opt)
        with pytest.raises(RecipeError, match="does not work with DDP"):
            loss_of(wrapped, rank).backward()
        assert bits(opt) == before

        # DDP may come later still, and a loop may average the gradients by itself.
        opt = optimizer(inner := network(), step=MODES[mode])
        with pytest.warns(RecipeWarning, match="the ranks drift apart"):
            train(inner, opt, [rank])


def as_pipeline_stages(rank):
    runs = []
    for mode in ("eager", "offload", None):
        model, clip = network(seed=rank), {"rule": "global_norm", "max_norm": 3}
        opt = optimizer(model, process_group=dist.group.WORLD, clip=clip, step=MODES.get(mode, {}))
        train(model, opt, range(5), overflow=[2] if rank else [])
        runs.append((bits(opt), numbers(opt)))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    "case", [under_fsdp, with_the_offload_policy, on_a_mesh_of_another_device, under_ddp, as_pipeline_stages]
)
def test_two_ranks(case):
    on_ranks(2, case)
