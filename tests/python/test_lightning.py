"""Lightning, against a plain loop."""

import lightning
import pytest
import torch
from frameworks import (
    DEVICE,
    RECIPE,
    STEPS,
    Net,
    Spy,
    assert_continues,
    assert_eventful,
    assert_logged,
    assert_same_run,
    grad_scaler,
    loader,
    plain_run,
)
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from recipe_optim import RecipeError, RecipeOptimizer
from recipe_optim.integrations.lightning import RecipePrecision

pytestmark = [
    pytest.mark.timeout(120),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Module(Net, lightning.LightningModule):
    def __init__(self, **keywords):
        super().__init__()
        self.keywords = keywords

    def training_step(self, batch, index):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return RecipeOptimizer(self, RECIPE, steps=self.trainer.estimated_stepping_batches, **self.keywords)


class Stock(Module):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.1)


class Lines(Logger):
    name, version = "lines", 0

    def __init__(self):
        super().__init__()
        self.lines = []

    def log_metrics(self, metrics, step=None):
        self.lines.append(metrics)

    def log_hyperparams(self, params):
        pass

    def column(self, key):
        return [line[key] for line in self.lines if key in line]


def new_trainer(precision="16-mixed", **settings):
    defaults = {"max_epochs": 1, "logger": Lines(), "log_every_n_steps": 1, "enable_checkpointing": False}
    return lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        plugins=RecipePrecision(precision) if isinstance(precision, str) else precision,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | settings,
    )


def stock_trainer(**settings):
    return new_trainer(MixedPrecision("16-mixed", DEVICE, grad_scaler()), gradient_clip_val=0.5, **settings)


def fit(trainer, module=None, checkpoint=None):
    batches = STEPS * trainer.accumulate_grad_batches // trainer.max_epochs
    trainer.fit(module or Module(), loader(batches), ckpt_path=checkpoint)
    return trainer.optimizers[0]


def logged(trainer):
    return trainer.logger.column("recipe/grad_norm"), trainer.logger.column("recipe/lr")


def saving():
    """Settings for four epochs, with a checkpoint after each."""
    callback = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    return {"max_epochs": 4, "enable_checkpointing": True, "callbacks": [callback]}


@pytest.mark.parametrize("accumulate", [1, 4])
def test_fp16_equals_a_plain_loop_and_logs_its_numbers(accumulate):
    trainer, wanted = new_trainer(accumulate_grad_batches=accumulate), plain_run(accumulate)
    assert_eventful(wanted)
    assert_same_run(fit(trainer), wanted)
    assert_logged(*logged(trainer), wanted)


@pytest.mark.parametrize(
    ("precision", "autocast", "dtype", "keywords"),
    [
        ("32-true", None, torch.float32, {"scaler": False}),
        ("bf16-mixed", torch.bfloat16, torch.float32, {"scaler": False}),
        ("bf16-true", None, torch.bfloat16, {"scaler": False}),
        ("16-true", None, torch.float16, {}),
    ],
)
def test_other_precisions_equal_a_plain_loop(precision, autocast, dtype, keywords):
    trainer, wanted = new_trainer(precision), plain_run(autocast=autocast, dtype=dtype, **keywords)
    assert_same_run(fit(trainer, Module(**keywords)), wanted)
    assert_logged(*logged(trainer), wanted)
    with trainer.init_module():
        assert torch.nn.Linear(1, 1).weight.dtype == dtype


def test_manual_optimization_equals_a_plain_loop():
    class Manual(Module):
        def training_step(self, batch, index):
            self.manual_backward(self(**batch)["loss"])
            self.optimizers().step()
            self.optimizers().zero_grad()

    trainer, module, wanted = new_trainer("16-true"), Manual(), plain_run(autocast=None, dtype=torch.float16)
    module.automatic_optimization = False
    assert_same_run(fit(trainer, module), wanted)
    assert_logged(*logged(trainer), wanted)


@pytest.mark.parametrize(
    ("hook", "calls", "logs"),
    [
        ("on_train_start", 1, True),
        ("on_train_epoch_start", 2, True),
        ("on_train_batch_end", 2, True),
        ("on_train_epoch_end", 2, True),
        ("on_validation_end", 2, False),
        ("on_train_end", 1, False),
    ],
)
def test_manual_optimization_steps_in_any_hook(hook, calls, logs):
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.automatic_optimization = torch.nn.Parameter(torch.ones(1)), False

        def configure_optimizers(self):
            return RecipeOptimizer(self, {"optimizer": {"rule": "sgd", "lr": 0.1}, "scaler": {}})

        def training_step(self, batch):
            pass

        validation_step = training_step

    def take_step(self, *args):
        with torch.enable_grad():
            self.manual_backward(self.weight.sum())
        self.optimizers().step()
        self.optimizers().zero_grad()

    setattr(Manual, hook, take_step)
    trainer, module = new_trainer(max_epochs=2, num_sanity_val_steps=0), Manual()
    trainer.fit(module, loader(1), loader(1))
    assert module.weight.item() == pytest.approx(1 - 0.1 * calls)
    assert logged(trainer)[1] == pytest.approx([0.1] * calls * logs)


def test_without_a_schedule_a_scheduler_and_its_monitor_work():
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": "step"}]

    trainer, wanted = new_trainer(callbacks=LearningRateMonitor()), plain_run(schedule=False, scheduler=scheduler)
    assert_same_run(fit(trainer, Scheduled(schedule=False)), wanted)
    assert_logged(*logged(trainer), wanted)
    with pytest.raises(RecipeError, match="Remove the scheduler"):
        fit(new_trainer(), Scheduled())


@pytest.mark.parametrize("stock", [False, True])
def test_only_the_stock_trainer_reads_gradients_and_waits(stock):
    def watch(trainer, module, batch, index):
        if index == 4:
            spy.start(module)
        if index == STEPS - 1:
            spy.close()

    settings = {"log_every_n_steps": STEPS, "callbacks": LambdaCallback(on_train_batch_start=watch)}
    with Spy() as spy:
        fit(stock_trainer(**settings), Stock()) if stock else fit(new_trainer(**settings))
    assert (bool(spy.passes), bool(spy.reads)) == (stock, stock), (spy.passes, spy.reads)


@pytest.mark.parametrize(
    ("precision", "autocast", "dtype"), [("16-mixed", torch.float16, torch.float32), ("16-true", None, torch.float16)]
)
def test_resume_is_exact(precision, autocast, dtype):
    fit(new_trainer(precision, accumulate_grad_batches=2, **saving()))
    resumed = fit(new_trainer(precision, accumulate_grad_batches=2, max_epochs=4), checkpoint="saved/epoch=1.ckpt")
    assert_same_run(resumed, plain_run(2, autocast, dtype, epochs=4), first=STEPS // 2)


def test_it_continues_a_run_with_adamw_and_a_grad_scaler():
    trainer, stock, module = stock_trainer(**saving()), Stock(), Module(schedule=False, group=[])
    adamw = fit(trainer, stock)
    optimizer = fit(new_trainer(max_epochs=4), module, "saved/epoch=1.ckpt")
    assert_continues(optimizer, module, adamw, stock, trainer.precision_plugin.scaler)


def test_validation_needs_no_optimizer_and_runs_under_autocast():
    class Validated(Module):
        def validation_step(self, batch, index):
            self.dtype_seen = self.layers(batch["x"]).dtype

    module = Validated()
    new_trainer().validate(module, loader(1), verbose=False)
    assert module.dtype_seen == torch.float16


def test_lightnings_clipping_is_refused():
    class Clipping(Module):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            self.clip_gradients(optimizer, 0.5)

    with pytest.raises(RecipeError, match="Remove `gradient_clip_val=0.5`"):
        fit(new_trainer(gradient_clip_val=0.5))
    with pytest.raises(RecipeError, match="Remove the call of `clip_gradients`"):
        fit(new_trainer(), Clipping())


def test_a_monitor_that_would_log_the_wrong_rate_is_refused():
    with pytest.raises(RecipeError, match="Remove `LearningRateMonitor`"):
        fit(new_trainer(callbacks=LearningRateMonitor()))


def test_fp16_without_a_scaler_is_refused():
    with pytest.raises(RecipeError, match='no .scaler.. Remove "16-mixed"'):
        fit(new_trainer(), Module(scaler=False))


def test_other_optimizers_are_refused():
    with pytest.raises(RecipeError, match="gave AdamW. Return only those, or remove the plugin"):
        fit(new_trainer(), Stock())


def test_an_unknown_precision_is_refused():
    with pytest.raises(RecipeError, match="'fp16', and must be one of 32-true, 16-mixed"):
        RecipePrecision("fp16")
