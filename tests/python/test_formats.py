"""fp8 and int4 state, and conversion between all formats."""

from itertools import permutations
from pathlib import Path

import pytest
import torch
from common import bits, network, ones, optimizer, step, train
from recipe_optim import ParameterError, RecipeWarning
from test_rank_wrappers import load, save

#: The root mean square of a format's error on normal values, as a share of theirs, with room to spare.
ERRORS = {"fp32": 0, "bf16": 0.004, "int8": 0.02, "fp8": 0.05, "int4": 0.3}


def trained(state, shape=(17, 3, 81), steps=3, **keywords):
    torch.manual_seed(0)
    opt = optimizer([p := ones(*shape)], precision={"state": state}, **keywords)
    for _ in range(steps):
        step(opt, {p: torch.randn_like(p)})
    return p, opt


def values(opt):
    return opt.torch_state_dict()["state"][0]


def test_fp8_codes_are_e4m3(device):
    p, opt = trained("fp8", (64, 96))
    state = opt.state[p]
    scales = state["exp_avg.fp8.scale"].float().repeat_interleave(32, 1)
    assert torch.equal(state["exp_avg"].view(torch.float8_e4m3fn).float() * scales, values(opt)["exp_avg"])


def test_int4_pads_each_row_to_whole_bytes(device):
    p, opt = trained("int4")
    shapes = {name: (tuple(value.shape), value.dtype) for name, value in opt.state[p].items() if "sq" in name}
    assert shapes == {"exp_avg_sq": ((17, 122), torch.uint8), "exp_avg_sq.int4.scale": ((17, 8), torch.bfloat16)}
    assert values(opt)["exp_avg_sq"].shape == p.shape


@pytest.mark.parametrize("state", ["fp8", "int4"])
@pytest.mark.parametrize("mode", [{}, {"offload": True, "eager": True}])
def test_it_resumes_to_the_bit(device, state, mode):
    (p, opt), (q, resumed) = trained(state), trained(state, steps=0, step=mode)
    q.detach().copy_(p)
    resumed.load_state_dict(opt.state_dict())
    for grad in torch.randn(3, *p.shape):
        step(opt, {p: grad})
        step(resumed, {q: grad})
    assert bits(resumed) == bits(opt)


@pytest.mark.parametrize(("saved", "wanted"), list(permutations(ERRORS, 2)))
def test_every_format_loads_into_every_other(saved, wanted):
    (_, opt), (q, other) = trained(saved), trained(wanted, steps=1)
    names = set(other.state[q])
    with pytest.warns(RecipeWarning, match="precision.state"):
        other.load_state_dict(opt.state_dict())
    assert set(other.state[q]) == names
    for name in ("exp_avg", "exp_avg_sq"):
        assert (values(other)[name] - values(opt)[name]).norm() <= ERRORS[wanted] * values(opt)[name].norm()


def test_codes_without_their_own_scales_are_refused():
    p, opt = trained("fp8")
    scales = opt.state[p].pop("exp_avg.fp8.scale")
    with pytest.raises(ParameterError, match=r"codes without `exp_avg.fp8.scale`"):
        opt.step()
    opt.state[p] |= {"exp_avg.fp8.scale": scales, "exp_avg.scale": scales.clone()}
    with pytest.raises(ParameterError, match="has both"):
        opt.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("state", ["fp8", "int4"])
def test_a_distributed_checkpoint_keeps_its_format(tmp_path, state):
    model = network()
    train(model, opt := optimizer(model, precision={"state": state}), range(2))
    save(model, opt, tmp_path)
    load(model, same := optimizer(model, precision={"state": state}), tmp_path)
    assert bits(same) == bits(opt)
    for other in ("fp32", "int8"):
        with pytest.raises((ParameterError, torch.distributed.checkpoint.CheckpointException, RuntimeError)):
            load(model, optimizer(model, precision={"state": other}), tmp_path)


@pytest.mark.parametrize("state", ["fp8", "int4"])
def test_the_stored_sample_opens(state):
    stored = torch.load(Path(__file__).parents[1] / "format2/small_state.pt", weights_only=True)[state]
    _, opt = trained(state, (17, 241), steps=0)
    opt.load_state_dict(stored["optimizer"])
    torch.testing.assert_close({name: values(opt)[name][-1] for name in stored["last"]}, stored["last"], rtol=0, atol=0)
