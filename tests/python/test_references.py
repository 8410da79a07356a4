"""The library's rules against their outside references, which run in float64."""

import adam_mini
import came_pytorch
import jax
import numpy as np
import optax
import optimi
import prodigyopt
import pytest
import schedulefree
import timm.optim
import torch
import transformers
from recipe_optim import RecipeOptimizer

jax.config.update("jax_enable_x64", True)

STEPS = 50
TOLERANCE = 1e-5
HEAD_DIM = 4
SHAPES = {"matrix": (12, 37), "filters": (4, 3, 2, 2), "vector": (19,)}
ADAM = ["exp_avg", "exp_avg_sq"]


class Problem:
    """Weights, and gradients whose size varies by step and by element. All are exact in fp32."""

    def __init__(self, shapes=SHAPES):
        random = np.random.default_rng(0)

        def draw(shape, size):
            return (size * random.standard_normal(shape)).astype(np.float32).astype(np.float64)

        self.weights = {name: draw(shape, 0.02) for name, shape in shapes.items()}
        sizes = {name: 10 ** random.uniform(-3, 0, shape) for name, shape in shapes.items()}
        self.grads = [
            {name: draw(shape, sizes[name] * [0.3, 0.05, 1, 0.1, 3][step % 5]) for name, shape in shapes.items()}
            for step in range(STEPS)
        ]

    def ours(self, tables, states=()):
        """What each step of a recipe leaves."""
        params = {name: torch.nn.Parameter(torch.tensor(weight).float()) for name, weight in self.weights.items()}
        optimizer, steps = RecipeOptimizer(params, tables, head_dim=HEAD_DIM), []
        for step in self.in_torch(params, optimizer):
            tensors = {name: {key: step[name][key].ravel().tolist() for key in ["param", *states]} for name in step}
            steps.append({"stats": optimizer.stats(), "tensors": tensors})
        return steps

    def parameters(self):
        return {name: torch.nn.Parameter(torch.tensor(weight)) for name, weight in self.weights.items()}

    def in_torch(self, params, optimizer, clip=lambda params: None):
        """The weights and the state after each step of a torch optimizer."""
        for grads in self.grads:
            for name, param in params.items():
                param.grad = torch.tensor(grads[name], dtype=param.dtype)
            clip(params.values())
            optimizer.step()
            yield {name: {"param": param.detach(), **optimizer.state[param]} for name, param in params.items()}

    def in_optax(self, optimizer, states):
        """The same for optax. `states` gives its name for each of ours."""
        params, state = self.weights, optimizer.init(self.weights)
        update = jax.jit(optimizer.update)
        for grads in self.grads:
            updates, state = update(grads, state, params)
            params = optax.apply_updates(params, updates)
            arrays = {"param": params} | {ours: getattr(state[0], theirs) for ours, theirs in states.items()}
            yield {name: {key: tree[name] for key, tree in arrays.items()} for name in params}


def error(found, expected):
    """The largest error, as a share of the largest expected value. NaN stays NaN."""
    found, expected = np.array(found, dtype=np.float64), np.asarray(expected).ravel()
    assert found.shape == expected.shape
    return float(np.max(np.abs(found - expected)) / np.max(np.abs(expected)))


@pytest.fixture
def compare(record_property):
    """Holds every tensor's weights and state, after every step, to the reference's."""

    def compare(problem, ours, theirs):
        errors = []
        for step, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
            for name, arrays in found["tensors"].items():
                for key, values in arrays.items():
                    errors.append(error(values, expected[name][key]))
                    assert errors[-1] <= TOLERANCE, f"{key} of {name} in step {step}"
        # Weights that hardly moved would pass whatever the rule did.
        for name, start in problem.weights.items():
            assert error(ours[-1]["tensors"][name]["param"], start) > 500 * TOLERANCE
        record_property("error", max(errors))

    return compare


def case(rule, reference, states, fixed=None, **settings):
    """`settings` go to both sides, and `fixed` to the reference alone."""
    name = "-".join([rule, *settings])
    return pytest.param(rule, reference, states, fixed or {}, settings, id=name)


TUNED = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("rule", "reference", "states", "fixed", "settings"),
    [
        case("sgd", torch.optim.SGD, []),
        case("sgd", torch.optim.SGD, ["momentum_buffer"], momentum=0.9, dampening=0.3, weight_decay=0.1),
        case("sgd", torch.optim.SGD, ["momentum_buffer"], momentum=0.9, nesterov=True, weight_decay=0.1),
        case("adam", torch.optim.Adam, ADAM),
        case("adam", torch.optim.Adam, ADAM, **TUNED),
        case("adamw", torch.optim.AdamW, ADAM),
        case("adamw", torch.optim.AdamW, ADAM, **TUNED),
        case("adamw_ema", torch.optim.AdamW, ADAM),
        case("amsgrad", torch.optim.Adam, [*ADAM, "max_exp_avg_sq"], {"amsgrad": True}),
        case("amsgrad", torch.optim.Adam, [*ADAM, "max_exp_avg_sq"], {"amsgrad": True}, **TUNED),
        case("radam", torch.optim.RAdam, ADAM),
        case("radam", torch.optim.RAdam, ADAM, **TUNED),
        case("radam", torch.optim.RAdam, ADAM, **TUNED, decoupled_weight_decay=True),
        case("rmsprop", torch.optim.RMSprop, ["square_avg"]),
        case("rmsprop", torch.optim.RMSprop, ["square_avg", "grad_avg"], centered=True, alpha=0.9, eps=1e-4),
        case("rmsprop", torch.optim.RMSprop, ["square_avg", "momentum_buffer"], momentum=0.9, weight_decay=0.1),
        case("adagrad", torch.optim.Adagrad, ["sum"]),
        case("adagrad", torch.optim.Adagrad, ["sum"], lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.1),
        case("adam", torch.optim.Adam, [*ADAM, "max_exp_avg_sq"], **TUNED, amsgrad=True, decoupled_weight_decay=True),
        case("adamw", torch.optim.AdamW, [*ADAM, "max_exp_avg_sq"], amsgrad=True, maximize=True),
        case("adadelta", torch.optim.Adadelta, ["square_avg", "acc_delta"]),
        case("adadelta", torch.optim.Adadelta, [], lr=0.5, rho=0.5, eps=1e-3, weight_decay=0.1),
        case("adamax", torch.optim.Adamax, ["exp_avg", "exp_inf"]),
        case("adamax", torch.optim.Adamax, [], **TUNED),
        case("asgd", torch.optim.ASGD, ["ax", "eta", "mu"]),
        case("asgd", torch.optim.ASGD, ["ax", "eta", "mu"], lambd=0.5, alpha=0.5, t0=10, weight_decay=0.1),
        case("nadam", torch.optim.NAdam, [*ADAM, "mu_product"]),
        case("nadam", torch.optim.NAdam, [], **TUNED, momentum_decay=0.1, decoupled_weight_decay=True),
        case("rprop", torch.optim.Rprop, ["prev", "step_size"]),
        case("rprop", torch.optim.Rprop, ["step_size"], etas=(0.8, 1.5), step_sizes=(1e-3, 0.02)),
        case("lion", optimi.Lion, ["exp_avg"], {"lr": 1e-4}),
        case("lion", optimi.Lion, ["exp_avg"], lr=0.01, betas=(0.8, 0.95), weight_decay=0.1),
        case("stable_adamw", optimi.StableAdamW, ADAM, {"lr": 1e-3}),
        case("stable_adamw", optimi.StableAdamW, ADAM, **TUNED),
    ],
)
def test_torch_optimizer(compare, rule, reference, states, fixed, settings):
    problem = Problem()
    params = problem.parameters()
    optimizer = reference(params.values(), foreach=False, **fixed, **settings)
    ours = problem.ours({"optimizer": {"rule": rule, **settings}}, states)
    compare(problem, ours, problem.in_torch(params, optimizer))


@pytest.mark.parametrize("settings", [{}, TUNED], ids=["defaults", "tuned"])
def test_adam_mini(compare, settings):
    matrices = "Q_proj k_proj wq wk query key embed embd wte lm_head output final_layer v_proj wv value o_proj wo"
    matrices += " attn.proj feed_forward linear mlp c_attn mlp.key ln_mlp"
    shapes = {f"h.{name}.weight": (8, 8) for name in matrices.split()}
    problem = Problem(shapes | {"q_proj.bias": (8,), "norm.weight": (8,), "ln_f.weight": (8,), "gain": (8,)})
    params = problem.parameters()
    optimizer = adam_mini.Adam_mini(params.items(), dim=8, n_heads=8 // HEAD_DIM, verbose=False, **settings)
    theirs = (
        {name: {"vmean": arrays.get("v"), **arrays} for name, arrays in step.items()}
        for step in problem.in_torch(params, optimizer)
    )
    compare(problem, problem.ours({"optimizer": {"rule": "adam_mini", **settings}}, ["m", "vmean"]), theirs)


FACTORED = SHAPES | {"stack": (3, 5, 6), "pointwise": (6, 4, 1, 1)}
HF_TRAINER = {"lr": 0.01, "scale_parameter": False, "relative_step": False}


@pytest.mark.parametrize(
    ("rule", "reference", "states", "fixed", "settings"),
    [
        case("adafactor", torch.optim.Adafactor, ["col_var"], {"eps": (2**-23, 1e-3)}),
        case(
            "adafactor", torch.optim.Adafactor, [], lr=0.3, beta2_decay=-0.5, eps=(1e-2, 0.1), d=1.1, weight_decay=0.1
        ),
        case("adafactor_hf", transformers.Adafactor, ["exp_avg_sq_col"]),
        case("adafactor_hf", transformers.Adafactor, ["exp_avg"], **HF_TRAINER, beta1=0.9, weight_decay=0.1),
        case("adafactor_hf", transformers.Adafactor, [], warmup_init=True, eps=(1e-4, 10), clip_threshold=0.5),
        case("came", came_pytorch.CAME, ["exp_avg", "exp_avg_sq_col"], lr=2e-4),
        case("came", came_pytorch.CAME, [], lr=0.01, betas=(0.8, 0.9, 0.95), eps=(1e-6, 1e-3), weight_decay=0.1),
    ],
)
def test_factored_optimizer(compare, rule, reference, states, fixed, settings):
    problem = Problem(FACTORED)
    params = problem.parameters()
    theirs = (
        {
            name: dict.fromkeys(["col_var", "exp_avg_sq_col"], own.get("variance", own.get("exp_avg_sq"))) | own
            for name, own in step.items()
        }
        for step in problem.in_torch(params, reference(params.values(), **fixed, **settings))
    )
    compare(problem, problem.ours({"optimizer": {"rule": rule, **settings}}, states), theirs)


def schedule_free(params, **settings):
    optimizer = schedulefree.AdamWScheduleFree(params, **settings)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize(
    ("rule", "reference", "states", "fixed", "settings"),
    [
        case("adopt", timm.optim.Adopt, ["exp_avg_sq"]),
        case("adopt", timm.optim.Adopt, [], **TUNED, decoupled=True, clip_exp=0.1),
        case("adopt", timm.optim.Adopt, [], {"clip_exp": None}, weight_decay=0.5, clip_exp=float("inf")),
        case("adan", timm.optim.Adan, [*ADAM, "neg_pre_grad"], weight_decay=0.1),
        case("adan", timm.optim.Adan, [], **TUNED | {"betas": (0.8, 0.7, 0.9)}, no_prox=True),
        case("prodigy", prodigyopt.Prodigy, ["p0"], d0=1e-4),
        case(
            "prodigy",
            prodigyopt.Prodigy,
            [],
            weight_decay=0.1,
            d0=1e-4,
            d_coef=2,
            growth_rate=1.1,
            beta3=0.9,
            use_bias_correction=True,
            safeguard_warmup=True,
        ),
        case("schedule_free_adamw", schedule_free, ["z", "exp_avg_sq"]),
        case("schedule_free_adamw", schedule_free, ["z"], **TUNED, warmup_steps=9, r=0.5, weight_lr_power=1),
    ],
)
def test_other_packages_optimizer(compare, rule, reference, states, fixed, settings):
    problem = Problem()
    params = problem.parameters()
    theirs = problem.in_torch(params, reference(list(params.values()), **settings | fixed))
    compare(problem, problem.ours({"optimizer": {"rule": rule, **settings}}, states), theirs)


def test_prodigy_finds_the_same_distance():
    ours, theirs = (torch.nn.Parameter(torch.zeros(30, dtype=dtype)) for dtype in (torch.float32, torch.float64))
    optimizers = [RecipeOptimizer([ours], {"optimizer": {"rule": "prodigy"}}), prodigyopt.Prodigy([theirs])]
    for _ in range(20):
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            param.grad = param.detach() - torch.linspace(1, 2, 30)
            optimizer.step()
    assert optimizers[0].stats().reports["d"] == pytest.approx(optimizers[1].param_groups[0]["d"], rel=1e-4)
    assert optimizers[0].stats().reports["d"] > 1e-2


def test_eval_gives_the_schedule_free_average():
    problem = Problem()
    ours, theirs = (
        {name: torch.nn.Parameter(p.float()) for name, p in problem.parameters().items()},
        problem.parameters(),
    )
    optimizers = [RecipeOptimizer(ours, {"optimizer": {"rule": "schedule_free_adamw"}}), schedule_free(theirs.values())]
    for params, optimizer in zip((ours, theirs), optimizers, strict=True):
        list(problem.in_torch(params, optimizer))
        optimizer.eval()
    assert max(error(ours[name].detach().ravel().tolist(), theirs[name].detach()) for name in ours) <= TOLERANCE


MATRICES = {"wide": (12, 37), "tall": (30, 7), "square": (9, 9), "row": (1, 5)}
EXACT = {"precision": {"casts": False}}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.01, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 3, "ns_coefficients": (3, -3.2, 1.2), "eps": 0.5, "adjust_lr_fn": "spectral_unclamped"},
    ],
    ids=["defaults", "tuned", "iteration"],
)
def test_muon(compare, monkeypatch, settings):
    problem = Problem(MATRICES)
    params = problem.parameters()
    ours = problem.ours({"optimizer": {"rule": "muon", **settings}} | EXACT, ["momentum_buffer"])
    # torch's iteration stays in float64.
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    compare(problem, ours, problem.in_torch(params, torch.optim.Muon(params.values(), **settings)))


class ByItsSingularValues(torch.optim.Optimizer):
    """The variants of Muon, which apply each polynomial to singular values and so multiply no matrices."""

    def __init__(self, params, polynomials, margin=1, start=1, beta2=None):
        super().__init__(params, {})
        self.polynomials, self.margin, self.start, self.beta2 = polynomials, margin, start, beta2

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["momentum_buffer"] = 0.95 * state.get("momentum_buffer", 0) + 0.05 * param.grad
            left, values, right = torch.linalg.svd(0.95 * state["momentum_buffer"] + 0.05 * param.grad, False)
            values = values / values.norm() / self.start
            for a, b, c in self.polynomials:
                values = values / self.margin
                values = a * values + b * values**3 + c * values**5
            update = left * values @ right
            if self.beta2:
                state["rows"] = self.beta2 * state.get("rows", 0) + (1 - self.beta2) * update.square().mean(1, True)
                evened = update / (state["rows"].sqrt() + 1e-10)
                update = evened * update.norm() / evened.norm()
            param -= 1e-3 * (0.1 * param + max(1, param.shape[0] / param.shape[1]) ** 0.5 * update)


POLAR = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]


@pytest.mark.parametrize(
    ("rule", "variant"),
    [
        ("normuon", {"polynomials": [(3.4445, -4.775, 2.0315)] * 5, "beta2": 0.95}),
        ("polar_muon", {"polynomials": POLAR, "margin": 1.01, "start": 1.01}),
        ("gram_muon", {"polynomials": POLAR, "margin": 1.05}),
    ],
)
def test_variant_of_muon(compare, rule, variant):
    problem = Problem(MATRICES)
    params = problem.parameters()
    ours = problem.ours({"optimizer": {"rule": rule, "lr": 1e-3, "weight_decay": 0.1}} | EXACT, ["momentum_buffer"])
    compare(problem, ours, problem.in_torch(params, ByItsSingularValues(params.values(), **variant)))


LAMB = {"exp_avg": "mu", "exp_avg_sq": "nu"}
ADEMAMIX = {"m1": "m1", "m2": "m2", "nu": "nu"}


@pytest.mark.parametrize(
    ("rule", "reference", "states", "fixed", "settings"),
    [
        case("lamb", optax.lamb, LAMB),
        case("lamb", optax.lamb, LAMB, **TUNED),
        case("ademamix", optax.contrib.ademamix, ADEMAMIX),
        case("ademamix", optax.contrib.ademamix, ADEMAMIX, **TUNED | {"betas": (0.8, 0.95, 0.99)}, eps_root=1e-6),
        case("ademamix", optax.contrib.ademamix, ADEMAMIX, {"alpha": lambda step: step / 8}, alpha="step / 8"),
    ],
)
def test_optax_optimizer(compare, rule, reference, states, fixed, settings):
    problem = Problem()
    theirs = settings | fixed
    betas = {f"b{n}": beta for n, beta in enumerate(theirs.pop("betas", []), 1)}
    optimizer = reference(theirs.pop("lr", 1e-3), **betas, **theirs)
    ours = problem.ours({"optimizer": {"rule": rule, **settings}}, list(states))
    compare(problem, ours, problem.in_optax(optimizer, states))


@pytest.mark.parametrize(
    ("rule", "clip"),
    [
        ("global_norm", lambda params: torch.nn.utils.clip_grad_norm_(params, 1.0)),
        ("value", lambda params: torch.nn.utils.clip_grad_value_(params, 1.0)),
    ],
    ids=["global_norm", "value"],
)
def test_clip(compare, rule, clip):
    problem = Problem()
    params = problem.parameters()
    optimizer = torch.optim.SGD(params.values(), momentum=0.5, foreach=False)
    ours = problem.ours({"optimizer": {"rule": "sgd", "momentum": 0.5}, "clip": {"rule": rule}}, ["momentum_buffer"])
    compare(problem, ours, problem.in_torch(params, optimizer, clip))
    norms = [torch.nn.utils.get_total_norm(map(torch.tensor, grads.values())).item() for grads in problem.grads]
    assert min(norms) < 1 < max(norms)
    assert [step["stats"].grad_norm for step in ours] == pytest.approx(norms, rel=TOLERANCE)


def test_agc(compare):
    problem = Problem({"wide": (12, 37), "tall": (30, 2)})
    optimizer = optax.chain(optax.adaptive_grad_clip(0.01, axis=1), optax.sgd(1.0))
    ours = problem.ours({"optimizer": {"rule": "sgd", "lr": 1}, "clip": {"rule": "agc"}})
    compare(problem, ours, problem.in_optax(optimizer, {}))


@pytest.mark.parametrize(
    ("schedule", "name", "settings"),
    [
        ({"rule": "constant"}, "constant_with_warmup", {}),
        ({"rule": "linear", "steps": STEPS}, "linear", {}),
        ({"rule": "cosine", "steps": STEPS}, "cosine", {}),
        ({"rule": "cosine", "steps": STEPS, "min_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (
            {"rule": "wsd", "steps": STEPS, "decay": 20},
            "warmup_stable_decay",
            {"num_decay_steps": 20, "decay_type": "linear"},
        ),
    ],
    ids=["constant", "linear", "cosine", "cosine-min_ratio", "wsd"],
)
def test_schedule(record_property, schedule, name, settings):
    problem = Problem()
    optimizer = torch.optim.SGD(problem.parameters().values(), lr=1.0)
    scheduler = transformers.get_scheduler(name, optimizer, 7, STEPS, settings)
    ours = problem.ours({"optimizer": {"rule": "sgd", "lr": 1}, "schedule": {"warmup": 7, **schedule}})
    found = error([step["stats"].lr for step in ours], [scheduler.lr_lambdas[0](step) for step in range(STEPS)])
    assert found <= TOLERANCE
    record_property("error", found)


@pytest.mark.parametrize("warmup", [0, 1, 7])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("constant_with_warmup", {}),
        ("linear", {}),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {}),
        ("polynomial", {"lr_end": 0.1, "power": 2.5}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 20}),
        ("cosine_with_min_lr", {"min_lr": 0.1}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1, "num_cycles": 1}),
        ("cosine_warmup_with_min_lr", {"min_lr": 0.1}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.3}),
        ("warmup_stable_decay", {"num_decay_steps": 20, "warmup_type": "1-sqrt", "min_lr_ratio": 0.2}),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 9, "num_stable_steps": 5, "warmup_type": "cosine", "decay_type": "1-sqrt"},
        ),
        ("warmup_stable_decay", {"num_decay_steps": 0, "num_stable_steps": 5, "decay_type": "linear"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_schedule_by_transformers_name_and_keys(name, settings, warmup):
    problem = Problem({"vector": (2,)})
    scheduler = transformers.get_scheduler(
        name, torch.optim.SGD(problem.parameters().values(), 0.5), warmup, STEPS, settings
    )
    length = {} if name in ("constant_with_warmup", "inverse_sqrt") else {"num_training_steps": STEPS}
    schedule = {"rule": name, "num_warmup_steps": warmup, **length, **settings}
    ours = problem.ours({"optimizer": {"rule": "sgd", "lr": 0.5}, "schedule": schedule})
    expected = [0.5 * scheduler.lr_lambdas[0](step) for step in range(STEPS)]
    assert [step["stats"].lr for step in ours] == pytest.approx(expected, abs=1e-12)
