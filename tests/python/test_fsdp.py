"""A tiny Llama under FSDP2, beside the same run in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from common import INF, whole
from processes import on_ranks
from pytest import approx
from recipe_optim import RecipeOptimizer
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.testing import assert_close

RECIPES = {"adam_fp16": torch.float16, "adam_mini_bf16": torch.bfloat16, "lamb_fp16": torch.float16}
OVERFLOW = 2
#: The rate of the first step is 0, so this many batches meet the untrained weights.
UNTRAINED = 2


def llama(dtype, device, is_sharded):
    torch.manual_seed(0)
    # Three ranks cut through heads of 8 rows, and do not divide the vocabulary.
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=61, num_hidden_layers=2, **sizes))
    model.to(device, dtype)
    if is_sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in [*model.model.layers, model]:
            # Summed in fp32, the mean of equal 16-bit gradients is exact.
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    return model


def take_gradients(model, twin):
    """Overwrites the values of the model's gradients, in the tensors that its own backward pass made."""
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        own, values = param.grad, other.grad
        if dist.is_initialized():
            values = distribute_tensor(values, own.device_mesh, own.placements, src_data_rank=None).to_local()
            own = own.to_local()
        own.data.copy_(values)


def run(rank, batches, load=None, save=None, device="cpu"):
    """Every run has the same gradients, so any difference is the optimizer's.

    The order of a sum can round a trained 16-bit weight the other way, which would change all later gradients. So
    those are an untrained twin's.
    """
    results = {}
    for name, dtype in RECIPES.items():
        model, twin = llama(dtype, device, dist.is_initialized()), llama(dtype, device, False)
        opt = RecipeOptimizer(model, name, steps=20, schedule={"warmup": 1})
        options = StateDictOptions(flatten_optimizer_state_dict=name == "lamb_fp16")
        if load:
            weights, state = get_state_dict(model, opt, options=options)
            dcp.load(saved := {"model": weights, "opt": state}, checkpoint_id=load / name)
            set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=saved["opt"], options=options)
        for batch in batches:
            tokens = (torch.arange(24, device=device).view(2, 12) * (batch + 1)) % 61
            opt.scale(model(tokens, labels=tokens).loss).backward()
            if batch >= UNTRAINED:
                twin.zero_grad()
                opt.scale(twin(tokens, labels=tokens).loss).backward()
                take_gradients(model, twin)
            if batch == OVERFLOW and rank == (dist.get_world_size() - 1 if dist.is_initialized() else 0):
                grad = model.lm_head.weight.grad
                (grad.to_local() if dist.is_initialized() else grad)[-1, -1] = INF
            opt.step()
            opt.zero_grad()
            with torch.no_grad():
                model(tokens)
        if save:
            weights, state = get_state_dict(model, opt, options=options)
            dcp.save({"model": weights, "opt": state}, checkpoint_id=save / name)
        state = {
            (n, key): whole(value) for n, own in opt.torch_state_dict()["state"].items() for key, value in own.items()
        }
        results[name] = (opt.stats(), {key: whole(value) for key, value in opt.master_weights().items()}, state)
    return results


def assert_same(ranks, alone):
    for results in ranks:
        for name, (stats, *tensors) in results.items():
            expected, *expected_tensors = alone[name]
            assert (stats.skipped_total, stats.offender) == (1, "lm_head.weight")
            assert vars(stats) == vars(expected) | {"grad_norm": approx(expected.grad_norm, rel=1e-6)}
            assert_close(tensors, expected_tensors, rtol=1e-5, atol=1e-8)


@pytest.fixture(scope="module")
def alone():
    return run(0, range(8))


@pytest.mark.parametrize("count", [2, 3])
def test_sharded_is_the_same_run(alone, count):
    assert_same(on_ranks(count, run, range(8)), alone)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_resharding_from_two_ranks_to_three_to_one_to_two(alone, tmp_path):
    on_ranks(2, run, range(3), None, tmp_path / "two")
    on_ranks(3, run, range(3, 5), tmp_path / "two", tmp_path / "three")
    run(0, range(5, 6), tmp_path / "three", tmp_path / "one")
    assert_same(on_ranks(2, run, range(6, 8), tmp_path / "one"), alone)


@pytest.mark.gpu
def test_one_rank_over_nccl():
    found = on_ranks(1, run, range(8), None, None, "cuda", backend="nccl")
    assert_same(found, run(0, range(8), device="cuda"))
