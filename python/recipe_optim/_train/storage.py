"""What a checkpoint holds of the model and the optimizer. Its tensors are whole, so any number of ranks can load it."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._config.hypers import RECIPE_KEY
from ..optimizer import RecipeOptimizer
from .base_model import raw
from .failures import RunError
from .sharding import assign, cut_like, whole

#: A checkpoint's tensors are floats, and these hold each value of the other types exactly: a state dict's int32 is
#: a widened int16. Counts go into the JSON.
_STORED_AS = dict.fromkeys([torch.int8, torch.uint8], torch.float16)
_STORED_AS |= dict.fromkeys([torch.int16, torch.int32], torch.float32)
_STORED_AS |= {dtype: dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}
_MODEL, _OPTIMIZER = "model/", "optimizer/"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Storage:
    def __init__(self, tensors: Mapping[str, Tensor], opt: RecipeOptimizer) -> None:
        self._tensors, self._opt = tensors, opt
        #: The model's tensors that may differ from those it was loaded with. No others are stored.
        self.changed = {name for group in opt.param_groups for name in group.get("param_names", ())}
        self.changed |= {
            name
            for name, tensor in tensors.items()
            if not isinstance(tensor, torch.nn.Parameter) and _STORED_AS.get(tensor.dtype) == tensor.dtype
        }
        #: Tensors on their way into a checkpoint or out of one.
        self._passing: dict[str, Tensor] = {}

    def contents(self) -> dict[str, Any]:
        """Begins to save: lists the tensors that `give` has, and gives all else as JSON."""
        self._passing = {_MODEL + name: self._tensors[name] for name in sorted(self.changed)}
        packed, state = self._opt.state_dict(), []
        for group in packed["param_groups"]:
            for key, param in zip(group["params"], group.get("param_names", ()), strict=True):
                for part, value in sorted(packed["state"].get(key, {}).items()):
                    entry = {"key": key, "part": part, "dtype": _name(value.dtype)}
                    if value.dtype in _STORED_AS:
                        entry["tensor"] = f"{_OPTIMIZER}{param}/{part}"
                        self._passing[entry["tensor"]] = value
                    else:
                        entry["value"] = value.tolist()
                    state.append(entry)
        tensors = [
            {"name": name, "dtype": _name(_STORED_AS[tensor.dtype]), "shape": list(tensor.shape)}
            for name, tensor in self._passing.items()
        ]
        rest = {"state": state, "param_groups": packed["param_groups"]}
        return {"tensors": tensors, "rest": json.dumps(rest, sort_keys=True)}

    def give(self, name: str, is_wanted: bool) -> bytes:
        tensor = whole(self._passing.pop(name))
        return raw(tensor.to(_STORED_AS[tensor.dtype])).tobytes() if is_wanted else b""

    def take(self, data: bytes, name: str, dtype: str, shape: list[int]) -> None:
        """Loads a tensor of the model, or keeps one of the optimizer for `restore`."""
        kind = getattr(torch, dtype)
        value = (torch.frombuffer(bytearray(data), dtype=kind) if data else torch.empty(0, dtype=kind)).view(shape)
        is_weight = name.startswith(_MODEL)
        owner = name.removeprefix(_MODEL) if is_weight else name.removeprefix(_OPTIMIZER).rpartition("/")[0]
        if (tensor := self._tensors.get(owner)) is None or (is_weight and tensor.shape != value.shape):
            raise RunError(
                f"the checkpoint's `{name}` has no place in the model that this version of transformers makes"
            )
        if is_weight:
            assign(tensor, value)
            self.changed.add(owner)
        else:
            self._passing[name] = cut_like(tensor, value)

    def restore(self, rest: str, retune: bool) -> None:
        saved = json.loads(rest)
        state: dict[int, dict[str, Tensor]] = {}
        for entry in saved["state"]:
            dtype = getattr(torch, entry["dtype"])
            value = (
                self._passing.pop(entry["tensor"]) if "tensor" in entry else torch.tensor(entry["value"], dtype=dtype)
            )
            state.setdefault(entry["key"], {})[entry["part"]] = value.to(dtype)
        packed = {"state": state, "param_groups": saved["param_groups"]}
        self._opt.load_state_dict(_retuned(packed, self._opt.state_dict()) if retune else packed)


def _retuned(saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """A state dict with the saved one's state and progress, and the fresh one's groups and tables."""
    old, new = (json.loads(packed["param_groups"][0][RECIPE_KEY]) for packed in (saved, fresh))
    run = json.dumps(old | {"recipe": new["recipe"], "order": new["order"]})
    old_keys, new_keys = _keys(saved), _keys(fresh)
    if stray := old_keys.keys() ^ new_keys.keys():
        raise RunError(f"only one of the checkpoint and the recipe trains `{min(stray)}`")
    state = {new_keys[name]: saved["state"][key] for name, key in old_keys.items() if key in saved["state"]}
    return {"state": state, "param_groups": [group | {RECIPE_KEY: run} for group in fresh["param_groups"]]}


def _keys(packed: dict[str, Any]) -> dict[str, int]:
    pairs = (zip(group.get("param_names", ()), group["params"], strict=True) for group in packed["param_groups"])
    return {name: key for group in pairs for name, key in group}
