"""Accelerate, against a plain loop."""

from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DistributedType, GradScalerKwargs
from frameworks import (
    DEVICE,
    RECIPE,
    STEPS,
    Net,
    Spy,
    as_on_a_gpu,
    assert_continues,
    assert_eventful,
    assert_same_run,
    forget_accelerate,
    isolated_accelerate,
    loader,
    plain_run,
)
from recipe_optim import RecipeError, RecipeOptimizer
from recipe_optim.integrations.accelerate import use_recipe

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def isolated():
    with isolated_accelerate():
        yield


def new_accelerator(precision="fp16", **keywords):
    forget_accelerate()
    return as_on_a_gpu(Accelerator(mixed_precision=precision, cpu=DEVICE == "cpu", **keywords))


class Loop:
    """The loop of Accelerate's manual. `stock`: with torch's AdamW, GradScaler and clipping."""

    def __init__(self, precision="fp16", accumulate=1, stock=False, **keywords):
        self.accelerator = new_accelerator(precision, gradient_accumulation_steps=accumulate)
        self.stock, model = stock, Net()
        if stock:
            self.inner = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
        else:
            self.inner = RecipeOptimizer(model, RECIPE, steps=STEPS, **keywords)
            use_recipe(self.accelerator, self.inner)
        self.model, self.optimizer, data = self.accelerator.prepare(model, self.inner, loader(STEPS * accumulate))
        self.batches = list(data)

    def run(self, start=0, stop=None):
        for batch in islice(self.batches, start, stop):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(**batch)["loss"])
                if self.stock:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), RECIPE["clip"]["max_norm"])
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self.inner


@pytest.mark.parametrize("accumulate", [1, 4])
def test_fp16_equals_a_plain_loop(accumulate):
    loop, wanted = Loop(accumulate=accumulate), plain_run(accumulate)
    assert_eventful(wanted)
    assert_same_run(loop.run(), wanted)
    assert loop.accelerator.scaler.get_scale() == wanted.stats().scale


@pytest.mark.parametrize("scaler", [False, {}])
@pytest.mark.parametrize(("precision", "autocast"), [("no", None), ("bf16", torch.bfloat16)])
def test_other_precisions_equal_a_plain_loop(precision, autocast, scaler):
    assert_same_run(Loop(precision, scaler=scaler).run(), plain_run(autocast=autocast, scaler=scaler))


@pytest.mark.parametrize("stock", [False, True])
def test_only_the_stock_loop_reads_gradients_and_waits(stock):
    loop = Loop(stock=stock)
    loop.run(stop=4)
    with Spy() as spy:
        spy.start(loop.model)
        loop.run(start=4)
    assert (bool(spy.passes), bool(spy.reads)) == (stock, stock), (spy.passes, spy.reads)


@pytest.mark.parametrize("stop", [1, 7])
def test_resume_is_exact(stop, tmp_path):
    before = Loop()
    before.run(stop=stop)
    before.accelerator.save_state(tmp_path)
    after = Loop()
    after.accelerator.load_state(tmp_path)
    assert_same_run(after.run(start=stop), plain_run(), first=stop)


def test_it_continues_a_run_with_adamw_and_a_grad_scaler(tmp_path):
    stock = Loop(stock=True)
    stock.run(stop=7)
    stock.accelerator.save_state(tmp_path)
    stock.run(start=7)
    ours = Loop(schedule=False, group=[])
    ours.accelerator.load_state(tmp_path)
    assert_continues(ours.run(start=7), ours.model, stock.inner, stock.model, stock.accelerator.scaler)


@pytest.mark.parametrize("precision", ["no", "fp16"])
@pytest.mark.parametrize("call", ["clip_grad_norm_", "clip_grad_value_", "unscale_gradients"])
def test_a_leftover_pass_over_the_gradients_is_refused(call, precision):
    loop = Loop(precision)
    with pytest.raises(RecipeError, match=rf"Remove `accelerator\.{call}\(\)`"):
        getattr(loop.accelerator, call)(*([] if call == "unscale_gradients" else [loop.model.parameters(), 1.0]))


def optimizer(**keywords):
    return RecipeOptimizer(Net().to(DEVICE), RECIPE, steps=STEPS, **keywords)


def test_scaler_settings_are_refused():
    with pytest.raises(RecipeError, match="Remove `GradScalerKwargs`"):
        use_recipe(new_accelerator(kwargs_handlers=[GradScalerKwargs(init_scale=8)]), optimizer())
    with pytest.raises(RecipeError, match='no .scaler.. Remove `mixed_precision="fp16"`'):
        use_recipe(new_accelerator(), optimizer(scaler=False))


def test_deepspeed_is_refused():
    accelerator = new_accelerator()
    accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(RecipeError, match="Remove the DeepSpeed settings"):
        use_recipe(accelerator, optimizer())


def test_it_must_come_before_prepare():
    accelerator, inner = new_accelerator(), optimizer()
    for late in (accelerator.prepare(inner), inner):
        with pytest.raises(RecipeError, match="before accelerator.prepare"):
            use_recipe(accelerator, late)


def test_a_second_optimizer_is_refused():
    loop = Loop()
    other = loop.accelerator.prepare(torch.optim.SGD(Net().parameters()))
    with pytest.raises(RecipeError, match="Remove the other optimizer"):
        other.step()
    with pytest.raises(RecipeError, match="Remove the other optimizer"):
        use_recipe(loop.accelerator, optimizer())


def test_a_second_recipe_is_refused():
    accelerator = new_accelerator()
    use_recipe(accelerator, optimizer())
    with pytest.raises(RecipeError, match="Remove the other optimizer"):
        use_recipe(accelerator, optimizer(scaler=False))


def test_a_scheduler_on_top_of_the_recipes_is_refused():
    loop = Loop()
    loop.accelerator.prepare(torch.optim.lr_scheduler.StepLR(loop.optimizer, 2))
    with pytest.raises(RecipeError, match="Remove the scheduler"):
        loop.run()


def test_wrong_arguments_are_named():
    with pytest.raises(RecipeError, match="an Accelerator first, not RecipeOptimizer"):
        use_recipe(optimizer(), new_accelerator())
    with pytest.raises(RecipeError, match="a RecipeOptimizer second, not str"):
        use_recipe(new_accelerator(), "adam_fp16")
