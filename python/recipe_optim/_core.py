"""Keeps a compiled step in line with an optimizer's groups, tensors and state.

A step checks natively that nothing has changed since the last. If anything has, all is looked at afresh. That look
changes nothing that a run depends on, so an interrupt may end it anywhere.
"""

import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from . import _callers, _groups, _native, _ranks, _state, _survey
from ._changes import Changes, outside_inference
from ._engine import Engine
from ._group_guard import GroupGuard
from ._join import JoinGuard
from ._masters import Remainder
from ._misuse import CORES, Guard
from ._ranks import Ranks, is_dtensor, local
from ._recipe import DTYPES, Recipe, Settings
from ._roster import Group, Roster
from ._run import Run
from ._scaler import SharedScaler
from ._state import REMAINDER
from ._survey import Slot, Survey
from .errors import ParameterError, RecipeError, _warn

_PICKLED = ("recipe", "head_dim", "process_group", "roster", "guard", "run", "is_swapped", "_grad_dtypes")
_PICKLED_IF_SET = ("keeps_groups", "group_guard", "scaler", "member", "remainders", "state_names", "_half_dtypes")


class Core:
    """The optimizer's own attributes. Wrappers that copy or absorb those of the optimizer share this.

    It does not refer to the optimizer, which is therefore freed as soon as it is dropped.
    """

    def __init__(
        self, recipe: Recipe, head_dim: int | None, process_group: dist.ProcessGroup | None, keeps_groups: bool
    ) -> None:
        self._start()
        self.recipe, self.head_dim, self.process_group = recipe, head_dim, process_group
        self.keeps_groups = keeps_groups
        self.roster, self.guard = Roster(), Guard()
        self.run = Run(recipe.variables, recipe.native.clamp_scale(None))
        self.is_swapped = False
        self._grad_dtypes: dict[int, torch.dtype] = {}
        CORES[id(self)] = self

    def _start(self) -> None:
        """Sets what a pickle does not hold, or may not."""
        self.keeps_groups, self.group_guard = False, GroupGuard()
        #: The scaler that it shares, and its number there.
        self.scaler: SharedScaler | None = None
        self.member = 0
        self.remainders: list[Remainder] = []
        #: Every name that the step has used in a parameter's state.
        self.state_names: set[str] = set()
        #: By position, the 16-bit type that a parameter last had.
        self._half_dtypes: dict[int, torch.dtype] = {}

        #: Held by each call that reads or changes the state.
        self.lock = threading.RLock()
        #: Whether a scaler outside took the last step, and that scaler if it is known.
        self.is_scaled_outside = False
        self.grad_scaler: weakref.ref[Any] | None = None
        #: The ZeroRedundancyOptimizer that it is inside.
        self.zero: weakref.ref[Any] | None = None
        #: The native step's warnings so far. It is built again too often to remember them.
        self.reported: set[str] = set()
        #: Whether the clock was set from this rank's update counts alone.
        self.has_local_clock = False
        self.join_guard = JoinGuard()
        self.engine: Engine | None = None
        self.found: Survey | None = None
        self._ranks: Ranks | None = None
        #: What the ranks last agreed on.
        self._agreed: object = None
        self._tensors: _native.ChangeDetector | None = None
        self._values: _native.ChangeDetector | None = None
        self._settings: list[Settings] = []
        #: The optimizer's `state` and `param_groups`, and each group's `params`, as they are being watched.
        self._containers: tuple[object, object] = (None, None)
        self._lists: list[list[Tensor]] = []
        self._reads_tensors = False
        #: Steps that a CUDA graph may replay, whose memory must therefore stay.
        self._captured: list[Engine] = []

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not None:
            raise ParameterError("an optimizer with a `process_group` cannot be pickled; save its state_dict()")
        return {name: self.__dict__[name] for name in _PICKLED + _PICKLED_IF_SET}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start()
        self.__dict__.update(state)
        CORES[id(self)] = self
        if self.scaler is not None:
            self.scaler.admit(self)

    def publish_scaler(self) -> None:
        """Passes its scaler's numbers on to the optimizers that share it."""
        if self.scaler is not None:
            self.scaler.follow(self)

    @property
    def has_scaler(self) -> bool:
        return bool(self.recipe.tables["scaler"])

    @property
    def is_sharded(self) -> bool:
        return self._ranks is not None or self.process_group is not None

    def is_bound(self, opt: Optimizer) -> bool:
        """Whether the engine knows of all that has been loaded or set, and every address that it has is still good."""
        state, groups = self._containers
        return (
            self._tensors is not None and opt.state is state and opt.param_groups is groups and self._tensors.intact()
        )

    def invalidate(self) -> None:
        self._tensors = None

    def settings(self, recipe: Recipe, groups: list[Group], roster: Roster) -> list[Settings]:
        """What the native step is told of each group."""
        if not self.keeps_groups:
            return [_groups.of_split(recipe, *pair) for pair in zip(groups, roster.groups, strict=True)]
        return [_groups.of_kept(recipe, *pair) for pair in zip(groups, roster.given, strict=True)]

    def survey(self, opt: Optimizer, *, together: bool = False, is_early: bool = False) -> Survey:
        """Checks the optimizer's tensors. `together`: every rank is making this call. `is_early`: they may still move."""
        self.roster.follow(opt.param_groups)
        self.roster.check_model()
        found = self.survey_with(_state.holders(opt.state), self.recipe, opt.param_groups, together, is_early)
        self.adopt(found, Changes())
        return found

    def adopt(self, found: Survey, changes: Changes, loaded: tuple[dict[str, Any], Recipe] | None = None) -> None:
        """Commits the changes that a survey was made for. `loaded` has saved variables, and the recipe to go on with."""
        if loaded is None:
            self.run.arrange(changes, found.arrangement)
        else:
            self.run.write(changes, loaded[0], found.arrangement, loaded[1])
            changes.add(self.publish_scaler)
            changes.add(self.add_remainders, False)
        changes.add(self.state_names.update, {name for slot in found.own for name in slot.names})
        own = [(slot.entry.position, slot.spec) for slot in found.slots if slot.entry]
        changes.set(self, _grad_dtypes={position: DTYPES[spec["grad_dtype"]] for position, spec in own})
        halves = {position: DTYPES[spec["dtype"]] for position, spec in own if spec["dtype"] != "fp32"}
        changes.add(self._half_dtypes.update, halves)
        changes.commit()
        for warning in found.warnings:
            self.guard.warn_once(warning)

    def survey_with(
        self,
        held: list[Tensor],
        recipe: Recipe,
        groups: list[Group],
        together: bool = False,
        is_early: bool = False,
        roster: Roster | None = None,
    ) -> Survey:
        """The same for other groups of a roster's entries, of which those in `held` have state. It changes none."""
        roster = (roster or self.roster).regrouped(groups)
        params = [entry.param for entry in roster.entries]
        is_first = self._ranks is None and (self.process_group is not None or any(map(is_dtensor, params)))
        try:
            settings = self.settings(recipe, groups, roster)
            slots = _survey.describe(roster.groups, held, self._grad_dtypes)
            waits = is_early and any(slot.param.is_meta for slot in slots)
            device = torch.device("cpu") if waits else _survey.device_of(slots)
            if self.process_group is None:
                _ranks.refuse_fsdp1(roster.model, params)
        except (ParameterError, RecipeError) as error:
            if (together or is_first) and (group := self._group(params)) is not None:
                _ranks.share_failure(group, error)
            raise
        if not slots and self.process_group is not None and "nccl" in dist.get_backend(self.process_group):
            device = torch.device("cuda", torch.cuda.current_device())
        ranks = self._agree(recipe, params, slots, settings, together)
        found = _survey.survey(recipe, settings, slots, device, ranks, self.head_dim)
        found.warnings += _groups.ignored(recipe, groups)
        return found

    def _group(self, params: list[Tensor]) -> dist.ProcessGroup | None:
        if self._ranks is not None:
            return self._ranks.group
        return self.process_group if self.process_group is not None else _ranks.group_of(params)

    def _agree(
        self, recipe: Recipe, params: list[Tensor], slots: list[Slot], settings: list[Settings], together: bool
    ) -> Ranks | None:
        mesh = _ranks.mesh_ranks(params)
        if mesh is None and self.process_group is None:
            self._ranks = None
            return None
        held = (mesh, [(slot.label, slot.spec["shape"], slot.spec["dtype"]) for slot in slots])
        if self._ranks is None or together or held != self._agreed:
            if self._ranks is not None and self.process_group is not None and not together:
                raise ParameterError(
                    "the trainable parameters have changed, and the other ranks of `process_group` do not know. "
                    "Call opt.rebind(model) on every rank"
                )
            group = self._group(params)
            assert group is not None
            groups, specs = [dict(values) for values in settings], [slot.spec for slot in slots]
            self.invalidate()
            self._ranks = _ranks.agree(group, mesh or [dist.get_rank()], recipe.tables, recipe.rules, groups, specs)
            self._agreed = held
        return self._ranks

    def with_state(self, opt: Optimizer) -> Survey:
        """The survey, once every trained parameter has conforming state."""
        if self.found is None or not self.is_bound(opt):
            self.invalidate()
            found, changes = self.survey(opt), Changes()
            with outside_inference():
                warnings = _state.conform(found, opt.state, changes)
                for slot in found.own:
                    self._keep_master(slot, opt.state.get(slot.param, {}), changes)
            if self.found is not None and self.found.own and not _state.holders(opt.state):
                # Clearing all state makes a fresh start, as it does in torch.
                self.run.restart(changes, [name for slot in found.own for name in slot.restarts])
            changes.set(self, found=found)
            changes.commit()
            for warning in warnings:
                _warn(warning)
            return found
        return self.found

    def _keep_master(self, slot: Slot, state: _state.State, changes: Changes) -> None:
        """After `model.float()`, the parameter takes over from its remainder."""
        values, dtype = state.get(REMAINDER), slot.entry and self._half_dtypes.get(slot.entry.position)
        if dtype and isinstance(values, Tensor) and values.dtype in (torch.int8, torch.int16):
            Remainder(slot.label, slot.param, local(values), [dtype]).add(changes)

    def add_remainders(self, is_last_chance: bool) -> None:
        """Completes the fp32 parameters that a checkpoint of 16-bit ones was loaded for."""
        if not (waiting := self.remainders):
            return
        changes = Changes()
        for remainder in waiting:
            remainder.add(changes)
        changes.set(self, remainders=[] if is_last_chance else waiting)
        changes.commit()
        if is_last_chance and (lost := [remainder.label for remainder in waiting if not remainder.is_added]):
            _warn(
                f"the state dict has the low bits of a master weight for `{lost[0]}`, which is float32 here and does "
                "not hold the 16-bit values that they belong to. They are dropped"
            )

    def _build(self, opt: Optimizer, scales: bool) -> Engine:
        self._refuse_capture("the optimizer's tensors or settings have changed")
        self.invalidate()
        found = self.with_state(opt)
        settings, engine = self._read_values(opt), self.engine
        with outside_inference():
            fits = engine is not None and engine.serves(found, scales, self.run)
            if engine is None or not fits or not engine.native.set_recipe(self.recipe.native, found.groups, scales):
                if engine in self._captured:
                    _warn("the step has been compiled again, so the CUDA graphs that hold it must be captured again")
                engine = self.engine = Engine(self.recipe, scales, found, self.head_dim, self.run)
            engine.bind(found, opt.state, self.run)
        values = self.run.read()
        engine.native.resume(int(values["step"]), int(values["stalls"]))
        engine.native.flush(engine.stream())
        self._watch_values(opt, engine, settings)
        self._containers = (opt.state, opt.param_groups)
        self._tensors = self._watch_tensors(opt, engine, found)
        return engine

    def _watch_tensors(self, opt: Optimizer, engine: Engine, found: Survey) -> _native.ChangeDetector:
        watch = _native.ChangeDetector()
        self.roster.watch(watch)
        engine.watch(watch)
        watch.contents(opt.state)
        watch.contents(opt.param_groups)
        known = {id(slot.param) for slot in found.slots if slot.entry}
        for group in opt.param_groups:
            watch.contents(group["params"])
            for param in group["params"]:
                if id(param) not in known:
                    watch.attribute(param, "requires_grad")
                    watch.attribute(param, "grad")
        for slot in found.own:
            state = opt.state[slot.param]
            watch.contents(state)
            for name in found.numbers:
                watch.tensor(state[name])
            for tensor in [slot.param, *(state[part.name] for part in slot.parts or ())]:
                if is_dtensor(tensor):
                    watch.attribute(tensor, "_local_tensor")
                watch.tensor(local(tensor))
        return watch

    def expect_values(self, opt: Optimizer) -> None:
        """Notes the values of groups that are new, or that the optimizer has set itself."""
        self.roster.follow(opt.param_groups)
        self.group_guard.expect(self.roster.groups, self.settings(self.recipe, opt.param_groups, self.roster))

    def _read_values(self, opt: Optimizer) -> list[Settings]:
        settings = self.settings(self.recipe, opt.param_groups, self.roster)
        self.group_guard.check(self.recipe, opt.param_groups, self.roster.groups, settings, self.keeps_groups)
        return settings

    def _watch_values(self, opt: Optimizer, engine: Engine, settings: list[Settings]) -> None:
        watch, tensors = _native.ChangeDetector(), []
        for n, group in enumerate(opt.param_groups):
            watch.contents(group)
            if isinstance(group.get("betas"), list):
                watch.contents(group["betas"])
            values = _groups.flatten(group)
            tensors += [
                (n, key, value) for key, _ in settings[n] if isinstance(value := values[_groups.plain(key)], Tensor)
            ]
        engine.follow_on_device([found for found in tensors if found[2].is_cuda])
        self._reads_tensors = any(not value.is_cuda for _, _, value in tensors)
        self._settings, self._lists = settings, [group["params"] for group in opt.param_groups]
        self._values = watch

    def _update_values(self, opt: Optimizer, engine: Engine) -> bool:
        """Passes on the groups' values, or says that they need a new look at everything."""
        if any(group["params"] is not known for group, known in zip(opt.param_groups, self._lists, strict=True)):
            return False
        self._values = None
        settings = self._read_values(opt)
        for n, (new, old) in enumerate(zip(settings, self._settings, strict=True)):
            if new != old:
                self._refuse_capture("a hyperparameter has changed")
                # No group has these, so an interrupt cannot leave it taken for up to date.
                self._settings[n] = [("", "")]
                if not engine.set_group(n, new):
                    return False
        self._watch_values(opt, engine, settings)
        return True

    def _is_capturing(self) -> bool:
        return self.run.block.is_cuda and torch.cuda.is_current_stream_capturing()

    def _refuse_capture(self, cause: str) -> None:
        if self._is_capturing():
            raise RecipeError(f"this step cannot be captured in a CUDA graph: {cause}. Take an ordinary step first")

    def ready(self, opt: Optimizer, scales: bool) -> Engine:
        engine = self.engine
        if engine is None or engine.scales != scales or not self.is_bound(opt):
            return self._build(opt, scales)
        is_current = not self._reads_tensors and self._values is not None and self._values.intact()
        return engine if is_current or self._update_values(opt, engine) else self._build(opt, scales)

    def step(self, opt: Optimizer, outside: tuple[Any, Any] | None) -> None:
        """`outside` is a GradScaler's `grad_scale` and `found_inf`."""
        if self.is_swapped:
            raise ParameterError("a step inside `with opt.swapped(...)` would train the swapped weights")
        if not opt.state and outside is None and self._only_allocates(opt):
            self.with_state(opt)
            return
        then = [self.guard.stepping(self.recipe, opt.param_groups, outside is not None)]
        scaler = None if outside is None else _callers.grad_scaler()
        self.is_scaled_outside, self.grad_scaler = outside is not None, scaler and weakref.ref(scaler)
        if outside is None and self.scaler is not None:
            scale, record = self.scaler.scale_for_step(self, self.guard.is_scaled)
            outside, then = (scale, 0), [*then, record]
        self.add_remainders(True)
        if self.has_local_clock:
            self._share_clock()
        engine = self.ready(opt, outside is not None)
        while not engine.lend_gradients():
            engine = self._build(opt, outside is not None)
        if self._is_capturing() and engine not in self._captured:
            if self.found is not None and self.found.searches:
                raise RecipeError("a magnitude reset is started by the host, and cannot be captured in a CUDA graph")
            self._captured.append(engine)
        self.report(engine.run(outside, then))

    def _share_clock(self) -> None:
        changes, views = Changes(), [self.run.view(name) for name in ("step", "applied", "calls", "settled")]
        dist.all_reduce(latest := torch.stack(views), dist.ReduceOp.MAX, self.process_group)
        for view, value in zip(views, latest, strict=True):
            changes.add(view.copy_, value)
        changes.add(self.invalidate)
        changes.set(self, has_local_clock=False)
        changes.commit()

    def report(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self.reported:
                self.reported.add(warning)
                _warn(warning)

    def mark_groups(self, opt: Optimizer) -> None:
        """A flattened distributed checkpoint loads only the keys that the live groups have."""
        for group in opt.param_groups:
            group.setdefault(_groups.KEY, self.recipe.tables["optimizer"]["rule"])

    def _only_allocates(self, opt: Optimizer) -> bool:
        """Whether this is a step that a checkpointer takes to make state: no rate, and zero gradients."""
        if _callers.is_making_state():
            self.mark_groups(opt)
            return True
        # A rank with tensors of its own may be the only one without state, and would wait alone for a vote.
        if self.process_group is not None or self._is_capturing():
            return False
        if any(isinstance(group["lr"], str) or group["lr"] != 0 for group in opt.param_groups):
            return False
        found = self.survey(opt)
        grads = [slot.param.grad for slot in found.own]
        is_real = any(grad is None or grad.layout != torch.strided or bool(local(grad).any()) for grad in grads)
        votes = torch.tensor([float(is_real)], device=found.device)
        if found.ranks is not None:
            found.ranks.add(votes)
        return not votes.item()
