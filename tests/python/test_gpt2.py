"""A tiny GPT-2 under fp16 autocast, beside the usual four parts."""

import copy

import torch
import transformers
from pytest import approx
from recipe_optim import RecipeOptimizer

STEPS, SCALE, INTERVAL = 100, 2.0**24, 10


def test_the_same_run_as_grad_scaler_clip_and_adamw(device):
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": 64}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    twin = copy.deepcopy(model)
    batches = (torch.randint(64, (STEPS, 4, 1)) + torch.arange(16)) % 64

    def loss_of(net, batch):
        with torch.autocast(device, torch.float16):
            return net(batch, labels=batch).loss

    scaling = {"init": SCALE, "cap": 2.0**30, "growth_interval": INTERVAL}
    opt, losses = RecipeOptimizer(model, "adam_fp16", steps=STEPS, scaler=scaling), []
    for batch in batches:
        opt.scale(loss := loss_of(model, batch)).backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())

    groups = [
        {"params": [p for p in twin.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in twin.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95))
    scheduler = transformers.get_cosine_schedule_with_warmup(adamw, 20, STEPS)
    scaler = torch.amp.GradScaler(device, SCALE, growth_interval=INTERVAL)
    for batch, ours, our_loss in zip(batches, opt.history(), losses, strict=True):
        scaler.scale(loss := loss_of(twin, batch)).backward()
        scaler.unscale_(adamw)
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        scaler.step(adamw)
        scaler.update()
        adamw.zero_grad()
        assert (ours.skipped, ours.scale) == (not norm.isfinite(), scaler.get_scale())
        # One unit in fp16's last place.
        assert our_loss == approx(loss.item(), rel=2**-10)
        if not ours.skipped:
            assert (ours.grad_norm, ours.lr) == (approx(norm.item(), rel=2**-10), approx(scheduler.get_last_lr()[0]))
            scheduler.step()
    assert any(stats.skipped for stats in opt.history()[20:]) and losses[-1] < losses[0] - 0.5
