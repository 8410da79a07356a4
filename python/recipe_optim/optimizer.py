"""The optimizer."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook, _JoinConfig
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ._checkpoint.grad_scaler import export_scaler
from ._checkpoint.loading import load_any_state_dict
from ._checkpoint.saving import complete_state_dict, detached_state, prepare_to_save
from ._checkpoint.torch_optim import export_to_torch, make_readable_by_torch
from ._config.hypers import RECIPE_KEY, default_values
from ._config.recipe import Recipe, RecipeLike, read_count
from ._edits.averaging import show_average, show_training_weights
from ._edits.membership import GroupsDraft, add_group, read_groups, rebind_to_model, warn_if_renumbered
from ._edits.settings import set_recipe_key
from ._edits.state import plan_swap, reset_rule_state
from ._params.ranks import share_failure
from ._state.access import master_weight
from ._step.backward import NO_ACCUMULATION, check_release, start_hooks
from ._step.controller import StepController
from ._step.foreign_scale import watch_other_optimizers
from ._step.join_checker import find_ddp
from ._step.shared_scaler import join_scaler
from ._torch.callers import GradScaleAttribute, calling_zero, is_distributed_checkpoint
from ._torch.distributed import has_several_ranks, mesh_group
from ._torch.memory import outside_inference
from ._torch.modules import find_head_dim, module_behind
from ._wrappers.join import CatchUpHook
from ._wrappers.zero import attach_to_zero
from .errors import ParameterError, RecipeError
from .stats import Live, Stats, _history

__all__ = ["RecipeOptimizer"]

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_Method = TypeVar("_Method")
_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)


def _uncompiled(method: _Method) -> _Method:
    """Hides a method from torch.compile."""
    return cast(_Method, torch.compiler.disable(method))


def _in_turn(method: _Method) -> _Method:
    """Makes threads take turns at a method, which first waits for the commit of an eager step."""

    @wraps(cast(Callable[..., Any], method))
    def locked(self: "RecipeOptimizer", *arguments: Any, **keywords: Any) -> Any:
        with self._controller.lock:
            self._controller.flush(False)
            return cast(Callable[..., Any], method)(self, *arguments, **keywords)

    return cast(_Method, locked)


def _between_steps(method: _Method) -> _Method:
    """The same for a method that saves or changes the run, and so cannot come inside a released step."""

    @wraps(function := cast(Callable[..., Any], method))
    def checked(self: "RecipeOptimizer", *arguments: Any, **keywords: Any) -> Any:
        self._controller.refuse_half_a_step(f"{function.__name__}()")
        return function(self, *arguments, **keywords)

    return cast(_Method, _in_turn(checked))


class _FlushedState:
    """The attribute `state`. An eager step goes on writing that after it has returned, so reading it waits."""

    def __get__(self, opt: Any, owner: type | None = None) -> Any:
        if opt is None:
            return self
        if "state" not in opt.__dict__:
            raise AttributeError("state")
        opt._controller.flush(True)
        return opt.__dict__["state"]

    def __set__(self, opt: Any, value: Any) -> None:
        opt.__dict__["state"] = value


class RecipeOptimizer(Optimizer, Joinable):
    """A recipe as a torch optimizer. One step unscales, checks, clips, updates, and moves the scaler and schedule on.

    Args:
        params: A module, parameters, named parameters or parameter groups, all on one device.
        recipe: A path, a library name, or a dict shaped like the TOML.
        steps: The length of the run, for a schedule that leaves it out.
        head_dim: The size of an attention head, for `block = "head"`. The default is that of the module's config.
        process_group: Ranks that hold different plain tensors, and are to share one norm, verdict and scale.
        keep_groups: Leaves `param_groups` as you gave them, and applies the recipe's `[[group]]`s to each parameter.
            Without it those split your groups. Use it with anything that writes to groups, such as a scheduler.
        **keywords: The optimizer's hyperparameters, or a table's name with a dict or `False`.
    """

    # GradScaler then leaves unscaling and skipping to the step.
    _step_supports_amp_scaling = True
    grad_scale = GradScaleAttribute()
    state: Any = _FlushedState()
    _torch_defaults: dict[str, Any] | None = None
    _join_config = _JoinConfig.construct_disabled_join_config()

    def __init__(
        self,
        params: Params,
        recipe: RecipeLike,
        *,
        steps: int | None = None,
        head_dim: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        keep_groups: bool = False,
        **keywords: Any,
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ParameterError(f"`process_group` is {process_group!r}, not a process group that this rank is in")
        if not isinstance(keep_groups, bool):
            raise RecipeError(f"`keep_groups` is {keep_groups!r}, and must be True or False")
        if (zero := calling_zero()) is not None:
            process_group, keep_groups = zero.process_group, True
        model = params if isinstance(params, nn.Module) else None
        origin = module_behind(params)
        given = read_groups(params, [])
        try:
            loaded = Recipe.load(recipe, keywords, steps)
            head_dim = read_count("head_dim", head_dim) or (None if model is None else find_head_dim(model))
            controller = StepController(loaded, head_dim, process_group, keep_groups)
            controller.torch_defaults = self._torch_defaults
            draft = GroupsDraft(controller, [], controller.registry)
            for group in given:
                draft.add(group, {key: value for key, value in keywords.items() if isinstance(value, Tensor)})
            check_release(controller, draft.registry)
        except (RecipeError, ParameterError) as error:
            tensors = (entry.param for group in given for entry in group.entries)
            if (ranks := process_group or mesh_group(tensors)) is not None:
                share_failure(ranks, error)
            raise
        self._controller = controller
        super().__init__([{"params": [], RECIPE_KEY: None}], self._torch_defaults or default_values(loaded, {}))
        if origin is not None:
            draft.registry.made_for(origin)
        if model is not None:
            draft.registry.attach(model)
        start_hooks(self, controller)
        draft.commit(self, {})
        if zero is not None:
            controller.zero = weakref.ref(zero)
            attach_to_zero(zero)
        warn_if_renumbered(controller, given)

    @_between_steps
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, as several groups if the recipe's `[[group]]`s split them. Sharded ranks all call it."""
        # The base class's constructor insists on a group.
        if self.param_groups or param_group != {"params": [], RECIPE_KEY: None}:
            add_group(self, self._controller, param_group)

    def share_scaler(self, other: "RecipeOptimizer") -> None:
        """From now on uses the other's loss scale and `[scaler]`, so that both can step on one backward pass.

        Either may scale a loss. Each skips on its own overflow, and the scale moves once for each round of steps.
        """
        if not isinstance(other, RecipeOptimizer):
            raise RecipeError(f"share_scaler takes another RecipeOptimizer, not {type(other).__name__}")
        join_scaler(self._controller, other._controller)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, for the backward pass. Without a scaler it is the loss itself."""
        if not isinstance(loss, Tensor):
            raise ParameterError(f"the loss must be a tensor, not {type(loss).__name__}")
        return self._scale(loss) if self._controller.has_scaler else loss

    @_uncompiled
    def _scale(self, loss: Tensor) -> Tensor:
        controller = self._controller
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        with controller.lock:
            if controller.scaler is None:
                # A number on the host multiplies a tensor anywhere, and copying it over would wait for the device.
                scale = controller.variables.view("scale")
                scaled = wide * scale.to("cpu" if scale.is_cpu else loss.device, wide.dtype, copy=True)
                controller.misuse.is_scaled = True
            else:
                scaled = controller.scaler.scale_loss(controller, wide)
            controller.misuse.scaled(controller.recipe, loss, scaled, self.param_groups)
            watch_other_optimizers(controller, loss, scaled)
        if scaled.requires_grad:
            scaled.register_hook(partial(_scale_again, weakref.ref(self)))
        return scaled

    @_in_turn
    def unscale_(self) -> None:
        """Divides the gradients by the loss scale, for code that reads or changes them before the step."""
        if self._controller.is_scaled_outside:
            raise RecipeError(
                "a GradScaler has the loss scale, so call `scaler.unscale_(opt)` in place of opt.unscale_()"
            )
        if self._controller.has_scaler:
            self._controller.set_unscaled(self, True)

    def train(self) -> None:
        """Gives the parameters their training weights back, after `eval()`."""
        # Frameworks call it before every batch, and it must not make them wait for an eager step.
        if self._controller.is_evaluating:
            with self._controller.lock:
                show_training_weights(self, self._controller)

    @_in_turn
    def eval(self) -> None:
        """Puts the average of `schedule_free_adamw` in the parameters, until `train()`. Other rules need neither."""
        show_average(self, self._controller)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A backward pass inside the block is not the last of its step, so `step.eager` previews nothing for it."""
        hooks = self._controller.hooks
        if self._controller.recipe.mode.is_per_tensor:
            raise RecipeError(NO_ACCUMULATION)
        before = hooks.is_accumulating
        try:
            hooks.is_accumulating = True
            yield
        finally:
            hooks.is_accumulating = before

    def flush(self) -> None:
        """Waits until an eager step has written its state. Only a state tensor that you have kept needs this."""
        self._controller.flush(True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. It also discards the gradients that `step.release` has moved to the host."""
        if self._controller.recipe.mode.has_hooks:
            self._controller.zero_released([p for group in self.param_groups for p in group["params"]], set_to_none)
        super().zero_grad(set_to_none)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper of `step` takes as long as a small step, so it runs only for a hook or a profiler."""
        wrapped = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *arguments: Any, **keywords: Any) -> Any:
            has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
            is_wrapped = has_hooks or torch.compiler.is_compiling() or torch._C._autograd._profiler_enabled()
            return (wrapped if is_wrapped else func)(self, *arguments, **keywords)

        return step

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...
    @_uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step, or skips it if a gradient has overflowed. On a GPU it only queues the work."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        controller = self._controller
        try:
            with controller.lock:
                if self._join_config.enable:
                    Join.notify_join_context(self)
                else:
                    controller.join_checker.check(controller.registry, controller.is_sharded, controller.misuse)
                outside = (getattr(self, "grad_scale", None), self.found_inf) if hasattr(self, "found_inf") else None
                controller.step(self, outside)
        except BaseException:
            # GradScaler would leave these behind.
            for name in ("grad_scale", "found_inf"):
                self.__dict__.pop(name, None)
            raise
        return loss

    @_in_turn
    def init_state(self) -> None:
        """Makes the state of all trainable parameters now, instead of at the first step."""
        self._controller.with_state(self)

    @_between_steps
    def reset_state(self, params: Iterable[Tensor | str] | Tensor | str | None = None) -> None:
        """Returns the rule's state and the update count to their start, for these parameters or names, or for all.

        Their rules' run-level state starts again too. Weights, the scaler, the clock and the clip rule's state stay.
        """
        reset_rule_state(self, self._controller, params)

    @_between_steps
    def rebind(self, model: nn.Module) -> None:
        """Moves over to the model's present parameters, by name and with their state. Sharded ranks all call it.

        One with a new shape starts its state afresh. If the optimizer was made from a module or its `parameters()`
        or `named_parameters()`, trainable parameters that are new become new groups.
        """
        rebind_to_model(self, self._controller, model)

    @_between_steps
    def set(self, key: str, value: Any) -> None:
        """Changes a key of the recipe from the next step on: `opt.set("clip.max_norm", 0.5)`."""
        set_recipe_key(self, self._controller, key, value)

    @_in_turn
    def stats(self) -> Stats:
        """The state of the run after the last call. It waits for the device.

        In a single process it raises `StalledError` for a stall that no step has reported yet.
        """
        controller = self._controller
        values = controller.variables.row()
        # A step on a GPU, and a commit, end after `step` has returned.
        bound = controller.bound
        if bound is not None and (bound.device.type == "cuda" or bound.mode.eager) and controller.is_bound(self):
            controller.report(bound.native.flag_warnings(values))
            if not has_several_ranks():
                bound.native.check_stall()
        return _history(controller, [values])[0]

    @_in_turn
    def history(self) -> list[Stats]:
        """The statistics after each of the last 1,024 calls, oldest first, for one wait."""
        return _history(self._controller, self._controller.variables.history())

    @_in_turn
    def grad_norms(self) -> dict[str, float]:
        """The norm of each trained parameter's unscaled gradient in the last call, by name."""
        bound = self._controller.bound
        return {} if bound is None else dict(zip(bound.labels, bound.norms.tolist(), strict=True))

    @property
    def live(self) -> Live:
        """The last call's norm, skip flag and scale as device tensors, without a sync."""
        return Live(self._controller.variables)

    @property
    def recipe(self) -> dict[str, Any]:
        """A copy of the recipe's tables, with their defaults filled in. A table that is off is `False`."""
        return copy.deepcopy(self._controller.recipe.tables)

    @_in_turn
    def master_weights(self) -> dict[str, Tensor]:
        """A float32 copy of each trained parameter at master precision, by name."""
        self._controller.add_remainders(False)
        model_layout = self._controller.with_state(self) if self.state else self._controller.lay_out(self)
        return {layout.label: master_weight(layout, self.state.get(layout.param, {})) for layout in model_layout.own}

    @contextmanager
    def swapped(self, name: str) -> Iterator[None]:
        """Inside the block, parameters hold their state of this name: `with opt.swapped("average"):`.

        One that has not been updated yet stays as it is. Afterwards each has its own bits back.
        """
        with self._controller.lock:
            self._controller.refuse_half_a_step("swapped()")
            swap, back = plan_swap(self, self._controller, name)
        try:
            swap.commit()
            yield
        finally:
            back.commit()

    @_in_turn
    def explain(self) -> str:
        """For people: the plan, the rule, block and settings that each parameter got, and the memory."""
        model_layout = self._controller.lay_out(self, is_early=True)
        return f"{self._controller.recipe.name} on {model_layout.param_device}\n{model_layout.explanation}"

    @_between_steps
    def state_dict(self) -> dict[str, Any]:
        """The state, with the scaler, the clock and the clip rule's. It loads with `weights_only=True`."""
        prepare_to_save(self, self._controller)
        # First among the hooks, so that the user's see all of it.
        with self.register_state_dict_post_hook(_complete, True):
            return super().state_dict()

    @_uncompiled
    @_between_steps
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads its own state dict, a torch.optim optimizer's or a GradScaler's. Nothing changes unless all fits."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        with outside_inference():
            load_any_state_dict(self, self._controller, state_dict)
        if self._controller.bound is not None and self.state:
            # At once, for the replays of a CUDA graph.
            self._controller.ready(self, self._controller.bound.scales)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    @_between_steps
    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict in float32 for the torch.optim optimizer of the same rule, over the same `param_groups`."""
        return export_to_torch(self, self._controller)

    @_in_turn
    def scaler_state_dict(self) -> dict[str, Any]:
        """A state dict for a GradScaler."""
        return export_scaler(self._controller)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `with Join([model, opt]):`. Ranks that ran out of inputs take the last one's state, scale and clock."""
        return CatchUpHook(self, self._controller, self.join_process_group)

    @property
    def join_device(self) -> torch.device:
        entries = self._controller.registry.entries
        return entries[0].param.device if entries else self._controller.variables.block.device

    @property
    def join_process_group(self) -> Any:
        ddp = find_ddp(self._controller.registry)
        return dist.group.WORLD if ddp is None else ddp.process_group

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 had another name for it.
        super().__setstate__({"_controller" if name == "_core" else name: value for name, value in state.items()})
        start_hooks(self, self._controller)

    def __getstate__(self) -> dict[str, Any]:
        state = defaultdict(dict, {param: detached_state(values) for param, values in self.state.items()})
        return {
            "defaults": self.defaults,
            "state": state,
            "param_groups": self.param_groups,
            "_controller": self._controller,
        }


def _scale_again(reference: "weakref.ref[RecipeOptimizer]", _: Tensor) -> None:
    """A backward pass is about to add scaled gradients to any that `unscale_` has been through."""
    if (opt := reference()) is not None:
        opt._controller.set_unscaled(opt, False)


def _complete(opt: Any, packed: dict[str, Any]) -> None:
    complete_state_dict(opt, opt._controller, packed)
    if opt._controller.torch_defaults is not None and not is_distributed_checkpoint():
        make_readable_by_torch(opt, opt._controller, packed)
