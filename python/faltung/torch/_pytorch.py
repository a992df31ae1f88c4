"""The Python names of PyTorch's that we use although they are not public."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

__all__ = ["Tensor"]

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):
    raise ImportError(f"PyTorch is {torch.__version__}, expected 2.10 or later for faltung.torch")

_Compiler = Callable[[Any, list[Any]], Any]

COMPILER_FILE = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "eval_frame.py")
without_subclasses = torch._C.DisableTorchFunction

# For the extension.
adopt_tensors = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
profile = torch.profiler.record_function


def backend_of(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> Any:
    """Raises RuntimeError for shapes that PyTorch refuses."""
    return torch._C._select_conv_backend(x, w, bias, *geometry)


def memory_format_of(first: Tensor, second: Tensor, backend: Any) -> Any:
    return torch._C._conv_determine_backend_memory_format(first, second, backend)


def has_avx512_bf16_without_amx() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    from torch._inductor import config, list_mode_options

    given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    return {"freezing": config.freezing, **list_mode_options(mode or "default"), **given}


def static_inputs() -> Sequence[int]:
    """The places of the parameters and buffers among the inputs of the graph being compiled."""
    from torch._inductor.compile_fx import get_static_input_idxs

    return list(get_static_input_idxs(0))


def inductor(
    module: Any, inputs: list[Any], settings: dict[str, Any], static: Sequence[int] = ()
) -> Any:
    """CUDA graphs would copy the `static` inputs in each call, unless Dynamo has made the graph."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def with_static(graph: Any, examples: list[Any], **named: Any) -> Any:
        # The graph's own constants have come first.
        added = len(examples) - len(inputs)
        named["static_input_idxs"] = [*range(added), *(added + at for at in static)]
        return compile_fx_inner(graph, examples, **named)

    inner = with_static if static else compile_fx_inner
    return compile_fx(module, inputs, inner_compile=inner, config_patches=settings)


def inductor_with_joint_pass(
    module: Any,
    inputs: list[Any],
    settings: dict[str, Any],
    rewrite: Callable[[Any], None],
    version: str,
    whole: Collection[Any],
) -> Any:
    """`rewrite` gets the graph of both passes, with the operators in `whole` not decomposed."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    # Inductor copies and pickles its settings.
    CustomGraphPass.register(_JointPass)
    table = {key: value for key, value in decompositions().items() if key not in whole}
    patches = {**settings, "joint_custom_pre_pass": _JointPass(rewrite, version)}
    return compile_fx(module, inputs, config_patches=patches, decompositions=table)


class _JointPass:
    def __init__(self, rewrite: Callable[[Any], None], version: str) -> None:
        self._rewrite, self._version = rewrite, version

    def __call__(self, graph: Any) -> None:
        self._rewrite(graph)

    def uuid(self) -> str:
        return self._version


def inductor_setting(settings: dict[str, Any], name: str, fallback: Any = None) -> Any:
    from torch._inductor import config

    return settings.get(name, getattr(config, name, fallback))


def decompositions() -> Any:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


@contextlib.contextmanager
def on_fake_tensors(values: Sequence[Any]) -> Iterator[None]:
    """Within it, operators give the results that they have in the graph that holds these values."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode

    mode = detect_fake_mode(values) or contextlib.nullcontext()
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def trace_comparisons_with_text(backend: Callable[..., Any]) -> None:
    """For this backend, Dynamo learns that no tensor equals a string.

    It would else break the graph, and within a loop run the whole function eagerly. Caches that
    hold either a tensor or a marker are tested in that way.
    """
    from torch._dynamo import symbolic_convert
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    def is_ours(compiler: Any) -> bool:
        for name in ("_torchdynamo_orig_backend", "compiler_fn"):
            while hasattr(compiler, name):
                compiler = getattr(compiler, name)
        return compiler is backend

    def extended(compare: Callable[..., Any], answer: bool) -> Callable[..., Any]:
        def handler(tracer: Any, operands: Sequence[Any], named: Any) -> Any:
            is_text = (
                one.is_python_constant() and type(one.as_python_constant()) is str
                for one in operands
            )
            has_tensor = (type(one.realize()) is TensorVariable for one in operands)
            if is_ours(tracer.output.compiler_fn) and any(has_tensor) and any(is_text):
                return ConstantVariable.create(answer)
            return compare(tracer, operands, named)

        return handler

    handlers = getattr(symbolic_convert, "compare_op_handlers", {})
    for name in handlers.keys() & {"==", "!="}:
        handlers[name] = extended(handlers[name], name == "!=")


def version_of(tensor: torch.Tensor) -> int:
    """The count of its changes in place. A tensor made under `inference_mode` has none."""
    return 0 if tensor.is_inference() else tensor._version


def with_real_tensors() -> AbstractContextManager[Any]:
    from torch.utils._python_dispatch import _disable_current_modes

    manager: AbstractContextManager[Any] = _disable_current_modes()
    return manager


def without_mutations(
    module: Any, inputs: list[Any], for_inference: _Compiler, for_training: _Compiler
) -> Any:
    """Either compiler gets a functional graph of ATen's operators, which are still whole."""
    from torch._dynamo.backends.common import aot_autograd

    def boxed(compiler: _Compiler) -> _Compiler:
        def compile_graph(graph: Any, examples: list[Any]) -> Any:
            compiled = compiler(graph, examples)

            # Not make_boxed_func, which copies the attributes of `compiled`. PyTorch 2.10 follows
            # one of them to it, and then skips the wrapper that applies the mutations.
            def run(arguments: list[Any]) -> Any:
                return compiled(*arguments)

            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_graph

    compilers = {"fw_compiler": boxed(for_training), "inference_compiler": boxed(for_inference)}
    return aot_autograd(**compilers)(module, inputs)
