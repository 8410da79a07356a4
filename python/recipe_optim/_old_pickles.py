"""Lets pickle find the classes that earlier versions had in other modules.

A pickle names the module and the class of each object. A class that is pickled and then moves needs a line here.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

#: By old module and name: the module that has it now, and its name there.
_MOVED = {
    "_core": {"Core": ("_step.controller", "StepController")},
    "_misuse": {"Guard": ("_step.misuse", "MisuseChecker")},
    "_recipe": {"Recipe": ("_config.recipe", "Recipe")},
    "_roster": {"Roster": ("_params.registry", "ParamRegistry"), "Entry": ("_params.registry", "ParamEntry")},
    "_run": {"Run": ("_state.variables", "RunVariables")},
}


def _find(old_module: str, name: str) -> Any:
    if name not in _MOVED[old_module]:
        raise AttributeError(name)
    module, new_name = _MOVED[old_module][name]
    return getattr(import_module(f"{__package__}.{module}"), new_name)


def register_old_modules() -> None:
    """They import nothing until a class is asked for, since torch takes seconds to import."""
    for old_module in _MOVED:
        alias = sys.modules[f"{__package__}.{old_module}"] = ModuleType(f"{__package__}.{old_module}")
        vars(alias)["__getattr__"] = partial(_find, old_module)
