"""Loads and exports the state dict of a GradScaler."""

from collections.abc import Mapping
from typing import Any

from .. import _native
from .._changes import Changes
from .._step.controller import StepController
from ..errors import ParameterError
from .matching import reconcile_recipe

#: GradScaler's names for the recipe's.
_KEYS = {"growth_factor": "growth", "backoff_factor": "backoff", "growth_interval": "growth_interval"}


def export_scaler(controller: StepController) -> dict[str, Any]:
    """What `GradScaler.state_dict` would give. Without a `[scaler]` it is empty, as a disabled one's is."""
    if not (scaler := controller.recipe.tables["scaler"]):
        return {}
    run, factors = controller.variables.read(), {theirs: scaler[ours] for theirs, ours in _KEYS.items()}
    return {"scale": run["scale"], **factors, "_growth_tracker": int(run["growth_count"])}


def load_scaler(controller: StepController, saved: Mapping[str, Any]) -> list[str]:
    """Takes over a GradScaler's scale, growth count and factors, and gives the warnings."""
    if not (scaler := controller.recipe.tables["scaler"]):
        raise ParameterError(f"this is a GradScaler's state, and `{controller.recipe.name}` has no [scaler] to take it")
    for theirs, ours in (("scale", "scale"), ("_growth_tracker", "growth_count")):
        _native.check_variable(ours, theirs, saved[theirs])
    factors = {ours: saved[theirs] for theirs, ours in _KEYS.items() if theirs in saved}
    recipe, warnings = reconcile_recipe(controller.recipe, controller.recipe.tables | {"scaler": scaler | factors})
    numbers = {"scale": recipe.native.clamp_scale(saved["scale"]), "growth_count": saved["_growth_tracker"]}
    changes = Changes()
    controller.variables.write(changes, controller.variables.export() | numbers)
    changes.set(controller, recipe=recipe)
    changes.add(controller.publish_scaler)
    changes.commit()
    return warnings
