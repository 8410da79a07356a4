"""Notices gradients that carry the loss scale of another optimizer, which `share_scaler` would mend."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .controller import CONTROLLERS, StepController, live_controllers
from .misuse import UNSHARED, WATCHED_STEPS, GradientMark, MisuseChecker, after_backward, mark_gradients


def watch_other_optimizers(controller: StepController, loss: Tensor, scaled: Tensor) -> None:
    """Follows each call of `scale`."""
    if scaled.requires_grad and len(CONTROLLERS) > 1:
        scaled.register_hook(partial(_at_backward, weakref.ref(controller), loss))


def _at_backward(scaling: weakref.ref[StepController], loss: Tensor, _: Tensor) -> None:
    """At the start of a scaled loss's backward pass: notes which gradients it gives a scale that is not theirs."""
    if (controller := scaling()) is None:
        return
    this_pass = controller.misuse.last_pass = torch._C._current_graph_task_id()
    # Nothing leads from a gradient to its optimizer, so all are looked at.
    for other in live_controllers():
        is_ours = other is controller or (controller.scaler is not None and other.scaler is controller.scaler)
        if (misuse := other.misuse).has_said(UNSHARED) or (is_ours and not misuse.scaled_by_another):
            continue
        params = [entry.param for group in other.registry.groups for entry in group]
        spoilt = {id(mark.grad()) for mark in misuse.scaled_by_another if mark.is_current}
        before = None if is_ours else mark_gradients(params)
        after_backward(partial(_note_foreign_scale, misuse, params, spoilt, before, loss, this_pass))


def _note_foreign_scale(
    misuse: MisuseChecker,
    params: list[Tensor],
    spoilt: set[int],
    before: list[GradientMark] | None,
    loss: Tensor,
    this_pass: int,
) -> None:
    """A gradient that was `spoilt` stays so when more is added. `before` is None if the scale is its own."""
    spoilt = spoilt | {id(mark.grad()) for mark in misuse.scaled_by_another if mark.is_current}
    if before is not None and misuse.last_pass != this_pass:
        untouched = {id(mark.grad()) for mark in before if mark.is_current}
        spoilt |= {id(param.grad) for param in params} - untouched
    elif before is not None and misuse.joint_passes < WATCHED_STEPS:
        # Its own loss is in the same pass, so only the graph tells which of them reaches what. That is slow.
        misuse.joint_passes += 1
        spoilt |= {id(leaf.grad) for leaf in _leaves(loss)}
    misuse.scaled_by_another = mark_gradients([param for param in params if id(param.grad) in spoilt])


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        nodes += (new := {parent for parent, _ in node.next_functions if parent is not None} - seen)
        seen |= new
    return [node.variable for node in nodes if hasattr(node, "variable")]
