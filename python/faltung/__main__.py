"""The `faltung` command, which is the program that the package carries."""

import os
import signal
import sys
from pathlib import Path

from faltung import _native


def main() -> None:
    program = Path(_native.__file__).with_name("faltung")
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The program reads ONNX models through this package.
    os.environ.setdefault("FALTUNG_PYTHON", sys.executable)
    os.execv(program, ["faltung", *sys.argv[1:]])


if __name__ == "__main__":
    main()
