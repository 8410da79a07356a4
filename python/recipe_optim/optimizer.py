"""The optimizer."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _checkpoint, _groups, _ranks, _recipe, _roster, _state
from ._core import Core
from ._ranks import local
from ._recipe import Recipe, Source
from ._roster import Entry, Group
from ._state import COUNT
from ._survey import Slot
from .errors import ParameterError, RecipeError
from .stats import Live, Stats, _stats

__all__ = ["RecipeOptimizer"]

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_Method = TypeVar("_Method")


def _uncompiled(method: _Method) -> _Method:
    """Hides a method from torch.compile."""
    return cast(_Method, torch.compiler.disable(method))


def _given_groups(params: Any) -> list[Group]:
    if isinstance(params, Mapping) and "params" not in params:
        params = params.items()
    if isinstance(params, nn.Module | set | frozenset | Tensor) or not isinstance(params, Iterable):
        return [{"params": params}]
    items: list[Any] = [params] if isinstance(params, Mapping) else list(params)
    if not items or not isinstance(items[0], Mapping):
        return [{"params": items}]
    return items


class RecipeOptimizer(Optimizer):
    """A recipe as a torch optimizer. One step unscales, checks, clips, updates, and moves the scaler and schedule on.

    Args:
        params: A module, parameters, named parameters or parameter groups, all on one device.
        recipe: A path, a library name, or a dict shaped like the TOML.
        steps: The length of the run, for a schedule that leaves it out.
        head_dim: The size of an attention head, for `block = "head"`. The default is that of the module's config.
        process_group: Ranks that hold different plain tensors, and are to share one norm, verdict and scale.
        **keywords: The optimizer's hyperparameters, or a table's name with a dict or `False`.
    """

    # GradScaler then leaves unscaling and skipping to the step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Params,
        recipe: Source,
        *,
        steps: int | None = None,
        head_dim: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        **keywords: Any,
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ParameterError(f"`process_group` is {process_group!r}, not a process group that this rank is in")
        model = params if isinstance(params, nn.Module) else None
        given: list[tuple[list[Entry], Group]] = []
        for group in _given_groups(params):
            given.append(_read_group(group, [entry for entries, _ in given for entry in entries]))
        try:
            loaded = Recipe.load(recipe, keywords, steps)
            head_dim = _recipe.count("head_dim", head_dim) or (None if model is None else _roster.head_dim(model))
            tensors = {key: value for key, value in keywords.items() if isinstance(value, Tensor)}
            parts = [part for entries, values in given for part in _groups.split(loaded, entries, values, tensors)]
        except (RecipeError, ParameterError) as error:
            tensors_given = (entry.param for entries, _ in given for entry in entries)
            if (ranks := process_group or _ranks.group_of(tensors_given)) is not None:
                _ranks.share_failure(ranks, error)
            raise
        self._core = Core(loaded, head_dim, process_group)
        self._core.roster.groups = [entries for entries, _ in parts]
        super().__init__([{"params": [], _groups.KEY: None}], _groups.defaults(loaded, {}))
        self.param_groups[:] = [group for _, group in parts]
        if model is not None:
            self._core.roster.is_whole = True
            self._core.roster.attach(model)
        self._core.survey(self, together=True, is_early=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which the recipe's `[[group]]`s may split into several groups. Sharded ranks all call it."""
        if not self.param_groups and param_group == {"params": [], _groups.KEY: None}:
            return  # The base class's constructor insists on a group.
        core, count = self._core, len(self.param_groups)
        core.roster.follow(self.param_groups)
        for entries, group in _groups.split(core.recipe, *_read_group(param_group, core.roster.entries), {}):
            core.roster.groups.append(entries)
            self.param_groups.append(group)
        try:
            core.survey(self, together=True, is_early=True)
        except (RecipeError, ParameterError):
            del self.param_groups[count:], core.roster.groups[count:]
            raise

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, for the backward pass. Without a scaler it is the loss itself."""
        if not isinstance(loss, Tensor):
            raise ParameterError(f"the loss must be a tensor, not {type(loss).__name__}")
        return self._scale(loss) if self._core.recipe.tables["scaler"] else loss

    @_uncompiled
    def _scale(self, loss: Tensor) -> Tensor:
        core = self._core
        dtype = torch.promote_types(loss.dtype, torch.float32)
        scaled = loss.to(dtype) * core.run.view("scale").to(loss.device, dtype, copy=True)
        core.guard.scaled(core.recipe, loss, scaled, self.param_groups)
        return scaled

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...
    @_uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step, or skips it if a gradient has overflowed. On a GPU it only queues the work."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        outside = (getattr(self, "grad_scale", None), self.found_inf) if hasattr(self, "found_inf") else None
        try:
            self._core.step(self, outside)
        except Exception:
            # GradScaler would leave these behind, and multiply its next scale by the first.
            for name in ("grad_scale", "found_inf"):
                self.__dict__.pop(name, None)
            raise
        return loss

    def init_state(self) -> None:
        """Makes the state of all trainable parameters now, instead of at the first step."""
        self._core.with_state(self)

    def reset_state(self, params: Iterable[Tensor | str] | Tensor | str | None = None) -> None:
        """Returns the rule's state and the update count to their start, for these parameters or names, or for all.

        Weights, the scaler, the clock and the clip rule's state stay.
        """
        self._core.roster.follow(self.param_groups)
        chosen = self._core.roster.entries if params is None else self._entries(params)
        wanted = {id(entry.param) for entry in chosen}
        for slot in self._core.with_state(self).own if self.state else ():
            if id(slot.param) in wanted:
                # At a count of 0 the step puts in any other start value itself.
                for name in [COUNT, *(part.name for part in slot.parts or () if part.resets)]:
                    local(self.state[slot.param][name]).zero_()

    def _entries(self, params: Any) -> list[Entry]:
        known: dict[int | str, Entry] = {}
        for entry in self._core.roster.entries:
            known |= dict.fromkeys([id(entry.param), entry.label, *entry.names], entry)
        entries = []
        for param in [params] if isinstance(params, Tensor | str) else params:
            if (found := known.get(_roster.plain_name(param) if isinstance(param, str) else id(param))) is None:
                shown = f"`{param}`" if isinstance(param, str) else f"this {type(param).__name__}"
                raise ParameterError(f"{shown} is no parameter of the optimizer")
            entries.append(found)
        return entries

    def rebind(self, model: nn.Module) -> None:
        """Moves over to the model's present parameters, by name and with their state. Sharded ranks all call it.

        Trainable parameters that are new become new groups.
        """
        core = self._core
        core.roster.follow(self.param_groups)
        for entry, new in core.roster.counterparts(model).items():
            if entry.param in self.state:
                self.state[new] = self.state.pop(entry.param)
            entry.param = new
        for group, entries in zip(self.param_groups, core.roster.groups, strict=True):
            group["params"] = [entry.param for entry in entries]
        added = core.roster.newcomers(model)
        core.roster.attach(model)
        core.head_dim = core.head_dim or _roster.head_dim(model)
        core.invalidate()
        if added:
            self.add_param_group({"params": added})
            core.roster.attach(model)
        else:
            core.survey(self, together=True, is_early=True)

    def set(self, key: str, value: Any) -> None:
        """Changes a key of the recipe from the next step on: `opt.set("clip.max_norm", 0.5)`."""
        core, (table, _, name) = self._core, str(key).partition(".")
        core.roster.follow(self.param_groups)
        recipe = core.recipe.changed(key, value)
        changes = _groups.changes(core.recipe, recipe, core.roster.groups, name if table == "optimizer" else None)
        groups = [group | values for group, values in zip(self.param_groups, changes, strict=True)]
        before, after = (
            core.survey_with([*self.state], *pair) for pair in [(core.recipe, self.param_groups), (recipe, groups)]
        )
        if [slot.parts for slot in before.slots] != [
            slot.parts for slot in after.slots
        ] or before.variables != after.variables:
            raise RecipeError(f"this change to `{key}` needs other state; make a new optimizer with it")
        had_scaler, core.recipe = core.recipe.tables["scaler"], recipe
        for group, values in zip(self.param_groups, changes, strict=True):
            _groups.update(group, values)
        if bool(had_scaler) != bool(recipe.tables["scaler"]):
            core.run.view("scale").fill_(recipe.clamp_scale(None))
        core.invalidate()
        if core.engine is not None:
            # At once, for the replays of a CUDA graph.
            core.ready(self, core.engine.scales)

    def stats(self) -> Stats:
        """The state of the run after the last call. It waits for the device.

        In a single process it raises `StalledError` for a stall that no step has reported yet.
        """
        core = self._core
        if core.engine is not None and core.is_bound and core.engine.device.type == "cuda" and not _ranks.several():
            core.engine.native.check_stall()
        return _stats(core.run, core.run.read())

    def history(self) -> list[Stats]:
        """The statistics after each of the last 1,024 calls, oldest first, for one wait."""
        return [_stats(self._core.run, values) for values in self._core.run.history()]

    def grad_norms(self) -> dict[str, float]:
        """The norm of each trained parameter's unscaled gradient in the last call, by name."""
        engine = self._core.engine
        return {} if engine is None else dict(zip(engine.labels, engine.norms.tolist(), strict=True))

    @property
    def live(self) -> Live:
        """The last call's norm, skip flag and scale as device tensors, without a sync."""
        return Live(self._core.run)

    @property
    def recipe(self) -> dict[str, Any]:
        """A copy of the recipe's tables, with their defaults filled in. A table that is off is `False`."""
        return copy.deepcopy(self._core.recipe.tables)

    def master_weights(self) -> dict[str, Tensor]:
        """A float32 copy of each trained parameter at master precision, by name."""
        found = self._core.with_state(self) if self.state else self._core.survey(self)
        return {slot.label: _state.master(slot, self.state.get(slot.param, {})) for slot in found.own}

    @contextmanager
    def swapped(self, name: str) -> Iterator[None]:
        """Inside the block, parameters hold their state of this name: `with opt.swapped("average"):`.

        One that has not been updated yet stays as it is. Afterwards each has its own bits back.
        """
        core = self._core
        slots = [
            s
            for s in core.with_state(self).own
            if (name, "element") in [(p.name, p.per) for p in s.parts or () if p.resets]
        ]
        if not slots:
            raise ParameterError(f"no parameter has state called `{name}` with a value for each element")
        kept, was_swapped = [slot.param.detach().clone() for slot in slots], core.is_swapped
        try:
            core.is_swapped = True
            updated = [slot for slot in slots if self.state[slot.param][COUNT] > 0]
            _write(updated, (_state.plain(slot, self.state[slot.param], name) for slot in updated))
            yield
        finally:
            _write(slots, kept)
            core.is_swapped = was_swapped

    def explain(self) -> str:
        """For people: the plan, and the rule, block and settings that each parameter got."""
        found = self._core.survey(self, is_early=True)
        return f"{self._core.recipe.name} on {found.device}\n{found.explanation}"

    def state_dict(self) -> dict[str, Any]:
        """The state, with the scaler, the clock and the clip rule's. It loads with `weights_only=True`."""
        # First among the hooks, so that the user's see all of it.
        with self.register_state_dict_post_hook(lambda _, packed: _checkpoint.complete(self, self._core, packed), True):
            return super().state_dict()

    @_uncompiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads its own state dict, a torch.optim optimizer's or a GradScaler's. Nothing changes unless all fits."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        with torch.inference_mode(False), torch.no_grad():
            _checkpoint.load(self, self._core, state_dict)
        if self._core.engine is not None and self.state:
            # At once, for the replays of a CUDA graph.
            self._core.ready(self, self._core.engine.scales)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict in float32 for the torch.optim optimizer of the same rule, over the same `param_groups`."""
        return _checkpoint.export(self, self._core)

    def scaler_state_dict(self) -> dict[str, Any]:
        """A state dict for a GradScaler."""
        return _checkpoint.export_scaler(self._core)

    def __getstate__(self) -> dict[str, Any]:
        state = defaultdict(dict, {param: _checkpoint.detached(values) for param, values in self.state.items()})
        return {"defaults": self.defaults, "state": state, "param_groups": self.param_groups, "_core": self._core}


def _read_group(group: Any, known: list[Entry]) -> tuple[list[Entry], Group]:
    if not isinstance(group, Mapping) or "params" not in group:
        raise ParameterError("a parameter group must be a dict with the key `params`")
    params = group["params"]
    if "param_names" in group and len(group["param_names"]) == len(params := list(params)):
        params = list(zip(group["param_names"], params, strict=True))
    return _roster.read_entries(params, known), {k: v for k, v in group.items() if k not in _groups.STRUCTURE}


def _write(slots: list[Slot], values: Iterable[Tensor]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.param.detach().copy_(value)
    torch.clear_autocast_cache()
