"""The optimizer."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook, _JoinConfig
from torch.optim import Optimizer

from . import _callers, _groups, _join, _loading, _membership, _ranks, _recipe, _roster, _saving, _scaler, _state, _zero
from ._changes import Changes, outside_inference
from ._core import Core
from ._recipe import Recipe, Source
from ._roster import Entry
from ._survey import COUNT, Slot
from .errors import ParameterError, RecipeError
from .stats import Live, Stats, _history

__all__ = ["RecipeOptimizer"]

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_Method = TypeVar("_Method")


def _uncompiled(method: _Method) -> _Method:
    """Hides a method from torch.compile."""
    return cast(_Method, torch.compiler.disable(method))


def _in_turn(method: _Method) -> _Method:
    """Makes threads take turns at a method."""

    @wraps(cast(Callable[..., Any], method))
    def locked(self: "RecipeOptimizer", *arguments: Any, **keywords: Any) -> Any:
        with self._core.lock:
            return cast(Callable[..., Any], method)(self, *arguments, **keywords)

    return cast(_Method, locked)


class RecipeOptimizer(Optimizer, Joinable):
    """A recipe as a torch optimizer. One step unscales, checks, clips, updates, and moves the scaler and schedule on.

    Args:
        params: A module, parameters, named parameters or parameter groups, all on one device.
        recipe: A path, a library name, or a dict shaped like the TOML.
        steps: The length of the run, for a schedule that leaves it out.
        head_dim: The size of an attention head, for `block = "head"`. The default is that of the module's config.
        process_group: Ranks that hold different plain tensors, and are to share one norm, verdict and scale.
        keep_groups: Leaves `param_groups` as you gave them, and applies the recipe's `[[group]]`s to each parameter.
            Without it those split your groups. Use it with anything that writes to groups, such as a scheduler.
        **keywords: The optimizer's hyperparameters, or a table's name with a dict or `False`.
    """

    # GradScaler then leaves unscaling and skipping to the step.
    _step_supports_amp_scaling = True
    grad_scale = _callers.GradScale()
    _join_config = _JoinConfig.construct_disabled_join_config()

    def __init__(
        self,
        params: Params,
        recipe: Source,
        *,
        steps: int | None = None,
        head_dim: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        keep_groups: bool = False,
        **keywords: Any,
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ParameterError(f"`process_group` is {process_group!r}, not a process group that this rank is in")
        if not isinstance(keep_groups, bool):
            raise RecipeError(f"`keep_groups` is {keep_groups!r}, and must be True or False")
        if (zero := _callers.zero_redundancy_optimizer()) is not None:
            process_group, keep_groups = zero.process_group, True
        model = params if isinstance(params, nn.Module) else None
        origin = _roster.module_behind(params)
        given = _membership.read(params, [])
        try:
            loaded = Recipe.load(recipe, keywords, steps)
            head_dim = _recipe.count("head_dim", head_dim) or (None if model is None else _roster.head_dim(model))
            core = Core(loaded, head_dim, process_group, keep_groups)
            draft = _membership.Draft(core, [], core.roster)
            for group in given:
                draft.add(group, {key: value for key, value in keywords.items() if isinstance(value, Tensor)})
        except (RecipeError, ParameterError) as error:
            tensors = (entry.param for group in given for entry in group.entries)
            if (ranks := process_group or _ranks.group_of(tensors)) is not None:
                _ranks.share_failure(ranks, error)
            raise
        self._core = core
        super().__init__([{"params": [], _groups.KEY: None}], _groups.defaults(loaded, {}))
        if origin is not None:
            draft.roster.made_for(origin)
        if model is not None:
            draft.roster.attach(model)
        draft.commit(self, {})
        if zero is not None:
            core.zero = weakref.ref(zero)
            _zero.attach(zero)
        _membership.warn_if_renumbered(core, given)

    @_in_turn
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, as several groups if the recipe's `[[group]]`s split them. Sharded ranks all call it."""
        # The base class's constructor insists on a group.
        if self.param_groups or param_group != {"params": [], _groups.KEY: None}:
            _membership.add_group(self, self._core, param_group)

    def share_scaler(self, other: "RecipeOptimizer") -> None:
        """From now on uses the other's loss scale and `[scaler]`, so that both can step on one backward pass.

        Either may scale a loss. Each skips on its own overflow, and the scale moves once for each round of steps.
        """
        if not isinstance(other, RecipeOptimizer):
            raise RecipeError(f"share_scaler takes another RecipeOptimizer, not {type(other).__name__}")
        _scaler.share(self._core, other._core)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, for the backward pass. Without a scaler it is the loss itself."""
        if not isinstance(loss, Tensor):
            raise ParameterError(f"the loss must be a tensor, not {type(loss).__name__}")
        return self._scale(loss) if self._core.has_scaler else loss

    @_uncompiled
    @_in_turn
    def _scale(self, loss: Tensor) -> Tensor:
        core = self._core
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if core.scaler is None:
            scaled = wide * core.run.view("scale").to(loss.device, wide.dtype, copy=True)
            core.guard.is_scaled = True
        else:
            scaled = core.scaler.scale_loss(core, wide)
        core.guard.scaled(core, loss, scaled, self.param_groups)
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
        core = self._core
        try:
            with core.lock:
                if self._join_config.enable:
                    Join.notify_join_context(self)
                else:
                    core.join_guard.check(core)
                outside = (getattr(self, "grad_scale", None), self.found_inf) if hasattr(self, "found_inf") else None
                core.step(self, outside)
        except BaseException:
            # GradScaler would leave these behind.
            for name in ("grad_scale", "found_inf"):
                self.__dict__.pop(name, None)
            raise
        return loss

    @_in_turn
    def init_state(self) -> None:
        """Makes the state of all trainable parameters now, instead of at the first step."""
        self._core.with_state(self)

    @_in_turn
    def reset_state(self, params: Iterable[Tensor | str] | Tensor | str | None = None) -> None:
        """Returns the rule's state and the update count to their start, for these parameters or names, or for all.

        Their rules' run-level state starts again too. Weights, the scaler, the clock and the clip rule's state stay.
        """
        core, changes = self._core, Changes()
        core.roster.follow(self.param_groups)
        wanted = {id(entry.param) for entry in (core.roster.entries if params is None else self._entries(params))}
        for slot in core.with_state(self).own if self.state else ():
            if id(slot.param) in wanted:
                _state.reset(slot, self.state[slot.param], changes)
                core.run.restart(changes, slot.restarts)
        changes.commit()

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

    @_in_turn
    def rebind(self, model: nn.Module) -> None:
        """Moves over to the model's present parameters, by name and with their state. Sharded ranks all call it.

        One with a new shape starts its state afresh. If the optimizer was made from a module or its `parameters()`
        or `named_parameters()`, trainable parameters that are new become new groups.
        """
        _membership.rebind(self, self._core, model)

    @_in_turn
    def set(self, key: str, value: Any) -> None:
        """Changes a key of the recipe from the next step on: `opt.set("clip.max_norm", 0.5)`."""
        core, (table, _, name) = self._core, str(key).partition(".")
        core.roster.follow(self.param_groups)
        recipe, held = core.recipe.changed(key, value), _state.holders(self.state)
        if core.scaler is not None and not recipe.tables["scaler"]:
            raise RecipeError("the scaler is shared with another optimizer, and cannot be turned off")
        hyper = name if table == "optimizer" else None
        updates = _groups.changes(core.recipe, recipe, core.roster, hyper, core.keeps_groups)
        groups = [group | values for group, values in zip(self.param_groups, updates, strict=True)]
        before, after = core.survey_with(held, core.recipe, self.param_groups), core.survey_with(held, recipe, groups)
        if [s.parts for s in before.slots] != [s.parts for s in after.slots] or before.variables != after.variables:
            raise RecipeError(f"this change to `{key}` needs other state; make a new optimizer with it")
        changes = Changes()
        changes.add(core.invalidate)
        changes.set(core, recipe=recipe)
        for group, values in zip(self.param_groups, updates, strict=True):
            changes.add(_groups.update, group, values)
        if core.zero is not None and (zero := core.zero()) is not None:
            # It copies its own groups over these before each step.
            for group, values in zip(zero.param_groups, updates, strict=False):
                changes.add(_groups.update, group, values)
        if bool(core.recipe.tables["scaler"]) != bool(recipe.tables["scaler"]):
            changes.add(core.run.view("scale").fill_, recipe.native.clamp_scale(None))
        if table == "scaler":
            changes.add(core.publish_scaler)
        changes.add(core.group_guard.forget)
        changes.add(core.expect_values, self)
        changes.commit()
        if core.engine is not None:
            # At once, for the replays of a CUDA graph.
            core.ready(self, core.engine.scales)

    @_in_turn
    def stats(self) -> Stats:
        """The state of the run after the last call. It waits for the device.

        In a single process it raises `StalledError` for a stall that no step has reported yet.
        """
        core = self._core
        values = core.run.row()
        if core.engine is not None and core.engine.device.type == "cuda" and core.is_bound(self):
            core.report(core.engine.native.flag_warnings(values))
            if not _ranks.several():
                core.engine.native.check_stall()
        return _history(core, [values])[0]

    @_in_turn
    def history(self) -> list[Stats]:
        """The statistics after each of the last 1,024 calls, oldest first, for one wait."""
        return _history(self._core, self._core.run.history())

    @_in_turn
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

    @_in_turn
    def master_weights(self) -> dict[str, Tensor]:
        """A float32 copy of each trained parameter at master precision, by name."""
        self._core.add_remainders(False)
        found = self._core.with_state(self) if self.state else self._core.survey(self)
        return {slot.label: _state.master(slot, self.state.get(slot.param, {})) for slot in found.own}

    @contextmanager
    def swapped(self, name: str) -> Iterator[None]:
        """Inside the block, parameters hold their state of this name: `with opt.swapped("average"):`.

        One that has not been updated yet stays as it is. Afterwards each has its own bits back.
        """
        core, swap, back = self._core, Changes(), Changes()
        with core.lock:
            slots = [
                slot
                for slot in core.with_state(self).own
                if (name, "element") in [(part.name, part.per) for part in slot.parts or () if part.resets]
            ]
            if not slots:
                raise ParameterError(f"no parameter has state called `{name}` with a value for each element")
            for slot in slots:
                back.add(slot.param.detach().copy_, slot.param.detach().clone())
                if (state := self.state[slot.param])[COUNT] > 0:
                    swap.add(_put_state, slot, state, name)
            for changes, is_swapped in [(swap, True), (back, core.is_swapped)]:
                changes.set(core, is_swapped=is_swapped)
                changes.add(torch.clear_autocast_cache)
        try:
            swap.commit()
            yield
        finally:
            back.commit()

    @_in_turn
    def explain(self) -> str:
        """For people: the plan, and the rule, block and settings that each parameter got."""
        found = self._core.survey(self, is_early=True)
        return f"{self._core.recipe.name} on {found.device}\n{found.explanation}"

    @_in_turn
    def state_dict(self) -> dict[str, Any]:
        """The state, with the scaler, the clock and the clip rule's. It loads with `weights_only=True`."""
        _saving.prepare(self, self._core)
        # First among the hooks, so that the user's see all of it.
        with self.register_state_dict_post_hook(_complete, True):
            return super().state_dict()

    @_uncompiled
    @_in_turn
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads its own state dict, a torch.optim optimizer's or a GradScaler's. Nothing changes unless all fits."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        with outside_inference():
            _loading.load(self, self._core, state_dict)
        if self._core.engine is not None and self.state:
            # At once, for the replays of a CUDA graph.
            self._core.ready(self, self._core.engine.scales)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    @_in_turn
    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict in float32 for the torch.optim optimizer of the same rule, over the same `param_groups`."""
        return _saving.export(self, self._core)

    @_in_turn
    def scaler_state_dict(self) -> dict[str, Any]:
        """A state dict for a GradScaler."""
        return _saving.export_scaler(self._core)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `with Join([model, opt]):`. Ranks that ran out of inputs take the last one's state, scale and clock."""
        return _join.CatchUp(self, self._core, self.join_process_group)

    @property
    def join_device(self) -> torch.device:
        return self._core.run.block.device

    @property
    def join_process_group(self) -> Any:
        ddp = _join.ddp_of(self._core)
        return dist.group.WORLD if ddp is None else ddp.process_group

    def __getstate__(self) -> dict[str, Any]:
        state = defaultdict(dict, {param: _saving.detached(values) for param, values in self.state.items()})
        return {"defaults": self.defaults, "state": state, "param_groups": self.param_groups, "_core": self._core}


def _complete(opt: Any, packed: dict[str, Any]) -> None:
    _saving.complete(opt, opt._core, packed)


def _put_state(slot: Slot, state: _state.State, name: str) -> None:
    slot.param.detach().copy_(_state.plain(slot, state, name))
