"""`recipe run --model` on several ranks."""

import json
import os
import re
import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
from commands import HUGE_SCALE, LIMIT, RELORA, desk_fixture  # noqa: F401

FAST = "--data text.txt --set schedule.warmup=1 --set optimizer.lr=0.01 --batch 2"


def assert_same_training(desk, out, reference, tolerance):
    for key in ("skipped", "scale", "reset", "lr"):
        assert desk.metrics(out, key) == desk.metrics(reference, key)
    for key in ("loss", "grad_norm"):
        assert desk.metrics(out, key) == pytest.approx(desk.metrics(reference, key), rel=tolerance)
    assert desk.held_out_loss(f"{out}/model") == pytest.approx(desk.held_out_loss(f"{reference}/model"), rel=tolerance)


@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [("adam_fp32 --model gpt2", 1e-4), (f"{RELORA} --model llama --lora 3", 5e-3)],
    ids=["full", "relora"],
)
def test_ranks_train_what_one_process_would(desk, recipe, tolerance):
    flags = f"{recipe} {FAST} --steps 7"
    alone = desk.run(f"{flags} --out alone --accumulate 4")
    for out, how in [("DDP", ""), ("FSDP2", "--shard")]:
        summary = desk.run(f"{flags} --out {out} --accumulate 2 {how}", ranks=2)
        assert summary["device"] == f"cpu, 2 ranks with {out}"
        assert summary["tokens_per_step"] == alone["tokens_per_step"]
        assert summary["validation_loss"] == pytest.approx(alone["validation_loss"], rel=tolerance)
        assert_same_training(desk, out, "alone", tolerance)


@pytest.mark.parametrize(
    "recipe",
    [f"adam_fp16 {HUGE_SCALE}", f"{RELORA} --lora 1 --shard", "adam_8bit_bf16 --shard"],
    ids=["ddp", "relora", "8bit"],
)
def test_ranks_resume_exactly(desk, recipe):
    flags = f"{recipe} --model gpt2 {FAST} --steps 7 --resume"
    desk.run(f"{flags.removesuffix('--resume')} --out whole", ranks=2)
    desk.run(f"{flags.removesuffix('--resume')} --out parts --stop-after 5", ranks=2)
    desk.run(f"{flags} --out parts", ranks=2)
    assert desk.state("parts") == desk.state("whole")


def test_a_run_moves_between_numbers_of_ranks(desk):
    flags = f"adam_mini_bf16 --set precision.dtype=fp32 --model llama {FAST} --steps 6"
    desk.run(f"{flags} --out alone --accumulate 6")
    desk.run(f"{flags} --out moved --accumulate 3 --shard --stop-after 2", ranks=2)
    assert desk.run(f"{flags} --out moved --resume --shard --stop-after 2", ranks=3)["accumulate"] == 2
    desk.run(f"{flags} --out moved --resume")
    assert_same_training(desk, "moved", "alone", 1e-4)


def test_what_fails_on_every_rank_is_told_once(desk):
    desk.refused("adam_fp16 --model nobody/nothing", 1, "error: cannot load the model", ranks=2)
    desk.refused("adam_fp16", 2, "several ranks needs a --model", ranks=2)
    stall = "--set scaler.init=2^24 --set scaler.cap=2^24 --set step.max_skips=2"
    desk.refused(f"adam_fp16 --model llama {FAST} --out a --shard {stall}", 1, "stalled", ranks=2)
    assert desk.metrics("a", "skipped") == [True, True]
    desk.refused("adam_fp16 --model llama --out a", 2, "already holds a run", ranks=2)


def fail_in_the_third_attempt(rank):
    from recipe_optim import RecipeOptimizer
    from recipe_optim._train import launch

    def scale(opt, loss, inner=RecipeOptimizer.scale):
        if os.environ["RANK"] == str(rank) and opt.stats().step == 2:
            raise torch.OutOfMemoryError("out of memory")
        return inner(opt, loss)

    RecipeOptimizer.scale, launch._GRACE = scale, timedelta(seconds=0.5)


@pytest.mark.parametrize(("rank", "how"), [(0, ""), (1, "--shard")])
def test_no_rank_waits_for_one_that_has_failed(desk, rank, how):
    flags = f"adam_fp32 --model llama {FAST} --steps 4 --checkpoint-every 2 --out a {how}"
    ended = desk.launch(flags, ranks=2, sabotage=partial(fail_in_the_third_attempt, rank))
    assert [end.code for end in ended] == [1, 1]
    assert f"on rank {rank}: OutOfMemoryError" in ended[rank].err and "a smaller --batch" in ended[rank].err
    assert "saved at step 2" in ended[0].err
    assert desk.run(f"{flags} --resume", ranks=2)["attempts"] == 4


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["", "--shard"])
def test_one_rank_over_nccl(desk, how):
    desk.device, flags = "cuda", f"{RELORA} --model gpt2 --lora 2 {FAST} --steps 7"
    desk.run(f"{flags} --out alone")
    desk.run(f"{flags} --out rank --stop-after 5 {how}", ranks=1)
    desk.run(f"{flags} --out rank --resume {how}", ranks=1)
    assert_same_training(desk, "rank", "alone", 5e-3)


def test_torchrun(desk):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{launcher} --local-addr 127.0.0.1 -m recipe_optim run adam_fp16 --model llama {FAST} --steps 3 --shard"
    done = subprocess.run(
        [sys.executable, *command.split(), "--device", "cpu", "--json"],
        cwd=desk.folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=LIMIT,
        check=False,
    )
    assert done.returncode == 0 and done.stderr.count("Training ") == 1, done.stderr
    summary = json.loads(done.stdout)
    assert summary["ranks"] == 2 and len(summary["sample"]) >= 64
    assert desk.metrics("runs/adam_fp16", "step") == [1, 2, 3]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_rule_that_diverges_keeps_the_last_checkpoint(desk, ranks):
    """Only the last rank has weights of 0. Their state becomes infinite, and all weights stay finite."""

    def write(limit):
        rule = f"""optimizer mine(lr = 0.01) {{
            state v
            v = v + 1 / (if param == 0 then {limit} - step else 1)
            param = param - lr * sign(grad) * abs(param) / (1 + abs(v))
        }}"""
        (desk.folder / "mine.rule").write_text(rule)

    model = desk.model("llama")
    model.lm_head.weight.data[-1] = 0
    model.save_pretrained(desk.folder / "llama")
    (desk.folder / "mine.toml").write_text('[optimizer]\nrule = "mine.rule"\n')
    flags = "mine.toml --model llama --data text.txt --batch 2 --steps 10 --checkpoint-every 5 --out a"
    flags += " --shard" * bool(ranks)
    write(7)
    desk.refused(flags, 1, "`lm_head.weight` or its state infinite or NaN.\nThe checkpoint of step 5 is kept", ranks)
    assert all(tensor.isfinite().all() for tensor in desk.checkpoint("a").values())
    write(70)
    first, *_ = desk.launch(f"{flags} --resume", ranks)
    assert first.code == 0 and re.search("warning: .*`mine`", first.err), first.err
    assert desk.metrics("a", "step")[-1] == 10
