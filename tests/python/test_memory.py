"""The step among other Python: tensors that are shared, threads, and optimizers that are dropped."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
from common import network, ones, optimizer, step, train
from pytest import approx


def through_a_queue(opt, p):
    queue = torch.multiprocessing.Queue()
    queue.put([opt.live.grad_norm, opt.live.scale])
    assert [value.item() for value in queue.get(timeout=60)] == [1, 4]


def share(tensors):
    for tensor in tensors:
        tensor.share_memory_()


SHARING = {
    "a queue": through_a_queue,
    "the state": lambda opt, p: share(opt.state[p].values()),
    "the count": lambda opt, p: share([opt.state[p]["step"]]),
    "the parameter": lambda opt, p: share([p]),
    "a state dict": lambda opt, p: share(opt.state_dict()["state"][0].values()),
    "the optimizer": lambda opt, p: ForkingPickler.dumps(opt),
    "the run's variables": lambda opt, p: share([opt._controller.variables.block]),
}


@pytest.mark.parametrize("what", SHARING)
def test_sharing_moves_a_tensor_and_the_step_follows(what):
    p = ones(1)
    opt = optimizer([p], scaler={"init": 4, "growth_interval": 2})
    step(opt, {p: 4})
    SHARING[what](opt, p)
    # These take the place of any memory that has been freed.
    others = [
        torch.full((size,), 7.0, dtype=torch.float64) for size in (1, 64, 256, len(opt._controller.variables.block)) * 8
    ]
    for _ in range(5):
        step(opt, {p: opt.stats().scale})
    assert (p.item(), opt.state[p]["step"].item(), opt.stats().scale) == (approx(0.4), 6, 32)
    assert all(other.eq(7).all() for other in others)


def test_two_optimizers_count_in_shared_state():
    p = ones(1)
    first, second = optimizer([p]), optimizer([p])
    first.init_state()
    share(first.state[p].values())
    second.state[p] = dict(first.state[p])
    for opt in (first, second) * 2:
        step(opt, {p: 1})
    assert (p.item(), first.state[p]["step"].item()) == (approx(0.6), 4)


@pytest.fixture
def no_collector():
    # torch's first optimizer is held by the frames of the imports that it causes.
    train(model := network(), optimizer(model), [0])
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("keeps", [False, True])
def test_a_dropped_optimizer_goes_at_once(device, keeps):
    model = network()
    opt, other = optimizer(model, scaler=True, keep_groups=keeps), optimizer([ones(1)])
    other.share_scaler(opt)
    train(model, opt, range(3))
    opt.load_state_dict(opt.state_dict())
    alive = [weakref.ref(thing) for thing in (opt.state[model[0].weight]["exp_avg"], model[0].weight, opt)]
    del opt, model
    assert [thing() for thing in alive] == [None] * 3


THREADS = """
import os, signal, sys, time, torch
signal.alarm(100)
torch.set_num_threads(3)
p = torch.ones(1 << 20, requires_grad=True)
p.grad = torch.ones_like(p) + 1
threads = lambda: len(os.listdir("/proc/self/task"))

def count_threads():
    from recipe_optim import SGD
    before, opts = threads(), [SGD([p], lr=0.125) for _ in range(10)]
    [opt.step() for opt in opts]
    started = threads() - before
    del opts
    while threads() > before:
        time.sleep(0.01)
    print(started, p[-1].item(), flush=True)

# A child from before the package is imported, then this process, and then a child from after it has taken steps.
import torch._dynamo
for forks in (True, False, True):
    if forks and os.fork():
        os.wait()
        continue
    signal.alarm(100)
    count_threads()
    if forks:
        os._exit(0)
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
def test_steps_run_on_torchs_threads_and_in_a_forked_child_on_one_pool_that_ends():
    found = subprocess.run([sys.executable, "-c", THREADS], capture_output=True, text=True, check=True)
    assert found.stdout.splitlines() == ["2 -1.5", "0 -1.5", "2 -4.0"], found.stderr


def test_threads_take_turns():
    p = ones(1 << 16)
    opt, p.grad = optimizer([p], "sgd", 1), torch.ones_like(p)
    calls = [opt.step, opt.step, opt.stats, opt.state_dict, opt.init_state, lambda: opt.set("step.max_skips", 9)]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: [call() for _ in range(30)], calls))
    assert (p.unique().tolist(), opt.state[p]["step"].item()) == ([-59], 60)


@pytest.mark.parametrize(
    "move", [lambda old, new: setattr(old, "data", new), torch.Tensor.set_, torch.utils.swap_tensors]
)
def test_a_count_that_is_given_other_memory(move):
    p = ones(1)
    opt = optimizer([p])
    for _ in range(3):
        step(opt, {p: 1})
    move(opt.state[p]["step"], torch.tensor(10))
    for _ in range(2):
        step(opt, {p: 1})
    assert opt.state_dict()["state"][0]["step"] == 12
