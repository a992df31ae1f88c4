"""Puts Faltung's kernels into PyTorch's dispatcher, for as long as anything asks for them.

Autograd, autocast, subclasses, torch.func and the compilers lie above the dispatcher's last step,
and so see PyTorch's own operators.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.fx
from torch import Tensor

from faltung import _native
from faltung.torch import _describe, _pytorch
from faltung.torch._engine import Engine, engine, replace_engine
from faltung.torch._summary import MODULE_CALL, Layers, Summary

MARK = "_faltung"


class Mark:
    """What each module of an accelerated model holds. Pickles name this class."""

    def __init__(self) -> None:
        _marks.add(self)
        update()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Mark, ()


_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
# "eager" and "compiled", once a twin function has run that way.
_uses: set[str] = set()
# By identity, since a module need not be hashable.
_has_marked_part: dict[int, bool] = {}


def _note_use(use: str) -> None:
    _uses.add(use)
    update()


# torch.compile runs such a function while it traces. Its decorator would import the compiler.
_note_use._dynamo_marked_constant = True  # type: ignore[attr-defined]


def on_faltung(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The convolutions that the function calls are ours, and so are their gradients."""
    if torch.compiler.is_compiling():
        _note_use("compiled")
    elif not _uses:
        _note_use("eager")
    return function(*arguments)


def _serves_compiled(module: torch.nn.Module | None) -> bool:
    """Compiled code does not tell which function or which part of `module` a call came from."""
    if "compiled" in _uses or module is None:
        return "compiled" in _uses or len(_marks) > 0
    if id(module) not in _has_marked_part:
        _has_marked_part[id(module)] = any(MARK in vars(part) for part in module.modules())
        weakref.finalize(module, _has_marked_part.pop, id(module), None)
    return _has_marked_part[id(module)]


_scope = _native.Scope(
    on_faltung.__code__,
    MODULE_CALL,
    MARK,
    torch.fx.GraphModule,
    _pytorch.COMPILER_FILE,
    _serves_compiled,
)
_kernels = _native.Kernels.start(
    _pytorch, _scope, _describe.describe_forward, _describe.describe_backward
)
# Each brings some rows of the summary up to date.
after_waits: list[Callable[[], None]] = [_kernels.note_picks]


@functools.cache
def _spend_the_warning() -> None:
    """PyTorch prints one when a kernel is first replaced. Only Python's calls can filter it."""
    library = torch.library.Library("faltung", "FRAGMENT")
    library.define("replaced() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("replaced", lambda: None, "CPU", allow_override=True)


def update() -> None:
    """Without any user, PyTorch's kernels are back in their places, and calls cost nothing more."""
    _has_marked_part.clear()
    _spend_the_warning()
    _kernels.set_installed(bool(_kernels.is_everywhere or _marks or _uses))


def _set_everywhere(is_everywhere: bool) -> None:
    _kernels.is_everywhere = is_everywhere
    update()


class _Enabled(contextlib.AbstractContextManager[None]):
    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        _set_everywhere(True)

    def __exit__(self, *_: object) -> None:
        _set_everywhere(self._was_enabled)


def enable() -> contextlib.AbstractContextManager[None]:
    """Runs every convolution of the process on Faltung. In a `with`, that ends with the block."""
    context = _Enabled(_kernels.is_everywhere)
    _set_everywhere(True)
    return context


def disable() -> None:
    """Undoes `enable`. Accelerated models stay as they are."""
    _set_everywhere(False)


def configure(**settings: Any) -> Engine:
    """Gives faltung.torch a new engine, with the settings that faltung.Engine takes.

    With `race_pytorch=False`, PyTorch's own kernels stay out of the races.
    """
    made = Engine(**settings)
    replace_engine(made)
    _kernels.forget()
    return made


def wait() -> None:
    """Returns when the layers met so far are tuned. A terminal shows a progress bar."""
    engine().wait()
    for note_picks in after_waits:
        note_picks()


def summary() -> Summary:
    """Each layer that the present engine has met: its calls, its pick, and both sides' times."""
    return engine()._layers.summary()


@contextlib.contextmanager
def rehearse() -> Iterator[dict[_describe.Task, str]]:
    """Within it nothing is tuned. It gives the tasks that are met, with their modules' names."""
    untimed = engine().with_selection(select="heuristic")
    untimed._layers, untimed._with_hosts = Layers(), {}
    _describe.rehearsals.append(_describe.Rehearsal(untimed, {}))
    _kernels.forget()
    try:
        yield _describe.rehearsals[-1].names
    finally:
        _describe.rehearsals.pop()
        _kernels.forget()
