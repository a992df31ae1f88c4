"""The `faltung` command, which is the program that the package carries."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

from faltung import _native


def _prefer_nvidia_packages() -> None:
    """PyTorch does so too, and a stored ranking serves only the versions that it was timed with."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec.submodule_search_locations if spec else None) or []
    names = ("cudnn", "cu13", "cuda_nvrtc", "cublas", "cufft")
    folders = [Path(root, name, "lib") for root in roots for name in names]
    if found := [str(folder) for folder in folders if folder.is_dir()]:
        others = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([*found, *others])


def main() -> None:
    program = Path(_native.__file__).with_name("faltung")
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The program reads ONNX models through this package.
    os.environ.setdefault("FALTUNG_PYTHON", sys.executable)
    _prefer_nvidia_packages()
    os.execv(program, ["faltung", *sys.argv[1:]])


if __name__ == "__main__":
    main()
