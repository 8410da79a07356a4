"""Ctrl-C at each line of a call leaves that call done or not done, and the run able to go on."""

import copy
import sys
from pathlib import Path

import pytest
import recipe_optim
import torch
from common import MODES, as_bytes, bits, ones
from recipe_optim import RecipeOptimizer
from torch import nn

PACKAGE = str(Path(recipe_optim.__file__).parent)
RULE = """optimizer mine(lr = 0.1, decay = 0.5) {
    state m = 1
    state d per run = 2
    d = d + 1
    m = decay * m + grad
    param = param - lr * m / (d * t)
}"""
RECIPE = {"optimizer": {"source": RULE}, "scaler": {"init": 4, "growth_interval": 2}}
RECIPE["group"] = [{"max_ndim": 1, "decay": 0.25}]


class Run:
    """Two optimizers after a step, with gradients for the next. Two of the parameters are strided."""

    def __init__(self, keeps=False, shares=False, steps=1):
        self.model = nn.ParameterDict({"a": torch.ones(2, 4)[:, ::2], "b": torch.ones(4)[::2]})
        self.late, self.theirs = ones(2, dtype=torch.bfloat16), ones(1)
        self.opt = RecipeOptimizer(self.model, RECIPE, keep_groups=keeps)
        self.other = RecipeOptimizer([self.theirs], RECIPE, scaler={"init": 16}) if shares else None
        if shares:
            self.other.share_scaler(self.opt)
        for _ in range(steps):
            self.step()
        self.backward()

    def backward(self):
        scale = self.opt.scale(torch.ones(())).item()
        for p in [*self.model.values(), self.late, self.theirs]:
            p.grad = torch.full_like(p, scale)

    def step(self):
        self.backward()
        self.opt.step()

    def look(self):
        """All that decides how the run goes on. State that has not been made is the same as state at its start."""
        opt, names = self.opt, {id(p): name for name, p in self.model.items()}
        state = {key: value for key, value in bits(opt).items() if any(value)}
        groups = [group | {"params": [names.get(id(p)) for p in group["params"]]} for group in opt.param_groups]
        others = [
            as_bytes(self.late),
            as_bytes(self.theirs.grad),
            self.other and (self.other.stats().scale, self.other.recipe),
        ]
        return copy.deepcopy((state, groups, opt.stats(), opt.recipe, others))

    def outcome(self):
        """How it is now, and after more steps."""
        now = self.look()
        for name, p in self.model.items():
            if not any(p is own for group in self.opt.param_groups for own in group["params"]):
                self.opt.rebind(self.model)
                now += (name,)
                break
        self.step()
        self.step()
        return now, self.look()


def interrupted(call, place):
    """Makes a call, and raises KeyboardInterrupt at this place. It gives the places that it passed, in order.

    A place is a line of the package and the number of times that the call has been there before.
    """
    visits, places = {}, []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            line = (frame.f_code.co_filename, frame.f_lineno)
            visits[line] = visits.get(line, -1) + 1
            places.append((*line, visits[line]))
            if places[-1] == place:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return places


def add_group(run):
    return lambda: run.opt.add_param_group({"params": [("late", run.late)], "lr": 0.5})


def step_after(prepare):
    def prepared(run):
        prepare(run)
        return run.opt.step

    return prepared


def write_rates(run):
    for group in run.opt.param_groups:
        group["lr"] = 0.3


def load(run):
    saved = copy.deepcopy(run.opt.state_dict())
    for group in saved["param_groups"]:
        group["note"] = "loaded"
    run.step()
    run.backward()
    return lambda: run.opt.load_state_dict(saved)


def load_scaler(run):
    saved = run.opt.scaler_state_dict() | {"scale": 64.0, "_growth_tracker": 0}
    return lambda: run.opt.load_state_dict(saved)


def rebind(run):
    run.model["a"], run.model["b"], run.model["c"] = torch.ones(2, 2), torch.ones(3), torch.ones(1)
    return lambda: run.opt.rebind(run.model)


def share(run):
    run.other = RecipeOptimizer([run.theirs], RECIPE, scaler={"init": 16})
    return lambda: run.opt.share_scaler(run.other)


CALLS = {
    "the first step": (lambda run: run.opt.step, {"steps": 0}),
    "a step": (lambda run: run.opt.step, {}),
    "a step with a shared scaler": (lambda run: run.opt.step, {"shares": True}),
    "a step with new rates": (step_after(write_rates), {"keeps": True}),
    "the step after a new group": (step_after(lambda run: add_group(run)()), {}),
    "a new group": (add_group, {}),
    "a new kept group": (add_group, {"keeps": True}),
    "a load": (load, {}),
    "a load of a scaler": (load_scaler, {"shares": True}),
    "a reset": (lambda run: run.opt.reset_state, {}),
    "a setting": (lambda run: lambda: run.opt.set("optimizer.lr", 0.3), {}),
    "a rebind": (rebind, {}),
    "sharing a scaler": (share, {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_each_line(name):
    prepare, keywords = CALLS[name]

    def attempt(place):
        run = Run(**keywords)
        places = interrupted(prepare(run), place)
        return places, run.outcome()

    prepare(untouched := Run(**keywords))
    not_done, (places, done), seen = untouched.outcome(), attempt(None), []
    assert done != not_done
    # In a loop, the last visit to a line comes after the writes of all earlier ones.
    for place in {place[:2]: place for place in places}.values():
        reached, outcome = attempt(place)
        assert place in reached and outcome in (not_done, done), place
        seen.append(outcome == done)
    assert set(seen) == {False, True}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", ["backward", "step"])
def test_an_interrupt_with_hooks_neither_loses_a_gradient_nor_uses_it_twice(mode, call):
    def attempt(place):
        p = nn.Parameter(torch.ones(2, 4)[:, ::2])
        opt = RecipeOptimizer([p], {"optimizer": {"rule": "sgd", "lr": 0.25}}, step=MODES[mode])
        for is_watched in (False, True, False):
            if is_watched and call == "backward":
                places = interrupted(p.sum().backward, place)
            else:
                p.sum().backward()
            before = opt.stats().step
            if is_watched and call == "step":
                places = interrupted(opt.step, place)
            if opt.stats().step == before:
                opt.step()
            opt.zero_grad()
        assert (p.tolist(), opt.stats().applied, opt.state[p]["step"].item()) == ([[0.25] * 2] * 2, 3, 3), place
        return places

    for place in {place[:2]: place for place in attempt(None)}.values():
        attempt(place)


def test_an_interrupt_under_a_grad_scaler_leaves_no_second_scale():
    def attempt(place):
        p, scaler = ones(1), torch.amp.GradScaler("cpu", 8)
        opt = RecipeOptimizer([p], {"optimizer": {"rule": "sgd", "lr": 0.25}})
        scaler.scale(p.sum()).backward()
        scaler.step(opt)
        scaler.update()
        places = interrupted(lambda: scaler.step(opt), place)
        scaler.update()
        scaler.step(opt)
        return places, p.item() == 1 - 0.25 * opt.stats().applied

    assert all(attempt(place)[1] for place in attempt(None)[0])
