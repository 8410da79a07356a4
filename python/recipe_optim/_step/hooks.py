"""Which optimizer's hook a parameter calls when its gradient is ready. Of several that hold it, that is the newest."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

_SERIALS = itertools.count()
#: Those of every optimizer there is, by serial. Unlike a weak set, it can be listed while another thread adds to it.
_ALL: "weakref.WeakValueDictionary[int, GradientHooks]" = weakref.WeakValueDictionary()


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


class GradientHooks:
    """An optimizer's hooks. One that needs none still has this, so that an older optimizer's give way to it."""

    def __init__(self) -> None:
        #: What each hook calls. It must not keep the optimizer alive.
        self.callback: Callable[[Tensor], None] | None = None
        #: Gives the optimizer's `param_groups`, on the same terms.
        self.groups: Callable[[], list[dict[str, Any]]] = list
        self._is_paused = False
        #: Whether backward passes are inside `accumulating()`, and whether a hook has fired since the last step.
        self.is_accumulating = self.has_fired = False
        #: The backward pass that the step was last made ready for.
        self.current_pass: int | None = None
        #: Whether the first backward pass has been looked at, and whether DDP was found then.
        self.is_checked = self.is_under_ddp = False
        self._serial = next(_SERIALS)
        self.params: list[Tensor] = []
        self._handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles)
        _ALL[self._serial] = self

    def follow(self, params: list[Tensor]) -> None:
        """From now on the optimizer trains these."""
        self.params = params
        for hooks in _live():
            hooks._register()

    def pause(self, is_paused: bool) -> None:
        """While it is paused there are no hooks, and `step` takes every gradient by itself."""
        self._is_paused = is_paused
        self._register()

    def is_on(self, param: Tensor) -> bool:
        return id(param) in self._handles

    def end_step(self) -> None:
        self.has_fired, self.current_pass = False, None
        if len(self._handles) < len(self.params):
            # One may have been unfrozen, or a newer optimizer may have gone.
            self._register()

    def _register(self) -> None:
        if self.callback is None:
            return
        taken = {id(param) for other in _live() if other._serial > self._serial for param in other.params}
        wanted = {id(param): param for param in self.params if id(param) not in taken and not self._is_paused}
        for key in self._handles.keys() - wanted.keys():
            self._handles[key].remove()
            del self._handles[key]
        for key, param in wanted.items():
            if key not in self._handles and param.requires_grad and param.is_leaf:
                self._handles[key] = param.register_post_accumulate_grad_hook(self.callback)


def _live() -> list[GradientHooks]:
    return [hooks for reference in _ALL.valuerefs() if (hooks := reference()) is not None]
