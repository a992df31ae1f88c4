"""The package as installed, used from a folder outside the checkout."""

import importlib.metadata
import json
import sys
import sysconfig
from pathlib import Path

import faltung
import pytest

FOLDER = Path(faltung.__file__).parent


def test_the_command(run):
    command = Path(sysconfig.get_path("scripts"), "faltung")
    assert json.loads(run(command, "devices", "--json").stdout)["devices"][0]["device"] == "cpu"
    assert "nonsense" in run(sys.executable, "-m", "faltung", "tune", "nonsense", status=2).stderr


def test_the_command_prefers_the_cudnn_that_pip_installed(run, tmp_path, monkeypatch):
    packaged, system = tmp_path / "site/nvidia/cudnn/lib", tmp_path / "system"
    for folder in (packaged, system):
        folder.mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(system), prepend=":")
    monkeypatch.setenv("LD_DEBUG", "libs")
    lines = run(sys.executable, "-m", "faltung", "--help").stderr.splitlines()
    search = next(line for line in lines if "search path=" in line and str(packaged) in line)
    assert search.index(str(packaged)) < search.index(str(system))


def test_it_is_versioned_and_typed():
    assert faltung.__version__ == importlib.metadata.version("faltung")
    assert (FOLDER / "py.typed").exists()


def test_it_loads_no_framework_and_ends_in_silence(run):
    code = """
import sys, faltung, faltung.tvm
engine = faltung.Engine(log=lambda line: engine)
engine.find("x=1x1x4 w=1x1x2")
print(*{"numpy", "torch", "jax", "cupy", "tvm_ffi"} & sys.modules.keys(), end="")
"""
    done = run(sys.executable, "-c", code)
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("binary", ["faltung", Path(faltung._native.__file__).name])
def test_it_needs_only_the_compilers_own_libraries(run, binary):
    lines = run("ldd", FOLDER / binary).stdout.splitlines()
    outside = {
        line.split(".")[0].strip() for line in lines if "=>" in line and str(FOLDER) not in line
    }
    assert outside <= {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libstdc++", "libgomp"}
