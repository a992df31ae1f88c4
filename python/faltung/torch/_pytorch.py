"""The names of PyTorch's that are not public, and what the extension calls on each convolution.

The public twins of the getters and the allocators would double the host's time for a call.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):
    raise ImportError(f"PyTorch is {torch.__version__}, expected 2.10 or later for faltung.torch")

_core = torch._C
_benchmarks = _core._get_cudnn_benchmark
_uses_cudnn = _core._get_cudnn_enabled
_is_cudnn_deterministic = _core._get_cudnn_deterministic
_is_deterministic = _core._get_deterministic_algorithms
_gpu_precision = functools.partial(_core._get_fp32_precision_getter, "cuda", "conv")
_cpu_precision = functools.partial(_core._get_fp32_precision_getter, "mkldnn", "conv")

CPU_SWITCHES = (_is_deterministic, _core._get_mkldnn_enabled, _cpu_precision)
GPU_SWITCHES = (
    _is_deterministic,
    _is_cudnn_deterministic,
    _uses_cudnn,
    _benchmarks,
    _gpu_precision,
)
COMPILER_FILE = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "eval_frame.py")

new_on_cpu = _core._dynamo.guards._empty_strided_cpu
new_on_current_gpu = _core._dynamo.guards._empty_strided_cuda
current_gpu = getattr(_core, "_cuda_getDevice", None)
is_tracing = _core._is_tracing
set_compiler = _core._dynamo.eval_frame.set_eval_frame
is_profiling = _core._autograd._profiler_enabled
profile = torch.profiler.record_function
without_subclasses = _core.DisableTorchFunction


def new_on_gpu(shape: Sequence[int], strides: Sequence[int], dtype: Any, index: int) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))


def own_forward(*arguments: Any) -> Tensor:
    """What PyTorch's kernel does. Calling that kernel itself would take five microseconds more."""
    is_deterministic = _is_cudnn_deterministic() or _is_deterministic()
    return torch._convolution(
        *arguments, _benchmarks(), is_deterministic, _uses_cudnn(), _gpu_precision() == "tf32"
    )


def _own_backward(key: str) -> Callable[..., Any]:
    kernel = torch.library.get_kernel(torch.ops.aten.convolution_backward.default, key)
    return functools.partial(
        kernel.call_boxed, _core.DispatchKeySet(getattr(_core.DispatchKey, key))
    )


# By the device's type. They are taken before ours are in their place.
OWN_BACKWARD = {key.lower(): _own_backward(key) for key in ("CPU", "CUDA")}


def backend_of(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> Any:
    """Raises RuntimeError for shapes that PyTorch refuses."""
    return _core._select_conv_backend(x, w, bias, *geometry)


def memory_format_of(first: Tensor, second: Tensor, backend: Any) -> Any:
    return _core._conv_determine_backend_memory_format(first, second, backend)
