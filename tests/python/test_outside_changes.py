"""Changes to tensors between steps, which the native check must notice."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from common import bits, ones, optimizer, step
from torch.overrides import TorchFunctionMode


def move_storage(tensor):
    storage = tensor.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    tensor.add_(1)


CHANGES = {
    "data": lambda tensor: setattr(tensor, "data", tensor.detach() + 1),
    "set_": lambda tensor: tensor.set_(tensor.detach() + 1),
    "transposed in place": lambda tensor: setattr(tensor, "data", tensor.detach().t() if tensor.ndim else tensor + 1),
    "shared": lambda tensor: tensor.share_memory_().add_(1),
    "storage resized": move_storage,
    "swapped": lambda tensor: torch.utils.swap_tensors(tensor, (tensor + 1).requires_grad_(tensor.requires_grad)),
}
TARGETS = ["param", "exp_avg", "step"]
#: A count is a view of memory that the step owns, which torch neither resizes nor swaps.
CASES = [(c, t) for c in CHANGES for t in TARGETS if t != "step" or c not in ("storage resized", "swapped")]


def check(change, target):
    """Changes one tensor of a steady run, and gives a twin's the same values in place."""
    grad, runs = torch.arange(9.0).view(3, 3), []
    for _ in range(2):
        weight = ones(3, 3)
        opt = optimizer([weight])
        for _ in range(3):
            step(opt, {weight: grad * (grad + 1)})
        runs.append((opt, weight, weight if target == "param" else opt.state[weight][target]))
    with torch.no_grad():
        CHANGES[change](runs[0][2])
        runs[1][2].copy_(runs[0][2])
    for opt, weight, _ in runs:
        for _ in range(2):
            step(opt, {weight: grad})
    assert bits(runs[0][0]) == bits(runs[1][0])


@pytest.mark.parametrize(("change", "target"), CASES)
def test_a_change_takes_effect(device, change, target):
    check(change, target)


def test_a_lazy_clone_of_the_state_keeps_its_values():
    weight = ones(3)
    opt = optimizer([weight])
    for _ in range(2):
        step(opt, {weight: 1.0})
    state = opt.state[weight]["exp_avg"]
    before, lazy = state.tolist(), torch._lazy_clone(state)
    step(opt, {weight: 1.0})
    assert lazy.tolist() == before != state.tolist()


def calls_of_a_steady_step():
    """The names of the tensors' Python methods that it uses."""
    weight, names = ones(3), set()
    opt = optimizer([weight])
    for _ in range(3):
        step(opt, {weight: 1.0})

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.add(func.__name__)
            return func(*args, **kwargs or {})

    with Recorder():
        opt.step()
    return names


def test_a_steady_step_asks_torchs_c_interface():
    assert "data_ptr" not in calls_of_a_steady_step()


def test_without_that_interface_it_notices_the_same():
    script = """
import recipe_optim._torch.symbols as symbols
symbols.address_of = lambda name: 0
import test_outside_changes as tests
assert "data_ptr" in tests.calls_of_a_steady_step()
for case in tests.CASES:
    tests.check(*case)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


def test_new_state_is_zero_in_memory_that_has_been_used():
    """The tensors are of many sizes, so that they are cut into several jobs or share one."""
    sizes = [0, 1, 1000, 3_000_001, *[5000] * 200]
    for _ in range(2):
        opt = optimizer([ones(size) for size in sizes])
        opt.init_state()
        tensors = [state[name] for state in opt.state.values() for name in ("exp_avg", "exp_avg_sq")]
        assert len(tensors) == 2 * len(sizes)
        assert not any(tensor.any() for tensor in tensors)
        for tensor in tensors:
            tensor.fill_(1)
        del opt, tensors, tensor
