"""The classes of torch.optim, each over the library's rule of the same name."""

import inspect
import re
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._config.hypers import rule_values
from ._config.recipe import TABLES, Recipe
from .errors import RecipeError
from .optimizer import Params, RecipeOptimizer

#: The keywords that torch lacks.
_OWN = (*(table for table in TABLES if table != "optimizer"), "steps", "head_dim", "process_group")


class _TorchClass(RecipeOptimizer):
    """Takes the arguments of torch's class of the same name, and a recipe's other tables as keywords."""

    _torch_class: ClassVar[type[torch.optim.Optimizer]]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if _TorchClass in cls.__bases__:
            cls._torch_class = getattr(torch.optim, cls.__name__)
            cls.__doc__ = f"`torch.optim.{cls.__name__}` as one fused step. It also takes {', '.join(_OWN)}."
            theirs = inspect.signature(cls._torch_class.__init__)
            ours = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _OWN]

            def __init__(self: _TorchClass, params: Params, *arguments: Any, **keywords: Any) -> None:
                _TorchClass.__init__(self, params, *arguments, **keywords)

            # Frameworks read it to learn which arguments an optimizer takes.
            __init__.__signature__ = theirs.replace(parameters=[*theirs.parameters.values(), *ours])  # type: ignore[attr-defined]
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, params: Params, *arguments: Any, **keywords: Any) -> None:
        own = {name: value for name in _OWN if (value := keywords.pop(name, None)) is not None}
        # torch's own class checks the arguments and fills in the defaults.
        self._torch_defaults = self._torch_class([torch.zeros(1, 1, device="cpu")], *arguments, **keywords).defaults
        if self._torch_defaults.get("differentiable"):
            raise RecipeError("autograd cannot follow a fused step, so `differentiable=True` needs torch's own class")
        table = _optimizer_table(self._torch_class.__name__.lower(), self._torch_defaults)
        super().__init__(params, {"optimizer": table}, keep_groups=True, **own)


def _optimizer_table(rule: str, defaults: dict[str, Any]) -> dict[str, Any]:
    library = Recipe.load({"optimizer": {"rule": rule}}, {}, None)
    values = {key: v.item() if isinstance(v, Tensor) else v for key, v in rule_values(library, defaults).items()}
    try:
        Recipe.load({"optimizer": {"rule": rule, **values}}, {}, None)
    except RecipeError:
        # torch allows values that a recipe takes for typing errors, such as `eps=0`.
        return {"source": re.sub(r"(?m) in [\[(].*[\])],$", ",", library.rules[rule]), **values}
    return {"rule": rule, **values}


class Adadelta(_TorchClass): ...


class Adafactor(_TorchClass): ...


class Adagrad(_TorchClass): ...


class Adam(_TorchClass): ...


class Adamax(_TorchClass): ...


class AdamW(_TorchClass): ...


class ASGD(_TorchClass): ...


class Muon(_TorchClass): ...


class NAdam(_TorchClass): ...


class RAdam(_TorchClass): ...


class RMSprop(_TorchClass): ...


class Rprop(_TorchClass): ...


class SGD(_TorchClass): ...
