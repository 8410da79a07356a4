"""A recipe, from what a Python caller gives for it."""

import numbers
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from ..errors import RecipeError, _warn
from .values import to_toml, toml_entries

RecipeLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | _native.Recipe

TABLES = ("optimizer", "precision", "scaler", "clip", "schedule", "reset", "step", "group")


def read_count(name: str, value: Any) -> int | None:
    """A keyword that counts something."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or not 0 < float(value) < 2**53:
        raise RecipeError(f"`{name}` is {value!r}, and must be a whole number of 1 or more")
    return int(float(value))


class StepMode(NamedTuple):
    """The keys of `[step]` that are fixed when an optimizer is made."""

    offload: bool
    eager: bool
    release: bool
    bucket: int

    @property
    def has_hooks(self) -> bool:
        """Whether the step starts during the backward pass."""
        return self.eager or self.release

    @property
    def is_per_tensor(self) -> bool:
        """Whether the backward pass itself updates the weights."""
        return self.release and not self.offload


class Recipe:
    """A checked recipe with its resolved tables. It never changes."""

    def __init__(self, native: _native.Recipe) -> None:
        described = native.describe()
        self.native = native
        self.name: str = described["name"]
        self.tables: dict[str, Any] = described["tables"]
        self.mode = StepMode(*(self.tables["step"][key] for key in StepMode._fields))
        self.rules: dict[str, str] = described["rules"]
        self.variables: list[str] = described["variables"]
        #: Whether it has matrix products.
        self.multiplies: bool = described["multiplies"]
        #: What any of its optimizers reads from a group.
        self.hypers: set[str] = set(described["hypers"])
        #: Those whose default follows others.
        self.derived: set[str] = set(described["derived"])
        #: Those that all groups must agree on.
        self.per_run: set[str] = set(described["per_run"])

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
    def load(cls, source: RecipeLike, keywords: Mapping[str, Any], steps: Any) -> "Recipe":
        """Reads a recipe, and applies the keywords of `RecipeOptimizer` to it."""
        if isinstance(source, _native.Recipe):
            native = source
        elif isinstance(source, Mapping):
            native = _native.Recipe.parse("\n".join(toml_entries(source, "")))
        elif isinstance(source, str | os.PathLike):
            native = _native.Recipe.load(source)
        else:
            raise RecipeError(f"a recipe is a path, a library name or a dict, not {source!r}")
        changes: list[tuple[str, str]] = []
        for key, value in keywords.items():
            if key not in TABLES:
                changes.append((f"optimizer.{key}", to_toml(value, key)))
            elif isinstance(value, Mapping) and value and key != "group" and not _replaces_rule(key, value):
                changes += [(f"{key}.{inner}", to_toml(item, f"{key}.{inner}")) for inner, item in value.items()]
            else:
                changes.insert(0, (key, to_toml(value, key)))
        return cls(native.amend(changes, read_count("steps", steps)))

    def changed(self, key: str, value: Any) -> "Recipe":
        return Recipe(self.native.amend([(key, to_toml(value, key))], None))


def _replaces_rule(key: str, table: Mapping[str, Any]) -> bool:
    """Another rule has other hyperparameters, so a table that names one starts afresh."""
    return key in ("optimizer", "clip", "schedule") and ("rule" in table or "source" in table)
