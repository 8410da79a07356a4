"""Keeps a compiled step in line with an optimizer's groups, tensors and state.

A step checks natively that nothing has changed since the last. If anything has, all is looked at afresh.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from . import _groups, _native, _ranks, _state, _survey
from ._engine import Engine
from ._misuse import Guard
from ._ranks import Ranks, is_dtensor, local
from ._recipe import DTYPES, Recipe, Settings
from ._roster import Group, Roster
from ._run import Run
from ._survey import Slot, Survey
from .errors import ParameterError, RecipeError, _warn


class Core:
    """The optimizer's own attributes. Wrappers that copy or absorb those of the optimizer share this."""

    def __init__(self, recipe: Recipe, head_dim: int | None, process_group: dist.ProcessGroup | None) -> None:
        self.recipe, self.head_dim, self.process_group = recipe, head_dim, process_group
        self.roster, self.guard = Roster(), Guard()
        self.run = Run(recipe.variables, recipe.clamp_scale(None))
        self.is_swapped = False
        self._grad_dtypes: dict[int, torch.dtype] = {}
        self._drop_native()

    def _drop_native(self) -> None:
        self.engine: Engine | None = None
        self.found: Survey | None = None
        self._ranks: Ranks | None = None
        #: What the ranks last agreed on.
        self._agreed: object = None
        self._tensors: _native.Watch | None = None
        self._values = _native.Watch()
        self._settings: list[Settings] = []
        self._lists: list[list[Tensor]] = []
        self._reads_tensors = False
        #: Steps that a CUDA graph may replay, whose memory must therefore stay.
        self._captured: list[Engine] = []

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not None:
            raise ParameterError("an optimizer with a `process_group` cannot be pickled; save its state_dict()")
        kept = ("recipe", "head_dim", "process_group", "roster", "guard", "run", "is_swapped", "_grad_dtypes")
        return {name: self.__dict__[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._drop_native()

    @property
    def is_bound(self) -> bool:
        """Whether the engine knows of all that has been loaded or set."""
        return self._tensors is not None

    def invalidate(self) -> None:
        self._tensors = None

    def survey(self, opt: Optimizer, *, together: bool = False, is_early: bool = False) -> Survey:
        """Checks the optimizer's tensors. `together`: every rank is making this call. `is_early`: they may still move."""
        self.roster.follow(opt.param_groups)
        self.roster.check_model()
        held = [param for param, state in opt.state.items() if state]
        found = self.survey_with(held, self.recipe, opt.param_groups, together, is_early)
        for warning in found.warnings:
            self.guard.warn_once(warning)
        self.run.arrange(found.variables, [slot.spec["label"] for slot in found.trained], found.device)
        self._grad_dtypes = {slot.entry.position: DTYPES[slot.spec["grad_dtype"]] for slot in found.slots if slot.entry}
        return found

    def survey_with(
        self, held: list[Tensor], recipe: Recipe, groups: list[Group], together: bool = False, is_early: bool = False
    ) -> Survey:
        """The same for other groups of the roster's entries, of which those in `held` have state. It changes none."""
        by_param = {id(entry.param): entry for entry in self.roster.entries}
        entries = [[by_param[id(param)] for param in group["params"]] for group in groups]
        params = [entry.param for entry in by_param.values()]
        is_first = self._ranks is None and (self.process_group is not None or any(map(is_dtensor, params)))
        try:
            settings = [_groups.settings(recipe, group) for group in groups]
            slots = _survey.describe(entries, held, self._grad_dtypes)
            waits = is_early and any(slot.param.is_meta for slot in slots)
            device = torch.device("cpu") if waits else _survey.device_of(slots)
            if self.process_group is None:
                _ranks.refuse_fsdp1(self.roster.model, params)
        except (ParameterError, RecipeError) as error:
            if (together or is_first) and (group := self._group(params)) is not None:
                _ranks.share_failure(group, error)
            raise
        if not slots and self.process_group is not None and "nccl" in dist.get_backend(self.process_group):
            device = torch.device("cuda", torch.cuda.current_device())
        ranks = self._agree(recipe, params, slots, settings, together)
        return _survey.survey(recipe, settings, slots, device, ranks, self.head_dim)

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
            self._ranks = _ranks.agree(group, mesh or [dist.get_rank()], recipe.tables, recipe.rules, groups, specs)
            self._agreed = held
        return self._ranks

    def with_state(self, opt: Optimizer) -> Survey:
        """The survey, once every trained parameter has conforming state."""
        if self.found is None or self._tensors is None or not self._tensors.intact():
            with torch.inference_mode(False), torch.no_grad():
                self.invalidate()
                self.found = self.survey(opt)
                _state.conform(self.found, opt.state)
        return self.found

    def _build(self, opt: Optimizer, scales: bool) -> Engine:
        self._refuse_capture("the optimizer's tensors or settings have changed")
        self.invalidate()
        found = self.with_state(opt)
        settings, engine = [_groups.settings(self.recipe, group) for group in opt.param_groups], self.engine
        with torch.inference_mode(False), torch.no_grad():
            fits = engine is not None and engine.serves(found, scales, self.run)
            if engine is None or not fits or not engine.native.set_recipe(self.recipe.native, settings, scales):
                if engine in self._captured:
                    _warn("the step has been compiled again, so the CUDA graphs that hold it must be captured again")
                engine = self.engine = Engine(self.recipe, settings, scales, found, self.head_dim, self.run)
            engine.bind(found, opt.state)
        values = self.run.read()
        engine.native.resume(int(values["step"]), int(values["stalls"]))
        engine.native.flush(engine.stream())
        self._watch_values(opt, engine, settings)
        self._tensors = self._watch_tensors(opt, found)
        return engine

    def _watch_tensors(self, opt: Optimizer, found: Survey) -> _native.Watch:
        watch = _native.Watch()
        self.roster.watch(watch)
        for name in ("state", "param_groups"):
            watch.attribute(opt, name)
            watch.contents(getattr(opt, name))
        known = {id(slot.param) for slot in found.slots if slot.entry}
        for group in opt.param_groups:
            watch.contents(group["params"])
            for param in group["params"]:
                if id(param) not in known:
                    watch.attribute(param, "requires_grad")
        for slot in found.own:
            state = opt.state[slot.param]
            watch.contents(state)
            for tensor in [slot.param, *(state[part.name] for part in slot.parts or ())]:
                if is_dtensor(tensor):
                    watch.attribute(tensor, "_local_tensor")
                watch.tensor(local(tensor))
        return watch

    def _watch_values(self, opt: Optimizer, engine: Engine, settings: list[Settings]) -> None:
        self._settings, self._values, self._lists = settings, _native.Watch(), [g["params"] for g in opt.param_groups]
        tensors = []
        for n, group in enumerate(opt.param_groups):
            self._values.contents(group)
            if isinstance(group.get("betas"), list):
                self._values.contents(group["betas"])
            values = _groups.flatten(group).items()
            tensors += [
                (n, key, value) for key, value in values if key in self.recipe.hypers and isinstance(value, Tensor)
            ]
        engine.follow_on_device([found for found in tensors if found[2].is_cuda])
        self._reads_tensors = any(not value.is_cuda for _, _, value in tensors)

    def _update_values(self, opt: Optimizer, engine: Engine) -> bool:
        """Passes on the groups' values, or says that they need a new look at everything."""
        if any(group["params"] is not known for group, known in zip(opt.param_groups, self._lists, strict=True)):
            return False
        settings = [_groups.settings(self.recipe, group) for group in opt.param_groups]
        for n, (new, old) in enumerate(zip(settings, self._settings, strict=True)):
            if new != old:
                self._refuse_capture("a hyperparameter has changed")
                self._settings[n] = []
                if not engine.native.set_group(n, new):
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
        if engine is None or engine.scales != scales or self._tensors is None or not self._tensors.intact():
            return self._build(opt, scales)
        if (self._reads_tensors or not self._values.intact()) and not self._update_values(opt, engine):
            return self._build(opt, scales)
        return engine

    def step(self, opt: Optimizer, outside: tuple[Any, Any] | None) -> None:
        if self.is_swapped:
            raise ParameterError("a step inside `with opt.swapped(...)` would train the swapped weights")
        if not opt.state and outside is None and self._only_allocates(opt):
            self.with_state(opt)
            return
        self.guard.stepping(self.recipe, opt.param_groups, outside is not None)
        engine = self.ready(opt, outside is not None)
        while not engine.lend_gradients():
            engine = self._build(opt, outside is not None)
        if self._is_capturing() and engine not in self._captured:
            if self.found is not None and self.found.searches:
                raise RecipeError("a magnitude reset is started by the host, and cannot be captured in a CUDA graph")
            self._captured.append(engine)
        engine.run(outside)

    def _only_allocates(self, opt: Optimizer) -> bool:
        """Whether this is the step that torch.distributed.checkpoint takes to make state: no rate, zero gradients."""
        if self._is_capturing() or any(isinstance(g["lr"], str) or g["lr"] != 0 for g in opt.param_groups):
            return False
        found = self.survey(opt)
        grads = [slot.param.grad for slot in found.own]
        is_real = any(grad is None or grad.layout != torch.strided or bool(local(grad).any()) for grad in grads)
        votes = torch.tensor([float(is_real)], device=found.device)
        if found.ranks is not None:
            found.ranks.add(votes)
        return not votes.item()
