"""`opt.set`: changes a key of the recipe."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._changes import Changes
from .._config.hypers import Group, update_group
from .._config.recipe import Recipe
from .._params.groups import changed_values
from .._state.access import params_with_state
from .._step.controller import StepController
from ..errors import RecipeError


def _check_state_stays(
    opt: Optimizer, controller: StepController, key: str, recipe: Recipe, groups: list[Group]
) -> None:
    held = params_with_state(opt.state)
    before = controller.lay_out_with(held, controller.recipe, opt.param_groups)
    after = controller.lay_out_with(held, recipe, groups)
    if [s.parts for s in before.params] != [s.parts for s in after.params] or before.variables != after.variables:
        raise RecipeError(f"this change to `{key}` needs other state; make a new optimizer with it")


def _check_shared_tensors(groups: list[Group], updates: list[Group]) -> bool:
    """Whether a new value goes into a tensor of the user's. Groups that share one must all get the same."""
    written: dict[int, Any] = {}
    for group, values in zip(groups, updates, strict=True):
        for key in (key for key, value in group.items() if isinstance(value, Tensor)):
            if written.setdefault(id(group[key]), values.get(key)) != values.get(key):
                raise RecipeError(
                    f"several parameter groups have one tensor as `{key}`, and this change would part them"
                )
    return any(value is not None for value in written.values())


def set_recipe_key(opt: Optimizer, controller: StepController, key: str, value: Any) -> None:
    """Changes the recipe, and the values in `param_groups` that follow from it."""
    table, _, name = str(key).partition(".")
    # A bound step has seen the groups as they are.
    model_layout = controller.model_layout if controller.is_current(opt) else None
    if model_layout is None:
        controller.registry.follow(opt.param_groups)
    recipe, registry = controller.recipe.changed(key, value), controller.registry
    if recipe.mode != controller.recipe.mode:
        raise RecipeError(f"`{key}` says where the step runs, which is fixed; make a new optimizer with it")
    if controller.scaler is not None and not recipe.tables["scaler"]:
        raise RecipeError("the scaler is shared with another optimizer, and cannot be turned off")
    hyper = name if table == "optimizer" else None
    if model_layout is not None and table != "group":
        registry = registry.with_groups([[e for e in own if e not in model_layout.repeats] for own in registry.groups])
    updates = changed_values(controller.recipe, recipe, registry, hyper, controller.keeps_groups)
    groups = [group | values for group, values in zip(opt.param_groups, updates, strict=True)]
    changes = Changes()
    writes_tensors = _check_shared_tensors(opt.param_groups, updates)
    is_retuned = model_layout is not None and not writes_tensors and controller.retune(recipe, groups)
    if not is_retuned:
        _check_state_stays(opt, controller, key, recipe, groups)
        changes.add(controller.invalidate)
    changes.set(controller, recipe=recipe)
    for group, values in zip(opt.param_groups, updates, strict=True):
        changes.add(update_group, group, values)
    if controller.zero is not None and (zero := controller.zero()) is not None:
        # It copies its own groups over these before each step.
        for group, values in zip(zero.param_groups, updates, strict=False):
            changes.add(update_group, group, values)
    if bool(controller.recipe.tables["scaler"]) != bool(recipe.tables["scaler"]):
        changes.add(controller.variables.view("scale").fill_, recipe.native.clamp_scale(None))
    if table == "scaler":
        changes.add(controller.publish_scaler)
    changes.add(controller.group_checker.forget)
    changes.add(controller.expect_values, opt)
    changes.commit()
    if is_retuned:
        controller.resume_retuned(opt)
    elif controller.bound is not None:
        # At once, for the replays of a CUDA graph.
        controller.ready(opt, controller.bound.scales)
