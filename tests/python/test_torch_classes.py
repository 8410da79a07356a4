"""The classes that stand for torch.optim's, each in the same script as torch's own."""

import copy
import inspect
import io
import pickle

import pytest
import recipe_optim
import timm
import timm.optim
import timm.scheduler
import timm.utils
import torch
from common import INF, bits, loss_of, network, train
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("device")

#: For each class, settings for the second group.
OPTIONS = {
    "Adadelta": {"rho": 0.5, "weight_decay": 0.1},
    "Adafactor": {"eps": (1e-4, 0.5), "d": 1.5},
    "Adagrad": {"lr_decay": 0.1, "eps": 1e-3},
    "Adam": {"amsgrad": True, "decoupled_weight_decay": True, "weight_decay": 0.1},
    "Adamax": {"betas": (0.5, 0.8)},
    "AdamW": {"amsgrad": True, "betas": (0.5, 0.6)},
    "ASGD": {"t0": 1, "lambd": 0.1},
    "Muon": {"ns_coefficients": (2, -1.5, 0.5), "adjust_lr_fn": "match_rms_adamw", "nesterov": False},
    "NAdam": {"decoupled_weight_decay": True, "weight_decay": 0.1},
    "RAdam": {"betas": (0.5, 0.8), "weight_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5, "eps": 1e-3},
    "Rprop": {"etas": (0.7, 1.1), "step_sizes": (1e-3, 1)},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
}


class Script:
    """A loop with two groups, a scheduler, a clip and a GradScaler, on gradients that do not depend on the weights."""

    def __init__(self, package, name, **keywords):
        torch.manual_seed(0)
        shapes = [(5, 7), (6, 3), (4, 4)] if name == "Muon" else [(5, 7), (6,), (2, 3, 4)]
        self.params = [nn.Parameter(torch.randn(shape)) for shape in [*shapes, (2, 2)]]
        options = OPTIONS[name] | ({} if name == "Muon" else {"maximize": True})
        groups = [{"params": self.params[:1], "lr_scale": 7}, {"params": self.params[1:], "lr": 0.02, **options}]
        self.opt = getattr(package, name)(groups, 0.01, **keywords)
        self.scheduler = lr_scheduler.ExponentialLR(self.opt, 0.9)
        self.scaler = torch.amp.GradScaler(self.params[0].device.type)

    def run(self, steps):
        for step in steps:
            torch.manual_seed(step)
            self.opt.zero_grad()
            # The last parameter has its first gradient late.
            loss = sum((p * torch.randn_like(p)).sum() for p in self.params[: 3 if step < 5 else 4])
            self.scaler.scale(loss * (INF if step == 1 else 1)).backward()
            if step % 2:
                self.scaler.unscale_(self.opt)
                nn.utils.clip_grad_norm_(self.params, 2.0)
            self.scaler.step(self.opt)
            self.scaler.update()
            self.scheduler.step()
        return self

    def take_over(self, other):
        file = io.BytesIO()
        torch.save([part.state_dict() for part in (other.opt, other.scheduler, other.scaler)], file)
        for part, saved in zip(
            (self.opt, self.scheduler, self.scaler), torch.load(io.BytesIO(file.getvalue())), strict=True
        ):
            part.load_state_dict(saved)
        with torch.no_grad():
            torch._foreach_copy_(self.params, other.params)
        return self


def assert_same(name, found, expected):
    # Muon iterates in bf16.
    assert_close(found.params, expected.params, rtol=0, atol=2e-3 if name == "Muon" else 2e-6)


def values(opt):
    return [{key: value for key, value in group.items() if key != "params"} for group in opt.param_groups]


@pytest.mark.parametrize("name", OPTIONS)
def test_it_is_torchs_class_in_a_script(name):
    ours, theirs = (Script(package, name).run(range(8)) for package in (recipe_optim, torch.optim))
    assert_same(name, ours, theirs)
    assert values(ours.opt) == values(theirs.opt)
    assert ours.opt.defaults == theirs.opt.defaults
    own, expected = (list(inspect.signature(type(s.opt)).parameters.values()) for s in (ours, theirs))
    assert own[: len(expected)] == expected


@pytest.mark.parametrize("name", OPTIONS)
def test_state_dicts_go_both_ways(name):
    script = Script(recipe_optim, name).run(range(3))
    for package, steps in [(torch.optim, range(3, 6)), (recipe_optim, range(6, 8)), (torch.optim, range(8, 9))]:
        script = Script(package, name).take_over(script).run(steps)
    assert_same(name, script, Script(torch.optim, name).run(range(9)))

    resumed = Script(recipe_optim, name).take_over(Script(recipe_optim, name).run(range(3))).run(range(3, 7))
    assert bits(resumed.opt) == bits(Script(recipe_optim, name).run(range(7)).opt)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("AdamW", {"lr": -1}), ("Adam", {"betas": (1.0, 0.9)}), ("SGD", {"nesterov": True}), ("Rprop", {"etas": (2, 3)})],
)
def test_torchs_checks_apply(name, keywords):
    with pytest.raises(ValueError) as theirs:
        getattr(torch.optim, name)(network().parameters(), **keywords)
    with pytest.raises(ValueError) as ours:
        getattr(recipe_optim, name)(network().parameters(), **keywords)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("Adam", {"eps": 0.0, "foreach": True}),
        ("SGD", {"momentum": 1.0, "fused": True}),
        ("AdamW", {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
    ],
)
def test_what_torch_allows_is_allowed(name, keywords):
    models = [network(), network()]
    for package, model in zip((recipe_optim, torch.optim), models, strict=True):
        opt, seen = getattr(package, name)(model.named_parameters(), **keywords), []
        opt.register_step_post_hook(lambda *_, seen=seen: seen.append(1))
        for batch in range(3):
            opt.zero_grad()
            opt.step(lambda model=model, batch=batch: loss_of(model, batch).backward())
        assert seen == [1] * 3 and opt.param_groups[0]["param_names"][0] == "0.weight"
    assert_close(*(list(model.parameters()) for model in models), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize(
    "make",
    [
        lambda opt: lr_scheduler.OneCycleLR(opt, [1e-3, 2e-3], total_steps=9),
        lambda opt: lr_scheduler.CyclicLR(opt, 1e-4, 1e-3, 2),
        lambda opt: lr_scheduler.SequentialLR(
            opt, [lr_scheduler.LinearLR(opt), lr_scheduler.CosineAnnealingLR(opt, 4)], [2]
        ),
        lambda opt: torch.optim.swa_utils.SWALR(opt, 1e-4, 3),
    ],
)
def test_schedulers_and_added_groups(name, make):
    results = []
    for package in (recipe_optim, torch.optim):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(3)) for _ in range(2)]
        opt = getattr(package, name)(params[:1])
        opt.add_param_group({"params": params[1], "weight_decay": 0.5})
        scheduler = make(opt)
        for _ in range(6):
            for param in params:
                param.grad = torch.randn(3)
            opt.step()
            scheduler.step()
        results.append(params)
    assert_close(*results, rtol=0, atol=1e-6)


def test_features_come_one_at_a_time_and_survive_a_copy():
    features = {"clip": {"rule": "global_norm"}, "scaler": {"init": 8, "cap": 16}, "precision": {"state": "int8"}}
    plain = recipe_optim.RecipeOptimizer(model := network(torch.float16), {"optimizer": {"rule": "adamw"}} | features)
    train(model, plain, range(6), overflow=[1])
    opt = recipe_optim.AdamW((model := network(torch.float16)).named_parameters(), step={"offload": False}, **features)
    train(model, opt, range(2), overflow=[1])
    model, opt = pickle.loads(pickle.dumps((model, opt)))
    train(model, opt, range(2, 4))
    saved, opt = copy.deepcopy(opt.state_dict()), recipe_optim.AdamW(model.named_parameters(), **features)
    opt.load_state_dict(saved)
    train(model, opt, range(4, 6))
    assert bits(opt) == bits(plain)

    # torch cannot take codes for values.
    theirs = torch.optim.AdamW(model.named_parameters())
    theirs.load_state_dict(saved)
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


def test_a_differentiable_step_is_refused():
    with pytest.raises(recipe_optim.RecipeError, match="differentiable"):
        recipe_optim.SGD(network().parameters(), differentiable=True)


def test_timms_layer_decay_and_scaler_follow_torchs_run(device):
    def run(package, stop=None):
        torch.manual_seed(0)
        model, saved = timm.create_model("test_resnet", num_classes=5), None
        images, labels = torch.randn(6, 4, 3, 32, 32), torch.randint(5, (6, 4))
        for steps in [range(6)] if stop is None else [range(stop), range(stop, 6)]:
            opt = package.AdamW(timm.optim.param_groups_layer_decay(model, 0.05, layer_decay=0.5), 1e-3, eps=1e-4)
            scheduler, scaler = timm.scheduler.CosineLRScheduler(opt, 6), timm.utils.NativeScaler(device)
            if saved:
                opt.load_state_dict(saved)
            for step in steps:
                scheduler.step(step)
                opt.zero_grad()
                loss = nn.functional.cross_entropy(model(images[step]), labels[step])
                scaler(loss, opt, clip_grad=1.0, parameters=model.parameters())
            saved = copy.deepcopy(opt.state_dict())
        assert len({group["lr"] for group in opt.param_groups}) > 2
        return list(model.parameters())

    ours = run(recipe_optim)
    assert_close(ours, run(torch.optim), rtol=0, atol=2e-5)
    assert_close(run(recipe_optim, 3), ours, rtol=0, atol=0)
