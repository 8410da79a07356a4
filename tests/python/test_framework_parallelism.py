"""Several optimizers, and FSDP2, inside the frameworks."""

import os
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from common import whole
from frameworks import DEVICE, RECIPE, STEPS, Net, assert_same_run, isolated_accelerate, loader
from lightning.pytorch.strategies import ModelParallelStrategy
from processes import on_ranks
from recipe_optim import RecipeOptimizer
from recipe_optim.integrations.accelerate import use_recipe
from recipe_optim.integrations.lightning import RecipePrecision
from recipe_optim.integrations.transformers import use_recipe as use_in_trainer
from test_fsdp import llama
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Pair(lightning.LightningModule):
    """Two networks that take turns, as a GAN's do. Only the second's recipe has a scaler."""

    def __init__(self):
        super().__init__()
        self.nets, self.automatic_optimization = torch.nn.ModuleList([Net(), Net()]).to(DEVICE), False

    def configure_optimizers(self):
        keywords = [{"scaler": False, "lr": 0.02}, {}]
        return [RecipeOptimizer(net, RECIPE, steps=STEPS, **own) for net, own in zip(self.nets, keywords, strict=True)]

    def turns(self, batch, optimizers, backward):
        for factor, net, optimizer in zip((1, 3), self.nets, optimizers, strict=True):
            with torch.autocast(DEVICE, torch.float16):
                loss = net(**{key: value.to(DEVICE) for key, value in batch.items()})["loss"]
            optimizer.zero_grad()
            backward(factor * loss)
            optimizer.step()

    def training_step(self, batch):
        self.turns(batch, self.optimizers(), self.manual_backward)


def in_accelerate(model):
    with isolated_accelerate():
        accelerator, optimizers = Accelerator(mixed_precision="fp16", cpu=DEVICE == "cpu"), model.configure_optimizers()
        use_recipe(accelerator, *optimizers)
        prepared = accelerator.prepare(*optimizers)
        for batch in loader():
            model.turns(batch, prepared, accelerator.backward)
    return optimizers


def in_lightning(model):
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=1, plugins=RecipePrecision("16-mixed"), **QUIET
    )
    trainer.fit(model, loader())
    assert {"recipe/lr", "recipe/lr_1"} <= trainer.callback_metrics.keys()
    return trainer.optimizers


@pytest.mark.parametrize("run", [in_accelerate, in_lightning])
def test_two_optimizers_share_one_scale(run):
    wanted = (model := Pair()).configure_optimizers()
    wanted[0].share_scaler(wanted[1])
    for batch in loader():
        model.turns(batch, wanted, lambda loss: wanted[1].scale(loss).backward())
    assert 0 < wanted[0].stats().skipped_total < wanted[1].stats().skipped_total < STEPS - 5
    for found, expected in zip(run(Pair()), wanted, strict=True):
        assert_same_run(found, expected)


class Sharded(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def configure_model(self):
        if dist.is_initialized():
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return RecipeOptimizer(self, RECIPE, steps=2 * STEPS, scaler=False)

    def training_step(self, batch):
        return self.net(**batch)["loss"]


def lightning_runs(rank, folder):
    """The weights after two epochs, without a break and with one. Every rank has the same batches."""
    results, count = [], dist.get_world_size() if dist.is_initialized() else 1
    if count > 1:
        os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    for epochs, checkpoint in [(2, None), (1, None), (2, folder)]:
        strategy = ModelParallelStrategy(count, 1) if count > 1 else "auto"
        settings = {"accelerator": "cpu", "devices": count, "strategy": strategy, "use_distributed_sampler": False}
        trainer = lightning.Trainer(max_epochs=epochs, plugins=RecipePrecision("32-true"), **settings, **QUIET)
        trainer.fit(model := Sharded(), loader(), ckpt_path=checkpoint)
        if epochs == 1:
            trainer.save_checkpoint(folder)
        else:
            results.append([whole(param) for param in model.parameters()])
    return results


def test_lightnings_model_parallel_strategy(tmp_path):
    expected = lightning_runs(0, tmp_path / "one.ckpt")[0]
    for unbroken, resumed in on_ranks(2, lightning_runs, tmp_path / "two"):
        torch.testing.assert_close(unbroken, expected, rtol=0, atol=1e-5)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def with_fsdp2(accelerator):
    """Accelerate offers FSDP only where there is a GPU, though all of it runs on CPUs."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
        cpu_ram_efficient_loading=False,
    )
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type = DistributedType.FSDP
    return accelerator


def join(rank):
    count = str(dist.get_world_size())
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1"
    )


CLIPPED_ADAMW = {"optimizer": {"rule": "adamw"}, "clip": {"rule": "global_norm"}}
TOKENS = torch.randint(61, (48, 12), generator=torch.Generator().manual_seed(0))


def accelerate_runs(rank, folder):
    """The weights with torch's AdamW, with a recipe, and with that resumed."""
    join(rank)
    results = []
    for is_ours, start in [(False, 0), (True, 0), (True, 3)]:
        accelerator, model = with_fsdp2(Accelerator(cpu=True)), llama(torch.float32, "cpu", False)
        if is_ours:
            optimizer = RecipeOptimizer(model, CLIPPED_ADAMW)
            use_recipe(accelerator, optimizer)
        model, optimizer = accelerator.prepare(model, optimizer if is_ours else torch.optim.AdamW(model.parameters()))
        if start:
            accelerator.load_state(folder)
        for step in range(start, 6):
            if step == 3 and is_ours and not start:
                accelerator.save_state(folder)
            tokens = TOKENS[4 * step + rank][None]
            accelerator.backward(model(tokens, labels=tokens).loss)
            if not is_ours:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        results.append([whole(param) for param in model.parameters()])
    return results


def trainer_runs(rank, folder, recipe=None):
    """The same under Trainer."""
    join(rank)
    results = []
    for is_ours, checkpoint in [(False, None), (True, None), (True, f"{folder}/checkpoint-3")]:
        settings = {"max_steps": 6, "save_steps": 3, "learning_rate": 1e-3, "weight_decay": 0.1, "optim": "adamw_torch"}
        args = transformers.TrainingArguments(
            str(folder), use_cpu=True, per_device_train_batch_size=2, disable_tqdm=True, **settings
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(model := llama(torch.float32, "cpu", False), args, train_dataset=data)
        with_fsdp2(trainer.accelerator)
        trainer.is_fsdp_enabled = True
        if is_ours:
            use_in_trainer(trainer, recipe)
        trainer.train(checkpoint)
        assert all(hasattr(param, "placements") for param in model.parameters())
        results.append([whole(param) for param in model.parameters()])
    return results


@pytest.mark.parametrize(
    ("runs", "count"), [(accelerate_runs, 4), (trainer_runs, 2), (partial(trainer_runs, recipe=CLIPPED_ADAMW), 2)]
)
def test_fsdp2_follows_torchs_adamw_and_resumes(tmp_path, runs, count):
    for stock, unbroken, resumed in on_ranks(count, runs, tmp_path):
        torch.testing.assert_close(unbroken, stock, rtol=0, atol=1e-5)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
