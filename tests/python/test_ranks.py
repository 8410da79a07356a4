"""Several ranks, on small tensors whose right values are known."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import INF, NAN, bits, loss_of, network, ones, optimizer, step, train, whole
from processes import on_ranks
from pytest import approx
from recipe_optim import ParameterError, RecipeError, RecipeOptimizer, RecipeWarning, StalledError
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

CLIP = {"rule": "global_norm"}


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(values, mesh, placements=None):
    """Every rank cuts its own part out of the whole."""
    return distribute_tensor(torch.as_tensor(values), mesh, placements or [Shard(0)], src_data_rank=None)


class Collectives(TorchDispatchMode):
    """Notes each collective, and each number that the host reads out of a tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace or "_local_scalar_dense" in function.name():
            self.seen.append(function.name())
        return function(*args, **(kwargs or {}))


def overflow_on_one(rank):
    p = nn.Parameter(spread([1.0, 1], mesh := line()))
    opt = optimizer({"w": p}, scaler={"init": 1024})
    step(opt, {p: spread([INF, 1], mesh)})
    return opt.stats().skipped, opt.stats().scale, opt.stats().offender, p.to_local().item()


def test_an_inf_on_one_rank():
    assert on_ranks(2, overflow_on_one) == [(True, 512, "w", 1)] * 2


def with_nothing(rank):
    mesh = line()
    short, long = (nn.Parameter(spread(torch.ones(n), mesh)) for n in (1, 3))
    opt = optimizer([short, long])
    if rank == 2:
        with pytest.warns(RecipeWarning, match="no gradient at all on this rank"):
            step(opt, {})
    else:
        step(opt, {short: spread([3.0], mesh), long: spread([0.0, 4, 100], mesh)})
    return opt.stats().grad_norm, [opt.state[p]["step"].item() for p in (short, long)], long.full_tensor().tolist()


def test_a_rank_with_an_empty_shard_or_no_gradient():
    assert on_ranks(3, with_nothing) == [(5, [1, 1], approx([1, 0.9, 1]))] * 3


def norms(rank):
    mesh = line()
    sharded, plain = nn.Parameter(spread([1.0, 1], mesh)), ones(1)
    replicated = nn.Parameter(spread([1.0], mesh, [Replicate()]))
    opt, shards = optimizer([sharded, replicated, plain]), {sharded: spread([3.0, 4], mesh)}
    for others in [{}, {replicated: spread([12.0], mesh, [Replicate()])}, {plain: 12}]:
        step(opt, shards | others)
    return [stats.grad_norm for stats in opt.history()]


def test_a_replicated_tensor_counts_once():
    assert on_ranks(2, norms) == [[5, 13, 13]] * 2


def replica(rank):
    model = nn.parallel.DistributedDataParallel(network(torch.bfloat16), gradient_as_bucket_view=True)
    torch.manual_seed(rank)
    reset = {"every": 2, "mode": "random", "ratio": 0.5}
    opt = optimizer(model, precision={"master": "stochastic", "state": "int8"}, reset=reset, scaler=True, clip=CLIP)
    train(model, opt, range(10 * rank, 10 * rank + 5), overflow=[13])
    opt.scale(loss_of(model, rank)).backward()
    with Collectives() as collectives:
        opt.step()
    return bits(opt), opt.stats().skipped_total, collectives.seen


def test_ddp_replicas_stay_identical_without_a_collective():
    first, second = on_ranks(2, replica)
    assert first == second and first[1:] == (1, [])


SHAPES = {"q_proj.weight": (10, 500), "mlp.weight": (7, 33), "embed.weight": (2, 5, 3), "norm.weight": (11,)}
RULES = "adamw adam sgd adam_mini lamb amsgrad radam rmsprop adagrad lion ademamix stable_adamw cautious_adamw"
#: These have no sum that the weights depend on, so any number of ranks gives the same bits.
EXACT = [{"precision": {"state": state}} for state in ("bf16", "int8", "fp8", "int4")]
EXACT += [{"precision": {"dtype": "bf16", "master": master}} for master in ("fp32", "24bit", "stochastic")]
EXACT += [
    {"reset": {"every": 2, "mode": mode, "ratio": 0.7}, "step": {"clock": "attempted"}}
    for mode in ("random", "magnitude")
]
EXACT += [{"reset": {"at": [3]}}, {"clip": {"rule": "value"}}, {"optimizer": {"rule": "adamw_ema"}}]
CLOSE = [{"optimizer": {"rule": rule, "lr": 0.01}, "clip": CLIP} for rule in RULES.split()]
CLOSE += [{"clip": {"rule": rule}} for rule in ("tensor_norm", "agc")]
CLOSE += [{"clip": {"rule": "zclip", "warmup": 2}}, {"clip": CLIP | {"skip_above": 200}}]


def library(rank, mesh_shape):
    mesh = mesh_shape and init_device_mesh("cpu", mesh_shape)
    placements = mesh and [Replicate(), Shard(0)][-mesh.ndim :]
    place = (lambda values: spread(values, mesh, placements)) if mesh else (lambda values: values)
    results = []
    for tables in EXACT + CLOSE:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if "dtype" in tables.get("precision", {}) else torch.float32
        params = {name: nn.Parameter(place(torch.randn(shape).to(dtype))) for name, shape in SHAPES.items()}
        opt = RecipeOptimizer(params, {"optimizer": {"rule": "adamw", "lr": 0.01}} | tables, head_dim=2)
        opt.init_state()
        for size in (1, 0.5, 2, NAN, 5, 1):
            step(opt, {p: place(size * torch.randn(p.shape).to(dtype)) for p in params.values()})
        state = {
            (name, key): whole(value)
            for name, p in params.items()
            for key, value in {"param": p.detach(), **opt.state[p]}.items()
        }
        results.append((state, opt.grad_norms(), opt.stats().applied))
    return results


@pytest.mark.parametrize("mesh", [(2,), (3,), (2, 2)])
def test_the_whole_library_gives_the_unsharded_result(mesh):
    first, *others = on_ranks(torch.Size(mesh).numel(), library, mesh)
    for theirs in others:
        assert_close(theirs, first, rtol=0, atol=0)
    for tables, (state, *rest), (expected, *alone) in zip(EXACT + CLOSE, first, library(0, None), strict=True):
        exact = {"rtol": 0, "atol": 0} if tables in EXACT else {}
        assert_close(state, expected, **exact, msg=lambda text, tables=tables: f"{tables}: {text}")
        assert rest == [approx(alone[0]), alone[1]]


def count_collectives(rank):
    mesh, counts = line(), {}
    for rule in ("adamw", "adam_mini", "lamb"):
        params = {name: nn.Parameter(spread(torch.ones(shape), mesh)) for name, shape in SHAPES.items()}
        opt = optimizer(params, rule, clip=CLIP, scaler=True, head_dim=2)
        step(opt, {p: torch.ones_like(p) for p in params.values()})
        opt.scale(torch.ones(()))
        with Collectives() as collectives:
            opt.step()
        counts[rule] = collectives.seen
    return counts


def test_one_all_reduce_for_each_reducing_pass():
    one = ["c10d::allreduce_"]
    assert on_ranks(2, count_collectives) == [{"adamw": one, "adam_mini": one, "lamb": one * 2}] * 2


def stall(rank):
    p = nn.Parameter(spread([1.0, 1], mesh := line()))
    opt, raised = optimizer({"w": p}, step={"max_skips": 3}), []
    for call in range(7):
        try:
            step(opt, {p: spread([1, NAN], mesh)})
        except StalledError as error:
            raised.append((call, "`w`" in str(error)))
        if rank == 0:
            opt.stats()
    return raised


def test_a_stall_raises_on_all_ranks_at_once():
    assert on_ranks(2, stall) == [[(2, True), (5, True)]] * 2


def early_checkpoint(rank, folder):
    model = nn.Linear(2, 2, bias=False)
    nn.init.ones_(model.weight)
    opt = optimizer(fully_shard(model, mesh=line()), scaler=True)
    weights, state = get_state_dict(model, opt)
    dcp.save({"model": weights, "opt": state}, checkpoint_id=folder)
    dcp.load({"model": weights, "opt": state}, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
    step(opt, {model.weight: torch.ones_like(model.weight) * 32768})
    return model.weight.to_local().tolist(), opt.state[model.weight]["step"].item(), opt.stats().applied


def test_a_checkpoint_before_the_first_step(tmp_path):
    assert on_ranks(2, early_checkpoint, tmp_path) == [([approx([0.9, 0.9])], 1, 1)] * 2


def gathered(rank):
    options, runs = StateDictOptions(full_state_dict=True), []
    for _ in range(2):
        model = fully_shard(network(torch.bfloat16), mesh=line())
        opt = optimizer(model, precision={"state": "int8"})
        if runs:
            set_state_dict(model, opt, model_state_dict=runs[0][0], optim_state_dict=runs[0][1], options=options)
        else:
            train(model, opt, range(3))
        runs.append(get_state_dict(model, opt, options=options))
    assert runs[0][1]["state"]["0.weight"]["param.remainder"].any()
    assert_close(runs[0][1]["state"], runs[1][1]["state"], rtol=0, atol=0)
    return opt.stats().applied


def test_a_full_state_dict_is_gathered_and_spread_again():
    assert on_ranks(2, gathered) == [3, 3]


def refusals(rank):
    mesh = line()
    p = nn.Parameter(spread(torch.ones(4, 4), mesh))
    with pytest.raises(RecipeError, match=r"`clip.max_norm` is 1(.0)? on rank 0 and 2(.0)? on rank 1"):
        optimizer([p], clip=CLIP | {"max_norm": 1 + rank})
    with pytest.raises(RecipeError, match="adamq"):
        optimizer([p], ["adam", "adamq"][rank])
    with pytest.raises(ParameterError, match="`w` has the placement Partial"):
        optimizer({"w": nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh, [Partial()]))})
    with pytest.raises(ParameterError, match="different parameters"):
        optimizer([p, ones(2 + rank)])
    step(opt := optimizer([p]), {p: torch.ones_like(p)})
    return opt.stats().grad_norm


def test_all_ranks_refuse_together_and_can_go_on():
    assert on_ranks(2, refusals) == [4, 4]


def stages(rank):
    own = [{"first": ones(1)}, {"second": ones(2), "third": ones(3, dtype=torch.bfloat16)}, {}][rank]
    grads = [[[3]], [[0, 4], [0, 0, 12]], []][rank]
    opt = optimizer(
        list(own.items()), "sgd", 13, clip=CLIP, scaler={"init": 1, "floor": 0.5}, process_group=dist.group.WORLD
    )
    step(opt, dict(zip(own.values(), grads, strict=True)))
    step(opt, {p: INF if name == "third" else 1 for name, p in own.items()})
    opt.load_state_dict(opt.state_dict())
    return opt.stats().applied, opt.stats().scale, opt.stats().offender, [p[-1].item() for p in own.values()]


def test_pipeline_stages_share_a_norm_and_a_verdict():
    found = on_ranks(3, stages)
    assert [stage[:3] for stage in found] == [(1, 0.5, "third")] * 3
    assert [stage[3] for stage in found] == [approx([-2]), approx([-3, -11]), []]


def fsdp1(rank):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ParameterError, match="process_group"):
        optimizer(model)
    opt = optimizer(model, lr=0.01, clip=CLIP, process_group=model.process_group)
    train(model, opt, range(3))
    return [stats.grad_norm for stats in opt.history()]


def test_fsdp1_needs_its_process_group():
    opt = optimizer(model := network(), lr=0.01, clip=CLIP)
    train(model, opt, range(3))
    assert on_ranks(2, fsdp1) == [approx([stats.grad_norm for stats in opt.history()], rel=1e-5)] * 2


def idle(rank):
    opt = optimizer([nn.Parameter(spread([1.0, 1], line()))])
    with pytest.warns(RecipeWarning, match="gradient"):
        opt.step()
    return opt.stats().applied


def test_no_gradient_on_any_rank_is_idle():
    assert on_ranks(2, idle) == [0, 0]


def retuned_stages(rank):
    own = [ones(2), ones(3)] if rank is None else [ones(2 + rank)]
    opt = optimizer(own, "prodigy", 1, d0=0.01, process_group=None if rank is None else dist.group.WORLD)
    for call in range(6):
        if call == 2:
            opt.set("optimizer.d_coef", 2)
        if call == 4:
            opt.param_groups[0]["d_coef"] = 3
        step(opt, {p: float(len(p)) for p in own})
    return [p[0].item() for p in own]


def test_a_setting_per_run_can_change_on_ranks_with_different_tensors():
    assert [own[0] for own in on_ranks(2, retuned_stages)] == approx(retuned_stages(None), rel=1e-6)
