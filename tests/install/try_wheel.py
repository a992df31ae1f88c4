"""The main job of an installed wheel, with nothing else at hand but NumPy."""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["FALTUNG_STORE"] = "none"

import faltung
import numpy as np

y = faltung.forward(np.ones((2, 8, 16, 16), np.float32), np.ones((4, 8, 3, 3), np.float32))
assert (y == 72).all()

unwinder = "with an unwinder of its own, each error of PyTorch's would abort the process"
assert b"libgcc_s.so.1" in Path(faltung._native.__file__).read_bytes(), unwinder

command = Path(sys.executable).with_name("faltung")
subprocess.run([command, "verify", "x=2x8x16x16 w=4x8x3x3"], check=True, stdout=subprocess.DEVNULL)
cpu, *gpus = json.loads(subprocess.check_output([command, "devices", "--json"]))["devices"]
assert gpus or "libcuda" in cpu["details"]["no gpu"], "the wheel has no GPU back end"
print(f"faltung {faltung.__version__} works on Python {sys.version.split()[0]}")
