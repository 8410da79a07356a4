"""Has the native step run on torch's own threads, where those are OpenMP's."""

import os
import sys
from functools import cache, partial
from pathlib import Path

import torch

from .. import _native
from .symbols import address_of

_IMPORTED_BY = os.getpid()
#: Linux's flag for a process that has been forked, and has not called exec since.
_FORKED = 0x40


def _is_forked() -> bool:
    stat = Path("/proc/self/stat")
    flags = int(stat.read_bytes().rpartition(b")")[2].split()[6]) if sys.platform == "linux" and stat.exists() else 0
    return os.getpid() != _IMPORTED_BY or bool(flags & _FORKED)


@cache
def lend_threads() -> None:
    """A forked child is left out: the runtime would wait there for threads that only the parent has."""
    if os.name != "posix" or _is_forked() or not torch.backends.openmp.is_available():
        return
    os.register_at_fork(after_in_child=partial(_native.use_openmp, 0))
    _native.use_openmp(address_of("GOMP_parallel"))
