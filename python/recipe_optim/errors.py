"""What the package raises and warns with."""

import sys
import warnings


class RecipeError(ValueError):
    """A recipe or a setting is wrong, or the training loop works against it."""


class ParameterError(ValueError):
    """A parameter, a gradient or a state dict does not fit the optimizer."""


class StalledError(RuntimeError):
    """`step.max_skips` calls in a row have updated nothing. The optimizer can still be used."""


class DeviceError(RuntimeError):
    """The GPU, its driver or NVRTC is missing or has failed."""


class RecipeWarning(UserWarning):
    """Something legal that is likely to harm training."""


def _warn(message: str) -> None:
    """Warns at the caller's line outside this package and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("recipe_optim", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RecipeWarning, stacklevel=level)
