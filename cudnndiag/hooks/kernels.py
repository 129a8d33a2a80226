"""Registers Python functions as kernels of PyTorch's operators, where neither the program nor its compiler can tell."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


def after_each(torch: Any, library: Any, overload: Any, see: Callable[..., None]) -> None:
    """`see` is given each real result, and then the arguments."""
    ours = torch._C.DispatchKey.BackendSelect
    takes_tensor = [str(each.type) == "Tensor" for each in overload._schema.arguments]
    types = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

    def kernel(keyset: Any, *given: Any) -> Any:
        # A tensor that PyTorch made of a number, as for `x * 2`, reaches Python as the number again.
        arguments = [
            torch.scalar_tensor(each, dtype=types[type(each)], device="cpu")
            if is_tensor and type(each) in types
            else each
            for each, is_tensor in zip(given, takes_tensor)
        ]
        try:
            result = overload._handle.redispatch_boxed(keyset.remove(ours), *arguments)
        except Exception as error:
            error.__traceback__ = None
            raise
        if type(result) is torch.Tensor and not result.is_meta:
            see(result, *arguments)
        return result

    hide_from_dynamo(torch, kernel)
    library.impl(overload, kernel, "BackendSelect", with_keyset=True)


def before_each(torch: Any, library: Any, overload: Any, see: Callable[[Any], None]) -> None:
    """`see` is given the first argument."""
    ours = torch._C.DispatchKey.BackendSelect

    def kernel(keyset: Any, *arguments: Any, **keywords: Any) -> Any:
        see(arguments[0])
        try:
            return overload._handle.redispatch_boxed(keyset.remove(ours), *arguments, **keywords)
        except Exception as error:
            error.__traceback__ = None
            raise

    hide_from_dynamo(torch, kernel)
    library.impl(overload, kernel, "BackendSelect", with_keyset=True)


def is_capturing(torch: Any) -> bool:
    """A CUDA graph allows no look at a value."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_plainly_run(torch: Any) -> bool:
    """Not traced, counted or captured, and not run again within a backward pass."""
    core = torch._C
    return not (
        core._len_torch_dispatch_stack()
        or core._current_graph_task_id() >= 0
        or core._functorch.peek_interpreter_stack()
        or core._get_tracing_state()
        or is_capturing(torch)
    )


def guarded(work: Callable[..., None], on_fault: Callable[[Exception], None]) -> Callable[..., None]:
    """A fault of ours must not reach the program."""

    def call(*arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as error:
            on_fault(error)

    return call


def hide_from_dynamo(torch: Any, function: Any) -> None:
    """Or else torch.compile would try to compile the hook itself, where it runs a part of a model eagerly."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return
    # Older releases skip only the one function, and not what it calls.
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            for each in _functions_of(module):
                _skip_with_inner(frames, each.__code__)


def _functions_of(module: ModuleType) -> Iterator[FunctionType]:
    """Those that it defines, with the methods of its classes."""
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    for owner in (module, *classes):
        for each in vars(owner).values():
            if isinstance(each, FunctionType) and each.__module__ == module.__name__:
                yield each


def _skip_with_inner(frames: Any, code: CodeType) -> None:
    frames.skip_code(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _skip_with_inner(frames, inner)
