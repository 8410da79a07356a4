"""Muon and Adafactor on whole models: beside their peers, from their state dicts, and over shards."""

import copy
from unittest import mock

import pytest
import timm
import torch
import torch.distributed as dist
import transformers
from common import INF, MODES, bits, custom, loss_of, network, step, train, whole
from processes import on_ranks
from recipe_optim import RecipeError, RecipeOptimizer, RecipeWarning
from test_fsdp import llama, take_gradients
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

VECTORS = [{"max_ndim": 1, "rule": "adamw"}]


def tables(rule, **settings):
    return {"optimizer": {"rule": rule, **settings}, "group": VECTORS if "muon" in rule else []}


def peer_steps(model, peers, batches):
    for batch in batches:
        model.zero_grad()
        loss_of(model, batch).backward()
        # These gradients have a low rank, and Muon in bf16 would fill the rest with its rounding.
        with mock.patch.object(torch, "bfloat16", torch.float32):
            for peer in peers:
                peer.step()


def muon_and_adamw(model):
    by_kind = [[p for p in model.parameters() if (p.ndim == 2) == is_matrix] for is_matrix in (True, False)]
    return [torch.optim.Muon(by_kind[0], lr=0.02, momentum=0.9), torch.optim.AdamW(by_kind[1], lr=3e-3)]


@pytest.mark.parametrize("shape", [(16, 48), (200, 64), (130, 130)])
def test_the_update_in_bf16_is_torchs_within_its_own_rounding(device, shape):
    ours, theirs = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
    theirs.grad = torch.randn(shape)
    step(RecipeOptimizer([ours], {"optimizer": {"rule": "muon"}}), {ours: theirs.grad.clone()})
    torch.optim.Muon([theirs]).step()
    assert (ours - theirs).norm() / theirs.norm() < 0.02


@pytest.mark.filterwarnings("ignore::recipe_optim.RecipeWarning")
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    ("rule", "peers"),
    [
        ("muon", muon_and_adamw),
        ("adafactor", lambda model: [torch.optim.Adafactor(model.parameters(), lr=0.05, d=1.2)]),
        ("adafactor_hf", lambda model: [transformers.Adafactor(model.parameters(), eps=(1e-20, 0.1))]),
    ],
)
def test_a_peers_state_dict_goes_on(device, keeps, rule, peers):
    theirs = network()
    peers = peers(theirs)
    peer_steps(theirs, peers, range(3))
    start, model = copy.deepcopy(theirs), copy.deepcopy(theirs)
    # With kept groups, each rule's numbers need a group of their own.
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    given = groups if keeps and rule == "muon" else model
    opt = RecipeOptimizer(given, tables(rule), precision={"casts": False}, keep_groups=keeps)
    for peer in peers:
        opt.load_state_dict(copy.deepcopy(peer.state_dict()))
    peer_steps(theirs, peers, [3])
    train(model, opt, [3])
    for own, other, before in zip(model.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (own - other).norm() <= 1e-3 * (other - before).norm()


def test_one_rules_state_dict_leaves_a_shared_groups_rate():
    model = network()
    peer_steps(model, peers := muon_and_adamw(model), [0])
    opt = RecipeOptimizer(model, tables("muon", lr=3e-3, momentum=0.9), keep_groups=True)
    with pytest.warns(RecipeWarning, match="`lr` is 0.02 for .* also serves another rule"):
        opt.load_state_dict(peers[0].state_dict())
    assert opt.param_groups[0]["lr"] == 3e-3


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "Rprop"])
def test_torch_goes_on_from_an_export(name):
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(4, 6), (3, 2) if name == "Muon" else (3,)]]
    opt = RecipeOptimizer(ours, {"optimizer": {"rule": name, "lr": 0.05}})
    step(opt, {p: torch.randn_like(p) for p in ours})
    theirs = copy.deepcopy(ours)
    peer = getattr(torch.optim, name)(theirs)
    peer.load_state_dict(opt.torch_state_dict())
    for own, other in zip(ours, theirs, strict=True):
        own.grad = other.grad = torch.randn_like(own)
    opt.step()
    peer.step()
    assert_close(ours, theirs, rtol=0, atol=3e-3 if name == "Muon" else 1e-6)


def test_a_word_cannot_be_hidden():
    for body in ("state fast; fast = grad", "let fast = 1"):
        with pytest.raises(RecipeError, match="`fast` is a word"):
            custom(network(), f"{body}; param = param - (mode == fast)", "lr = 1, mode = fast in {fast, slow}")


def test_a_state_dict_of_neither_rules_parameters_is_refused():
    model = network()
    peer = torch.optim.Muon([model[0].weight])
    peer_steps(model, [peer], [0])
    with pytest.raises(ValueError, match="parameter"):
        RecipeOptimizer(model, tables("muon")).load_state_dict(peer.state_dict())


def test_torchs_epsilon_for_16_bit_weights_gets_a_warning():
    model = network(torch.bfloat16)
    peer = torch.optim.Adafactor(model.parameters())
    peer_steps(model, [peer], [0])
    with pytest.warns(RecipeWarning, match="0.00781 for torch.bfloat16"):
        RecipeOptimizer(model, tables("adafactor")).load_state_dict(peer.state_dict())


@pytest.mark.parametrize("keeps", [False, True])
def test_a_pair_of_epsilons_in_a_group_is_read(keeps):
    weights = [nn.Parameter(torch.zeros(2, 2)) for _ in range(2)]
    groups = [{"params": weights[:1], "eps": (1e-30, 0.5)}, {"params": weights[1:]}]
    opt = RecipeOptimizer(groups, tables("adafactor"), keep_groups=keeps)
    step(opt, dict.fromkeys(weights, 1))
    assert [weight[0, 0].item() for weight in weights] == pytest.approx([-5e-3, -1e-5])
    assert "eps" not in opt.param_groups[0]


@pytest.mark.parametrize(
    ("recipe", "dtype", "settings"),
    [
        ("muon_fp16", torch.float16, {"precision": {"state": "int8"}}),
        ("muon_bf16", torch.bfloat16, {"optimizer": {"rule": "normuon"}, "reset": {"every": 4}}),
        ("adafactor_bf16", torch.bfloat16, {}),
    ],
)
def test_a_resumed_run_has_the_same_bits_in_every_mode(device, recipe, dtype, settings):
    def run(mode, sittings):
        model, saved = network(dtype), None
        for batches in sittings:
            opt = RecipeOptimizer(model, recipe, steps=20, schedule={"warmup": 1}, step=MODES.get(mode, {}), **settings)
            if saved:
                opt.load_state_dict(saved)
            train(model, opt, batches, overflow=[1])
            saved = copy.deepcopy(opt.state_dict())
        assert opt.stats().applied == 6
        return bits(opt)

    expected = run(None, [range(7)])
    for mode in [None, *(["offload", "eager+release"] if device == "cpu" else [])]:
        assert run(mode, [range(3), range(3, 7)]) == expected, mode


@pytest.mark.parametrize("rule", ["muon", "adafactor"])
def test_channels_last_filters_get_the_same_step(device, rule):
    values, grad = torch.randn(2, 6, 4, 3, 2)
    plain, last = nn.Parameter(values.clone()), nn.Parameter(values.contiguous(memory_format=torch.channels_last))
    recipe = {"optimizer": {"rule": rule}, "precision": {"casts": False}}
    step(RecipeOptimizer([plain], recipe), {plain: grad})
    step(RecipeOptimizer([last], recipe), {last: grad.contiguous(memory_format=torch.channels_last)})
    assert_close(last, plain)


def test_a_vector_is_refused_with_a_remedy():
    with pytest.raises(RecipeError, match=r"(?s)`0.bias` has fewer than two axes.*max_ndim = 1"):
        RecipeOptimizer(network(), {"optimizer": {"rule": "muon"}})


def hugging_face(kind, head, **sizes):
    return lambda: getattr(transformers, f"AutoModelFor{head}").from_config(
        transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **sizes)
    )


@pytest.mark.parametrize(
    "build",
    [
        hugging_face("gpt2", "CausalLM"),
        hugging_face("llama", "CausalLM"),
        hugging_face("llama", "SequenceClassification"),
        hugging_face("gpt_neox", "CausalLM"),
        hugging_face("bert", "MaskedLM", tie_word_embeddings=False),
        hugging_face("t5", "Seq2SeqLM"),
        hugging_face("vit", "ImageClassification"),
        lambda: timm.create_model("vit_tiny_patch16_224"),
        lambda: timm.create_model("resnet18"),
        lambda: timm.create_model("resmlp_12_224"),
        lambda: timm.create_model("convnext_atto"),
        lambda: timm.create_model("swin_tiny_patch4_window7_224"),
    ],
)
def test_the_recipe_sorts_a_whole_model(build):
    with torch.device("meta"):
        model = build()
    # The sorting goes by names and the number of axes, so tiny tensors stand in.
    named = dict(model.named_parameters())
    params = {name: nn.Parameter(torch.ones([2] * p.ndim, dtype=torch.bfloat16)) for name, p in named.items()}
    opt = RecipeOptimizer(params, "muon_bf16", steps=100)
    step(opt, dict.fromkeys(params.values(), 1))

    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d | transformers.Conv1D)]
    hidden = {id(layer.weight) for layer in layers[:-1]}
    first_layer = [name for name in named if "patch_embed" in name]
    expected = {name for name, p in named.items() if id(p) in hidden and name not in first_layer}
    assert {name for name, p in params.items() if "momentum_buffer" in opt.state[p]} == expected
    assert "muon" in opt.explain() and "adamw" in opt.explain()


def sharded_run(rank, rule, mode):
    """Halfway, the state goes through a distributed checkpoint's state dict. The gradients are an untrained twin's."""
    model, twin = llama(torch.float32, "cpu", dist.is_initialized()), llama(torch.float32, "cpu", False)
    recipe = tables(rule, lr=0.01) | {"clip": {"rule": "global_norm"}, "precision": {"casts": False}, "step": mode}
    opt = None
    for batches in (range(3), range(3, 5)):
        saved = opt and get_optimizer_state_dict(model, opt)
        opt = RecipeOptimizer(model, recipe)
        if saved:
            set_optimizer_state_dict(model, opt, saved)
        for batch in batches:
            tokens = (torch.arange(24).view(2, 12) * (batch + 1)) % 61
            twin.zero_grad()
            for each in (model, twin):
                (each(tokens, labels=tokens).loss * (INF if batch == 1 else 1)).backward()
            take_gradients(model, twin)
            opt.step()
            opt.zero_grad()
    assert opt.stats().applied == 4
    return {name: whole(p) for name, p in model.named_parameters()}


CASES = [("muon", {"scratch": 20_000}), ("normuon", {"offload": True}), ("came", {}), ("adafactor", {})]


def sharded_runs(rank):
    return [sharded_run(rank, *case) for case in CASES]


def test_fsdp_gives_the_unsharded_result():
    expected = sharded_runs(0)
    for found in on_ranks(3, sharded_runs):
        assert_close(found, expected, rtol=1e-4, atol=2e-6)


def thin_run(rank):
    """Two rows on three ranks leave a shard empty."""
    torch.manual_seed(0)
    results = []
    for rule in ("normuon", "adafactor"):
        model = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 7))
        if dist.is_initialized():
            torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,)))
        opt = RecipeOptimizer(model, tables(rule), precision={"casts": False})
        for _ in range(3):
            model(torch.randn(4, 5)).square().mean().backward()
            opt.step()
            opt.zero_grad()
        results.append([whole(p) for p in model.parameters()])
    return results


def test_an_empty_shard_takes_part():
    assert_close(on_ranks(3, thin_run), [thin_run(0)] * 3, rtol=1e-4, atol=1e-5)
