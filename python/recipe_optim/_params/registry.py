"""Which parameters an optimizer holds, what they are called, and whether the model still has them."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from .. import _native
from .._config.hypers import Group
from .._torch.distributed import is_dtensor
from .._torch.modules import named_parameters, plain_name
from ..errors import ParameterError, _warn


@dataclass(eq=False)
class ParamEntry:
    """A parameter, its place in the order that the user gave, and its names."""

    param: Tensor
    position: int
    names: list[str]
    #: The values that its group was given, which outrank the recipe's `[optimizer]`.
    given: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.names[0] if self.names else f"#{self.position}"


def read_entries(items: Any, known: list[ParamEntry]) -> list[ParamEntry]:
    """Entries for the `params` of a new group. One that is listed twice gets one entry, with all its names."""
    if isinstance(items, Tensor):
        items = [items]
    elif isinstance(items, nn.Module):
        items = named_parameters(items)
    elif isinstance(items, set | frozenset | str) or not isinstance(items, Iterable):
        raise ParameterError(
            f"parameters must come in a list or another ordered iterable, not as {type(items).__name__}"
        )
    held = {id(entry.param): entry for entry in known}
    taken = {name for entry in known for name in entry.names}
    first = max((entry.position + 1 for entry in known), default=0)
    entries: dict[int, ParamEntry] = {}
    for item in items:
        name, param = item if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) else ("", item)
        if not isinstance(param, Tensor):
            raise ParameterError(f"a parameter must be a tensor or a (name, tensor) pair, not {type(param).__name__}")
        if nn.parameter.is_lazy(param):
            raise ParameterError(
                f"`{name or f'#{first + len(entries)}'}` belongs to a lazy module, and has no shape yet. "
                "Run one forward pass before making the optimizer"
            )
        if id(param) in held:
            raise ParameterError(f"`{name or held[id(param)].label}` is in more than one parameter group")
        entry = entries.setdefault(id(param), ParamEntry(param, first + len(entries), []))
        if not (param.is_leaf or param.retains_grad):
            raise ParameterError(f"`{name or entry.label}` is not a leaf tensor, so it never gets a gradient")
        name = name if plain_name(name) in taken else plain_name(name)
        if name and name not in entry.names:
            if name in taken:
                raise ParameterError(f"two parameters are called `{name}`")
            entry.names.append(name)
            taken.add(name)
    return list(entries.values())


class ParamRegistry:
    """The optimizer's parameters with their names, group by group, as `param_groups` last had them."""

    def __init__(self) -> None:
        self.groups: list[list[ParamEntry]] = []
        self.is_whole = False
        #: By index, the values of groups that were given no parameters, as ZeRO gives some ranks.
        self.given_to_empty: dict[int, dict[str, Any]] = {}
        #: The module that the optimizer was made for as a whole, and the one that it watches.
        self._origin: weakref.ref[nn.Module] | None = None
        self._model: weakref.ref[nn.Module] | None = None
        #: Positions of the entries that the model had, and names of its trainable parameters that are not ours.
        self._in_model: set[int] = set()
        self._others: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_model": None, "_origin": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ParamRegistry.__init__(self)
        self.__dict__.update(state)

    @property
    def entries(self) -> list[ParamEntry]:
        return sorted((entry for group in self.groups for entry in group), key=lambda entry: entry.position)

    @property
    def model(self) -> nn.Module | None:
        return self._model() if self._model else None

    @property
    def given(self) -> list[dict[str, Any]]:
        """The values that each group was given."""
        return [
            entries[0].given if entries else self.given_to_empty.get(n, {}) for n, entries in enumerate(self.groups)
        ]

    def with_groups(self, groups: list[list[ParamEntry]]) -> "ParamRegistry":
        other = ParamRegistry()
        other.__dict__.update(self.__dict__, groups=groups)
        return other

    def part(self, indices: Sequence[int]) -> "ParamRegistry":
        """Only these of its groups."""
        other = self.with_groups([self.groups[n] for n in indices])
        other.given_to_empty = {
            new: self.given_to_empty[n] for new, n in enumerate(indices) if n in self.given_to_empty
        }
        return other

    def regrouped(self, groups: list[Group]) -> "ParamRegistry":
        """The same entries in other groups."""
        by_param = {id(entry.param): entry for group in self.groups for entry in group}
        return self.with_groups([[by_param[id(param)] for param in group["params"]] for group in groups])

    def made_for(self, module: nn.Module) -> None:
        self.is_whole, self._origin = True, weakref.ref(module)

    def _scope(self, model: nn.Module) -> nn.Module | None:
        """The part of a model that the optimizer was made for, if it has that very module."""
        origin = self._origin() if self._origin else None
        return origin if any(module is origin for module in model.modules()) else None

    def attach(self, model: nn.Module) -> None:
        """Watches this model from now on, for parameters that it replaces or gains."""
        present = {id(param) for param in model.parameters()}
        self._model = weakref.ref(model)
        self._in_model = {entry.position for entry in self.entries if id(entry.param) in present}
        self._others = set(self._unregistered_names(model))

    def _unregistered_names(self, model: nn.Module) -> list[str]:
        """Names of the model's trainable parameters that this optimizer does not hold."""
        ours = {id(entry.param) for entry in self.entries}
        return [plain_name(name) for name, p in model.named_parameters() if p.requires_grad and id(p) not in ours]

    def follow(self, groups: list[Group]) -> None:
        """Takes in direct edits of `param_groups`. A parameter that is put in another's place inherits its names."""
        known = {id(entry.param): entry for entry in self.entries}
        listed = [id(param) for group in groups for param in group["params"]]
        present, followed = set(listed), []
        if len(present) < len(listed):
            raise ParameterError("`param_groups` has been edited to hold a parameter twice")
        for n, group in enumerate(groups):
            before = self.groups[n] if n < len(self.groups) else []
            for index, param in enumerate(group["params"]):
                if id(param) in known:
                    continue
                (entry,) = read_entries([param], list(known.values()))
                if index < len(before) and id(before[index].param) not in present:
                    entry = before[index]
                    entry.param = param
                known[id(param)] = entry
            followed.append([known[id(param)] for param in group["params"]])
        self.groups = followed

    def check_model(self) -> None:
        """Raises if the model has replaced one of the parameters, and warns if it has gained one."""
        if (model := self.model) is None:
            return
        current = {plain_name(name): param for name, param in named_parameters(model)}
        present = {id(param) for param in current.values()}
        for entry in self.entries:
            if entry.position not in self._in_model or id(entry.param) in present or not entry.param.requires_grad:
                continue
            # After a forward pass without a backward one, FSDP2 shows whole copies in place of its shards.
            if is_dtensor(entry.param) and entry.label in current and not is_dtensor(current[entry.label]):
                continue
            raise ParameterError(
                f"the model has replaced its parameter `{entry.label}`, as load_state_dict(assign=True), fully_shard "
                "and peft do, so a step would not train it. Make the optimizer afterwards, or call opt.rebind(model)"
            )
        labels = {entry.label for entry in self.entries}
        if new := [name for name in self._unregistered_names(model) if name not in self._others and name not in labels]:
            self._others.update(new)
            is_ours = any(plain_name(name) == new[0] for name, _ in self.newcomers(model))
            remedy = "opt.rebind(model)" if is_ours else "opt.add_param_group"
            _warn(f"the model has a new trainable parameter `{new[0]}`; {remedy} would train it too")

    def rebound(self, model: nn.Module) -> tuple["ParamRegistry", dict[Tensor, Tensor | None]]:
        """A registry of the model's present parameters, and the successor of each that it has replaced or dropped."""
        current = {plain_name(name): param for name, param in named_parameters(model)}
        present = {id(param) for param in current.values()}
        groups: list[list[ParamEntry]] = [[] for _ in self.groups]
        successors: dict[Tensor, Tensor | None] = {}
        for entry, group in ((entry, new) for old, new in zip(self.groups, groups, strict=True) for entry in old):
            named = next((current[name] for name in entry.names if name in current), None)
            is_outside = self._model is not None and entry.position not in self._in_model
            param = entry.param if id(entry.param) in present or named is None else named
            if id(param) not in present and not is_outside and param.requires_grad:
                # One without a name may have been replaced, and its successor cannot be told.
                is_dropped = self._scope(model) is not None and (entry.names or not self.newcomers(model))
                if not (is_dropped or (self.model is model and entry.names)):
                    raise ParameterError(
                        f"the model has no parameter `{entry.label}`, and parameters are followed by name. "
                        "Make a new optimizer, from the model itself or from its named_parameters()"
                    )
                successors[param] = None
                continue
            if param is not entry.param:
                read_entries([(entry.label, param)], [])
                successors[entry.param] = param
            # A name that has passed to another parameter, as when weights are untied, is that one's now.
            names = [name for name in entry.names if current.get(name, param) is param]
            if entry.names and not names:
                names = [name for name, other in current.items() if other is param]
            group.append(replace(entry, param=param, names=names))
        registry = self.with_groups(groups)
        if len({id(entry.param) for entry in registry.entries}) < len(registry.entries):
            raise ParameterError("the model has tied parameters that the optimizer holds apart; make a new optimizer")
        return registry, successors

    def newcomers(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        """Its trainable parameters that are not ours, within the module that the optimizer was made for, if any."""
        scope = self._scope(model)
        wanted = {id(param) for param in (model if scope is None else scope).parameters() if param.requires_grad}
        wanted -= {id(entry.param) for entry in self.entries}
        return [(name, param) for name, param in named_parameters(model) if id(param) in wanted and self.is_whole]

    def left_out(self, model: nn.Module) -> list[str]:
        """Its trainable parameters that may be new, and that an optimizer made from a list cannot take on unasked."""
        known = self._others if self._model is not None else set()
        return [] if self.is_whole else [name for name in self._unregistered_names(model) if name not in known]

    def watch(self, watch: _native.ChangeDetector) -> None:
        for module in self.model.modules() if self.model is not None else ():
            for members in (module._parameters, module._modules):
                if members and isinstance(members, dict):
                    watch.contents(members)
