"""The manual's Python examples, and its commands that need Python, run on a small model."""

import re
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from commands import TEXT, Desk, save_model
from frameworks import isolated_accelerate
from processes import on_ranks
from recipe_optim import RecipeOptimizer
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

ROOT = Path(__file__).parents[2]


def examples(*languages):
    """Each block of these languages, with its page."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for n, (language, text) in enumerate(re.findall(r"```(\S*)\n(.*?)```", page.read_text(), re.DOTALL)):
            if language in languages:
                code = re.sub(r"(?m)^-.*\n|^[+ ]", "", text) if language == "diff" else text
                yield pytest.param(page.name, code, id=f"{page.stem}-{n}")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x, labels):
        loss = (self.head(self.body(x)).float() - labels).square().mean()
        return transformers.modeling_outputs.SequenceClassifierOutput(loss=loss)


def run_example(_rank, code):
    """Runs it with what the text around it takes for granted, and says what it has done."""
    torch.manual_seed(0)
    data = [{"x": torch.randn(4), "labels": torch.ones(1)} for _ in range(64)]
    loader = torch.utils.data.DataLoader(data, batch_size=2)
    model, batch = Model(), next(iter(loader))
    given = {"model": model, "data": data, "loader": loader, "batch": batch, "loss": model(**batch).loss}
    if "Join" in code:
        given["model"] = nn.parallel.DistributedDataParallel(model)
        given["opt"] = RecipeOptimizer(given["model"], "adam_fp32", steps=100)
    imported = [torch, RecipeOptimizer, Accelerator, Join, fully_shard, ZeroRedundancyOptimizer]
    imported += [torch.optim.lr_scheduler.OneCycleLR, lightning.LightningModule, transformers.TrainingArguments]
    imported += [init_device_mesh, parallelize_module, ColwiseParallel, RowwiseParallel]
    imported.append(lightning.Trainer if "Lightning" in code else transformers.Trainer)
    names = given | {value.__name__: value for value in imported}
    before = model.head.weight.detach().clone()
    exec(code, names)  # noqa: S102
    after = model.head.weight
    has_trained = not torch.equal(before, after.full_tensor() if hasattr(after, "full_tensor") else after)
    optimizers = [getattr(value, "optim", value) for value in names.values()]
    calls = [len(value.history()) for value in optimizers if isinstance(value, RecipeOptimizer)]
    return SimpleNamespace(has_trained=has_trained, calls=calls)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore:.*pin_memory")
@pytest.mark.parametrize(("page", "code"), list(examples("python", "diff")))
def test_a_python_example_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with isolated_accelerate():
        found = on_ranks(1, run_example, code)[0] if page == "distributed.md" else run_example(0, code)
    if ".train()" in code:
        assert found.has_trained
    elif ".step()" in code:
        assert found.calls and all(found.calls)


def commands():
    for example in examples("sh"):
        for line in example.values[1].replace("\\\n", "").splitlines():
            if " run " in line and "--model" in line:
                yield line.partition("#")[0].strip()


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_with_a_model_runs(line, tmp_path):
    desk, arguments = Desk(tmp_path), line.partition(" run ")[2]
    save_model(tmp_path / re.search(r"--model (\S+)", line)[1], "gpt2", context=64)
    (tmp_path / re.search(r"--data (\S+)", line)[1]).write_text(TEXT)
    summary = desk.run(f"{arguments} --stop-after 2", ranks=2 if line.startswith("torchrun") else None)
    assert summary["applied"] == 2
