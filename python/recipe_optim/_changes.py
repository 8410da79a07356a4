"""All or nothing: a call first works out its writes, and then makes them where Ctrl-C cannot come between."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from . import _native


class Changes:
    """Writes that have been checked. One that is interrupted is made again, so each must be idempotent."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], object]] = []

    def add(self, action: Callable[..., object], *arguments: Any) -> None:
        self.actions.append(partial(action, *arguments))

    def set(self, target: object, **attributes: Any) -> None:
        for name, value in attributes.items():
            self.add(setattr, target, name, value)

    def drop(self, mapping: MutableMapping[Any, Any], key: Any) -> None:
        self.add(mapping.pop, key, None)

    def commit(self) -> None:
        _native.finish(self.actions)
