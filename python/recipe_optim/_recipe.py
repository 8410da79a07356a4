"""A recipe, from what a Python caller gives for it."""

import json
import math
import numbers
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias

import torch

from . import _native
from .errors import RecipeError, _warn

#: A group's values as the native module takes them: numbers, or else TOML.
Settings: TypeAlias = list[tuple[str, float | str]]
Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | _native.Recipe

TABLES = ("optimizer", "precision", "scaler", "clip", "schedule", "reset", "step", "group")
DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
#: The types that state is stored in, as the native module calls them.
ENTRY_NAMES = DTYPE_NAMES | {torch.int16: "int16", torch.int8: "int8", torch.uint8: "uint8"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def toml(value: Any, key: str) -> str:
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
        return "{ " + ", ".join(_entries(value, f"{key}.")) + " }"
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(toml(item, key) for item in value) + "]"
    raise RecipeError(f"`{key}` is {value!r}, and a recipe takes numbers, strings, truth values, lists and dicts")


def setting(value: Any, key: str) -> float | str:
    """A group's value for `Settings`."""
    if type(value) is float:
        return value
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return (
        float(value) if isinstance(value, float) or (type(value) is int and abs(value) <= 2**53) else toml(value, key)
    )


def _entries(table: Mapping[str, Any], prefix: str) -> list[str]:
    names = {key: str(key) if str(key).isidentifier() and str(key).isascii() else json.dumps(str(key)) for key in table}
    return [f"{names[key]} = {toml(value, f'{prefix}{key}')}" for key, value in table.items()]


def count(name: str, value: Any) -> int | None:
    """A keyword that counts something."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or not 0 < float(value) < 2**53:
        raise RecipeError(f"`{name}` is {value!r}, and must be a whole number of 1 or more")
    return int(float(value))


class Recipe:
    """A checked recipe with its resolved tables. It never changes."""

    def __init__(self, native: _native.Recipe) -> None:
        described = native.describe()
        self.native = native
        self.name: str = described["name"]
        self.tables: dict[str, Any] = described["tables"]
        self.rules: dict[str, str] = described["rules"]
        self.variables: list[str] = described["variables"]
        #: What any of its optimizers reads from a group.
        self.hypers: set[str] = set(described["hypers"])
        #: Those whose default follows others.
        self.derived: set[str] = set(described["derived"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another version, with other library rules or variables, may have pickled it."""
        Recipe.__init__(self, state["native"])
        for warning in self.native.edited_rules(state["rules"]):
            _warn(warning)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The settings of a parameter that neither a group nor a `[[group]]` has a value for."""
        return self.native.defaults([])

    @classmethod
    def load(cls, source: Source, keywords: Mapping[str, Any], steps: Any) -> "Recipe":
        if isinstance(source, _native.Recipe):
            native = source
        elif isinstance(source, Mapping):
            native = _native.Recipe.parse("\n".join(_entries(source, "")))
        elif isinstance(source, str | os.PathLike):
            native = _native.Recipe.load(source)
        else:
            raise RecipeError(f"a recipe is a path, a library name or a dict, not {source!r}")
        changes: list[tuple[str, str]] = []
        for key, value in keywords.items():
            if key not in TABLES:
                changes.append((f"optimizer.{key}", toml(value, key)))
            elif isinstance(value, Mapping) and value and key != "group" and not _replaces_rule(key, value):
                changes += [(f"{key}.{inner}", toml(item, f"{key}.{inner}")) for inner, item in value.items()]
            else:
                changes.insert(0, (key, toml(value, key)))
        return cls(native.amend(changes, count("steps", steps)))

    def changed(self, key: str, value: Any) -> "Recipe":
        return Recipe(self.native.amend([(key, toml(value, key))], None))


def _replaces_rule(key: str, table: Mapping[str, Any]) -> bool:
    """Another rule has other hyperparameters, so a table that names one starts afresh."""
    return key in ("optimizer", "clip", "schedule") and ("rule" in table or "source" in table)
