"""Accelerate, against a plain loop."""

import gc
import pickle
import weakref
from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DistributedType, GradScalerKwargs, find_executable_batch_size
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


SGD = {"optimizer": {"rule": "sgd", "lr": 0.1}}


def one_weight():
    return torch.nn.ParameterList([torch.ones(1, device=DEVICE)])


def take_step(accelerator, model, prepared, gradient):
    accelerator.backward(model[0].sum() * gradient)
    prepared.step()
    prepared.zero_grad()


@pytest.mark.parametrize("kind", ["stock", "scaler", "no scaler"])
def test_a_prepared_scheduler_stands_still_on_a_skip(kind):
    accelerator, model = new_accelerator("no" if kind == "no scaler" else "fp16"), one_weight()
    if kind == "stock":
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        use_recipe(accelerator, inner := RecipeOptimizer(model, SGD, scaler={} if kind == "scaler" else False))
    prepared, scheduler = accelerator.prepare(inner, torch.optim.lr_scheduler.StepLR(inner, 1, 0.5))
    for gradient, weight in [(torch.inf, 1), (1, 0.9), (torch.nan, 0.9), (1, 0.85)]:
        take_step(accelerator, model, prepared, gradient)
        scheduler.step()
        assert accelerator.optimizer_step_was_skipped == (gradient != 1)
        assert model[0].item() == pytest.approx(weight)


@pytest.mark.parametrize("frees", [True, False])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_retry_with_a_smaller_batch_trains(frees, is_new):
    accelerator, model, made = new_accelerator(), one_weight(), []
    kept = RecipeOptimizer(model, SGD, scaler={})

    @find_executable_batch_size(starting_batch_size=3)
    def train(batch_size):
        if frees:
            accelerator.free_memory()
            gc.collect()
            assert not (is_new and any(earlier() for earlier in made))
        inner = RecipeOptimizer(model, SGD, scaler={}) if is_new else kept
        made.append(weakref.ref(inner))
        use_recipe(accelerator, inner)
        prepared = accelerator.prepare(inner)
        take_step(accelerator, model, prepared, 1)
        if batch_size > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    train()
    assert len(made) == 3 and model[0].item() == pytest.approx(0.7)


def test_an_optimizer_that_was_never_prepared_gives_way_after_free_memory():
    accelerator, model = new_accelerator(), one_weight()
    use_recipe(accelerator, optimizer())
    accelerator.free_memory()
    gc.collect()
    with pytest.raises(RecipeError, match=r"Call use_recipe\(\) with the new one"):
        accelerator.backward(model[0].sum())
    use_recipe(accelerator, inner := RecipeOptimizer(model, SGD, scaler={}))
    take_step(accelerator, model, accelerator.prepare(inner), 1)
    assert model[0].item() == pytest.approx(0.9)


@pytest.mark.parametrize("scaler", [False, {}])
def test_an_optimizer_whose_place_is_taken_refuses_to_step(scaler):
    loop = Loop("no", scaler=scaler)
    use_recipe(loop.accelerator, later := optimizer(scaler={}))
    loop.accelerator.prepare(later)
    with pytest.raises(RecipeError, match="Remove the other optimizer"):
        loop.run()


def test_a_prepared_optimizer_can_be_pickled():
    accelerator = new_accelerator()
    use_recipe(
        accelerator, inner := RecipeOptimizer([torch.ones(1, device=DEVICE, requires_grad=True)], SGD, scaler={})
    )
    copy = pickle.loads(pickle.dumps(accelerator.prepare(inner)))
    weight = copy.param_groups[0]["params"][0]
    copy.scaler.scale(weight.sum()).backward()
    copy.step()
    assert weight.item() == pytest.approx(0.9)


def test_wrong_arguments_are_named():
    with pytest.raises(RecipeError, match="an Accelerator first, not RecipeOptimizer"):
        use_recipe(optimizer(), new_accelerator())
    with pytest.raises(RecipeError, match="a RecipeOptimizer second, not str"):
        use_recipe(new_accelerator(), "adam_fp16")
