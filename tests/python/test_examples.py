"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.timeout(300)


def python(*arguments, cwd):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, check=False, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", ["plain_loop", "trainer", "lightning_module"])
def test_an_example_learns(name, tmp_path):
    done = python(EXAMPLES / f"{name}.py", cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"\bloss\W+([\w.+-]+)", done.stdout)]
    assert len(losses) >= 5, done.stdout
    assert losses[-1] < 0.7 * losses[0]
    assert "RecipeWarning" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_package_imports_no_framework(tmp_path):
    code = "import sys, recipe_optim.integrations; from recipe_optim import *; print(*sys.modules)"
    modules = set(python("-c", code, cwd=tmp_path).stdout.split())
    assert "recipe_optim.optimizer" in modules
    assert not modules & {"accelerate", "lightning", "transformers"}
