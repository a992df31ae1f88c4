"""One call: its options, its engine and stream, and its arrays on their way in and out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from faltung import _axes, _native, _values
from faltung._engine import Engine, default_engine
from faltung._frameworks import framework_of, is_on_gpu

PerAxis = int | Sequence[int]
Padding = int | Literal["same", "valid", "causal", "full"] | Sequence[int | Sequence[int]]


class Keywords(TypedDict, total=False):
    data_format: Literal["channels_first", "channels_last"]
    filter_format: Literal["oihw", "ohwi", "hwio"]
    flip: bool
    alpha: float
    beta: float
    activation: str | None
    slope: float
    input_activation: str | None
    input_slope: float
    allow_tf32: bool
    allow_half_accumulation: bool
    deterministic: bool
    allow_transforms: bool
    algorithm: str | Mapping[str, str] | None
    engine: Engine | None
    x2: Any
    join: Literal["channels", "time"]
    input_scale: Any
    input_shift: Any
    upsample: PerAxis
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"]
    scale: Any
    addend: Any
    gamma: float
    norm: Literal["layer", "rms", "l2"] | None
    epsilon: float
    norm_factor: float
    norm_scale: Any
    norm_shift: Any
    mean: Any
    variance: Any
    saved: Any
    saved_mean: Any
    saved_scale: Any
    saved_shift: Any
    preactivation: Any
    sum: Any
    product_sum: Any


# In the order of a problem's table, where they follow the bias.
BLOCK_ARRAYS = (
    *("x2", "input_scale", "input_shift", "scale", "addend"),
    *("norm_scale", "norm_shift", "mean", "variance"),
    *("saved", "saved_mean", "saved_scale", "saved_shift", "preactivation", "sum", "product_sum"),
)
_BLOCK_IMAGES = ("x2", "addend", "saved", "preactivation")
_SIDE_OUTPUTS = ("mean", "variance", "sum", "product_sum")


def has_block_arrays(keywords: Mapping[str, object]) -> bool:
    return any(keywords.get(name) is not None for name in keywords if name in BLOCK_ARRAYS)


def _with_block(options: _native.Options, keywords: Keywords) -> _native.Options:
    norm = keywords.get("norm")
    return _native.with_block(
        options,
        _values.text("padding_mode", keywords.get("padding_mode", "zeros")),
        _values.integers("upsample", keywords.get("upsample", 1)),
        _values.text("join", keywords.get("join", "channels")),
        _values.real("gamma", keywords.get("gamma", 1)),
        "none" if norm is None else _values.text("norm", norm),
        _values.real("epsilon", keywords.get("epsilon", 1e-5)),
        _values.real("norm_factor", keywords.get("norm_factor", 1)),
    )


def _padding(padding: Any) -> tuple[str, list[int], list[int]]:
    if isinstance(padding, str):
        return padding, [0], [0]
    before, after = [], []
    for sides in padding if _values.is_series(padding) else [padding]:
        values = _values.integers("padding", sides)
        if _values.is_series(sides) and len(values) != 2:
            raise ValueError(f"padding has {sides!r} for an axis, expected (before, after)")
        before.append(values[0])
        after.append(values[-1])
    return "valid", before, after


def _activation(keywords: Mapping[str, object], prefix: str) -> tuple[str, float]:
    function, slope = f"{prefix}activation", f"{prefix}slope"
    name = "none" if keywords.get(function) is None else _values.text(function, keywords[function])
    return name, _values.real(slope, keywords.get(slope, 0.01))


def _options(
    stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, keywords: Keywords
) -> _native.Options:
    return _native.make_options(
        _values.integers("stride", stride),
        *_padding(padding),
        _values.integers("dilation", dilation),
        _values.integer("groups", groups),
        _values.flag("flip", keywords.get("flip", False)),
        _values.real("alpha", keywords.get("alpha", 1)),
        _values.real("beta", keywords.get("beta", 0)),
        *_activation(keywords, ""),
        *_activation(keywords, "input_"),
        _values.flag("allow_tf32", keywords.get("allow_tf32", False)),
        _values.flag("allow_half_accumulation", keywords.get("allow_half_accumulation", False)),
        _values.flag("deterministic", keywords.get("deterministic", False)),
        _values.flag("allow_transforms", keywords.get("allow_transforms", True)),
    )


def _format(keywords: Mapping[str, object], name: str, known: Sequence[str]) -> str:
    value = keywords.get(name, known[0])
    if value not in known:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(known)}")
    return str(value)


def _engine(keywords: Keywords) -> _native.Engine:
    engine = keywords.get("engine")
    if engine is None:
        engine = default_engine()
    if not isinstance(engine, Engine):
        raise TypeError(f"engine is {engine!r}, expected a faltung.Engine")
    if (algorithm := keywords.get("algorithm")) is not None:
        engine = engine.with_selection(algorithm=algorithm)
    return engine._native


@dataclass(frozen=True)
class Operand:
    value: Any
    as_given: _native.Array
    array: _native.Array
    """With the engine's order of axes."""
    needs_adopting: bool = False


class Call:
    """The first array decides the device, the stream and the kind of the results."""

    def __init__(
        self,
        first: tuple[str, Any],
        geometry: tuple[PerAxis, Padding, PerAxis, int],
        keywords: Keywords,
    ) -> None:
        _values.expect_keywords(keywords, Keywords.__optional_keys__)
        self.options = _options(*geometry, keywords)
        if keywords:
            self.options = _with_block(self.options, keywords)
        self.data_format = _format(keywords, "data_format", _axes.DATA_FORMATS)
        self.filter_format = _format(keywords, "filter_format", _axes.FILTER_FORMATS)
        self.engine = _engine(keywords)
        self._beta = keywords.get("beta", 0)
        name, value = first
        self._framework = framework_of(name, value)
        try:
            stream = self._framework.current_stream(value) if is_on_gpu(value) else 0
        except (BufferError, RuntimeError, ValueError) as error:
            raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
        self._has_stream = stream is not None
        self.stream = stream or 0
        self.first = self.take(name, value, self.data_format)
        self._block: list[_native.Array | None] = []
        if has_block_arrays(keywords):
            self._block = [self._block_array(one, keywords.get(one)) for one in BLOCK_ARRAYS]
        self.x2 = self._block[0] if self._block else None

    def _block_array(self, name: str, value: Any) -> _native.Array | None:
        array_format = self.data_format if name in _BLOCK_IMAGES else "channels_first"
        is_output = name in _SIDE_OUTPUTS
        return None if value is None else self.take(name, value, array_format, is_output).array

    def take(self, name: str, value: Any, array_format: str, is_output: bool = False) -> Operand:
        framework = framework_of(name, value)
        is_ordered = framework is self._framework and self._has_stream
        try:
            exported = framework.export(name, value, None if is_ordered else self.stream, is_output)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
        array = _native.import_array(name, exported, is_output)
        if array is None:
            if is_output and _native.import_array(name, exported, False) is not None:
                raise ValueError(f"{name} is read-only, expected an array that may be written")
            raise TypeError(
                f"{name} has type {getattr(value, 'dtype', 'unknown')}, expected float64, float32, "
                "float16 or bfloat16, aligned and shared through DLPack"
            )
        return Operand(value, array, _in_engine_order(array, array_format))

    def bias(self, value: Any) -> _native.Array | None:
        return None if value is None else self.take("bias", value, self.data_format).array

    def result(self, out: Any, shape: Sequence[int], array_format: str, like: Operand) -> Operand:
        """`out`, or a new array in the memory layout of `like`. `shape` has the engine's order."""
        shape = _axes.to_caller(shape, array_format)
        if out is not None:
            given = self.take("out", out, array_format, is_output=True)
            if given.as_given.shape != shape:
                raise ValueError(
                    f"out has shape {tuple(given.as_given.shape)}, expected {tuple(shape)}"
                )
            return given
        if self._beta != 0:
            raise ValueError(f"beta is {self._beta} with no out to add to, expected out or beta=0")
        order = _axes.memory_order(like.as_given.shape, like.as_given.strides)
        made = self._framework.empty(self.first.value, shape, order if len(shape) > 1 else [0])
        if made is not None:
            result = self.take("the result", made, array_format, is_output=True)
        else:
            made = _native.allocate_like(self.engine, self.first.array, shape)
            array = _native.import_array("the result", made, True)
            assert array is not None
            result = Operand(
                made, array, _in_engine_order(array, array_format), needs_adopting=True
            )
        _native.prepare_to_fill(result.array)
        return result

    def run(
        self,
        operation: str,
        operands: Sequence[_native.Array | None],
        plans: _native.FilterPlans | None = None,
        output_padding: Sequence[int] = (0,),
    ) -> _native.Call:
        """The operands are in the order of a problem's table."""
        if self._block:
            operands = [*operands, *[None] * (4 - len(operands)), *self._block]
        call = _native.make_call(operation, operands, self.options, output_padding)
        if plans is None:
            self.engine.run(call, self.stream)
        else:
            plans.run(self.engine, call, self.stream)
        return call

    def finish(self, result: Operand) -> Any:
        if not self._has_stream:
            self.engine.wait_for_default_stream(result.array)
        if result.needs_adopting:
            return self._framework.adopt(self.first.value, result.value)
        return result.value


def _in_engine_order(array: _native.Array, array_format: str) -> _native.Array:
    if array_format in ("channels_first", "oihw"):
        return array
    return array.permuted(_axes.engine_axes(array_format, len(array.shape)))
