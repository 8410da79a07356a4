"""Keeps a compiled step in line with an optimizer's groups, tensors and state.

A step checks natively that nothing has changed since the last. If anything has, all is looked at afresh. That look
changes nothing that a run depends on, so an interrupt may end it anywhere.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import _native
from .._changes import Changes
from .._config.hypers import RECIPE_KEY, Group
from .._config.recipe import Recipe
from .._config.switches import ignored_keys
from .._config.values import Settings
from .._params.agreement import RankAgreement
from .._params.checks import describe_params, device_of
from .._params.group_checker import GroupChecker
from .._params.layout import ModelLayout, ParamLayout, lay_out_model
from .._params.ranks import share_failure
from .._params.registry import ParamRegistry
from .._params.settings import kept_group_settings, split_group_settings
from .._state.access import State, params_with_state
from .._state.conform import conform_state
from .._state.formats import REMAINDER
from .._state.masters import Remainder
from .._state.variables import RunVariables
from .._torch.callers import calling_grad_scaler, is_making_state
from .._torch.distributed import all_reduce, is_dtensor, local, refuse_fsdp1
from .._torch.dtypes import DTYPES
from .._torch.memory import outside_inference
from ..errors import ParameterError, RecipeError, _warn
from .bound_step import BoundStep
from .hooks import GradientHooks
from .join_checker import JoinChecker
from .misuse import NO_GRAD_SCALER, MisuseChecker
from .shared_scaler import SharedScaler
from .watch import ModelWatch, TensorWatch, ValueWatch, state_now

#: Every optimizer there is, by its id. Unlike a weak set, it can be listed while another thread adds to it.
CONTROLLERS: "weakref.WeakValueDictionary[int, StepController]" = weakref.WeakValueDictionary()

_PICKLED = ("recipe", "head_dim", "process_group", "registry", "misuse", "variables", "is_swapped", "_grad_dtypes")
_PICKLED_IF_SET: tuple[str, ...] = (
    "keeps_groups",
    "group_checker",
    "scaler",
    "member",
    "remainders",
    "state_names",
    "_half_dtypes",
)
_PICKLED_IF_SET += ("previewed", "_host_bytes", "torch_defaults", "is_evaluating", "is_unscaled")
#: What the pickles of version 0.1.0 call these attributes.
_RENAMED = {"roster": "registry", "guard": "misuse", "run": "variables"}


class StepController:
    """All that a `RecipeOptimizer` has beside torch's `state` and `param_groups`, and the logic of its step.

    Wrappers that copy the optimizer's attributes therefore share it. It does not refer to the optimizer, so that is
    freed as soon as it is dropped.
    """

    def __init__(
        self, recipe: Recipe, head_dim: int | None, process_group: dist.ProcessGroup | None, keeps_groups: bool
    ) -> None:
        self._start()
        self.recipe, self.head_dim, self.process_group = recipe, head_dim, process_group
        self.keeps_groups = keeps_groups
        self.registry, self.misuse = ParamRegistry(), MisuseChecker()
        self.variables = RunVariables(recipe.variables, recipe.native.clamp_scale(None))
        self.is_swapped = False
        self._grad_dtypes: dict[int, torch.dtype] = {}
        CONTROLLERS[id(self)] = self

    def _start(self) -> None:
        """Sets what a pickle does not hold, or may not."""
        self.keeps_groups, self.group_checker = False, GroupChecker()
        #: If it stands for a class of torch.optim, that one's `defaults`. Its groups and state dicts are then torch's.
        self.torch_defaults: dict[str, Any] | None = None
        #: Whether the parameters hold their average, after `eval()`, and the gradients have been through `unscale_()`.
        self.is_evaluating = self.is_unscaled = False
        #: The scaler that it shares, and its number there.
        self.scaler: SharedScaler | None = None
        self.member = 0
        self.remainders: list[Remainder] = []
        #: Every name that the step has used in a parameter's state.
        self.state_names: set[str] = set()
        #: By position, the 16-bit type that a parameter last had.
        self._half_dtypes: dict[int, torch.dtype] = {}

        #: Held by each call that reads or changes the state.
        self.lock = threading.RLock()
        #: Whether a scaler outside took the last step, and that scaler if it is known.
        self.is_scaled_outside = False
        self.grad_scaler: weakref.ref[Any] | None = None
        #: The ZeroRedundancyOptimizer that it is inside.
        self.zero: weakref.ref[Any] | None = None
        #: The native step's warnings so far. It is built again too often to remember them.
        self.reported: set[str] = set()
        #: Whether the clock was set from this rank's update counts alone.
        self.has_local_clock = False
        self.join_checker, self.hooks, self._model = JoinChecker(), GradientHooks(), ModelWatch()
        #: With `step.eager`, how many previews each of the last calls used.
        self.previewed: deque[int] = deque(maxlen=_native.HISTORY)
        #: The host memory that offload has been found to have room for.
        self._host_bytes = 0
        #: The sums of released gradients, on their way from one compiled step to the next.
        self._held: dict[Tensor, Tensor] = {}
        self.bound: BoundStep | None = None
        self.model_layout: ModelLayout | None = None
        self._agreement = RankAgreement()
        #: None where the step must be bound again.
        self._tensors: TensorWatch | None = None
        self._values: ValueWatch | None = None
        #: Steps that a CUDA graph may replay, whose memory must therefore stay.
        self._captured: list[BoundStep] = []

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not None:
            raise ParameterError("an optimizer with a `process_group` cannot be pickled; save its state_dict()")
        self.refuse_half_a_step("a pickle or a copy")
        return {name: self.__dict__[name] for name in _PICKLED + _PICKLED_IF_SET}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start()
        self.__dict__.update({_RENAMED.get(name, name): value for name, value in state.items()})
        CONTROLLERS[id(self)] = self
        if self.scaler is not None:
            self.scaler.admit(self)

    def publish_scaler(self) -> None:
        """Passes its scaler's numbers on to the optimizers that share it."""
        if self.scaler is not None:
            self.scaler.follow(self)

    @property
    def has_scaler(self) -> bool:
        return bool(self.recipe.tables["scaler"])

    @property
    def is_sharded(self) -> bool:
        return self._agreement.ranks is not None or self.process_group is not None

    def is_bound(self, opt: Optimizer) -> bool:
        """Whether the step knows of all that has been loaded or set, and every address that it has is still good."""
        return self._tensors is not None and self._tensors.is_intact(opt)

    def has_addresses(self, param: Tensor | None = None) -> bool:
        """The part of `is_bound` that concerns the memory of one parameter, or of all. It is for a recipe with hooks."""
        return self._tensors is not None and self._tensors.has_addresses(param)

    @property
    def is_half_done(self) -> bool:
        """Whether a backward pass has updated weights under `step.release`, and `step` is still to come."""
        return self.recipe.mode.is_per_tensor and self.bound is not None and self.bound.native.is_half_done()

    def refuse_half_a_step(self, what: str) -> None:
        if self.bound is not None:
            self.bound.native.refuse_half_a_step(what)

    def flush(self, may_write: bool) -> None:
        """Waits for the commit. With `may_write`, the next step notices if the state is written meanwhile."""
        if self.recipe.mode.eager:
            with self.lock:
                if self.bound is not None:
                    self.bound.native.wait(may_write)

    def zero_released(self, params: list[Tensor], set_to_none: bool) -> None:
        """`zero_grad` for the gradients that hooks have taken."""
        with self.lock:
            if self.is_half_done and any(map(self.hooks.is_on, params)):
                self.misuse.warn_once(
                    "zero_grad() has come between the backward pass and step(). With `step.release` that pass has "
                    "already updated the weights, and that cannot be discarded. Add `step.offload`"
                )
            for param in self._held.keys() & params:
                self._held[param].zero_()
                if set_to_none:
                    del self._held[param]
            if self.bound is not None:
                self.bound.zero_released(params, set_to_none)

    def invalidate(self) -> None:
        """Makes the next call check all tensors and bind the step again."""
        self._tensors = None

    def settings(self, recipe: Recipe, groups: list[Group], registry: ParamRegistry) -> list[Settings]:
        """What the native step is told of each group."""
        if not self.keeps_groups:
            return [split_group_settings(recipe, *pair) for pair in zip(groups, registry.groups, strict=True)]
        return [kept_group_settings(recipe, *pair) for pair in zip(groups, registry.given, strict=True)]

    def lay_out(self, opt: Optimizer, *, together: bool = False, is_early: bool = False) -> ModelLayout:
        """Checks the optimizer's tensors, and works out the state that they need.

        Args:
            together: Every rank is making this call, so they may exchange messages.
            is_early: The parameters may still be on the meta device.
        """
        self.registry.follow(opt.param_groups)
        self.registry.check_model()
        model_layout = self.lay_out_with(
            params_with_state(opt.state), self.recipe, opt.param_groups, together=together, is_early=is_early
        )
        self.adopt(model_layout, Changes())
        return model_layout

    def adopt(
        self, model_layout: ModelLayout, changes: Changes, loaded: tuple[dict[str, Any], Recipe] | None = None
    ) -> None:
        """Commits `changes`, and arranges the variables for a layout. `loaded` is saved ones, and their recipe."""
        if model_layout.host_bytes > self._host_bytes:
            _native.require_host_memory(model_layout.host_bytes - self._host_bytes)
            changes.set(self, _host_bytes=model_layout.host_bytes)
        changes.add(self.hooks.follow, [layout.param for layout in model_layout.own])
        if loaded is None:
            self.variables.arrange(changes, model_layout.variable_layout)
        else:
            self.variables.write(changes, loaded[0], model_layout.variable_layout, loaded[1])
            changes.add(self.previewed.clear)
            changes.add(self.publish_scaler)
            changes.add(self.add_remainders, False)
        changes.add(self.state_names.update, {name for layout in model_layout.own for name in layout.names})
        own = [(layout.entry.position, layout.spec) for layout in model_layout.params if layout.entry]
        changes.set(self, _grad_dtypes={position: DTYPES[spec["grad_dtype"]] for position, spec in own})
        halves = {position: DTYPES[spec["dtype"]] for position, spec in own if spec["dtype"] != "fp32"}
        changes.add(self._half_dtypes.update, halves)
        changes.commit()
        for warning in model_layout.warnings:
            self.misuse.warn_once(warning)

    def lay_out_with(
        self,
        held: list[Tensor],
        recipe: Recipe,
        groups: list[Group],
        registry: ParamRegistry | None = None,
        *,
        together: bool = False,
        is_early: bool = False,
    ) -> ModelLayout:
        """`lay_out` for a recipe or groups that are not in force yet. The parameters in `held` have state."""
        registry = (registry or self.registry).regrouped(groups)
        params = [entry.param for entry in registry.entries]
        is_first = self._agreement.ranks is None and (self.process_group is not None or any(map(is_dtensor, params)))
        try:
            settings = self.settings(recipe, groups, registry)
            layouts = describe_params(registry.groups, held, self._grad_dtypes)
            waits = is_early and any(layout.param.is_meta for layout in layouts)
            device = torch.device("cpu") if waits else device_of(layouts)
            if self.process_group is None:
                refuse_fsdp1(registry.model, params)
        except (ParameterError, RecipeError) as error:
            if (together or is_first) and (group := self._agreement.group(self.process_group, params)) is not None:
                share_failure(group, error)
            raise
        if not layouts and self.process_group is not None and "nccl" in dist.get_backend(self.process_group):
            device = torch.device("cuda", torch.cuda.current_device())
        ranks = self._agreement.update(self.process_group, recipe, params, layouts, settings, together, self.invalidate)
        model_layout = lay_out_model(recipe, settings, layouts, device, ranks, self.head_dim)
        model_layout.warnings += ignored_keys(recipe, groups)
        return model_layout

    def with_state(self, opt: Optimizer) -> ModelLayout:
        """The layout, after giving every trained parameter the state that the step needs."""
        if self.model_layout is None or not self.is_bound(opt):
            self.invalidate()
            model_layout, changes = self.lay_out(opt), Changes()
            with outside_inference():
                warnings = conform_state(model_layout, opt.state, changes)
                for layout in model_layout.own:
                    self._keep_master(layout, opt.state.get(layout.param, {}), changes)
            if self.model_layout is not None and self.model_layout.own and not params_with_state(opt.state):
                # Clearing all state makes a fresh start, as it does in torch.
                self.variables.restart(changes, [name for layout in model_layout.own for name in layout.restarts])
            changes.set(self, model_layout=model_layout)
            changes.commit()
            for warning in warnings:
                _warn(warning)
            return model_layout
        return self.model_layout

    def _keep_master(self, layout: ParamLayout, state: State, changes: Changes) -> None:
        """After `model.float()`, the parameter takes over from its remainder."""
        values, dtype = state.get(REMAINDER), layout.entry and self._half_dtypes.get(layout.entry.position)
        is_widened = layout.param.dtype == torch.float32
        if dtype and is_widened and isinstance(values, Tensor) and values.dtype in (torch.int8, torch.int16):
            Remainder(layout.label, layout.param, local(layout.like_param(values)), [dtype]).add(changes)

    def must_complete_weights(self, opt: Optimizer) -> bool:
        """Whether getting ready for a step would add a remainder to an fp32 parameter."""
        states = () if self.is_bound(opt) else state_now(opt).items()
        return bool(self.remainders) or any(REMAINDER in own and p.dtype == torch.float32 for p, own in states)

    def add_remainders(self, is_last_chance: bool) -> None:
        """Completes the fp32 parameters that a checkpoint of 16-bit ones was loaded for."""
        if not (waiting := self.remainders):
            return
        changes = Changes()
        for remainder in waiting:
            remainder.add(changes)
        changes.set(self, remainders=[] if is_last_chance else waiting)
        changes.commit()
        if is_last_chance and (lost := [remainder.label for remainder in waiting if not remainder.is_added]):
            _warn(
                f"the state dict has the low bits of a master weight for `{lost[0]}`, which is float32 here and does "
                "not hold the 16-bit values that they belong to. They are dropped"
            )

    def build(self, opt: Optimizer, scales: bool) -> BoundStep:
        """Binds the step to the present tensors, and compiles it again if its code would differ."""
        self._refuse_capture("the optimizer's tensors or settings have changed")
        self.invalidate()
        model_layout = self.with_state(opt)
        settings, bound = self._read_values(opt), self.bound
        with outside_inference():
            fits = bound is not None and bound.serves(model_layout, scales, self.variables)
            if (
                bound is None
                or not fits
                or not bound.native.set_recipe(self.recipe.native, model_layout.groups, scales)
            ):
                if bound in self._captured:
                    _warn("the step has been compiled again, so the CUDA graphs that hold it must be captured again")
                del bound
                self._retire_step()
                bound = self.bound = BoundStep(self.recipe, scales, model_layout, self.head_dim, self.variables)
            self._take_sums(bound, bound.reordered(model_layout))
            bound.bind(model_layout, opt.state, self.variables)
            for param in [param for param in self._held if id(param) in bound.places]:
                if (
                    self._held[param].shape == local(param).shape
                    and (own := bound.held_gradient(param, True)) is not None
                ):
                    own.copy_(self._held[param])
            self._held = {}
        values = self.variables.read()
        bound.native.resume(int(values["step"]), int(values["stalls"]))
        bound.native.flush(bound.stream())
        self._values = ValueWatch(self.recipe, opt.param_groups, bound, settings)
        self._tensors = TensorWatch(opt, bound, model_layout)
        return bound

    def is_current(self, opt: Optimizer) -> bool:
        """Whether the step is bound, to groups that still have the same parameters."""
        return self._values is not None and self.is_bound(opt) and self._values.has_same_params(opt.param_groups)

    def retune(self, recipe: Recipe, groups: list[Group]) -> bool:
        """Gives a current step other numbers, or says that they need other code. `resume_retuned` must follow.

        Until then the step counts as stale, so if the change never comes into force, the next call undoes it.
        """
        assert self.bound is not None and self.model_layout is not None
        if len(self.model_layout.groups) != len(groups):
            return False  # It has other ranks' groups too.
        self._refuse_capture("a setting has changed")
        settings, self._values = self.settings(recipe, groups, self.registry), None
        return self.bound.native.set_recipe(recipe.native, settings, self.bound.scales)

    def resume_retuned(self, opt: Optimizer) -> None:
        assert self.bound is not None
        # At once, for the replays of a CUDA graph.
        self.bound.native.flush(self.bound.stream())
        self._values = ValueWatch(self.recipe, opt.param_groups, self.bound, self._read_values(opt))
        for warning in self.bound.native.warnings() + ignored_keys(self.recipe, opt.param_groups):
            self.misuse.warn_once(warning)

    def _take_sums(self, bound: BoundStep, params: list[Tensor]) -> None:
        """Keeps a copy of the host's sums of these parameters' gradients, until the step has been bound again."""
        if bound.mode.offload and bound.mode.release:
            held = {param: bound.held_gradient(param, False) for param in params if param not in self._held}
            self._held |= {param: own.clone() for param, own in held.items() if own is not None}

    def _retire_step(self) -> None:
        """Comes before the step is compiled again. The host may not have room for two sets of buffers."""
        is_half_done, old = self.is_half_done, self.bound
        if old is not None:
            self._take_sums(old, old.params)
        if is_half_done or self.recipe.mode.offload:
            self.bound = None
        if is_half_done:
            raise ParameterError(
                "the parameters or their types have changed between the backward pass and step(). With `step.release` "
                "that pass has updated some weights, and the scaler and the clock now miss that step"
            )

    def expect_values(self, opt: Optimizer, first: int = 0) -> None:
        """Notes the values of groups that are new, or that the optimizer has set itself, from the `first` on."""
        registry = self.registry.part(range(first, len(opt.param_groups)))
        self.group_checker.expect(registry.groups, self.settings(self.recipe, opt.param_groups[first:], registry))

    def _read_values(self, opt: Optimizer) -> list[Settings]:
        settings = self.settings(self.recipe, opt.param_groups, self.registry)
        self.group_checker.check(self.recipe, opt.param_groups, self.registry.groups, settings, self.keeps_groups)
        return settings

    def _update_values(self, opt: Optimizer, bound: BoundStep, values: ValueWatch) -> bool:
        """Passes the groups' values on to the step, or says that it must be bound again."""
        if not values.has_same_params(opt.param_groups):
            return False
        values.is_stale = True
        settings = self._read_values(opt)
        for n, (new, old) in enumerate(zip(settings, values.settings, strict=True)):
            if new != old:
                self._refuse_capture("a hyperparameter has changed")
                # No group has these, so an interrupt cannot leave it taken for up to date.
                values.settings[n] = [("", "")]
                if not bound.set_group(n, new):
                    return False
        self._values = ValueWatch(self.recipe, opt.param_groups, bound, settings)
        return True

    def _is_capturing(self) -> bool:
        return self.variables.block.is_cuda and torch.cuda.is_current_stream_capturing()

    def _refuse_capture(self, cause: str) -> None:
        if self._is_capturing():
            raise RecipeError(f"this step cannot be captured in a CUDA graph: {cause}. Take an ordinary step first")

    def ready(self, opt: Optimizer, scales: bool) -> BoundStep:
        """The step, up to date with the optimizer. With `scales` it takes the loss scale from outside."""
        bound, values = self.bound, self._values
        if bound is None or values is None or bound.scales != scales or not self.is_bound(opt):
            return self.build(opt, scales)
        return bound if values.is_intact() or self._update_values(opt, bound, values) else self.build(opt, scales)

    def step(self, opt: Optimizer, outside: tuple[Any, Any] | None) -> None:
        """Takes a step. `outside` is a GradScaler's `grad_scale` and `found_inf`."""
        if self.is_swapped:
            raise ParameterError("a step inside `with opt.swapped(...)` would train the swapped weights")
        if self.is_evaluating:
            raise ParameterError("the parameters hold their average since opt.eval(). Call opt.train() before a step")
        self.set_unscaled(opt, False)
        mode = self.recipe.mode
        if outside is not None and mode.release:
            raise RecipeError(NO_GRAD_SCALER)
        if not state_now(opt) and outside is None and self._only_allocates(opt):
            self.with_state(opt)
            return
        if self._tensors is None:
            # Accelerate shards a model, and puts the new parameters in the groups.
            self.registry.follow(opt.param_groups)
        self._model.check(self.registry)
        then = [self.misuse.stepping(self.recipe, opt.param_groups, outside is not None, self.hooks.has_fired)]
        if mode.has_hooks:
            then.append(self.hooks.end_step)
        scaler = None if outside is None else calling_grad_scaler()
        self.is_scaled_outside, self.grad_scaler = outside is not None, scaler and weakref.ref(scaler)
        if outside is None and self.scaler is not None:
            scale, record = self.scaler.scale_for_step(self, self.misuse.is_scaled)
            outside, then = (scale, 0), [*then, record]
        self.add_remainders(True)
        if self.has_local_clock:
            self._share_clock()
        warnings = self._run_if_intact(opt, then) if outside is None else None
        self.report(self._prepare_and_run(opt, outside, then) if warnings is None else warnings)

    def _run_if_intact(self, opt: Optimizer, then: list[Callable[[], object]]) -> list[str] | None:
        bound, tensors, values = self.bound, self._tensors, self._values
        if bound and tensors and values and tensors.is_of(opt) and not values.is_stale and not self._is_capturing():
            return bound.run_if_intact((values.detector, tensors.detector), then)
        return None

    def _prepare_and_run(
        self, opt: Optimizer, outside: tuple[Any, Any] | None, then: list[Callable[[], object]]
    ) -> list[str]:
        bound = self._half_done_step(opt) or self.ready(opt, outside is not None)
        while not bound.lend_gradients():
            bound = self.build(opt, outside is not None)
        if self._is_capturing() and bound not in self._captured:
            if self.model_layout is not None and self.model_layout.searches:
                raise RecipeError("a magnitude reset is started by the host, and cannot be captured in a CUDA graph")
            self._captured.append(bound)
        bound.write_settings(outside)
        return bound.run(then, self.previewed if self.recipe.mode.eager else None)

    def set_unscaled(self, opt: Optimizer, is_unscaled: bool) -> None:
        """Takes the loss scale out of the gradients, or puts it back for the step or for a further backward pass."""
        if is_unscaled == self.is_unscaled:
            return
        grads = [local(p.grad) for group in opt.param_groups for p in group["params"] if p.grad is not None]
        if is_unscaled and (self.scaler is not None or self.recipe.mode.release):
            raise RecipeError("unscale_() works with neither share_scaler nor `step.release`; use opt.grad_norms()")
        if is_unscaled and any(grad.dtype == torch.float16 for grad in grads):
            raise ParameterError(
                "float16 gradients would vanish without their scale. Read `p.grad.float() / opt.live.scale`"
            )
        changes, scale = Changes(), self.variables.view("scale")
        for grad in grads:
            changes.add(grad.detach().div_ if is_unscaled else grad.detach().mul_, scale)
        changes.add(self.misuse.forget_backward)
        changes.set(self, is_unscaled=is_unscaled)
        changes.commit()

    def _half_done_step(self, opt: Optimizer) -> BoundStep | None:
        """A step that the backward pass has begun ends with the settings and the parameters that it began with."""
        if not (self.is_half_done and self.has_addresses()) or self._values is None:
            return None
        if (
            not self._values.is_intact()
            and self.settings(self.recipe, opt.param_groups, self.registry) != self._values.settings
        ):
            self.misuse.warn_once(
                "a value in `param_groups` has changed between the backward pass and step(). With `step.release` that "
                "pass has already updated the weights, so the change takes effect one step late. Make it before backward()"
            )
        return self.bound

    def _share_clock(self) -> None:
        """After ranks have loaded torch's state dicts, each has only its own parameters' counts to go by."""
        changes, views = Changes(), [self.variables.view(name) for name in ("step", "applied", "calls", "settled")]
        assert self.process_group is not None
        all_reduce(latest := torch.stack(views), self.process_group, dist.ReduceOp.MAX)
        for view, value in zip(views, latest, strict=True):
            changes.add(view.copy_, value)
        changes.add(self.invalidate)
        changes.set(self, has_local_clock=False)
        changes.commit()

    def report(self, warnings: list[str]) -> None:
        """Gives the native step's warnings, each once."""
        for warning in warnings:
            if warning not in self.reported:
                self.reported.add(warning)
                _warn(warning)

    def mark_groups(self, opt: Optimizer) -> None:
        """A flattened distributed checkpoint loads only the keys that the live groups have."""
        for group in opt.param_groups:
            group.setdefault(RECIPE_KEY, self.recipe.tables["optimizer"]["rule"])

    def _only_allocates(self, opt: Optimizer) -> bool:
        """Whether this is a step that a checkpointer takes to make state: no rate, and zero gradients."""
        if is_making_state():
            self.mark_groups(opt)
            return True
        # A rank with tensors of its own may be the only one without state, and would wait alone for a vote.
        if self.process_group is not None or self._is_capturing():
            return False
        has_rate = any(isinstance(group["lr"], str) or group["lr"] != 0 for group in opt.param_groups)
        return not has_rate and _has_only_zero_gradients(self.lay_out(opt))


def live_controllers() -> list[StepController]:
    return [controller for reference in CONTROLLERS.valuerefs() if (controller := reference())]


def _flush_all() -> None:
    for controller in live_controllers():
        controller.flush(False)


# A child has no thread that would finish a commit.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_flush_all)


def _has_only_zero_gradients(model_layout: ModelLayout) -> bool:
    """Whether every trained parameter on every rank has a gradient, and all of it is 0."""
    grads = [layout.param.grad for layout in model_layout.own]
    is_real = any(grad is None or grad.layout != torch.strided or bool(local(grad).any()) for grad in grads)
    votes = torch.tensor([float(is_real)], device=model_layout.device)
    if model_layout.ranks is not None:
        model_layout.ranks.add(votes)
    return not votes.item()
