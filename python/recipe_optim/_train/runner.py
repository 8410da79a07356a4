"""The PyTorch side of `recipe run --model`.

The loop, the batches and the files belong to the native module, which calls `Runner.answer` for whatever needs the
model. Under torchrun only rank 0 runs that loop, and the other ranks repeat its calls.

Nothing imports torch until it is needed, because that takes seconds.
"""

import json
import math
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any, NoReturn

from .failures import UsageError, explain, is_usage

if TYPE_CHECKING:
    from .launch import Team
    from .learner import Learner

#: The methods that involve no other rank.
_LOCAL = ("join", "tokenize", "stats", "recipe")


class Runner:
    def __init__(self) -> None:
        self._team: Team | None = None
        self._learner: Learner | None = None
        self._device, self._shard = "auto", False
        self._warnings: list[str] = []

    def answer(self, request: str, data: bytes) -> tuple[str, bytes]:
        """Makes a call on every rank. `trainer/python.rs` has the form of the request and the reply."""
        method, arguments = json.loads(request)
        team = None if method in _LOCAL else self._team
        value, failure = None, None
        try:
            if team is not None:
                team.tell((method, arguments, data))
            value = self._call(method, arguments, data)
        except Exception as error:  # noqa: BLE001 - any library's error becomes the command's message
            failure = {"is_usage": is_usage(error), "message": explain(error)}
            if team is not None and not team.all_failed():
                failure["message"] = f"on rank 0: {failure['message']}"
        value, data = (None, value) if isinstance(value, bytes) else (value, b"")
        reply, self._warnings = {"value": _finite(value), "warnings": self._warnings, "error": failure}, []
        return json.dumps(reply), data

    def finish(self, code: int) -> int:
        """Takes the native module's exit code, and gives the process's. Other ranks do all their work in here."""
        if (team := self._team) is None:
            return code
        if team.rank > 0:
            code = self._follow(team)
        elif not team.is_broken:
            try:
                team.tell(code)
            except RuntimeError:
                _leave(code or 1)
        if team.is_broken:
            _leave(code or 1)
        team.disband()
        return code

    def _follow(self, team: "Team") -> int:
        while True:
            try:
                order = team.listen()
            except RuntimeError:
                # Rank 0 has gone, and either it or torchrun says why.
                _leave(1)
            if isinstance(order, int):
                return order
            try:
                self._call(*order)
            except Exception as error:  # noqa: BLE001 - as in `answer`
                if not team.all_failed():
                    print(f"error: on rank {team.rank}: {explain(error)}", file=sys.stderr)
                    _leave(1)
            self._warnings.clear()

    def _call(self, method: str, arguments: dict[str, Any], data: bytes) -> Any:
        if method == "join":
            return self._join(**arguments)
        if method == "outline":
            from .outline import outline

            return outline(**arguments)
        if method == "load":
            from .launch import Team
            from .learner import Learner

            self._learner = Learner(self._team or Team.alone(self._device), self._shard)
        return getattr(self._learner, method)(*([data] if data else []), **arguments)

    def _join(self, device: str, shard: bool) -> dict[str, int]:
        self._device, self._shard = device, shard
        warnings.showwarning = lambda message, *_: self._warnings.append(str(message))
        if not all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")):
            if shard:
                raise UsageError("--shard needs ranks: use `torchrun --nproc-per-node N -m recipe_optim run ...`")
            return {"rank": 0, "ranks": 1}
        from .launch import Team

        self._team = Team.joined(device)
        return {"rank": self._team.rank, "ranks": self._team.size}


def _finite(value: Any) -> Any:
    """JSON has only null for a number that is not finite."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _leave(code: int) -> NoReturn:
    """Ends the process at once, which frees the ranks that wait for it. An orderly end could wait for them."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
