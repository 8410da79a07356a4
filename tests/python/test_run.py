"""`recipe run --model` in one process."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import HUGE_SCALE, LIMIT, RELORA, desk_fixture, save_model  # noqa: F401

ROOT = Path(__file__).parents[2]
FAST = "--data text.txt --set schedule.warmup=1 --set optimizer.lr=0.01"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request, desk):
    desk.device = request.param


def test_a_model_learns_and_opens_again(desk, each_device):
    summary = desk.run(f"adam_fp16 --model gpt2 --steps 25 --out a {FAST} {HUGE_SCALE}")
    assert summary["device"].startswith(desk.device) and summary["tokens_per_step"] == 8 * 32
    assert summary["parameters"] == summary["trained_parameters"] == desk.model("gpt2").num_parameters()
    assert summary["first_loss"] == pytest.approx(math.log(61), abs=0.1)
    assert summary["validation_loss"] < 2.5 and len(summary["sample"]) >= 4
    assert desk.held_out_loss("a/model") == pytest.approx(summary["validation_loss"], rel=2e-3)

    skips = desk.metrics("a", "skipped")
    assert skips[0] and desk.metrics("a", "offender")[0] and desk.metrics("a", "grad_norm")[0] is None
    assert desk.metrics("a", "attempt") == list(range(1, 26 + sum(skips)))
    report = (desk.folder / "a/report.html").read_text()
    assert report.count("<svg") == 4 and "nats per token" in report and "lr = 0.01" in report

    desk.run("adam_fp16 --data text.txt --steps 1 --out builtin")
    lines = [(desk.folder / out / "metrics.jsonl").read_text().splitlines()[0] for out in ("a", "builtin")]
    assert list(json.loads(lines[0])) == list(json.loads(lines[1]))
    desk.refused("adam_fp16 --out builtin --resume --model gpt2", 2, "it trained the built-in model")


def test_the_scale_and_accumulation_leave_the_gradient_alone(desk):
    desk.run(f"adam_fp32 --model llama --steps 3 --out whole {FAST}")
    desk.run(f"adam_fp32 --model llama --steps 3 --out parts --batch 2 --accumulate 4 --set scaler.init=512 {FAST}")
    assert desk.metrics("parts", "scale") == [512] * 3
    for key in ("loss", "grad_norm"):
        assert desk.metrics("parts", key) == pytest.approx(desk.metrics("whole", key), rel=1e-4)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        (f"adam_fp16 {HUGE_SCALE}", "--model gpt2 --accumulate 2 --batch 2"),
        ("adam_8bit_bf16", "--model llama --context 9"),
        (RELORA, "--model gpt2 --lora 2"),
    ],
    ids=["fp16", "8bit", "relora"],
)
def test_a_resumed_run_has_the_unbroken_runs_bits(desk, each_device, recipe, flags):
    flags += " --data text.txt --steps 10 --seed 7"
    whole = desk.run(f"{recipe} {flags} --out whole")
    assert not desk.run(f"{recipe} {flags} --out parts --stop-after 4")["finished"]
    desk.run(f"{recipe} --out parts --resume --stop-after 2")
    assert desk.run(f"{recipe} --out parts --resume")["sample"] == whole["sample"]
    assert desk.state("parts") == desk.state("whole")


def die_in_the_fifth_attempt():
    from recipe_optim import RecipeOptimizer

    def zero_grad(opt, inner=RecipeOptimizer.zero_grad):
        if opt.stats().step == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        inner(opt)

    RecipeOptimizer.zero_grad = zero_grad


def test_a_killed_run_resumes(desk):
    flags = "adam_mini_bf16 --model gpt2 --data text.txt --steps 6 --checkpoint-every 3"
    desk.refused(f"{flags} --out killed", -signal.SIGKILL, "", sabotage=die_in_the_fifth_attempt)
    assert desk.metrics("killed", "attempt") == [1, 2, 3, 4]
    desk.run(f"{flags} --out killed --resume")
    desk.run(f"{flags} --out whole")
    assert desk.state("killed") == desk.state("whole")


@pytest.mark.parametrize(
    ("model", "layer"), [("gpt2", "transformer.h.0.mlp.c_fc"), ("llama", "model.layers.0.mlp.up_proj")]
)
def test_relora_merges_at_the_reset_and_so_outgrows_its_rank(desk, model, layer):
    recipe = f"{RELORA} --set precision.dtype=fp32 --set optimizer.lr=0.03"
    start = desk.model(model).state_dict()

    def change():
        return {name: value - start[name] for name, value in desk.model("a/model").state_dict().items()}

    before = desk.run(f"{recipe} --model {model} --lora 2 --data text.txt --steps 12 --out a --stop-after 4")
    assert before["resets"] == 0 and all("lora_" in name for name in desk.checkpoint("a"))
    assert desk.held_out_loss("a/model") == pytest.approx(before["validation_loss"], rel=1e-5)
    assert torch.linalg.matrix_rank(change()[f"{layer}.weight"], atol=1e-5) == 2

    # The reset's step has a rate of 0, so it shows the merge alone: fresh adapters, and the same function.
    first = desk.checkpoint("a")[f"model/{layer}.lora_A.default.weight"].clone()
    after = desk.run(f"{recipe} --out a --resume --stop-after 1")
    assert after["resets"] == 1 and after["validation_loss"] == pytest.approx(before["validation_loss"], rel=1e-5)
    assert not desk.checkpoint("a")[f"model/{layer}.lora_B.default.weight"].any()
    assert not torch.allclose(desk.checkpoint("a")[f"model/{layer}.lora_A.default.weight"], first, atol=0.1)

    assert desk.run(f"{recipe} --out a --resume")["validation_loss"] < before["validation_loss"]
    assert [step for step, reset in enumerate(desk.metrics("a", "reset")) if reset] == [4, 8]
    assert torch.linalg.matrix_rank(change()[f"{layer}.weight"], atol=1e-5) == 6
    assert all(value.any() == bool(re.search(r"(c_\w+|proj)\.weight", name)) for name, value in change().items())


def test_a_stall_keeps_the_run(desk):
    flags = "adam_fp16 --model llama --data text.txt --steps 3"
    desk.refused(f"{flags} --out a --set scaler.init=2^24 --set scaler.cap=2^24 --set step.max_skips=2", 1, "stalled")
    assert desk.metrics("a", "skipped") == [True, True]
    assert "Failed at step 0 of 3" in (desk.folder / "a/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "fatal", "finding", "ranks"),
    [
        ("adam_bf16", "1e-3+(step>=2)*1e9", "has reached", None),
        ("adam_fp16 --lora 2", "1e9", "has reached", None),
        ("adam_fp32 --shard", "1e-3+(step>=2)*100", "its loss is", 2),
    ],
    ids=["huge", "adapters", "sharded"],
)
def test_a_dead_model_replaces_neither_the_checkpoint_nor_the_model(desk, flags, fatal, finding, ranks):
    flags += " --model llama --data text.txt --steps 4 --batch 2 --checkpoint-every 1 --set schedule=false"
    desk.run(f"{flags} --out a --stop-after 2 --set optimizer.lr=1e-3", ranks)
    before = desk.state("a")
    desk.refused(f"{flags} --out a --resume --retune --set optimizer.lr={fatal}", 1, finding, ranks)
    assert [name for name, held in desk.state("a").items() if held != before[name]] == ["metrics.jsonl"]
    assert "has diverged" in (desk.folder / "a/report.html").read_text()

    desk.run(f"{flags} --out a --resume --change optimizer.lr=1e-3", ranks)
    desk.run(f"{flags} --out whole --set optimizer.lr=1e-3", ranks)
    assert desk.state("a") == desk.state("whole")


def test_only_the_same_run_is_resumed(desk):
    desk.run("adam_fp32 --model llama --data text.txt --steps 2 --out a --stop-after 1")
    before = desk.state("a")
    save_model(desk.folder / "other", "llama", seed=1)
    for flags, reason in [
        ("--model llama", "already holds a run"),
        ("--resume --model other", "other weights"),
        ("--resume --lora 2", "--lora was left out, not 2"),
        ("--resume --context 8", "--context was 32, not 8"),
        ("--resume --batch 3", "its steps take 8 windows"),
        ("--overwrite --model a/model", "which the run starts from"),
    ]:
        desk.refused(f"adam_fp32 --out a {flags}", 2, reason)
        assert desk.state("a") == before

    (desk.folder / "llama").rename(desk.folder / "moved")
    desk.refused("adam_fp32 --out a --resume", 1, "llama does not exist")
    assert desk.run("adam_fp32 --out a --resume --model moved --batch 2")["accumulate"] == 4
    desk.run("adam_fp32 --out a --overwrite --steps 1")
    assert sorted(path.name for path in (desk.folder / "a").iterdir()) == [
        "checkpoint.safetensors",
        "metrics.jsonl",
        "recipe.toml",
        "report.html",
        "summary.json",
        "timeline.jsonl",
    ]


def hide_peft():
    sys.modules["peft"] = None


def test_bad_input_is_refused_before_anything_is_written(desk):
    (desk.folder / "short.txt").write_text("Crêpe 1 is ready.")
    shutil.copytree(desk.folder / "gpt2", desk.folder / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree(desk.folder / "gpt2", desk.folder / "mine/model")
    (desk.folder / "mine/model/model.safetensors").write_bytes(b"cut short")
    for flags, code, reason in [
        ("--model nobody/nothing", 1, "cannot load the model nobody/nothing"),
        ("--model text.txt", 1, "no folder with a config.json"),
        ("--model mine/model", 1, "cannot load the model"),
        ("--model mute", 1, "tokenizer"),
        ("--model gpt2 --data short.txt", 1, "short.txt is too short"),
        ("--model gpt2 --context 33", 2, "at most 32 tokens"),
        ("--model gpt2 --lora 33", 2, "a rank above 32"),
        ("--model gpt2 --shard", 2, "torchrun"),
        ("--model gpt2 --out mine --overwrite", 2, "which no run has written"),
        ("--model gpt2 --set group.0.max_ndim=2 --set group.0.frozen=true", 1, "trainable"),
        *([] if torch.cuda.is_available() else [("--model gpt2 --device cuda", 1, "finds no GPU")]),
    ]:
        desk.refused(f"adam_fp16 {flags}", code, reason)
    desk.refused("adam_fp16 --model gpt2 --lora 2", 1, "pip install peft", sabotage=hide_peft)
    assert not (desk.folder / "runs").exists()


def test_the_binary_hands_over_to_python(desk):
    desk.run("adam_fp32 --model gpt2 --data text.txt --steps 2 --stop-after 1")
    command = [ROOT / "target/debug/recipe", "run", "adam_fp32", "--resume", "--device", "cpu"]
    done = subprocess.run(command, cwd=desk.folder, capture_output=True, text=True, timeout=LIMIT, check=False)
    assert done.returncode == 0 and "Resuming at step 1 of 2" in done.stderr, done.stderr
    assert "Finished at step 2" in done.stdout and "runs/adam_fp32/model" in done.stdout


def test_the_relora_example_learns_through_its_resets(desk):
    command = [sys.executable, ROOT / "examples/relora.py", "llama", "text.txt", "--steps", "60", "--cycle", "20"]
    done = subprocess.run(command, cwd=desk.folder, capture_output=True, text=True, timeout=LIMIT, check=False)
    assert done.returncode == 0 and "RecipeWarning" not in done.stderr, done.stderr
    assert re.findall(r"step (\d+) .* reset True", done.stdout) == ["20", "40"]
    assert desk.held_out_loss("relora-model") < desk.held_out_loss("llama") - 0.05
    trained, start = (desk.model(path).model.layers[0].mlp.up_proj.weight for path in ("relora-model", "llama"))
    assert torch.linalg.matrix_rank(trained - start, atol=1e-6) > 16
