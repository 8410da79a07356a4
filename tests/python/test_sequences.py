"""Seeded random sequences of calls, beside torch's AdamW and GradScaler."""

import copy
import pickle
import random

import pytest
import torch
from common import INF, optimizer
from torch import nn
from torch.testing import assert_close

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}
SCALER = {"init": 64, "growth_interval": 3, "floor": 2**-20}


class Machine:
    """Each public method is a move, which both sides make."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.rng, self.keeps = random.Random(seed), seed % 2 == 1
        ours, theirs = self._new_params(3)
        self.opt = self._ours([{"params": ours}])
        self.peer = torch.optim.AdamW(theirs, **SETTINGS)
        self.scaler = torch.amp.GradScaler("cpu", SCALER["init"], growth_interval=SCALER["growth_interval"])
        self.saved = None

    def _ours(self, groups):
        return optimizer(groups, "adamw", **SETTINGS, scaler=SCALER, keep_groups=self.keeps)

    def _new_params(self, count):
        values = [torch.randn(self.rng.choice([(3,), (2, 4), (), (2, 1, 3)])) for _ in range(count)]
        strided = [torch.stack([value, value], -1)[..., 0] if self.rng.random() < 0.3 else value for value in values]
        return [nn.Parameter(value) for value in strided], [nn.Parameter(value.clone()) for value in values]

    @property
    def _pairs(self):
        ours, theirs = ([p for group in each.param_groups for p in group["params"]] for each in (self.opt, self.peer))
        return list(zip(ours, theirs, strict=True))

    def step(self, overflows=False):
        trainable = [pair for pair in self._pairs if pair[0].requires_grad]
        chosen = self.rng.sample(trainable, self.rng.randint(1, len(trainable)))
        grads = [torch.randn(ours.shape) for ours, _ in chosen]
        if overflows:
            grads[-1].view(-1)[0] = INF
        for side, (each, scaler) in enumerate([(self.opt, self.opt), (self.peer, self.scaler)]):
            each.zero_grad()
            scaler.scale(sum((pair[side] * grad).sum() for pair, grad in zip(chosen, grads, strict=True))).backward()
        self.opt.step()
        self.scaler.step(self.peer)
        self.scaler.update()
        assert self.opt.stats().skipped == overflows

    def overflow(self):
        self.step(overflows=True)

    def add_group(self):
        lr = self.rng.choice([0.02, 0.005])
        for each, params in zip((self.opt, self.peer), self._new_params(self.rng.randint(0, 2)), strict=True):
            each.add_param_group({"params": params, "lr": lr})

    def write_to_a_group(self):
        n = self.rng.randrange(len(self.peer.param_groups))
        value = self.rng.choice([{"lr": 0.03}, {"lr": 0.001}, {"weight_decay": 0.0}, {"betas": (0.0, 0.5)}])
        for each in (self.opt, self.peer):
            each.param_groups[n].update(value)

    def freeze_or_thaw(self):
        ours, theirs = self.rng.choice(self._pairs[1:])
        theirs.requires_grad_(ours.requires_grad_(not ours.requires_grad).requires_grad)

    def reset(self):
        ours, theirs = self.rng.choice(self._pairs)
        self.opt.reset_state(ours) if self.rng.random() < 0.5 else self.opt.state.pop(ours, None)
        self.peer.state.pop(theirs, None)

    def clear(self):
        self.opt.state.clear() if self.rng.random() < 0.5 else self.opt.reset_state()
        self.peer.state.clear()

    def replace_a_moment(self):
        ours, theirs = self.rng.choice(self._pairs)
        if self.peer.state.get(theirs):
            value = torch.randn(ours.shape)
            self.opt.state[ours]["exp_avg"], self.peer.state[theirs]["exp_avg"] = value, value.clone()

    def move_memory(self):
        ours, _ = self.rng.choice(self._pairs)
        for tensor in [self.opt.live.scale, *self.opt.state.get(ours, {}).values()]:
            tensor.share_memory_()
        ours.data = ours.data.clone()

    def save(self):
        dicts = [each.state_dict() for each in (self.opt, self.peer, self.scaler)]
        self.saved = (len(self.peer.param_groups), copy.deepcopy(dicts))

    def rewind(self):
        if self.saved and self.saved[0] == len(self.peer.param_groups):
            for each, saved in zip((self.opt, self.peer, self.scaler), copy.deepcopy(self.saved[1]), strict=True):
                each.load_state_dict(saved)

    def _renew(self, *dicts):
        self.keeps = not self.keeps
        self.opt = self._ours([{"params": list(group["params"])} for group in self.opt.param_groups])
        for saved in copy.deepcopy(dicts):
            self.opt.load_state_dict(saved)

    def resume_in_a_new_optimizer(self):
        self._renew(self.opt.state_dict())

    def move_over_from_torch(self):
        self._renew(self.peer.state_dict(), self.scaler.state_dict())

    def pickle(self):
        self.opt = pickle.loads(pickle.dumps(self.opt))

    def _check(self):
        assert self.opt.stats().scale == self.scaler.get_scale()
        for ours, theirs in self._pairs:
            assert_close(ours, theirs)
            state, expected = self.opt.state.get(ours, {}), self.peer.state.get(theirs, {})
            assert int(state.get("step", 0)) == int(expected.get("step", 0))
            for name in expected.keys() - {"step"}:
                assert_close(state[name], expected[name])


MOVES = [name for name in vars(Machine) if not name.startswith("_")]


@pytest.mark.filterwarnings("ignore:.*the checkpoint's is used")
@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_torchs_run(seed):
    machine, moves = Machine(seed), []
    for _ in range(120):
        moves.append("step" if machine.rng.random() < 0.35 else machine.rng.choice(MOVES))
        try:
            getattr(machine, moves[-1])()
            machine._check()
        except AssertionError as error:
            raise AssertionError(f"after {', '.join(moves)}") from error
