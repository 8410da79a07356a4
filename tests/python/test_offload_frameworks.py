"""The modes of `[step]` in Trainer, Accelerate, Lightning and the commands."""

import json
import os
import signal
import subprocess
import sys

import pytest
import test_accelerate
import test_lightning
import test_trainer
import transformers
from commands import HUGE_SCALE, desk_fixture  # noqa: F401
from common import MODES, OFFLOADED, bits
from frameworks import STEPS, assert_eventful, isolated_accelerate, plain_run
from recipe_optim import RecipeError, RecipeOptimizer
from test_offload import numbers

pytestmark = test_lightning.pytestmark

#: It acts on some steps, and leaves the previews of others standing.
CLIP = {"rule": "global_norm", "max_norm": 4.5}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with isolated_accelerate():
        yield


def in_trainer(accumulate, **keywords):
    return test_trainer.trained(test_trainer.new_trainer(gradient_accumulation_steps=accumulate), **keywords)


def in_accelerate(accumulate, **keywords):
    return test_accelerate.Loop(accumulate=accumulate, **keywords).run()


def in_lightning(accumulate, **keywords):
    trainer = test_lightning.new_trainer(accumulate_grad_batches=accumulate)
    return test_lightning.fit(trainer, test_lightning.Module(**keywords))


each_framework = pytest.mark.parametrize("run", [in_trainer, in_accelerate, in_lightning])


@each_framework
@pytest.mark.parametrize("mode", OFFLOADED)
def test_an_offloaded_run_with_accumulation_is_the_plain_loops(run, mode, monkeypatch):
    wanted, passes, inner = plain_run(4, clip=CLIP, step=MODES["offload"]), [], RecipeOptimizer.accumulating
    assert_eventful(wanted)
    monkeypatch.setattr(RecipeOptimizer, "accumulating", lambda opt: passes.append(0) or inner(opt))
    got = run(4, clip=CLIP, step=MODES[mode])
    assert (bits(got), numbers(got)) == (bits(wanted), numbers(wanted))
    assert len(passes) == 3 * STEPS
    stands = ["eager" in mode and not stats.skipped and stats.grad_norm < CLIP["max_norm"] for stats in got.history()]
    assert [stats.previewed for stats in got.history()] == [4 * is_used for is_used in stands]
    assert "eager" not in mode or 0 < sum(stands) < got.stats().applied


@each_framework
def test_release_alone_is_the_plain_loops_and_refuses_accumulation(run):
    keywords = {"clip": False, "step": MODES["release"]}
    got, wanted = run(1, **keywords), plain_run(**keywords)
    assert (bits(got), numbers(got)) == (bits(wanted), numbers(wanted))
    with pytest.raises(RecipeError, match=r"cannot accumulate.*step\.offload"):
        run(2, **keywords)


@pytest.mark.parametrize("run", [in_trainer, in_lightning])
def test_a_finished_run_leaves_later_backward_passes_alone(run):
    opt = run(1, clip=False, step=MODES["release"])
    before, params = bits(opt), [p for group in opt.param_groups for p in group["params"]]
    sum(p.sum() for p in params).backward()
    assert bits(opt) == before and all(p.grad is not None for p in params)


def test_trainer_resumes_in_another_mode():
    first = test_trainer.new_trainer(save_strategy="steps", save_steps=7)
    wanted = test_trainer.trained(first, step=MODES["eager+release"])
    got = test_trainer.trained(test_trainer.new_trainer(), "run/checkpoint-7", step=MODES["offload"])
    assert bits(got) == bits(wanted)


def test_lightning_resumes_in_another_mode():
    first = test_lightning.new_trainer(**test_lightning.saving())
    wanted = test_lightning.fit(first, test_lightning.Module(step=MODES["offload"]))
    module = test_lightning.Module(step=MODES["eager+release"])
    got = test_lightning.fit(test_lightning.new_trainer(max_epochs=4), module, "saved/epoch=1.ckpt")
    assert bits(got) == bits(wanted)


EVERYTHING = "--set step.offload=true --set step.eager=true --set step.release=true"
FLAGS = f"adam_fp16 --model gpt2 --data text.txt --steps 6 --batch 2 --accumulate 2 {HUGE_SCALE} --set clip.max_norm=99"


def results(desk, out):
    """The checkpoint's own recipe differs."""
    state = desk.state(out) | {"checkpoint.safetensors": None}
    return state, {name: value.tolist() for name, value in desk.checkpoint(out).items()}


def kill_in_the_fifth_commit():
    inner = RecipeOptimizer.step

    def step(opt):
        inner(opt)
        # Nothing here waits for the commit, which has only just been handed over.
        if sum(count > 0 for count in opt._controller.previewed) == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    RecipeOptimizer.step = step


def test_a_run_that_is_killed_in_a_commit_resumes_to_the_ordinary_bits(desk):
    desk.run(f"{FLAGS} --out whole")
    assert any(desk.metrics("whole", "skipped"))
    [ended] = desk.launch(f"{FLAGS} {EVERYTHING} --out parts --checkpoint-every 2", sabotage=kill_in_the_fifth_commit)
    assert ended.code == -signal.SIGKILL
    desk.run(f"{FLAGS} {EVERYTHING} --out parts --resume")
    assert repr(results(desk, "parts")) == repr(results(desk, "whole"))


def test_a_sharded_run(desk):
    flags = "adam_fp32 --model llama --data text.txt --steps 3 --batch 2 --shard"
    desk.run(f"{flags} --out plain", 2)
    desk.run(f"{flags} {EVERYTHING} --out offloaded", 2)
    assert results(desk, "offloaded") == results(desk, "plain")


def test_a_run_refuses_to_accumulate_under_release_alone(desk):
    desk.refused("adam_fp32 --model gpt2 --set clip=false --set step.release=true --accumulate 2", 2, "step.offload")


def test_check_plans_a_model_from_its_config_alone(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **shape).save_pretrained("big")

    def check(flags):
        command = [sys.executable, "-m", "recipe_optim", "check", "--model", "big", *flags.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    count, memory = 6_738_415_616, json.loads(check("adam_offload_bf16 --json"))["memory"]
    assert (memory["parameters"], memory["device_bytes"]) == (count, 4 * count)
    assert memory["host_bytes"] == pytest.approx(14 * count, rel=1e-6)
    text = check("adam_bf16 --lora 16")
    assert "32 x model.layers.{0-31}.self_attn.q_proj.lora_A" in text and "frozen" in text and "total" in text
    assert len(text.splitlines()) < 100
