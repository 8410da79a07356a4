"""The calling thread's floating-point settings."""

import pytest
import torch
from common import bits, ones, optimizer, step


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_flushing_subnormals_changes_no_bit_and_stays_on(state):
    def run(flushes):
        weight = ones(300_000)
        grad, tiny = torch.full_like(weight, 1e-20 if state == "fp32" else 1e-18), torch.tensor(1e-20)
        if not torch.set_flush_denormal(flushes):
            pytest.skip("this CPU cannot flush subnormals")
        try:
            opt = optimizer([weight], precision={"state": state})
            for _ in range(2):
                step(opt, {weight: grad})
            assert bool(tiny * tiny == 0) == flushes
        finally:
            torch.set_flush_denormal(False)
        assert opt.state[weight]["exp_avg_sq"].count_nonzero() == weight.numel()
        return bits(opt)

    assert run(flushes=True) == run(flushes=False)
