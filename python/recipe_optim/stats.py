"""What an optimizer tells of its run."""

from dataclasses import dataclass, replace
from itertools import chain, repeat

from torch import Tensor

from ._state.variables import RunVariables
from ._step.controller import StepController
from ._torch.memory import alias


@dataclass(frozen=True)
class Stats:
    """The state of a run after a call to `step`."""

    #: The clock that schedules and resets follow.
    step: int
    #: Steps that were applied.
    applied: int
    #: Whether the call was skipped. An idle call, one without any gradient, is not.
    skipped: bool
    skipped_total: int
    #: The loss scale for the next backward pass; 1 without a scaler. Under a GradScaler it is that one's.
    scale: float
    #: The L2 norm of the call's gradients, unscaled and before clipping.
    grad_norm: float
    #: The first group's learning rate in the last applied step, with the schedule's factor.
    lr: float
    #: Whether the call made a reset.
    reset: bool
    #: The first tensor that overflowed in the last skipped call.
    offender: str | None
    #: What the rules reported; NaN where the call left no value.
    reports: dict[str, float]
    #: The first tensor that a step gave a weight or a state that is not finite, from finite gradients. It stays until
    #: an earlier state dict is loaded. A rank knows of its own shards only.
    diverged: str | None = None
    #: With `step.eager`, how many tensors' previews the call used.
    previewed: int = 0


def _history(controller: StepController, rows: list[list[float]]) -> list[Stats]:
    """The statistics of consecutive calls, up to the last."""
    native = controller.variables.native
    previewed = chain(reversed(controller.previewed), repeat(0))
    stats = [Stats(**native.stats(row), previewed=count) for row, count in zip(reversed(rows), previewed)][::-1]
    if not (controller.is_scaled_outside and rows):
        return stats
    scaler = controller.grad_scaler and controller.grad_scaler()
    used = [row[controller.variables.names.index("used_scale")] for row in rows]
    scales = [*used[1:], scaler.get_scale() if scaler else used[-1]]
    return [replace(own, scale=scale) for own, scale in zip(stats, scales, strict=True)]


class Live:
    """Facts about the last call as float64 tensors on the device, which take no sync to get.

    Each is a view that the next step overwrites: clone one to keep it, and never write to one.
    """

    def __init__(self, variables: RunVariables) -> None:
        self._variables = variables

    @property
    def grad_norm(self) -> Tensor:
        """The norm of the gradients, unscaled and before clipping."""
        return alias(self._variables.view("grad_norm"))

    @property
    def skipped(self) -> Tensor:
        """1 if the call was skipped, and else 0."""
        return alias(self._variables.view("skipped"))

    @property
    def scale(self) -> Tensor:
        """The scale that the call's gradients had, and that `p.grad` still has."""
        return alias(self._variables.view("used_scale"))

    @property
    def lr(self) -> Tensor:
        """The first group's learning rate in the last applied step."""
        return alias(self._variables.view("lr"))
