"""The step among other Python: tensors that are shared, threads, and optimizers that are dropped."""

import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
from common import network, ones, optimizer, step, train
from processes import run_all
from pytest import approx
from recipe_optim import _native
from recipe_optim._torch.threads import lend_threads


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


def threads():
    return len(os.listdir("/proc/self/task"))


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


def count_threads(lends):
    """Exits with 0 if ten optimizers have started no thread, or else just their two, which end with them."""
    torch.set_num_threads(3)
    p = ones(1 << 20)
    p.grad = torch.ones_like(p) + 1
    optimizer([ones(1)], "sgd").init_state()
    lend_threads()
    if not lends:
        _native.use_openmp(0)
    before, opts = threads(), [optimizer([p], "sgd") for _ in range(10)]
    for opt in opts:
        opt.step()
    assert threads() - before == (0 if lends else 2)
    del opt, opts
    deadline = time.monotonic() + 10
    while threads() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threads() == before


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
@pytest.mark.parametrize("lends", [True, False])
def test_optimizers_share_threads_that_are_torchs_where_they_can_be(lends):
    (process,) = run_all(count_threads, [(lends,)])
    assert process.exitcode == 0


def step_in_a_child():
    torch.set_num_threads(2)
    step(opt := optimizer([p := ones(1 << 20)], "sgd", 0.25), {p: 1})
    if (child := os.fork()) == 0:
        signal.alarm(20)
        opt.step()
        os._exit(0 if p[-1] == 0.5 else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    (process,) = run_all(step_in_a_child, [()])
    assert process.exitcode == 0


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
