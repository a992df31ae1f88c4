from collections.abc import Callable, Sequence
from typing import Any, overload

version: str

class Options: ...
class Selection: ...
class StoreSettings: ...
class Allocator: ...

class Exchange:
    def __init__(self, tensor_class: type, /) -> None: ...
    def allocator(self) -> Allocator: ...

class Scope:
    def __init__(
        self,
        function_code: object,
        module_code: object,
        mark: str,
        graph_class: type,
        compiler_file: str,
        serves_compiled: Callable[[Any], bool],
        /,
    ) -> None: ...

class Totals:
    calls: int
    delegated: int
    refusal: str
    timed_calls: int
    own_seconds: float
    host_seconds: float
    saved_seconds: float
    pick: str
    rivals_reason: str
    is_pending: bool

class Tally:
    def totals(self) -> Totals: ...
    def set_refusal(self, refusal: str, /) -> None: ...

class EagerPass:
    problem: str
    def __init__(
        self, engine: Engine, problem: str, places: Sequence[int], tally: Tally, /
    ) -> None: ...

class EagerCall:
    @overload
    def __init__(self, device: str, passes: Sequence[EagerPass], is_strict: bool, /) -> None: ...
    @overload
    def __init__(self, declined: Tally, /) -> None: ...
    def serve_other_sizes(self, has_channels_last: bool, /) -> None: ...

class Plan: ...

_Place = tuple[int, int, int]
_Desc = tuple[str, Sequence[int], Sequence[int], int]
_Term = tuple[str, _Desc | None, float]

class ConvolutionStep:
    def __init__(
        self,
        engine: Engine,
        prepares_filter: bool,
        problem: str,
        places: Sequence[_Place],
        residual: tuple[_Place, _Desc] | None,
        tally: Tally,
        free_offset: int | None = None,
    ) -> None: ...

class StreamingPlan: ...

class StreamingStep:
    def __init__(self, plan: StreamingPlan, places: Sequence[_Place], /) -> None: ...

def plan_norm(
    engine: Engine,
    device: str,
    x: _Desc,
    y: _Desc,
    groups: int,
    epsilon: float,
    scale: _Desc | None,
    shift: _Desc | None,
    activation: str,
    slope: float,
) -> StreamingPlan: ...
def plan_channel_norm(
    engine: Engine,
    device: str,
    x: _Desc,
    y: _Desc,
    kind: str,
    epsilon: float,
    factor: float,
    scale: _Desc | None,
    shift: _Desc | None,
    activation: str,
    slope: float,
) -> StreamingPlan: ...
def plan_copy(
    engine: Engine, device: str, x: _Desc, x2: _Desc | None, y: _Desc
) -> StreamingPlan: ...
def plan_statistics(engine: Engine, device: str, x: _Desc, groups: int, /) -> StreamingPlan: ...

NORM_PASS_SLOTS: list[str]

def plan_norm_pass(
    engine: Engine,
    device: str,
    operands: Sequence[_Desc | None],
    result: str,
    activation: str,
    slope: float,
    /,
) -> StreamingPlan: ...
def plan_layer_norm_gradient(
    engine: Engine, device: str, x: _Desc, dy: _Desc, dx: _Desc, epsilon: float, scale: _Desc | None
) -> StreamingPlan: ...
def plan_norm_table(
    engine: Engine,
    device: str,
    shape: Sequence[int],
    groups: int,
    epsilon: float,
    weight: _Desc | None,
    bias: _Desc | None,
) -> StreamingPlan: ...
def plan_gradient_terms(
    engine: Engine, device: str, shape: Sequence[int], groups: int, adds_samples: bool, /
) -> StreamingPlan: ...
def plan_mean(engine: Engine, device: str, x: _Desc, y: _Desc, /) -> StreamingPlan: ...
def plan_foldings(
    engine: Engine,
    device: str,
    foldings: Sequence[tuple[_Desc, _Desc, Sequence[_Term], bool, int, Sequence[int], bool, bool]],
    /,
) -> StreamingPlan: ...
def sequence_gains(problems: Sequence[str], /) -> bool: ...

class Chain:
    def __init__(
        self,
        exchange: Exchange,
        device: str,
        steps: Sequence[ConvolutionStep | StreamingStep],
        begin: int,
        end: int,
        slices: int,
        sequences: Sequence[tuple[int, int]],
        /,
    ) -> None: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def bytes_with_workspace(self) -> int: ...
    def new_picks(self, outdated: Sequence[int], /) -> list[tuple[int, Plan | None]]: ...
    def with_pick(self, step: int, pick: Plan | None, filter: int) -> Chain: ...
    def run(self, bases: Sequence[int], shared: tuple[int, int, int], /) -> None: ...
    def note_picks(self) -> None: ...

class ChainCall:
    def __init__(
        self,
        exchange: Exchange,
        adopt: Callable[..., Any],
        chain: Chain,
        device: str,
        inputs: list[Any],
        values: Sequence[tuple[_Desc, int, int]],
        /,
    ) -> None: ...
    def run(self, inputs: list[Any], /) -> list[Any] | None: ...
    def note_picks(self) -> None: ...

class Kernels:
    is_everywhere: bool
    @staticmethod
    def start(
        functions: object,
        scope: Scope,
        describe_forward: Callable[..., EagerCall],
        describe_backward: Callable[..., EagerCall],
        /,
    ) -> Kernels: ...
    def set_installed(self, is_installed: bool, /) -> None: ...
    def forget(self) -> None: ...
    def note_picks(self) -> None: ...

class Array:
    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...
    def permuted(self, axes: Sequence[int], /) -> Array: ...

class Engine:
    def with_selection(self, selection: Selection, /) -> Engine: ...
    def find(self, problem: str, device: str, /) -> list[dict[str, Any]]: ...
    def compile(self, problems: Sequence[str], device: str, /) -> None: ...
    def defers(self, problem: str, device: str) -> bool: ...
    def plan_ahead(self, problem: str, device: str, /) -> None: ...
    def supports(self, problem: str, device: str, algorithm: str, /) -> tuple[bool, str]: ...
    def statistics(self) -> dict[str, Any]: ...
    def devices(self) -> list[tuple[str, str]]: ...
    def wait(self, progress: Callable[[int, int], None], /) -> None: ...
    def reset(self) -> None: ...
    def run(self, call: Call, stream: int, /) -> None: ...
    def backward(
        self,
        x: Array,
        w: Array,
        dy: Array,
        dx: Array,
        dw: Array,
        db: Array,
        options: Options,
        stream: int,
        /,
    ) -> None: ...
    def wait_for_default_stream(self, on_device: Array, /) -> None: ...

class FilterPlans:
    def run(self, engine: Engine, call: Call, stream: int, /) -> None: ...

class Call: ...

class KnownCall:
    def __init__(self, engine: Engine, call: Call, /) -> None: ...
    def run(self, addresses: Sequence[int], /) -> None: ...

def address_of(buffer: object, /) -> int: ...

class Store:
    def __init__(self, settings: StoreSettings, /) -> None: ...
    def records(self) -> list[dict[str, Any]]: ...
    def export_to(self, file: bytes, /) -> tuple[int, int]: ...
    def import_from(self, file: bytes, /) -> tuple[int, int]: ...
    def prune(self, max_days: float | None) -> int: ...
    def clear(self) -> int: ...

def with_host(engine: Engine, exchange: Exchange, name: str, is_transposed: bool, /) -> Engine: ...
def checksums(exchange: Exchange, tensors: list[Any], constant: type | None) -> bytes: ...
def prepare_bytes_to_fill(address: int, count: int, /) -> None: ...
def import_array(name: str, source: object, is_output: bool, /) -> Array | None: ...
def prepare_to_fill(result: Array, /) -> None: ...
def allocate_like(engine: Engine, like: Array, shape: Sequence[int], /) -> object: ...
def view_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: Sequence[int],
    device: tuple[int, int],
    /,
) -> object: ...
def forward_shape(x: Array, x2: Array | None, w: Array, options: Options) -> list[int]: ...
def transposed_shape(
    x: Array, w: Array, options: Options, output_padding: Sequence[int], /
) -> list[int]: ...
def check_input_shape(dy: Array, w: Array, shape: Sequence[int], options: Options, /) -> None: ...
def check_filter_shape(
    x: Array, x2: Array | None, dy: Array, shape: Sequence[int], options: Options
) -> None: ...
def read_layers(contents: str, device: str, batch: int | None) -> list[dict[str, Any]]: ...
def make_call(
    operation: str,
    operands: Sequence[Array | None],
    options: Options,
    output_padding: Sequence[int],
    /,
) -> Call: ...
def with_block(
    options: Options,
    padding_mode: str,
    upsample: Sequence[int],
    join: str,
    gamma: float,
    norm: str,
    epsilon: float,
    norm_factor: float,
    /,
) -> Options: ...
def make_options(
    stride: Sequence[int],
    padding_rule: str,
    before: Sequence[int],
    after: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    flip: bool,
    alpha: float,
    beta: float,
    activation: str,
    slope: float,
    input_activation: str,
    input_slope: float,
    allow_tf32: bool,
    allow_half_accumulation: bool,
    deterministic: bool,
    allow_transforms: bool,
    /,
) -> Options: ...
def make_selection(
    select: str | None,
    retune: str | None,
    tuning_seconds: float | None,
    pins: Sequence[str],
    strict: bool | None,
    workspace_per_call: int | None,
) -> Selection: ...
def make_store_settings(
    location: bytes | None, is_one_folder: bool, max_bytes: int | None
) -> StoreSettings: ...
def make_engine(
    selection: Selection,
    workspace_limit: str | None,
    store: StoreSettings,
    warmup_calls: int,
    max_plans: int,
    time_runs: bool,
    log: Callable[[bytes], object] | None,
    allocator: Allocator | None,
) -> Engine: ...
