"""Inside torch's ZeroRedundancyOptimizer, which keeps `process_group` to itself, and saves and loads on its own."""

from collections.abc import Mapping
from typing import Any

from .._checkpoint.record import merge_records
from .._config.hypers import RECIPE_KEY, Group
from .._params.registry import ParamEntry, read_entries


def attach_to_zero(zero: Any) -> None:
    """Hooks into the wrapper's step, save and load."""
    zero.register_step_pre_hook(_follow_freezing)
    zero.register_state_dict_post_hook(_add_run, prepend=True)
    zero.register_load_state_dict_pre_hook(_load)


def read_zero_group(zero: Any, group: Mapping[str, Any], known: list[ParamEntry]) -> tuple[list[ParamEntry], Group]:
    """This rank's part of a group. It comes with the names of the whole group, and with the optimizer's keywords."""
    names = {
        id(p): name for whole in zero.param_groups for p, name in zip(whole["params"], whole.get("param_names", ()))
    }
    entries = read_entries([(names.get(id(param), ""), param) for param in group["params"]], known)
    is_keyword = {key for key, value in zero.defaults.items() if group.get(key) is value}
    return entries, {key: value for key, value in group.items() if key not in {"params", "param_names", *is_keyword}}


def _follow_freezing(zero: Any, *_: Any) -> None:
    """Every rank sees a parameter's `requires_grad` change here, and only one would in its own step."""
    if zero._get_is_trainable_mask() != zero._is_trainable_mask:
        zero.optim._controller.invalidate()
        zero.optim._controller.lay_out(zero.optim, together=True)


def _add_run(zero: Any, packed: dict[str, Any]) -> None:
    """The run is the same on all ranks, and is taken as it was when they consolidated."""
    records = [saved["param_groups"][0][RECIPE_KEY] for saved in zero._all_state_dicts]
    record = merge_records(records, sum(len(group["params"]) for group in packed["param_groups"]))
    for group in packed["param_groups"]:
        group[RECIPE_KEY] = record


def _load(zero: Any, saved: Mapping[str, Any]) -> None:
    sizes = [[len(group["params"]) for group in groups] for groups in (zero.param_groups, saved["param_groups"])]
    if sizes[0] != sizes[1]:
        return  # torch refuses it next.
    groups = []
    for whole, own, packed in zip(zero.param_groups, zero.optim.param_groups, saved["param_groups"], strict=True):
        keys = dict(zip(map(id, whole["params"]), packed["params"], strict=True))
        has_run = isinstance(packed.get(RECIPE_KEY), str) and packed[RECIPE_KEY].startswith("{")
        values = {
            key: value for key, value in packed.items() if key != "param_names" and (key != RECIPE_KEY or has_run)
        }
        groups.append(values | {"params": [keys[id(param)] for param in own["params"]]})
    state = {key: value for key, value in saved["state"].items() if value is not None}
    zero.optim.load_state_dict({"state": state, "param_groups": groups})
