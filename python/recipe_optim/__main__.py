"""The `recipe` command."""

import os
import signal
import sys

from . import _native
from ._runner import Runner


def main() -> int:
    # Python's own handler would wait for the native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The built-in model wants this, and here no thread reads the environment yet. It would slow a tokenizer down.
    if not any(argument.startswith("--model") for argument in sys.argv):
        os.environ["RAYON_NUM_THREADS"] = "1"
    runner = Runner()
    return runner.finish(_native.main(["recipe", *sys.argv[1:]], runner.answer))


if __name__ == "__main__":
    sys.exit(main())
