"""Under torch's distributed wrappers and checkpointers. Each test's cases share one start of the ranks."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import INF, bits, custom, network, ones, optimizer, step, train
from processes import on_ranks
from pytest import approx
from recipe_optim import ParameterError, RecipeOptimizer, RecipeWarning
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import init_device_mesh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CLIP = {"rule": "global_norm", "max_norm": 1}
SCALER = {"init": 4, "growth_interval": 2}
SPLIT = [{"max_ndim": 1, "weight_decay": 0}]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def zero_step(zero, grads):
    zero.zero_grad()
    zero.optim.scale(sum((p * grad).sum() for p, grad in grads.items())).backward()
    zero.step()


def zero_shares(rank):
    a, b = ones(1), ones(1)
    recipe = {"optimizer": {"rule": "sgd", "lr": 0.1}, "clip": CLIP, "scaler": SCALER}
    zero = ZeroRedundancyOptimizer([a, b], RecipeOptimizer, recipe=recipe)
    zero_step(zero, {a: 3, b: 4})
    zero_step(zero, {a: 3, b: INF if rank == 1 else 4})
    stats = zero.optim.stats()
    assert ([a.item(), b.item()], stats.skipped, stats.scale) == (approx([0.94, 0.92]), True, 2)
    zero.add_param_group({"params": [c := ones(1)], "lr": 0.5})
    a.requires_grad_(False)
    zero_step(zero, {b: 3, c: 4})
    assert [a.item(), b.item(), c.item()] == approx([0.94, 0.86, 0.6])
    zero.optim.set("optimizer.lr", 0.01)
    zero_step(zero, {b: 3, c: 4})
    assert [b.item(), c.item()] == approx([0.854, 0.2])
    assert [group["lr"] for group in zero.param_groups] == [0.01, 0.5]


def zero_resumes(rank):
    def start(seed):
        model = network(torch.bfloat16, seed)
        keywords = {"recipe": "adam_bf16", "steps": 50, "lr": 0.01, "scaler": SCALER}
        names, params = map(list, zip(*model.named_parameters(), strict=True))
        return model, ZeroRedundancyOptimizer([{"params": params, "param_names": names}], RecipeOptimizer, **keywords)

    def run(model, zero, batches):
        for batch in batches:
            zero_step(zero, dict.fromkeys(model.parameters(), batch - 3.5))

    (model, zero), (other, resumed) = start(0), start(1)
    run(model, zero, range(3))
    zero.consolidate_state_dict()
    dist.broadcast_object_list(saved := [through_a_file(zero.state_dict()) if rank == 0 else None])
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved[0])
    run(model, zero, range(3, 6))
    run(other, resumed, range(3, 6))
    assert (bits(resumed.optim), resumed.optim.stats()) == (bits(zero.optim), zero.optim.stats())
    assert (resumed.optim.stats().step, resumed.optim.stats().scale) == (6, 32)


def each_of(rank, *cases):
    for case in cases:
        case(rank)
    return len(cases)


def test_zero_redundancy_optimizer():
    assert on_ranks(2, each_of, zero_shares, zero_resumes) == [2, 2]


def uneven(rank):
    model = nn.parallel.DistributedDataParallel(network(torch.bfloat16))
    opt = optimizer(model.parameters(), scaler=SCALER, schedule={"rule": "linear", "steps": 9})
    for counts in ([1, 3], [2, 0]):
        with Join([model, opt]):
            train(model, opt, range(counts[rank]))
    train(model, opt, [5 + rank])
    found = bits(opt), opt.stats()
    with pytest.warns(RecipeWarning, match=r"Join\(\[model, opt\]\)"), model.join():
        train(model, optimizer(model.module), [0])
    return found


def test_ranks_with_fewer_inputs_catch_up():
    first, second = on_ranks(2, uneven)
    assert first == second and (first[1].step, first[1].scale) == (6, 32)


#: The state of each tensor reaches a value of the whole run.
SPIKES = """clip spikes() {
    state usual per tensor = 10
    let size = norm(grad, tensor)
    usual = lerp(usual, size, 0.5)
    grad = grad / (1 + sum(abs(grad) / usual, all))
}"""


def stages_resume(rank):
    def start(value):
        p = nn.Parameter(value.detach().clone())
        return p, optimizer({f"w{rank}": p}, "sgd", clip={"source": SPIKES}, process_group=dist.group.WORLD)

    p, opt = start(torch.ones(2))
    both = {"w0": ones(2), "w1": ones(2)}
    alone = optimizer(both, "sgd", clip={"source": SPIKES})
    for n in range(4):
        if n == 2:
            saved, (p, opt) = copy.deepcopy(opt.state_dict()), start(p)
            opt.load_state_dict(saved)
        step(opt, {p: 1 + n + 5 * rank})
        step(alone, {both["w0"]: 1 + n, both["w1"]: 6 + n})
    assert p.tolist() == approx(both[f"w{rank}"].tolist())


def stages_have_their_own_rates(rank):
    p = ones(1)
    body = "let total = sum(lr * abs(grad), all); param = param - total; report total = total"
    opt = custom([{"params": [p], "lr": [0.25, 2][rank]}], body, process_group=dist.group.WORLD)
    step(opt, {p: 1})
    if rank == 1:
        opt.param_groups[0]["lr"] = 4
    step(opt, {p: 1})
    assert [stats.reports["total"] for stats in opt.history()] == [2.25, 4.25]


def stages_restart_together(rank):
    p = ones(1)
    opt = custom([p], "state d per run; d = d + 1; param = param - lr * d", process_group=dist.group.WORLD)
    step(opt, {p: 1})
    if rank == 1:
        opt.reset_state()
    step(opt, {p: 1})
    assert p.item() == -1


def stages_move_over_from_torch(rank):
    p = ones(1)
    peer, p.grad = torch.optim.Adam([p], 0.1), torch.ones(1)
    for _ in range(1 + 2 * rank):
        peer.step()
    opt = optimizer([p], schedule={"rule": "linear", "steps": 10}, process_group=dist.group.WORLD)
    opt.load_state_dict(peer.state_dict())
    step(opt, {p: 1})
    assert (opt.stats().step, opt.stats().lr) == (4, approx(0.07))


def test_ranks_with_different_tensors():
    cases = [stages_resume, stages_have_their_own_rates, stages_restart_together, stages_move_over_from_torch]
    assert on_ranks(2, each_of, *cases) == [4, 4]


def save(model, opt, folder, **options):
    weights, state = get_state_dict(model, opt, options=StateDictOptions(**options))
    dcp.save({"model": weights, "opt": state}, checkpoint_id=folder)


def load(model, opt, folder, **options):
    weights, state = get_state_dict(model, opt, options=(options := StateDictOptions(**options)))
    dcp.load(saved := {"model": weights, "opt": state}, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"], options=options)


@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("keeps", [False, True])
def test_a_distributed_checkpoint_with_a_frozen_group(tmp_path, keeps, flattens):
    runs = []
    for seed in range(2):
        model, groups = network(torch.bfloat16, seed), [*SPLIT, {"match": "1.*", "frozen": True}]
        opt = optimizer(model, "adamw", scaler=SCALER, group=groups, keep_groups=keeps)
        if seed == 0:
            train(model, opt, range(3))
        (load if seed else save)(model, opt, tmp_path, flatten_optimizer_state_dict=flattens)
        train(model, opt, range(3, 5))
        runs.append((bits(opt), opt.stats()))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("tables", [{"precision": {"state": "int8"}}, {"group": [{"match": "0.*", "state": "int8"}]}])
def test_a_distributed_checkpoints_codes_are_not_taken_for_values(tmp_path, tables):
    model = network()
    train(model, opt := optimizer(model, **tables), range(2))
    save(model, opt, tmp_path)
    with pytest.raises(ParameterError, match="`0.weight` was saved as 8-bit codes"):
        load(model, wide := optimizer(model), tmp_path)
    load(model, narrow := optimizer(model, **tables), tmp_path)
    with pytest.warns(RecipeWarning, match="state|group"):
        wide.load_state_dict(narrow.state_dict())
    assert torch.equal(wide.state[model[0].weight]["exp_avg"], opt.torch_state_dict()["state"][0]["exp_avg"])


def test_a_distributed_checkpoint_has_no_place_for_a_master_in_fp32(tmp_path):
    model = network(torch.bfloat16)
    train(model, opt := optimizer(model), range(2))
    save(model, opt, tmp_path)
    with pytest.warns(RecipeWarning, match="goes on from its 16-bit values"):
        load(other := network(), optimizer(other), tmp_path)


def one_has_nothing(rank, folder):
    runs = []
    for call in (save, load):
        model = nn.ParameterDict({f"w{rank}": ones(2).requires_grad_(rank == 0)})
        opt = optimizer(model, scaler=SCALER, process_group=dist.group.WORLD)
        for _ in range(3 * (call is save)):
            step(opt, {p: 1 for p in model.parameters() if p.requires_grad})
        call(model, opt, folder, flatten_optimizer_state_dict=True)
        step(opt, {p: 2 for p in model.parameters() if p.requires_grad})
        runs.append((bits(opt), opt.stats()))
    assert runs[0] == runs[1]
    return opt.stats().applied


def test_a_rank_without_a_trainable_parameter_saves_and_loads(tmp_path):
    assert on_ranks(2, one_has_nothing, tmp_path) == [4, 4]


def fsdp1(rank, folder):
    for n, (has_originals, state) in enumerate([(True, "fp32"), (False, "bf16")]):
        runs = []
        for seed, call in enumerate((save, load)):
            model = network(torch.bfloat16, seed)
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=has_originals)
            opt = optimizer(model, precision={"state": state}, scaler=SCALER, process_group=model.process_group)
            train(model, opt, range(3 * (call is save)))
            call(model, opt, folder / str(n))
            train(model, opt, range(3, 5))
            runs.append((bits(opt), opt.stats()))
        assert runs[0] == runs[1]
    return opt.stats().applied


def test_fsdp1_with_16_bit_weights_saves_and_resumes(tmp_path):
    assert on_ranks(2, fsdp1, tmp_path) == [5, 5]


def sharded_and_frozen(rank, folder):
    runs = []
    for seed, call in enumerate((save, load)):
        model = fully_shard(network(torch.bfloat16, seed), mesh=init_device_mesh("cpu", (2,)))
        opt = optimizer(model, "adamw", group=[*SPLIT, {"match": "1.*", "frozen": True}], keep_groups=True)
        train(model, opt, range(2 * (call is save)))
        call(model, opt, folder)
        train(model, opt, [2])
        runs.append([value.to_local().tolist() for value in opt.master_weights().values()])
    return runs[0] == runs[1]


def test_kept_and_frozen_groups_under_fsdp2(tmp_path):
    assert on_ranks(2, sharded_and_frozen, tmp_path) == [True, True]
