"""The part of a step that starts in the backward pass, with `step.eager` or `step.release`."""

import weakref
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._params.registry import ParamRegistry
from .._state.access import params_with_state
from .._torch.callers import has_grad_scalers_loss
from .._torch.distributed import has_several_ranks, is_dtensor, local
from ..errors import ParameterError, RecipeError
from .bystanders import watch_bystanders
from .controller import StepController, live_controllers
from .join_checker import find_ddp
from .misuse import NO_GRAD_SCALER, after_backward, refuse_two_schedules

NO_ACCUMULATION = (
    "`step.release` updates the weights in each backward pass, so it cannot accumulate gradients. Add `step.offload`, "
    "with which the host adds them up, or take a step after each batch"
)
_UNSHARDED = (
    "`step.release` takes each gradient in its hook, and this model is not sharded over the ranks. Anything that averages "
    "gradients afterwards, such as DDP or your own all_reduce, finds none, and the ranks drift apart"
)


def start_hooks(opt: Optimizer, controller: StepController) -> None:
    """For a new optimizer, or one that has been unpickled."""
    if controller.recipe.mode.has_hooks and controller.hooks.callback is None:
        controller.hooks.callback = partial(_take_gradient, weak := weakref.ref(opt), weakref.ref(controller))
        controller.hooks.groups = lambda: getattr(weak(), "param_groups", [])
        if controller.recipe.mode.release:
            watch_bystanders()
    entries = controller.registry.entries
    held = set(params_with_state(opt.__dict__["state"]))
    controller.hooks.follow([entry.param for entry in entries if entry.param.requires_grad or entry.param in held])


def _has_ddp(registry: ParamRegistry) -> bool:
    return dist.is_available() and dist.is_initialized() and find_ddp(registry) is not None


def check_release(controller: StepController, registry: ParamRegistry) -> None:
    """Refuses `step.release` where ranks combine their gradients only after the hooks have fired."""
    if controller.recipe.mode.release and (controller.process_group is not None or _has_ddp(registry)):
        wrapper = "DDP" if controller.process_group is None else "`process_group` or ZeRO"
        raise RecipeError(
            f"`step.release` does not work with {wrapper}: a hook would take each gradient before the ranks have "
            "combined it. Use FSDP2, or `step.offload` without `release`"
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _take_gradient(weak_opt: weakref.ref[Optimizer], weak: weakref.ref[StepController], param: Tensor) -> None:
    """The hook of each trained parameter."""
    opt, controller = weak_opt(), weak()
    if opt is None or controller is None or param.grad is None:
        return
    hooks, mode = controller.hooks, controller.recipe.mode
    with controller.lock, torch.no_grad():
        if not mode.release and (hooks.is_accumulating or hooks.is_under_ddp or controller.is_swapped):
            return
        # It is -1 where a pipeline schedule has FSDP call the hooks by itself.
        this_pass = torch._C._current_graph_task_id()
        if this_pass != hooks.current_pass and not _begin_pass(opt, controller, this_pass):
            return
        bound = controller.bound
        if bound is None or not controller.has_addresses(param):
            bound = controller.build(opt, bound is not None and bound.scales)
        if id(param) not in bound.places:
            return
        if is_dtensor(param) and local(param).is_cpu and param.device_mesh.device_type == "cuda":  # type: ignore[attr-defined]
            # Under CPUOffloadPolicy, torch may call the hook before the gradient has landed.
            torch.cuda.current_stream().synchronize()
        while not bound.lend_gradients(bound.places[id(param)][1]):
            bound = controller.build(opt, bound.scales)
        hooks.has_fired = True
        bound.offer(param, not hooks.is_accumulating)
        if mode.offload and mode.release:
            bound.land(this_pass < 0)


def _begin_pass(opt: Optimizer, controller: StepController, this_pass: int) -> bool:
    """Gets the step ready at a backward pass's first gradient, or says that nothing can be done before `step`."""
    hooks, mode = controller.hooks, controller.recipe.mode
    if mode.release:
        _check_released_pass(opt, controller, this_pass)
    elif not hooks.is_checked:
        # DDP averages the gradients after the hooks, so no preview could stand.
        hooks.is_under_ddp = _has_ddp(controller.registry)
    hooks.is_checked = True
    if hooks.is_under_ddp:
        return False
    if not controller.is_half_done:
        if controller.must_complete_weights(opt):
            # The rest of this pass needs the weights that the forward pass had.
            return False
        # A GradScaler's scale is known only in `step`, so a preview goes by the last one.
        scaler = controller.scaler
        bound = controller.ready(opt, scaler is not None or controller.is_scaled_outside)
        bound.write_settings(None if scaler is None else (scaler.scale, 0))
        if mode.release and has_several_ranks() and not controller.is_sharded:
            controller.misuse.warn_once(_UNSHARDED)
    if mode.offload and this_pass >= 0:
        after_backward(partial(_end_pass, controller))
    hooks.current_pass = this_pass
    return True


def _end_pass(controller: StepController) -> None:
    with controller.lock:
        if controller.bound is not None:
            controller.bound.land(True)


def _check_released_pass(opt: Optimizer, controller: StepController, this_pass: int) -> None:
    """Raises now, before a weight changes or a gradient goes, whatever `step` would raise."""
    if not controller.hooks.is_checked:
        check_release(controller, controller.registry)
        if not controller.misuse.is_scaled and has_grad_scalers_loss():
            raise RecipeError(NO_GRAD_SCALER)
    refuse_two_schedules(controller.recipe, opt.param_groups)
    if (controller.is_swapped or controller.is_evaluating) and controller.recipe.mode.is_per_tensor:
        raise ParameterError(
            "a backward pass inside `with opt.swapped(...)` or after opt.eval() would train the swapped weights"
        )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RecipeError("a step with `step.release` cannot be captured in a CUDA graph")
    scaled_by = [other for other in live_controllers() if other.misuse.last_pass == this_pass >= 0]
    if scaled_by and controller not in scaled_by:
        raise RecipeError(
            "the gradients come from a loss that another optimizer has scaled, and an optimizer with `step.release` "
            "cannot share that scale. Train all of these parameters with one optimizer"
        )
