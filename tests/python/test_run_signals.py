"""Ctrl-C and SIGTERM save the run, and then end the package's `recipe run`."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from commands import Desk, desk_fixture  # noqa: F401
from recipe_optim import RecipeOptimizer


def signal_in_the_third_attempt(number: int) -> None:
    inner = RecipeOptimizer.zero_grad

    def zero_grad(opt: RecipeOptimizer) -> None:
        if opt.stats().step == 3:
            os.kill(os.getpid(), number)
        inner(opt)

    RecipeOptimizer.zero_grad = zero_grad


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, None), (signal.SIGTERM, 2)], ids=["alone", "ranks"])
def test_a_models_run_is_saved_after_its_attempt(desk: Desk, number: int, ranks: int | None) -> None:
    flags = "adam_fp32 --model llama --data text.txt --steps 5 --batch 2"
    desk.refused(f"{flags} --out parts", -number, "Interrupted", ranks, partial(signal_in_the_third_attempt, number))
    desk.run(f"{flags} --out whole --stop-after 3", ranks)
    assert desk.state("parts") == desk.state("whole")


def ctrl_c_after_the_first_attempt() -> None:
    def press() -> None:
        metrics = Path("a/metrics.jsonl")
        while not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()


def test_the_built_in_models_run_is_saved_too(desk: Desk) -> None:
    flags = "adam_fp32 --data text.txt --steps 1000000 --checkpoint-every 1000000 --out a"
    desk.refused(flags, -signal.SIGINT, "Interrupted", sabotage=ctrl_c_after_the_first_attempt)
    assert desk.checkpoint("a")["optimizer/run/step"] == len(desk.metrics("a", "attempt")) > 0
