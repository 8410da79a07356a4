"""Shards along any axis, partial gradients and several meshes, beside one process."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from common import NAN, optimizer, step, whole
from processes import on_ranks
from recipe_optim import RecipeError, RecipeOptimizer
from test_ranks import CLIP, CLOSE, EXACT, Collectives, line, spread
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

FILES = sorted(Path(__file__).parents[2].glob("recipes/rules/*.rule"))
RULES = [path.stem for path in FILES if "\noptimizer " in path.read_text()]
TABLES = EXACT + [tables for tables in CLOSE if "optimizer" not in tables]
MATRICES = {"precision": {"casts": False}, "group": [{"max_ndim": 1, "rule": "adamw"}]}
TABLES += [{"optimizer": {"rule": rule}, "clip": CLIP} | (MATRICES if "muon" in rule else {}) for rule in RULES]
TABLES += [{"step": {"offload": True}, "precision": {"state": state}, "clip": False} for state in ("fp32", "int4")]

#: Each tensor's shape, and its placements on a line of ranks and on the named axes of a grid.
TENSORS = {
    "o_proj.weight": ((10, 501), [Shard(1)], {"dp": Shard(0), "tp": Shard(1)}),
    "q_proj.weight": (
        (16, 260),
        [_StridedShard(0, split_factor=2)],
        {"dp": _StridedShard(0, split_factor=2), "tp": Shard(0)},
    ),
    "mlp.weight": ((1, 33), [Shard(1)], {"tp": Shard(1)}),
    "thin.weight": ((5, 1), [Shard(1)], {"dp": Shard(1)}),
    "embed.weight": ((2, 5, 3), [Shard(2)], {"dp": Replicate(), "tp": Shard(1)}),
    "norm.weight": ((11,), [Replicate()], {"dp": Shard(0)}),
}


def placer(ranks):
    if ranks == 2:
        return lambda name, values: spread(values, line(), TENSORS[name][1])
    if ranks == 4:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        meshes = {name: grid[tuple(axes)] for name, (_, _, axes) in TENSORS.items()}
        return lambda name, values: spread(values, meshes[name], list(TENSORS[name][2].values()))
    return lambda name, values: values


def library(rank, ranks):
    place, results = placer(ranks), []
    for tables in TABLES:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if "dtype" in tables.get("precision", {}) else torch.float32
        params = {name: nn.Parameter(place(name, torch.randn(own[0]).to(dtype))) for name, own in TENSORS.items()}
        opt = RecipeOptimizer(params, {"optimizer": {"rule": "adamw", "lr": 0.01}} | tables, head_dim=2, steps=10)
        for size in (1, 0.5, NAN, 5):
            step(opt, {p: place(name, size * torch.randn(p.shape).to(dtype)) for name, p in params.items()})
        masters = opt.master_weights()
        state = {
            (name, key): whole(value)
            for name, p in params.items()
            for key, value in {"param": p, "master": masters[name], **opt.state[p]}.items()
        }
        results.append((state, opt.grad_norms(), opt.stats().applied))
    return results


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rule_gives_the_unsharded_result(ranks):
    first, *others = on_ranks(ranks, library, ranks)
    for theirs in others:
        assert_close(theirs, first, rtol=0, atol=0)
    for tables, (state, *rest), (expected, *alone) in zip(TABLES, first, library(0, 1), strict=True):
        exact = {"rtol": 0, "atol": 0} if tables in EXACT or tables["clip"] is False else {}
        assert_close(state, expected, **exact, msg=lambda text, tables=tables: f"{tables}: {text}")
        assert rest == [pytest.approx(alone[0]), alone[1]] and alone[1] >= 2


def costs(rank):
    seen = {}
    for rule in ("adamw", "adafactor"):
        p = nn.Parameter(spread(torch.ones(4, 4), line(), [Shard(1)]))
        step(opt := optimizer({"w": p}, rule, clip=CLIP), {p: torch.ones_like(p)})
        with Collectives() as collectives:
            opt.step()
        seen[rule] = collectives.seen
    with pytest.raises(RecipeError, match="`w` has the placements .* turn `step.eager` and `step.release` off"):
        optimizer({"w": p}, "adafactor", step={"offload": True, "eager": True})
    return seen["adamw"], len(seen["adafactor"]) > 3


def test_a_rule_of_elements_moves_nothing():
    assert on_ranks(2, costs) == [(["c10d::allreduce_"], True)] * 2


def partial_gradients(rank):
    mesh = line()
    params = [nn.Parameter(spread(torch.zeros(1, 2), mesh, [own])) for own in (Replicate(), Shard(0), Shard(1))]
    opt = optimizer(params, "sgd", 1)
    step(opt, {p: DTensor.from_local(torch.tensor([[1.0, 2]]) * (1 + rank), mesh, [Partial()]) for p in params})
    return [whole(p).tolist() for p in params], opt.stats().grad_norm


def test_partial_gradients_are_summed_even_into_an_empty_shard():
    assert on_ranks(2, partial_gradients) == [([[[-3, -6]]] * 3, pytest.approx(135**0.5))] * 2


def crossed(rank):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    params = [nn.Parameter(spread([0.0, 0], grid[axis])) for axis in ("dp", "tp")]
    opt = optimizer(params[:1])
    opt.add_param_group({"params": params[1:]})
    step(opt, {p: spread(grad, p.device_mesh) for p, grad in zip(params, ([3.0, 4], [0, 12.0]))})
    return opt.stats().grad_norm


def test_meshes_that_share_no_axis():
    assert on_ranks(4, crossed) == [13] * 4


def rebound_alone(rank):
    p = nn.Parameter(spread(torch.ones(64, 64, dtype=torch.bfloat16), line(), [Shard(1)]))
    opt = optimizer([p], "adam", 0.25, precision={"state": "int8"})
    for call in range(2):
        step(opt, {p: torch.ones_like(p)})
        if rank == 0:
            opt.state[p][f"note{call}"] = None
    return (whole(p).float() - 0.5).abs().max().item()


def test_one_rank_can_bind_its_step_again_alone():
    assert max(on_ranks(2, rebound_alone)) < 0.01


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.norm = nn.Linear(66, 66), nn.LayerNorm(66)
        self.up, self.down = nn.Linear(66, 70), nn.Linear(70, 66)

    def forward(self, inputs):
        return self.head(self.down(self.up(self.norm(inputs)).tanh()))


def block(shape):
    model = Block()
    if shape:
        grid = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel()}
        parallelize_module(model, grid["tp"], plan, src_data_rank=None)
        if shape[0] > 1:
            fully_shard(model, mesh=grid["dp"])
    return model


def train(model, opt, shape, rank, batches):
    for batch in batches:
        inputs = torch.randn(2, 4, 66, generator=torch.Generator().manual_seed(batch))
        opt.zero_grad()
        (model(inputs.chunk(shape[1], 1)[rank % shape[1]] if shape else inputs) - 1).square().mean().backward()
        opt.step()


def real_model(rank, shape, rule, folder):
    """Four steps, the last two also after a distributed checkpoint and after a state dict of whole tensors."""
    keywords = {"clip": CLIP | {"max_norm": 0.1}} | (MATRICES if rule == "muon" else {})
    models = [block(shape) for _ in range(3)]
    opts = [optimizer(model, rule, 0.01, **keywords) for model in models]
    train(models[0], opts[0], shape, rank, range(2))
    saved = copy.deepcopy(opts[0].state_dict())
    saved["state"] = {key: {name: whole(v) for name, v in own.items()} for key, own in saved["state"].items()}
    models[1].load_state_dict(models[0].state_dict())
    opts[1].load_state_dict(saved)

    dcp.save(dict(zip("mo", get_state_dict(models[0], opts[0]), strict=True)), checkpoint_id=folder)
    loaded = dict(zip("mo", get_state_dict(models[2], opts[2]), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(models[2], opts[2], model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    for model, opt in zip(models, opts, strict=True):
        train(model, opt, shape, rank, range(2, 4))
    return [[whole(p) for p in model.parameters()] for model in models]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
@pytest.mark.parametrize("rule", ["lamb", "adafactor", "muon"])
def test_a_parallelized_module_trains_and_resumes(shape, rule, tmp_path):
    (unbroken, *resumed), *_ = on_ranks(shape[0] * shape[1], real_model, shape, rule, tmp_path / "sharded")
    assert_close(resumed, [unbroken] * 2, rtol=0, atol=0)
    assert_close(unbroken, real_model(0, None, rule, tmp_path / "alone")[0], rtol=1e-4, atol=1e-5)
