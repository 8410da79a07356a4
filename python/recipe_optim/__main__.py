"""The `recipe` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would wait for the native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["recipe", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
