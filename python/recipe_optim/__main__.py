"""The `recipe` command."""

import os
import signal
import sys

from . import _native
from ._runner import Runner


def main() -> int:
    # Python's own handler would wait for the native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Here no thread reads the environment yet. cuBLAS needs the first to repeat its results. The built-in model is
    # faster with the second, which would slow a tokenizer down.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not any(argument.startswith("--model") for argument in sys.argv):
        os.environ["RAYON_NUM_THREADS"] = "1"
    runner = Runner()
    return runner.finish(_native.main(["recipe", *sys.argv[1:]], runner.answer))


if __name__ == "__main__":
    sys.exit(main())
