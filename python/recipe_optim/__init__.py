"""One fused step in place of GradScaler, clip_grad_norm_, the optimizer and the scheduler.

opt = RecipeOptimizer(model, "adam_fp16", steps=10_000)
opt.scale(loss).backward()
opt.step()
opt.zero_grad()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._native import VERSION as __version__
from ._old_pickles import register_old_modules as _register_old_modules
from .errors import DeviceError, ParameterError, RecipeError, RecipeWarning, StalledError

if TYPE_CHECKING:
    from .optimizer import RecipeOptimizer
    from .stats import Live, Stats
    from .torch_classes import (
        ASGD,
        SGD,
        Adadelta,
        Adafactor,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        Muon,
        NAdam,
        RAdam,
        RMSprop,
        Rprop,
    )

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "DeviceError",
    "Live",
    "Muon",
    "NAdam",
    "ParameterError",
    "RAdam",
    "RMSprop",
    "RecipeError",
    "RecipeOptimizer",
    "RecipeWarning",
    "Rprop",
    "StalledError",
    "Stats",
    "__version__",
]

_register_old_modules()

# These import torch, which takes seconds that most commands do not need.
_LAZY = {name: ".torch_classes" for name in __all__ if name not in globals()}
_LAZY |= {"RecipeOptimizer": ".optimizer", "Live": ".stats", "Stats": ".stats"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)
