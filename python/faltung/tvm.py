"""Serves Apache TVM's `tvm.contrib.cudnn` convolution functions with Faltung."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from faltung._call import Keywords
from faltung._engine import Engine, default_engine
from faltung._passes import backward_data, backward_filter, forward

__all__ = ["register"]

_Pass = Literal["forward", "backward_data", "backward_filter"]
# TVM passes the answer of find_algo back as `algo`, which the engine's own choice overrides. This
# value is a valid algorithm of each of cuDNN's three lists.
_ANY_ALGORITHM = 1
_TYPE_NAMES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def _is_channels_last(tensor_format: int) -> bool:
    if tensor_format not in (0, 1):
        raise ValueError(f"format is {tensor_format}, expected 0 (NCHW) or 1 (NHWC)")
    return tensor_format == 1


def _type_name(name: str, dtype: object) -> str:
    if str(dtype) not in _TYPE_NAMES:
        raise ValueError(f"{name} is {dtype}, expected one of {', '.join(_TYPE_NAMES)}")
    return _TYPE_NAMES[str(dtype)]


def _convolve(engine: Engine, which: _Pass, axes: int, *arguments: Any) -> None:
    if len(arguments) != 8 + 3 * axes:
        raise TypeError(f"{which} got {len(arguments)} arguments, expected {8 + 3 * axes}")
    mode, tensor_format, _algo, *geometry, first, second, out, conv_dtype, groups = arguments
    if mode not in (0, 1):
        raise ValueError(f"mode is {mode}, expected 0 (convolution) or 1 (cross-correlation)")
    keywords: Keywords = {
        "engine": engine,
        "flip": mode == 0,
        "allow_half_accumulation": _type_name("conv_dtype", conv_dtype) == "f16",
    }
    if _is_channels_last(tensor_format):
        keywords.update({"data_format": "channels_last", "filter_format": "ohwi"})
    layer = (geometry[axes : 2 * axes], geometry[:axes], geometry[2 * axes :], groups)
    if which == "forward":
        forward(first, second, None, *layer, out=out, **keywords)
    elif which == "backward_data":
        backward_data(first, second, out.shape, *layer, out=out, **keywords)
    else:
        backward_filter(second, first, out.shape, *layer, out=out, **keywords)


def _read_axes(name: str, pointer: Any, count: int, channels_last: bool = False) -> str:
    address = getattr(pointer, "value", None)
    if not address:
        raise ValueError(f"{name} is {pointer!r}, expected a pointer to {count} int32 values")
    values = list((ctypes.c_int32 * count).from_address(address))
    if channels_last:
        values.insert(1, values.pop())
    return "x".join(map(str, values))


def _find_algorithm(engine: Engine, which: _Pass, *arguments: Any) -> int:
    """Tunes the layer ahead of its first call: on the first GPU, or on the CPU if there is none."""
    if len(arguments) != 12:
        raise TypeError(f"{which}_find_algo got {len(arguments)} arguments, expected 12")
    tensor_format, axes, pad, stride, dilation, *shapes, dtype, conv_dtype, groups, verbose = (
        arguments
    )
    if axes not in (1, 2, 3):
        raise ValueError(f"dims is {axes}, expected 1 to 3 spatial axes")
    last = _is_channels_last(tensor_format)
    x, w = {"forward": shapes[:2], "backward_data": shapes[:0:-1], "backward_filter": shapes[1:]}[
        which
    ]
    fields = {
        "x": _read_axes("the shape of x", x, axes + 2, last),
        "w": _read_axes("the shape of w", w, axes + 2, last),
        "pad": _read_axes("pad", pad, axes),
        "stride": _read_axes("stride", stride, axes),
        "dilation": _read_axes("dilation", dilation, axes),
        "groups": groups,
        "dtype": _type_name("data_dtype", dtype),
        "layout": "nhwc" if last else "nchw",
        "allow_half_accumulation": int(_type_name("conv_dtype", conv_dtype) == "f16"),
    }
    problem = " ".join([which, *(f"{name}={value}" for name, value in fields.items())])
    pick = engine.find(problem, "cuda:0" if "cuda:0" in engine.devices() else "cpu")[0]
    if verbose:
        print(f"{problem} # faltung picked {pick.name}")
    return _ANY_ALGORITHM


def register(engine: Engine | None = None) -> None:
    """Puts the functions into TVM's global registry, in place of any that have their names."""
    try:
        import tvm_ffi
    except ImportError as error:
        raise ImportError("faltung.tvm needs apache-tvm-ffi: pip install 'faltung[tvm]'") from error

    if engine is None:
        engine = default_engine()
    functions: dict[str, Callable[..., int | None]] = {
        "conv3d.forward": partial(_convolve, engine, "forward", 3)
    }
    passes: tuple[_Pass, ...] = ("forward", "backward_data", "backward_filter")
    for which in passes:
        functions[f"conv2d.{which}"] = partial(_convolve, engine, which, 2)
        functions[f"conv.{which}_find_algo"] = partial(_find_algorithm, engine, which)
    for name, function in functions.items():
        tvm_ffi.register_global_func(f"tvm.contrib.cudnn.{name}", function, override=True)
