"""The files in `tests/format1`, which every version must open whole."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import Desk, desk_fixture  # noqa: F401
from common import as_bytes
from recipe_optim import RecipeOptimizer
from torch import nn
from torch.testing import assert_close

FOLDER = Path(__file__).parents[1] / "format1"


def test_the_state_dict_is_taken_whole_and_continues() -> None:
    saved = torch.load(FOLDER / "state_dict.pt", weights_only=True)
    model = nn.ParameterDict([(name, nn.Parameter(value)) for name, value in saved["model"].items()])
    opt = RecipeOptimizer(model, FOLDER / "recipe.toml")
    opt.load_state_dict(saved["optimizer"])

    old, new = saved["optimizer"], opt.state_dict()
    assert len(old["state"]) == 3
    for key, state in old["state"].items():
        assert {name: as_bytes(new["state"][key][name]) for name in state} == {
            name: as_bytes(value) for name, value in state.items()
        }
    for was, now in zip(old["param_groups"], new["param_groups"], strict=True):
        assert json.loads(was.pop("recipe"))["run"].items() <= json.loads(now["recipe"])["run"].items()
        assert was.items() <= now.items()

    for call in range(7, 11):
        for param in model.values():
            wave = ((torch.arange(param.numel()) * 7 + call * 3) % 17 - 8) / 64
            opt.scale((param.flatten() * wave).sum()).backward()
        opt.step()
        opt.zero_grad()
        assert (opt.stats().reset, opt.stats().scale) == (call == 8, 64 if call < 8 else 256)
    later = {name: value.flatten()[:128] for name, value in opt.master_weights().items()}
    assert_close(later, saved["later"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("reloads", [False, True])
def test_the_pickle_continues_and_its_state_does_not_start_again(reloads: bool) -> None:
    model, opt = pickle.loads(gzip.decompress((FOLDER / "optimizer.pickle.gz").read_bytes()))
    assert (opt.stats().step, opt.stats().diverged) == (3, None)
    if reloads:
        opt.reset_state()
        opt.load_state_dict(torch.load(FOLDER / "start_values.pt", weights_only=True)["optimizer"])
    for _ in range(2):
        opt.scale(sum(3 * param.float().sum() for param in model.values())).backward()
        opt.step()
        opt.zero_grad()
    later = {name: value.flatten()[0].item() for name, value in opt.master_weights().items()}
    assert (later, opt.stats().scale) == ({"b": 0.9682381749153137, "w": 0.9633375406265259}, 16)


def test_the_pickle_loads_in_a_fresh_process() -> None:
    code = "import gzip, pickle, sys; print(pickle.load(gzip.open(sys.argv[1]))[1].stats().step)"
    assert subprocess.check_output([sys.executable, "-c", code, FOLDER / "optimizer.pickle.gz"], text=True) == "3\n"


def test_the_lora_run_resumes(desk: Desk) -> None:
    for copy in ("old", "new"):
        shutil.copytree(FOLDER / "lora", desk.folder / copy)
    (desk.folder / "new/metrics.jsonl").write_text(
        "".join((FOLDER / "lora/metrics.jsonl").read_text().splitlines(keepends=True)[:4])
    )
    summary = desk.run("old/recipe.toml --out new --resume --model old/base --data old/text.txt")
    assert (summary["step"], summary["lora"], summary["resets"]) == (8, 1, 2)
    for key in ("attempt", "loss", "grad_norm", "lr"):
        assert desk.metrics("new", key) == pytest.approx(desk.metrics("old", key), rel=1e-4)
