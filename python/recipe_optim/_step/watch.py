"""Notices, at each step and in little time, that something has changed since the step was bound."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _native
from .._config.hypers import STRUCTURE_KEYS, Group, rule_values, without_precedence
from .._config.recipe import Recipe
from .._config.values import Settings
from .._params.layout import ModelLayout, ParamLayout
from .._params.registry import ParamRegistry
from .._state.access import State
from .._torch.distributed import is_dtensor, local
from .bound_step import BoundStep


def state_now(opt: Optimizer) -> Any:
    """`opt.state`, without its wait for a commit. It is for calls that look at no tensor's values."""
    return opt.__dict__["state"]


def _watch_param(watch: _native.ChangeDetector, layout: ParamLayout, state: State, numbers: list[str]) -> None:
    watch.contents(state)
    for name in numbers:
        watch.tensor(state[name])
    for tensor in [layout.param, *(state[part.name] for part in layout.parts or ())]:
        if is_dtensor(tensor):
            watch.attribute(tensor, "_local_tensor")
        watch.tensor(local(tensor))


class TensorWatch:
    """Everything that a bound step has an address of, and the lists and dicts that lead there."""

    def __init__(self, opt: Optimizer, bound: BoundStep, model_layout: ModelLayout) -> None:
        self._state, self._groups = opt.state, opt.param_groups
        self.detector = watch = _native.ChangeDetector()
        bound.watch(watch)
        watch.contents(opt.state)
        watch.contents(opt.param_groups)
        known = {id(layout.param) for layout in model_layout.params if layout.entry}
        for group in opt.param_groups:
            watch.contents(group["params"])
            for param in group["params"]:
                if id(param) not in known:
                    watch.attribute(param, "requires_grad")
                    watch.attribute(param, "grad")
        #: For hooks, which have time to check only one parameter each: by its id, a watch of its own.
        self._each: dict[int, _native.ChangeDetector] = {}
        for layout in model_layout.own:
            _watch_param(watch, layout, self._state[layout.param], model_layout.numbers)
            if bound.mode.has_hooks:
                own = self._each[id(layout.param)] = _native.ChangeDetector()
                bound.watch(own)
                _watch_param(own, layout, self._state[layout.param], model_layout.numbers)

    def is_of(self, opt: Optimizer) -> bool:
        """Whether the optimizer still has the state and the groups that are being watched."""
        return state_now(opt) is self._state and opt.param_groups is self._groups

    def is_intact(self, opt: Optimizer) -> bool:
        return self.is_of(opt) and self.detector.intact()

    def has_addresses(self, param: Tensor | None = None) -> bool:
        """Whether a parameter and its state, or else all of them, are where the step has them."""
        if param is None:
            return all(own.intact() for own in self._each.values())
        return (own := self._each.get(id(param))) is not None and own.intact()


class ModelWatch:
    """Checks the model for replaced and new parameters, whenever one of its modules has changed."""

    def __init__(self) -> None:
        self._registry: ParamRegistry | None = None
        self._detector = _native.ChangeDetector()

    def check(self, registry: ParamRegistry) -> None:
        if registry is not self._registry or not self._detector.intact():
            registry.check_model()
            registry.watch(detector := _native.ChangeDetector())
            self._detector, self._registry = detector, registry


class ValueWatch:
    """The hyperparameters in `param_groups`, as the step was last given them."""

    def __init__(self, recipe: Recipe, groups: list[Group], bound: BoundStep, settings: list[Settings]) -> None:
        self.detector, tensors = _native.ChangeDetector(), []
        for n, group in enumerate(groups):
            self.detector.contents(group)
            for key, value in group.items():
                if isinstance(value, list) and key not in STRUCTURE_KEYS:
                    self.detector.contents(value)
            values = rule_values(recipe, group)
            tensors += [
                (n, key, value)
                for key, _ in settings[n]
                if isinstance(value := values[without_precedence(key)], Tensor)
            ]
        bound.follow_on_device([each for each in tensors if each[2].is_cuda])
        self.settings, self._lists = settings, [group["params"] for group in groups]
        #: A CPU tensor can be written to unseen, so with one the values are read at every step.
        self.is_stale = any(not value.is_cuda for _, _, value in tensors)

    def is_intact(self) -> bool:
        return not self.is_stale and self.detector.intact()

    def has_same_params(self, groups: list[Group]) -> bool:
        return all(group["params"] is known for group, known in zip(groups, self._lists, strict=True))
