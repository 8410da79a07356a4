"""One loss scale for several optimizers."""

import copy
import pickle
import random
from contextlib import nullcontext

import pytest
import torch
from common import INF, ones, optimizer
from pytest import approx
from recipe_optim import RecipeError, RecipeWarning

pytestmark = pytest.mark.usefixtures("device")
SCALER = {"init": 1024, "growth_interval": 2}


def pair(**second):
    opts = [optimizer([ones(1)], "sgd", scaler=SCALER), optimizer([ones(1)], "sgd", **second)]
    opts[1].share_scaler(opts[0])
    return opts


def weight(opt):
    return opt.param_groups[0]["params"][0]


def one_round(opts, grads, scaling=0):
    opts[scaling].scale(sum(weight(opt) * grad for opt, grad in zip(opts, grads, strict=True)).sum()).backward()
    for opt in opts:
        opt.step()
        opt.zero_grad()


@pytest.mark.parametrize("second", [{}, {"scaler": SCALER}, {"scaler": {"init": 4}}])
def test_each_skips_on_its_own_overflow(second):
    opts = pair(**second)
    one_round(opts, [INF, 1])
    assert [(opt.stats().skipped, opt.stats().scale) for opt in opts] == [(True, 512), (False, 512)]
    one_round(opts, [1, 1])
    assert [weight(opt).item() for opt in opts] == approx([0.9, 0.8])


@pytest.mark.parametrize("second", [{"scaler": SCALER}, {}])
def test_two_that_do_not_share_are_told_to(second):
    opts = [optimizer([ones(1)], "sgd", scaler=SCALER), optimizer([ones(1)], "sgd", **second)]
    with pytest.warns(RecipeWarning, match="share_scaler"):
        one_round(opts, [1, 1])


def test_an_optimizer_with_a_loss_of_its_own_is_not():
    first, second = optimizer([ones(1)], "sgd", scaler=SCALER), optimizer([ones(1)], "sgd")
    for _ in range(2):
        first.scale((weight(first) + weight(second)).sum()).backward()
        first.step()
        second.zero_grad()
        weight(second).sum().backward()
        second.step()
    assert weight(second).item() == approx(0.8)


@pytest.mark.parametrize("losses", ["one", "one each"])
def test_three_follow_one_grad_scaler(device, losses):
    rng, opts = random.Random(0), [*pair(), optimizer([ones(1)], "sgd")]
    opts[2].share_scaler(opts[1])
    peers = [torch.optim.SGD([ones(1)], 0.1) for _ in opts]
    scaler = torch.amp.GradScaler(device, 1024, growth_interval=2)
    for _ in range(40):
        grads = [INF if rng.random() < 0.1 else rng.uniform(-1, 1) for _ in opts]
        if losses == "one":
            one_round(opts, grads, rng.randrange(3))
        for opt, peer, grad in zip(opts, peers, grads, strict=True):
            if losses != "one":
                one_round([opt], [grad])
            scaler.scale((weight(peer) * grad).sum()).backward()
            scaler.step(peer)
            peer.zero_grad()
        scaler.update()
        assert [opt.stats().scale for opt in opts] == [scaler.get_scale()] * 3
        assert [weight(opt).item() for opt in opts] == approx([weight(peer).item() for peer in peers], abs=1e-6)


@pytest.mark.parametrize("loop", ["losses first", "one after the other", "one backward pass"])
def test_a_member_that_sits_out_rounds_follows_a_grad_scaler(device, loop):
    def run(opts, scale, step, update):
        rng, trace = random.Random(1), []
        for n in range(30):
            # The rarer one goes first.
            turns = [(opt, INF if rng.random() < 0.2 else 1) for opt in opts[n % 3 > 0 :]]
            losses = (scale(opt, (weight(opt) * grad).sum()) for opt, grad in turns)
            if loop == "one backward pass":
                sum(losses).backward()
            elif loop == "losses first":
                for loss in losses:
                    loss.backward()
            for opt, _ in turns:
                if loop == "one after the other":
                    next(losses).backward()
                step(opt)
                opt.zero_grad()
            trace += [update(), *(weight(opt).item() for opt in opts)]
        return trace

    opts, scaler = pair(), torch.amp.GradScaler(device, 1024, growth_interval=2)
    ours = run(opts, lambda opt, loss: opt.scale(loss), lambda opt: opt.step(), lambda: opts[0].stats().scale)
    peers = [torch.optim.SGD([ones(1)], 0.1) for _ in opts]
    theirs = run(peers, lambda _, loss: scaler.scale(loss), scaler.step, lambda: scaler.update() or scaler.get_scale())
    assert ours == approx(theirs, abs=1e-6)


@pytest.mark.parametrize("is_late", [False, True])
def test_gradients_that_outlast_a_round_keep_their_value(is_late):
    fast, slow = pair()
    waiting = slow.scale(weight(slow).sum())
    if not is_late:
        waiting.backward()
    for grad in (INF, INF, 1):
        fast.scale((weight(fast) * grad + weight(slow)).sum()).backward()
        fast.step()
        fast.zero_grad()
    if is_late:
        waiting.backward()
    slow.step()
    assert (weight(fast).item(), weight(slow).item(), slow.live.scale.item()) == approx((0.9, 0.6, 256))


@pytest.mark.parametrize(
    ("call", "scale"),
    [
        (lambda first, _: first.set("scaler.growth_interval", 1), 512),
        (lambda first, _: first.load_state_dict(first.state_dict()), 512),
        (lambda first, _: first.load_state_dict(first.scaler_state_dict() | {"scale": 8.0}), 8),
        (lambda first, second: second.share_scaler(first), 512),
        (lambda first, _: torch.no_grad()(first.scale)(weight(first).sum()), 512),
    ],
)
def test_a_call_between_two_steps(call, scale):
    first, second = pair()
    first.scale((weight(first) * INF + weight(second)).sum()).backward()
    first.step()
    call(first, second)
    second.step()
    assert (weight(second).item(), second.stats().scale) == (approx(0.9), scale)


def test_gradients_from_before_the_sharing():
    first, second = (optimizer([ones(1)], "sgd", scaler={"init": scale}) for scale in (1024, 4))
    second.scale(weight(second).sum()).backward()
    second.share_scaler(first)
    second.step()
    assert weight(second).item() == approx(0.9)


def test_one_that_joins_the_loss_late_is_told_to_share():
    first, second = optimizer([ones(1)], "sgd", scaler=SCALER), optimizer([ones(1)], "sgd")
    for _ in range(3):
        one_round([first], [1])
    with pytest.warns(RecipeWarning, match="share_scaler"):
        one_round([first, second], [1, 1])


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("reaches_both", [False, True])
def test_two_scalers_are_told_to_share_if_a_loss_reaches_both(passes, reaches_both):
    first, second = (optimizer([ones(1)], "sgd", scaler={"init": scale}) for scale in (1024, 4))
    losses = [first.scale((weight(first) + (weight(second) if reaches_both else 0)).sum())]
    losses.append(second.scale(weight(second).sum()))
    for loss in losses if passes == 2 else [sum(losses)]:
        loss.backward()
    first.step()
    with pytest.warns(RecipeWarning, match="share_scaler") if reaches_both else nullcontext():
        second.step()
    assert reaches_both or weight(second).item() == approx(0.9)


def reloaded(opts, shares_first):
    new = pair() if shares_first else [optimizer([ones(1)], "sgd", scaler=own) for own in (SCALER, False)]
    for old, opt in zip(opts, new, strict=True):
        weight(opt).data.copy_(weight(old))
        opt.load_state_dict(copy.deepcopy(old.state_dict()))
    if not shares_first:
        new[1].share_scaler(new[0])
    return new


@pytest.mark.parametrize(
    "resume",
    [
        lambda opts: reloaded(opts, True),
        lambda opts: reloaded(opts, False),
        lambda opts: pickle.loads(pickle.dumps(opts)),
        copy.deepcopy,
    ],
)
def test_it_survives_a_checkpoint(resume):
    opts = pair()
    one_round(opts, [1, INF])
    one_round(opts, [1, 1])
    resumed = resume(opts)
    one_round(resumed, [1, 1])
    assert [(opt.stats().scale, weight(opt).item()) for opt in resumed] == [(1024, approx(0.7)), (1024, approx(0.8))]
    assert [opt.stats().scale for opt in opts] == [512, 512]


def test_a_setting_holds_for_all():
    opts = pair()
    opts[1].set("scaler.backoff", 0.25)
    one_round(opts, [INF, 1])
    assert (opts[0].recipe["scaler"]["backoff"], opts[0].stats().scale) == (0.25, 256)


def test_what_cannot_be_shared():
    scaled, plain = optimizer([ones(1)], scaler=True), optimizer([ones(1)])
    for other, message in [(scaled, "same one"), (plain, r"no \[scaler\]"), (torch.optim.SGD([ones(1)]), "SGD")]:
        with pytest.raises(RecipeError, match=message):
            scaled.share_scaler(other)
    plain.share_scaler(scaled)
    with pytest.raises(RecipeError, match="shared"):
        plain.set("scaler", False)
