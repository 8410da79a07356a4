"""Notices, at each step and in little time, that something has changed since the step was bound."""

from torch import Tensor
from torch.optim import Optimizer

from .. import _native
from .._config.hypers import Group, flatten_betas, without_precedence
from .._config.values import Settings
from .._params.layout import ModelLayout
from .._params.registry import ParamRegistry
from .._torch.distributed import is_dtensor, local
from .bound_step import BoundStep


class TensorWatch:
    """Everything that a bound step has an address of, and the lists and dicts that lead there."""

    def __init__(self, opt: Optimizer, registry: ParamRegistry, bound: BoundStep, model_layout: ModelLayout) -> None:
        self._state, self._groups = opt.state, opt.param_groups
        self._detector = watch = _native.ChangeDetector()
        registry.watch(watch)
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
        for layout in model_layout.own:
            state = opt.state[layout.param]
            watch.contents(state)
            for name in model_layout.numbers:
                watch.tensor(state[name])
            for tensor in [layout.param, *(state[part.name] for part in layout.parts or ())]:
                if is_dtensor(tensor):
                    watch.attribute(tensor, "_local_tensor")
                watch.tensor(local(tensor))

    def is_intact(self, opt: Optimizer) -> bool:
        return opt.state is self._state and opt.param_groups is self._groups and self._detector.intact()


class ValueWatch:
    """The hyperparameters in `param_groups`, as the step was last given them."""

    def __init__(self, groups: list[Group], bound: BoundStep, settings: list[Settings]) -> None:
        self._detector, tensors = _native.ChangeDetector(), []
        for n, group in enumerate(groups):
            self._detector.contents(group)
            if isinstance(group.get("betas"), list):
                self._detector.contents(group["betas"])
            values = flatten_betas(group)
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
        return not self.is_stale and self._detector.intact()

    def has_same_params(self, groups: list[Group]) -> bool:
        return all(group["params"] is known for group, known in zip(groups, self._lists, strict=True))
