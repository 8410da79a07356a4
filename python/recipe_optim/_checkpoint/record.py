"""The JSON that a state dict has in each group: all of a run that is not a parameter's state."""

import json
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._config.hypers import RECIPE_KEY, Group
from .._step.controller import StepController
from .._torch.dtypes import DTYPES, HALVES
from ..errors import ParameterError

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """What a state dict has beside torch's own keys, once it has been checked."""

    recipe: dict[str, Any]
    run: dict[str, Any]
    #: For each listed parameter, its place in the order that the user gave.
    order: list[int]
    #: The text of each rule.
    rules: dict[str, str]
    keeps_groups: bool
    shares_scaler: bool
    #: The names in the parameters' state that are someone else's, such as a wrapper's.
    extras: list[str]
    #: The types of the parameters that have a remainder.
    master_dtypes: list[str]


def write_record(controller: StepController, extras: list[str], master_dtypes: list[str]) -> str:
    """The JSON that `read_record` reads."""
    order = [entry.position for group in controller.registry.groups for entry in group]
    required = {
        "format": FORMAT,
        "recipe": controller.recipe.tables,
        "run": controller.variables.export(),
        "order": order,
    }
    optional = {"keeps_groups": controller.keeps_groups, "extras": extras, "master_dtypes": master_dtypes}
    optional["shares_scaler"] = controller.scaler is not None
    return json.dumps(required | {"rules": controller.recipe.rules} | optional)


def merge_records(texts: list[str], parameters: int) -> str:
    """One record for the ranks' shares of a model, whose parameters are listed in their order."""
    records = [json.loads(text) for text in texts]
    lists = {key: sorted({item for own in records for item in own[key]}) for key in ("extras", "master_dtypes")}
    diverged = next((name for own in records if (name := own["run"].get("diverged"))), None)
    run = records[0]["run"] | {"diverged": diverged}
    return json.dumps(records[0] | lists | {"run": run, "order": list(range(parameters))})


def _count(name: str, value: Any) -> float:
    _native.check_variable("step", name, value)
    return float(value)


def read_record(groups: list[Group]) -> Record | None:
    """None for a state dict of torch.optim."""
    text = next((group[RECIPE_KEY] for group in groups if RECIPE_KEY in group), None)
    if text is None:
        return None
    try:
        found = json.loads(text)
        if found["format"] != FORMAT:
            raise ParameterError(f"the state dict has format {found['format']!r}, and this version reads {FORMAT}")
        _native.check_variables(found["run"])
        return Record(
            recipe=dict(found["recipe"].items()),
            run=found["run"],
            order=[int(_count("order", position)) for position in found["order"]],
            rules={name: str(rule) for name, rule in found.get("rules", {}).items()},
            keeps_groups=bool(found.get("keeps_groups")),
            shares_scaler=bool(found.get("shares_scaler")),
            extras=[str(name) for name in found.get("extras", ())],
            master_dtypes=[name for name in found.get("master_dtypes", ()) if DTYPES[name] in HALVES],
        )
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ParameterError(f"the state dict's `{RECIPE_KEY}` entry is damaged ({error!r})") from None
