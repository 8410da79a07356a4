"""Python's values as the native module takes them."""

import json
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from .._torch.dtypes import DTYPE_NAMES
from ..errors import RecipeError

#: A group's values as the native module takes them: numbers, or else TOML.
Settings: TypeAlias = list[tuple[str, float | str]]


def to_toml(value: Any, key: str) -> str:
    """A value as TOML on one line. `key` is what an error calls it."""
    if isinstance(value, float):
        return float.__repr__(value)
    if isinstance(value, torch.dtype):
        value = DTYPE_NAMES.get(value, str(value))
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.item() if getattr(value, "shape", None) == (1,) else value.tolist()
    if isinstance(value, bool | str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, Mapping):
        return "{ " + ", ".join(toml_entries(value, f"{key}.")) + " }"
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(to_toml(item, key) for item in value) + "]"
    raise RecipeError(f"`{key}` is {value!r}, and a recipe takes numbers, strings, truth values, lists and dicts")


def to_setting(value: Any, key: str) -> float | str:
    """A group's value for `Settings`."""
    if type(value) is float:
        return value
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return (
        float(value)
        if isinstance(value, float) or (type(value) is int and abs(value) <= 2**53)
        else to_toml(value, key)
    )


def toml_entries(table: Mapping[str, Any], prefix: str) -> list[str]:
    """A `key = value` for each entry. `prefix` goes before the keys in errors."""
    names = {key: str(key) if str(key).isidentifier() and str(key).isascii() else json.dumps(str(key)) for key in table}
    return [f"{names[key]} = {to_toml(value, f'{prefix}{key}')}" for key, value in table.items()]
