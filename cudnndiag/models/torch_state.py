"""Lets a forward pass run on stand-ins for a module's tensors, and puts back whatever the pass changed."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

Maker = Callable[[Any], Any]
# How far to follow plain objects, such as a cache of keys. Beyond that lie trainers, loggers and data sets.
_DEEPEST_OBJECT = 2
_LARGEST_CONTAINER = 100_000


def fake_maker() -> Maker:
    """Makes tensors with sizes and no values.

    The mode is not left on for the pass. What the model makes from nothing, such as a table of positions, is therefore
    real, and no fake tensor gets into a global cache of such tables.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    # Autocast ignores the meta device.
    for_meta = "cuda" if torch.is_autocast_enabled("cuda") and torch.cuda.is_available() else "cpu"

    def make(tensor: Any) -> Any:
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        span = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        dtype, device = tensor.dtype, for_meta if tensor.is_meta else tensor.device
        with mode:
            return torch.empty(span, dtype=dtype, device=device).as_strided(shape, strides, offset).detach()

    return make


def real_copy(tensor: Any) -> Any:
    return tensor.detach().clone()


class _Swap:
    """Works in place, since closures and bound methods would lead from a copy back to the original."""

    def __init__(self, make: Maker, undo: ExitStack) -> None:
        self._make, self._undo = make, undo
        self._seen: dict[int, tuple[Any, Any]] = {}  # the original is held, so that its id is not used again

    def of(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str | int | float | type | FunctionType | MethodType | ModuleType | None):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value
            self._seen[id(value)] = value, self._swapped(value, depth)
        return self._seen[id(value)][1]

    def _swapped(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._stand_in(value)
        if isinstance(value, torch.jit.ScriptModule):
            self._script_module(value)
        elif isinstance(value, torch.nn.Module):
            self._undo.callback(object.__setattr__, value, "__class__", type(value))  # a lazy module changes it
            self.of(vars(value))
        elif isinstance(value, dict | list | set | deque | tuple):
            return self._container(value, depth) if len(value) <= _LARGEST_CONTAINER else value
        elif isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        elif depth < _DEEPEST_OBJECT and isinstance(getattr(value, "__dict__", None), dict):
            self.of(vars(value), depth + 1)
        return value

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self.of(each, depth) for each in value]
            if _same(items, value):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        before = list(value.items()) if isinstance(value, dict) else list(value)
        self._undo.callback(_restore, value, before)
        if not isinstance(value, set):
            for key, item in before if isinstance(value, dict) else enumerate(before):
                if (swapped := self.of(item, depth)) is not item:
                    value[key] = swapped
        return value

    def _script_module(self, module: Any) -> None:
        """Its tensors are held outside Python."""
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            self._undo.callback(setattr, module, name, tensor)
            setattr(module, name, self.of(tensor))
        for child in module.children():
            self.of(child)

    def _stand_in(self, tensor: Any) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            return type(tensor)(tensor.requires_grad, device=tensor.device, dtype=tensor.dtype)
        if hasattr(tensor, "variant"):  # a CausalBias, which holds no values
            return tensor
        made = self._make(tensor)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(made, tensor.requires_grad)
        made.requires_grad_(tensor.requires_grad)
        return made if tensor.is_leaf else made.clone()  # a leaf could not be changed in place


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(one is other for one, other in zip(now, before, strict=True))


def _restore(container: Any, before: list[Any]) -> None:
    if isinstance(container, dict):
        for key in container.keys() - dict(before).keys():
            del container[key]
        # By key, so that a dictionary that the pass left alone is not written to.
        moved = not _same(list(container), [key for key, _ in before])
        for key, item in before:
            if moved:
                container.pop(key, None)
            if moved or container[key] is not item:
                container[key] = item
    elif not _same(container, before):
        container.clear()
        if isinstance(container, set):
            container.update(before)
        else:
            container.extend(before)


@contextmanager
def standing_in(things: tuple[Any, ...], make: Maker) -> Iterator[tuple[Any, ...]]:
    """Gives `things`, which are modules and inputs, with every tensor in them replaced."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield _Swap(make, undo).of(things)
