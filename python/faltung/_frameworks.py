"""What differs between frameworks: streams, sharing an array and making one.

A framework is imported only once one of its arrays has come, so it is loaded already.
"""

import copy
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from faltung import _native

_CUDA_DEVICE_TYPES = (2, 13)
# DLPack's stream numbers.
_LEGACY_STREAM = 1
_NO_ORDERING = -1


def is_on_gpu(array: Any) -> bool:
    return array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


class Framework:
    """Any DLPack producer. Its results are allocated by the engine and handed over when done."""

    def current_stream(self, array: Any) -> int | None:
        """For an array on a GPU. None if the framework does not tell."""
        return None

    def export(self, name: str, array: Any, stream: int | None, is_output: bool) -> object:
        """Something for the extension to import, ready for work on `stream`.

        A `stream` of None stands for the framework's own.
        """
        keywords = {}
        if is_on_gpu(array):
            keywords["stream"] = _NO_ORDERING if stream is None else stream or _LEGACY_STREAM
        try:
            # Only this version of the protocol can say that an array is read-only.
            return array.__dlpack__(max_version=(1, 0), **keywords)
        except TypeError:
            return array.__dlpack__(**keywords)

    def empty(self, like: Any, shape: Sequence[int], order: Sequence[int]) -> Any | None:
        """An array with its axes in `order` in memory, slowest first. None if it cannot."""
        return None

    def locate(self, array: Any) -> tuple[int, Hashable] | None:
        """Its address and all else that a call depends on, if it is a plain array on the CPU."""
        return None

    def maker(self, array: Any) -> Callable[[], Any]:
        """Gives new arrays like one that has been located and has no gaps."""
        raise NotImplementedError

    def copy(self, array: Any) -> Any:
        return copy.deepcopy(array)

    def adopt(self, like: Any, result: object) -> Any:
        """The engine's finished array, as one of the framework's."""
        kind = type(like)
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(result)
        for owner in (kind, sys.modules.get(kind.__module__.partition(".")[0])):
            if from_dlpack := getattr(owner, "from_dlpack", None):
                return from_dlpack(result)
        raise TypeError(
            f"the first array is a {kind.__name__}, expected one with from_dlpack, or else out="
        )


class _NumPy(Framework):
    def export(self, name: str, array: Any, stream: int | None, is_output: bool) -> object:
        # Before 2.1, NumPy shares a read-only array only as a buffer, which the extension asks for.
        return array

    def empty(self, like: Any, shape: Sequence[int], order: Sequence[int]) -> Any:
        import numpy

        packed = numpy.empty([shape[axis] for axis in order], like.dtype)
        return packed if list(order) == sorted(order) else packed.transpose(_inverse(order))

    def locate(self, array: Any) -> tuple[int, Hashable] | None:
        if type(array) is not sys.modules["numpy"].ndarray or array.dtype.kind != "f":
            return None
        if not array.flags.aligned:
            return None
        return _native.address_of(array), (array.dtype, array.shape, array.strides)

    def maker(self, array: Any) -> Callable[[], Any]:
        return functools.partial(
            sys.modules["numpy"].ndarray, array.shape, array.dtype, strides=array.strides
        )


class _CuPy(Framework):
    def current_stream(self, array: Any) -> int:
        import cupy

        return int(cupy.cuda.get_current_stream(array.device.id).ptr)

    def empty(self, like: Any, shape: Sequence[int], order: Sequence[int]) -> Any:
        import cupy

        with like.device:
            packed = cupy.empty([shape[axis] for axis in order], like.dtype)
        return packed.transpose(_inverse(order))


class _PyTorch(Framework):
    def current_stream(self, array: Any) -> int:
        import torch

        return int(torch.cuda.current_stream(array.device).cuda_stream)

    def export(self, name: str, array: Any, stream: int | None, is_output: bool) -> object:
        import torch

        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, expected a detached tensor or torch.no_grad(): "
                "this function is not differentiable"
            )
        # DLPack would drop the sign of a lazily negated view.
        if is_output and array.is_neg():
            raise ValueError(f"{name} is a negated view, expected a plain tensor")
        if is_output and not array.is_inference():
            torch.autograd.graph.increment_version(array)
        plain = array.detach().resolve_neg()
        if stream is None and array.layout == torch.strided:
            # Unlike __dlpack__, this also takes a tensor that is not on the current GPU.
            return torch.utils.dlpack.to_dlpack(plain)
        return super().export(name, plain, stream, is_output)

    def empty(self, like: Any, shape: Sequence[int], order: Sequence[int]) -> Any:
        import torch

        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)

    def locate(self, array: Any) -> tuple[int, Hashable] | None:
        torch = sys.modules["torch"]
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or not array.is_cpu:
            return None
        if array.is_neg() or (array.requires_grad and torch.is_grad_enabled()):
            return None
        try:
            return array.data_ptr(), (array.dtype, array.shape, array.stride())
        except RuntimeError:
            # It has no memory of its own, as under vmap.
            return None

    def maker(self, array: Any) -> Callable[[], Any]:
        make = sys.modules["torch"].empty_strided
        return functools.partial(make, array.shape, array.stride(), dtype=array.dtype, device="cpu")

    def copy(self, array: Any) -> Any:
        return array.detach().clone()


class _Jax(Framework):
    def export(self, name: str, array: Any, stream: int | None, is_output: bool) -> object:
        if is_output:
            raise TypeError(f"{name} is a JAX array, expected an array that may be written")
        return super().export(name, array, stream, is_output)


class _Tvm(Framework):
    def current_stream(self, array: Any) -> int:
        import tvm_ffi

        return int(tvm_ffi.get_raw_stream(array.device))

    def export(self, name: str, array: Any, stream: int | None, is_output: bool) -> object:
        # A compiled module passes bare DLTensors, whose __dlpack__ would crash.
        kind = array.dtype
        dtype = (kind.type_code, kind.bits, kind.lanes)
        return _native.view_at(
            array.data_ptr(), array.shape, array.strides, dtype, array.__dlpack_device__()
        )


_BY_PACKAGE = {
    "cupy": _CuPy(),
    "jax": _Jax(),
    "jaxlib": _Jax(),
    "numpy": _NumPy(),
    "torch": _PyTorch(),
    "tvm_ffi": _Tvm(),
}
_ANY_OTHER = Framework()


@functools.lru_cache(maxsize=64)
def _framework_of_type(kind: type) -> Framework:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), _ANY_OTHER)


def framework_of(name: str, array: object) -> Framework:
    kind: type = type(array)
    if not hasattr(kind, "__dlpack__") or not hasattr(kind, "__dlpack_device__"):
        raise TypeError(f"{name} is a {kind.__name__}, expected an array that supports DLPack")
    return _framework_of_type(kind)


def locate(array: object) -> tuple[int, Hashable] | None:
    kind: type = type(array)
    return _framework_of_type(kind).locate(array)
