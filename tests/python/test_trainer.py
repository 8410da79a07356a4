"""Hugging Face's Trainer, against a plain loop."""

import dataclasses
import math
import re

import pytest
import torch
from accelerate import DistributedType
from frameworks import (
    BATCH,
    DEVICE,
    RECIPE,
    STEPS,
    Net,
    Spy,
    as_on_a_gpu,
    assert_continues,
    assert_eventful,
    assert_logged,
    assert_same_run,
    forget_accelerate,
    isolated_accelerate,
    plain_run,
    samples,
    tensors,
)
from recipe_optim import RecipeError
from recipe_optim.integrations.transformers import export_checkpoint, use_recipe
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)

pytestmark = pytest.mark.timeout(120)

#: Trainer's own way to the recipe's optimizer and clipping.
STOCK = {"optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with isolated_accelerate():
        yield


def new_trainer(model=None, data=None, kind=Trainer, arguments=TrainingArguments, init=None, **settings):
    forget_accelerate()
    defaults = {"fp16": True, "num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    args = arguments(
        "run",
        use_cpu=DEVICE == "cpu",
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        **defaults | settings,
    )
    data = data or samples(STEPS * args.gradient_accumulation_steps)
    init = init or {}
    trainer = kind(model or (None if "model_init" in init else Net()), args, train_dataset=data, **init)
    as_on_a_gpu(trainer.accelerator)
    return trainer


def trained(trainer, checkpoint=None, **keywords):
    use_recipe(trainer, RECIPE, **keywords)
    trainer.train(checkpoint)
    return trainer.optimizer.optimizer


def logged(trainer):
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return [line["grad_norm"] for line in lines], [line["learning_rate"] for line in lines]


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_accumulation_steps": 4}, {"max_grad_norm": 0}, {"max_steps": STEPS}], ids=str
)
def test_fp16_equals_a_plain_loop_and_logs_its_numbers(settings):
    trainer, wanted = new_trainer(**settings), plain_run(settings.get("gradient_accumulation_steps", 1))
    assert_eventful(wanted)
    assert_same_run(trained(trainer), wanted)
    assert_logged(*logged(trainer), wanted)
    assert trainer.lr_scheduler.get_last_lr() == [wanted.stats().lr]


def test_bf16_without_a_scaler_equals_a_plain_loop():
    trainer, wanted = new_trainer(fp16=False, bf16=True), plain_run(autocast=torch.bfloat16, scaler=False)
    assert_same_run(trained(trainer, scaler=False), wanted)
    assert_logged(*logged(trainer), wanted)


def test_an_fp16_model_trains_with_master_weights():
    data = [{key: value.half() for key, value in sample.items()} for sample in samples()]
    wanted = plain_run(autocast=None, dtype=torch.float16)
    assert_eventful(wanted)
    assert_same_run(trained(new_trainer(Net().half(), data, fp16=False)), wanted)


def test_without_a_schedule_the_trainers_applies_and_resumes():
    wanted = plain_run(schedule=False, scheduler=lambda opt: get_linear_schedule_with_warmup(opt, 3, STEPS), holds=True)
    trainer = new_trainer(warmup_steps=3, save_strategy="steps", save_steps=7)
    assert_same_run(trained(trainer, schedule=False), wanted)
    assert_logged(*logged(trainer), wanted)
    assert_same_run(trained(new_trainer(warmup_steps=3), "run/checkpoint-7", schedule=False), wanted, first=7)


def test_the_trainers_scheduler_stands_still_on_a_skip_as_with_its_grad_scaler():
    stock, ours = new_trainer(**STOCK), new_trainer()
    stock.train()
    applied = trained(ours, schedule=False).stats().applied
    assert ours.lr_scheduler.last_epoch == stock.lr_scheduler.last_epoch == applied < STEPS
    assert ours.get_learning_rates() == pytest.approx(stock.get_learning_rates())


@pytest.mark.parametrize(
    ("group", "share"),
    [({"lr_scale": 0.5}, 0.5), ({"lr": 0.03}, 3), ({"lr": "0.01 * step"}, 9), ({"lr": 0.0}, 0)],
    ids=str,
)
def test_the_groups_rates_are_those_that_were_applied(group, share):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 10

    trainer = new_trainer(fp16=False, init={"callbacks": [Stop()]})
    trained(trainer, scaler=False, group=[{"match": "*.bias"} | group])
    rate = 0.01 * (1 + math.cos(math.pi * (9 - 2) / (STEPS - 2))) / 2
    assert trainer.get_learning_rates() == pytest.approx([rate, share * rate], rel=1e-9)


def test_a_kept_groups_rate_leaves_out_the_overrides():
    trainer = new_trainer(fp16=False)
    opt = trained(trainer, scaler=False, group=[{"match": "*.weight", "lr_scale": 0.5}], keep_groups=True)
    assert opt.stats().lr > 0 and trainer.get_learning_rates() == pytest.approx([2 * opt.stats().lr])


@pytest.mark.parametrize("values", [{"lr_scale": 0.5}, {"lr": 0.5}], ids=str)
def test_a_kept_groups_rate_has_the_overrides_of_all_its_parameters(values):
    trainer = new_trainer(fp16=False)
    opt = trained(trainer, scaler=False, group=[{"match": "*"} | values], keep_groups=True)
    assert opt.stats().lr > 0 and trainer.get_learning_rates() == pytest.approx([opt.stats().lr])


@pytest.mark.parametrize("keywords", [{}, {"schedule": False}], ids=str)
def test_a_retry_with_a_smaller_batch_is_a_run_with_that_batch(keywords):
    class Small(Net):
        def forward(self, x, labels):
            if len(x) == BATCH:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(x, labels)

    retried, direct = new_trainer(Small(), auto_find_batch_size=True), new_trainer()
    direct.args.per_device_train_batch_size = direct._train_batch_size = BATCH - 1
    assert_same_run(trained(retried, **keywords), trained(direct, **keywords))
    assert retried.state.global_step > STEPS


def test_logged_numbers_equal_the_stock_trainers_on_gpt2():
    """In fp32, with a tied weight, and with accumulation that Trainer weighs by tokens."""
    tokens = torch.randint(32, (BATCH * 12, 8), generator=torch.Generator().manual_seed(0))
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)

    def gpt2_trainer(**settings):
        torch.manual_seed(0)
        data = [{"input_ids": row, "labels": row} for row in tokens]
        return new_trainer(GPT2LMHeadModel(config), data, fp16=False, gradient_accumulation_steps=2, **settings)

    stock = gpt2_trainer(**STOCK, lr_scheduler_type="cosine", warmup_steps=2)
    stock.train()
    ours = gpt2_trainer()
    trained(ours, group=[{"max_ndim": 1, "weight_decay": 0.0}])
    torch.testing.assert_close(logged(ours), logged(stock), rtol=1e-4, atol=0)


@pytest.mark.parametrize("stock", [False, True])
def test_only_the_stock_trainer_reads_gradients_and_waits(stock):
    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 4:
                spy.start(model)
            if state.global_step == STEPS - 1:
                spy.close()

    settings = {"logging_steps": STEPS, "logging_nan_inf_filter": False} | (STOCK if stock else {})
    trainer = new_trainer(**settings, init={"callbacks": [Watch()]})
    with Spy() as spy:
        trainer.train() if stock else trained(trainer)
    assert (bool(spy.passes), bool(spy.reads)) == (stock, stock), (spy.passes, spy.reads)


def test_resume_is_exact():
    wanted = plain_run(accumulate=2)
    trained(new_trainer(gradient_accumulation_steps=2, save_strategy="steps", save_steps=1))
    for stop in (1, 7):
        trainer = new_trainer(gradient_accumulation_steps=2)
        assert_same_run(trained(trainer, f"run/checkpoint-{stop}"), wanted, first=stop)
        assert_logged(*logged(trainer), wanted)


def test_it_continues_a_run_of_the_stock_trainer():
    stock = new_trainer(**STOCK, lr_scheduler_type="constant", save_strategy="steps", save_steps=7)
    stock.train()
    ours = new_trainer()
    optimizer = trained(ours, "run/checkpoint-7", schedule={"rule": "constant"})
    assert_continues(optimizer, ours.model, stock.optimizer, stock.model, stock.accelerator.scaler)


def test_each_run_has_a_new_optimizer():
    trainer = new_trainer(init={"model_init": Net})
    first = trained(trainer)
    trainer.train()
    assert trainer.optimizer.optimizer is not first
    assert_same_run(trainer.optimizer.optimizer, plain_run())


def test_a_second_run_of_one_model_starts_the_schedule_again():
    trainer = new_trainer()
    before = tensors(trained(trainer))[0][""].clone()
    trainer.train()
    assert max(logged(trainer)[1]) == RECIPE["optimizer"]["lr"]
    assert (tensors(trainer.optimizer.optimizer)[0][""] - before).abs().max() > 0.01


def test_a_subclass_keeps_its_log_and_its_defaults():
    @dataclasses.dataclass
    class Arguments(TrainingArguments):
        learning_rate: float = 2e-5

    class Mine(Trainer):
        def log(self, logs, start_time=None):
            seen.append(logs.get("learning_rate"))
            super().log(logs, start_time)

    seen = []
    optimizer = trained(new_trainer(kind=Mine, arguments=Arguments))
    assert [repr(rate) for rate in seen[:STEPS]] == [repr(stats.lr) for stats in optimizer.history()]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", 0.1),
        ("weight_decay", 0.2),
        ("optim", "sgd"),
        ("optim", "lomo"),
        ("optim_args", "momentum=0.9"),
        ("optim_target_modules", ["attn"]),
        ("max_grad_norm", 0.25),
        ("lr_scheduler_type", "polynomial"),
        ("lr_scheduler_kwargs", {"power": 2}),
        ("warmup_steps", 5),
    ],
)
def test_an_argument_that_contradicts_the_recipe_is_refused(name, value):
    with pytest.raises(RecipeError, match=re.escape(f"`{name}={value!r}`")):
        use_recipe(new_trainer(**{name: value}), RECIPE)


def test_arguments_that_agree_with_the_recipe_change_nothing():
    trainer = new_trainer(**STOCK, lr_scheduler_type="cosine", warmup_steps=2)
    assert_same_run(trained(trainer), plain_run())


def test_a_library_recipe_adopts_the_arguments_and_says_so(capsys):
    settings = {"learning_rate": 0.02, "adam_beta2": 0.5, "max_grad_norm": 3, "optim": "paged_adamw_8bit"}
    trainer = new_trainer(
        **settings, lr_scheduler_type="polynomial", lr_scheduler_kwargs={"power": 2}, warmup_steps=0.2
    )
    with pytest.raises(RecipeError, match="`optimizer.lr` is 0.5. Remove `learning_rate=0.02`"):
        use_recipe(trainer, "adam_fp16", lr=0.5)
    use_recipe(trainer, "adam_fp16")
    trainer.train()
    trainer.train()
    tables = trainer.optimizer.optimizer.recipe
    assert [tables["optimizer"][key] for key in ("lr", "beta2", "weight_decay")] == [0.02, 0.5, 0.1]
    assert (tables["clip"]["max_norm"], tables["precision"]["state"]) == (3, "int8")
    assert [tables["schedule"][key] for key in ("rule", "power", "warmup", "lr")] == ["polynomial", 2, 4, 0.02]
    assert capsys.readouterr().out.count("from `adam_fp16`, with optim='paged_adamw_8bit', learning_rate=0.02") == 1


def assert_follows(ours, stock):
    assert logged(ours)[1] == pytest.approx(logged(stock)[1], rel=1e-9)
    torch.testing.assert_close(list(ours.model.parameters()), list(stock.model.parameters()), rtol=0, atol=2e-5)


def test_an_adopted_decay_spares_what_trainers_does():
    stock, ours = (new_trainer(**STOCK | {"weight_decay": 2.0}, fp16=False) for _ in range(2))
    stock.train()
    use_recipe(ours, {"optimizer": {"rule": "adamw"}})
    ours.train()
    assert_follows(ours, stock)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        STOCK
        | {"lr_scheduler_type": "cosine", "warmup_steps": 0.1, "adam_beta2": 0.9, "gradient_accumulation_steps": 2},
        STOCK | {"optim": "adafactor", "lr_scheduler_type": "constant", "warmup_steps": 3, "max_grad_norm": 0},
        STOCK | {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=True", "lr_scheduler_type": "inverse_sqrt"},
        STOCK
        | {"optim": "rmsprop", "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}},
    ],
    ids=lambda settings: settings.get("optim"),
)
def test_without_a_recipe_the_run_is_trainers_own(settings):
    stock, ours = (new_trainer(**settings, fp16=False) for _ in range(2))
    stock.train()
    use_recipe(ours)
    ours.train()
    assert_follows(ours, stock)


def test_without_a_recipe_fp16_skips_as_trainers_own_and_resumes():
    stock = new_trainer(**STOCK)
    stock.train()
    runs = []
    for checkpoint in (None, "run/checkpoint-7"):
        use_recipe(ours := new_trainer(**STOCK, save_strategy="steps", save_steps=7))
        ours.train(checkpoint)
        runs.append(ours.optimizer.optimizer)
    assert runs[0].stats().skipped_total > 0
    assert_continues(runs[1], ours.model, stock.optimizer, stock.model, stock.accelerator.scaler)
    assert_same_run(*runs, first=7)


def test_trainers_own_sgd_hands_over_its_place_in_the_schedule():
    settings = STOCK | {"optim": "sgd", "optim_args": "weight_decay=5", "fp16": False, "warmup_steps": 3}
    (stock := new_trainer(**settings, save_strategy="steps", save_steps=7)).train()
    use_recipe(ours := new_trainer(**settings))
    ours.train("run/checkpoint-7")
    assert_follows(ours, stock)


def test_a_subclass_with_an_optimizer_of_its_own_needs_a_recipe():
    kind = type("Mine", (Trainer,), {"get_optimizer_cls_and_kwargs": lambda *_: (torch.optim.SGD, {})})
    with pytest.raises(RecipeError, match="Mine.get_optimizer_cls_and_kwargs"):
        use_recipe(new_trainer(kind=kind))


PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 2}
PLATEAU |= {"lr_scheduler_kwargs": {"mode": "max", "patience": 0, "factor": 0.5}, "init": {"eval_dataset": samples(1)}}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (None, {}),
        (RECIPE | {"scaler": False}, {}),
        ({"optimizer": {"rule": "adamw", "weight_decay": 0}}, {"weight_decay": 0}),
        (None, PLATEAU),
    ],
    ids=["arguments", "recipe", "one group", "plateau"],
)
def test_trainers_own_adamw_resumes_an_exported_checkpoint(recipe, settings):
    settings = STOCK | {"fp16": False, "lr_scheduler_type": "cosine", "warmup_steps": 2} | settings
    use_recipe(ours := new_trainer(**settings, save_strategy="steps", save_steps=7), recipe)
    ours.train()
    with pytest.raises(RecipeError, match="only `adamw`"):
        export_checkpoint(new_trainer(optim="sgd"), "run/checkpoint-7", "plain")
    export_checkpoint(stock := new_trainer(**settings), "run/checkpoint-7", "plain")
    stock.train("plain")
    assert type(stock.optimizer.optimizer) is torch.optim.AdamW
    assert_follows(ours, stock)


def test_an_argument_that_is_set_later_is_refused():
    trainer = new_trainer()
    use_recipe(trainer, RECIPE)
    trainer.args.learning_rate = 0.1
    with pytest.raises(RecipeError, match="Remove `learning_rate=0.1`"):
        trainer.train()


def test_fp16_without_a_scaler_is_refused():
    with pytest.raises(RecipeError, match="no .scaler.. Remove `fp16=True`"):
        trained(new_trainer(), scaler=False)


def test_another_optimizer_is_refused():
    model = Net().to(DEVICE)
    sgd = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(sgd, 2)
    for init in (
        {"optimizers": (sgd, None)},
        {"optimizers": (None, scheduler)},
        {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})},
    ):
        with pytest.raises(RecipeError, match="Remove `optimizers` and `optimizer_cls_and_kwargs`"):
            use_recipe(new_trainer(model, init=init), RECIPE)


@pytest.mark.parametrize("name", ["create_optimizer", "create_scheduler"])
def test_an_override_that_would_be_lost_is_refused(name):
    with pytest.raises(RecipeError, match=f"`Mine.{name}`. Remove that method"):
        use_recipe(new_trainer(kind=type("Mine", (Trainer,), {name: lambda self: None})), RECIPE)


def test_deepspeed_is_refused():
    trainer = new_trainer()
    trainer.accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(RecipeError, match="Remove the DeepSpeed settings"):
        use_recipe(trainer, RECIPE)


@pytest.mark.parametrize("name", ["_clip_grad_norm", "_get_grad_norm", "_get_learning_rate"])
def test_a_version_without_an_unofficial_hook_is_refused(name, monkeypatch):
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(RecipeError, match=f"not supported: Trainer has no `{name}`"):
        use_recipe(new_trainer(), RECIPE)


def test_wrong_arguments_are_named_and_leave_the_trainer_as_it_was():
    with pytest.raises(RecipeError, match="a Trainer first, not Net"):
        use_recipe(Net(), RECIPE)
    trainer = new_trainer()
    with pytest.raises(RecipeError, match="adam_fp16"):
        use_recipe(trainer, "adam_fp61")
    with pytest.raises(RecipeError, match="weight_decy"):
        use_recipe(trainer, RECIPE, weight_decy=0.1)
    use_recipe(trainer, RECIPE)
    with pytest.raises(RecipeError, match="has a recipe"):
        use_recipe(trainer, RECIPE)
