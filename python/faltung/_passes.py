"""The convolutions. Their keywords make them blocks, with a prologue and an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from faltung import _axes, _native, _values
from faltung._call import Call, Keywords, Padding, PerAxis, has_block_arrays
from faltung._known import Lookup
from faltung._prepared import PreparedFilter, array_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

ArrayT = TypeVar("ArrayT")


def _plans_of(w: Any, keywords: Keywords) -> _native.FilterPlans | None:
    return w._plans_for(keywords) if isinstance(w, PreparedFilter) else None


def forward(
    x: ArrayT,
    w: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: ArrayT | None = None,
    **keywords: Unpack[Keywords],
) -> ArrayT:
    """The convolution of `x` with `w` on one to three spatial axes.

    Arrays are any DLPack arrays, with any strides. The result is of the kind of `x`, on its device,
    in its memory layout, and is queued on its framework's current stream.
    """
    settings = ("forward", stride, padding, dilation, groups)
    lookup = Lookup((x, w, None, bias), out, settings, keywords)
    if lookup.known and (result := lookup.repeat()) is not None:
        return cast(ArrayT, result)
    call = Call(("x", x), (stride, padding, dilation, groups), keywords)
    image = call.first.array
    weights = call.take("w", array_of(w), call.filter_format).array
    shape = _native.forward_shape(image, call.x2, weights, call.options)
    y = call.result(out, shape, call.data_format, like=call.first)
    done = call.run("forward", [image, weights, y.array, call.bias(bias)], _plans_of(w, keywords))
    lookup.keep(call.engine, done, y.value)
    return cast(ArrayT, call.finish(y))


def transposed(
    x: ArrayT,
    w: Any,
    bias: Any = None,
    output_padding: PerAxis = 0,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: ArrayT | None = None,
    **keywords: Unpack[Keywords],
) -> ArrayT:
    """The transposed convolution of `x`.

    `w` is the filter of the convolution that it transposes: its "o" axis has the channels of `x`.
    """
    settings = ("transposed", output_padding, stride, padding, dilation, groups)
    lookup = Lookup((None, w, x, bias), out, settings, keywords)
    if lookup.known and (result := lookup.repeat()) is not None:
        return cast(ArrayT, result)
    call = Call(("x", x), (stride, padding, dilation, groups), keywords)
    image = call.first.array
    weights = call.take("w", array_of(w), call.filter_format).array
    extra = _values.integers("output_padding", output_padding)
    shape = _native.transposed_shape(image, weights, call.options, extra)
    y = call.result(out, shape, call.data_format, like=call.first)
    operands = [image, weights, y.array, call.bias(bias)]
    done = call.run("transposed", operands, _plans_of(w, keywords), extra)
    lookup.keep(call.engine, done, y.value)
    return cast(ArrayT, call.finish(y))


def backward_data(
    dy: ArrayT,
    w: Any,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: ArrayT | None = None,
    **keywords: Unpack[Keywords],
) -> ArrayT:
    """The gradient of `x`, whose whole shape is `input_shape`."""
    settings = ("backward_data", input_shape, stride, padding, dilation, groups)
    lookup = Lookup((None, w, dy, None), out, settings, keywords)
    if lookup.known and (result := lookup.repeat()) is not None:
        return cast(ArrayT, result)
    call = Call(("dy", dy), (stride, padding, dilation, groups), keywords)
    weights = call.take("w", w, call.filter_format).array
    shape = _axes.to_engine(_values.integers("input_shape", input_shape), call.data_format)
    _native.check_input_shape(call.first.array, weights, shape, call.options)
    dx = call.result(out, shape, call.data_format, like=call.first)
    done = call.run("backward_data", [dx.array, weights, call.first.array])
    lookup.keep(call.engine, done, dx.value)
    return cast(ArrayT, call.finish(dx))


def backward_filter(
    x: ArrayT,
    dy: Any,
    filter_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: ArrayT | None = None,
    **keywords: Unpack[Keywords],
) -> ArrayT:
    """The gradient of `w`, whose whole shape is `filter_shape`."""
    settings = ("backward_filter", filter_shape, stride, padding, dilation, groups)
    lookup = Lookup((x, None, dy, None), out, settings, keywords)
    if lookup.known and (result := lookup.repeat()) is not None:
        return cast(ArrayT, result)
    call = Call(("x", x), (stride, padding, dilation, groups), keywords)
    gradient = call.take("dy", dy, call.data_format).array
    shape = _axes.to_engine(_values.integers("filter_shape", filter_shape), call.filter_format)
    _native.check_filter_shape(call.first.array, call.x2, gradient, shape, call.options)
    dw = call.result(out, shape, call.filter_format, like=call.first)
    done = call.run("backward_filter", [call.first.array, dw.array, gradient])
    lookup.keep(call.engine, done, dw.value)
    return cast(ArrayT, call.finish(dw))


def backward(
    x: ArrayT,
    w: Any,
    dy: Any,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: Sequence[ArrayT | None] | None = None,
    **keywords: Unpack[Keywords],
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The gradients of `x`, `w` and the bias, each in its tensor's memory layout.

    `out` has three places, and None in one stands for a new array.
    """
    if out is None:
        out = (None, None, None)
    if not isinstance(out, tuple | list) or len(out) != 3:
        raise TypeError(f"out is a {type(out).__name__}, expected (dx, dw, db)")
    if has_block_arrays(keywords):
        raise ValueError("backward got the arrays of a block, expected a convolution alone")
    call = Call(("x", x), (stride, padding, dilation, groups), keywords)
    image = call.first.array
    weights = call.take("w", w, call.filter_format)
    gradient = call.take("dy", dy, call.data_format).array
    _native.check_filter_shape(image, None, gradient, weights.array.shape, call.options)
    dx = call.result(out[0], image.shape, call.data_format, like=call.first)
    dw = call.result(out[1], weights.array.shape, call.filter_format, like=weights)
    db = call.result(out[2], gradient.shape[1:2], call.data_format, like=call.first)
    call.engine.backward(
        image, weights.array, gradient, dx.array, dw.array, db.array, call.options, call.stream
    )
    return call.finish(dx), call.finish(dw), call.finish(db)
