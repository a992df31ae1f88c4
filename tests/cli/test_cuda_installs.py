"""Other people's drivers and libraries, played by stand-ins that the tests compile."""

import subprocess

import pytest

# What a driver for CUDA 12.0 exports, as far as it could matter here.
DRIVER_12_0 = """
    cuCtxGetCurrent cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuCtxSynchronize cuDeviceGet
    cuDeviceGetName cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuDeviceTotalMem_v2
    cuEventCreate cuEventDestroy_v2 cuEventElapsedTime cuEventQuery cuEventRecordWithFlags
    cuEventSynchronize cuFuncSetAttribute cuGetErrorString cuGraphDestroy cuGraphExecDestroy
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphRetainUserObject cuInit cuLaunchKernelEx
    cuLaunchHostFunc cuMemAlloc_v2 cuMemFree_v2 cuMemGetInfo_v2 cuMemcpyAsync cuMemsetD8Async
    cuModuleGetFunction cuModuleLoadData
    cuModuleUnload cuPointerGetAttributes cuStreamBeginCapture_v2 cuStreamCreate cuStreamDestroy_v2
    cuStreamEndCapture cuStreamGetCaptureInfo_v2 cuStreamSynchronize
    cuThreadExchangeStreamCaptureMode cuUserObjectCreate cuUserObjectRelease
"""
NVRTC = """
    nvrtcCompileProgram nvrtcCreateProgram nvrtcDestroyProgram nvrtcGetCUBIN nvrtcGetCUBINSize
    nvrtcGetErrorString nvrtcGetNumSupportedArchs nvrtcGetPTX nvrtcGetPTXSize nvrtcGetProgramLog
    nvrtcGetProgramLogSize nvrtcGetSupportedArchs
"""


def library(folder, soname, idle_functions="", code=""):
    folder.mkdir(parents=True, exist_ok=True)
    source = code + "".join(f"int {name}(void) {{ return 0; }}" for name in idle_functions.split())
    words = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-xc", "-", "-o", folder / soname]
    subprocess.run(words, input=source, text=True, check=True)
    return str(folder / soname)


def nvrtc(folder, major):
    code = (
        f"int nvrtcVersion(int* major, int* minor) {{ *major = {major}; *minor = 77; return 0; }}"
    )
    return library(folder, f"libnvrtc.so.{major}", NVRTC, code)


@pytest.fixture
def gpu_with(faltung, tmp_path, monkeypatch):
    if "libcuda.so.1" not in faltung.json("devices")["devices"][0]["details"].get("no gpu", ""):
        pytest.skip("it needs a build for CUDA, on a machine without a driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "system"), prepend=":")

    def gpu_with(driver_version):
        code = f"""
            int cuDriverGetVersion(int* version) {{ *version = {driver_version}; return 0; }}
            int cuDeviceGetCount(int* count) {{ *count = 1; return 0; }}
            int cuDeviceGetAttribute(int* value) {{ *value = 8; return 0; }}"""
        library(tmp_path / "system", "libcuda.so.1", DRIVER_12_0, code)
        cpu, *gpus = faltung.json("devices")["devices"]
        assert gpus, cpu["details"]["no gpu"]
        return gpus[0]["details"]

    return gpu_with


@pytest.fixture
def both_versions(tmp_path):
    return {major: nvrtc(tmp_path / "system", major) for major in (12, 13)}


@pytest.mark.usefixtures("both_versions")
@pytest.mark.parametrize(("driver", "expected"), [(12000, "12.77"), (13000, "13.77")])
def test_each_driver_shows_its_gpu_and_gets_a_compiler_that_suits_it(gpu_with, driver, expected):
    assert gpu_with(driver)["nvrtc"] == expected


def test_a_version_that_the_process_has_loaded_goes_first(gpu_with, both_versions, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", both_versions[12])
    assert gpu_with(13000)["nvrtc"] == "12.77"


def test_a_frameworks_runtime_leads_to_its_packages_and_their_builtins(
    gpu_with, tmp_path, monkeypatch
):
    nvrtc(tmp_path / "system", 13)
    packages = tmp_path / "site-packages/nvidia"
    nvrtc(packages / "cuda_nvrtc/lib", 12)
    code = '#include <stdio.h>\n__attribute__((constructor)) void f(void) { fopen("loaded", "w"); }'
    library(packages / "cuda_nvrtc/lib", "libnvrtc-builtins.so.12.77", code=code)
    monkeypatch.setenv("LD_PRELOAD", library(packages / "cuda_runtime/lib", "libcudart.so.12"))
    assert gpu_with(13000)["nvrtc"] == "12.77"
    assert (tmp_path / "loaded").exists()
