"""The examples, and what importing the package brings with it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import isolated_accelerate

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("name", ["plain_loop", "trainer", "lightning_module"])
def test_an_example_learns_and_leaves_no_files(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # In this process, because importing a framework again takes longer than its example.
    with isolated_accelerate():
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"\bloss\W+([\w.+-]+)", printed)]
    assert len(losses) >= 5, printed
    assert losses[-1] < 0.7 * losses[0], printed
    assert not list(tmp_path.iterdir())


def test_the_package_imports_no_framework():
    code = "import sys, recipe_optim.integrations; from recipe_optim import *; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100).split())
    assert "recipe_optim.optimizer" in modules
    assert not modules & {"accelerate", "lightning", "transformers"}
