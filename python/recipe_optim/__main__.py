"""The `recipe` command."""

import os
import signal
import sys

from . import _native
from ._train.runner import Runner

#: The exit code for a signal is this plus its number.
_SIGNALLED = 128


def main() -> int:
    """Runs the command in `sys.argv`, and gives its exit code."""
    # Python's own handler would wait for the native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Here no thread reads the environment yet. cuBLAS needs the first to repeat its results. The built-in model is
    # faster with the second, which would slow a tokenizer down.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not any(argument.startswith("--model") for argument in sys.argv):
        os.environ["RAYON_NUM_THREADS"] = "1"
    runner = Runner()
    code = runner.finish(_native.main(["recipe", *sys.argv[1:]], runner.answer))
    if code > _SIGNALLED:
        # The run is saved. A shell stops its script only for a command that the signal itself ends.
        signal.signal(code - _SIGNALLED, signal.SIG_DFL)
        signal.raise_signal(code - _SIGNALLED)
    return code


if __name__ == "__main__":
    sys.exit(main())
