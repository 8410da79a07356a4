"""What an optimizer tells of its run."""

from dataclasses import dataclass

from torch import Tensor

from ._core import Core
from ._run import Run, alias

_REPORT = "report."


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


def _history(core: Core, rows: list[dict[str, float]]) -> list[Stats]:
    """The statistics of consecutive calls, up to the last."""
    scales = [row["scale"] for row in rows]
    if core.is_scaled_outside and rows:
        scaler = core.grad_scaler and core.grad_scaler()
        scales = [row["used_scale"] for row in rows[1:]] + [scaler.get_scale() if scaler else rows[-1]["used_scale"]]
    return [_stats(core.run, row, scale) for row, scale in zip(rows, scales, strict=True)]


def _stats(run: Run, values: dict[str, float], scale: float) -> Stats:
    return Stats(
        step=int(values["step"]),
        applied=int(values["applied"]),
        skipped=bool(values["skipped"]),
        skipped_total=int(values["skipped_total"]),
        scale=scale,
        grad_norm=values["grad_norm"],
        lr=values["lr"],
        reset=bool(values["reset"]),
        offender=run.label(values["offender"]),
        reports={name.removeprefix(_REPORT): value for name, value in values.items() if name.startswith(_REPORT)},
        diverged=run.label(values.get("diverged", 0)),
    )


class Live:
    """Facts about the last call as float64 tensors on the device, which take no sync to get.

    Each is a view that the next step overwrites: clone one to keep it, and never write to one.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def grad_norm(self) -> Tensor:
        """The norm of the gradients, unscaled and before clipping."""
        return alias(self._run.view("grad_norm"))

    @property
    def skipped(self) -> Tensor:
        """1 if the call was skipped, and else 0."""
        return alias(self._run.view("skipped"))

    @property
    def scale(self) -> Tensor:
        """The scale that the call's gradients had, and that `p.grad` still has."""
        return alias(self._run.view("used_scale"))

    @property
    def lr(self) -> Tensor:
        """The first group's learning rate in the last applied step."""
        return alias(self._run.view("lr"))
