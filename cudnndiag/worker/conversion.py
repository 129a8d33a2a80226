"""Copies tensors to another layout, as a plan, so that the cost of converting can be timed like any engine.

cudnnTransformTensor would overstate that cost: it took 8 ms for two 5-D tensors of 26 MB.
"""

import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.tensor import Tensor
from cudnndiag.worker.device import Kernels
from cudnndiag.worker.plan import Offer, Plan, Pointers

SOURCE = Path(__file__).with_name("conversion.cu")


class Swap(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("source", "copy")),
        *((name, ctypes.c_int64) for name in ("outer", "rows", "columns", "inner", "bytes")),
    )


class Relayout(NamedTuple):
    pointer: str
    tensor: Tensor
    stored: tuple[int, int, int, int]  # its sizes in memory. The middle two change places


class ConversionPlanner:
    """Every copy goes to the workspace."""

    needs_gpu = True

    def __init__(self, kernels: Kernels, relayouts: Sequence[Relayout]) -> None:
        self._kernels, self._relayouts = kernels, relayouts

    def offers(self, every: bool) -> Iterator[Offer]:
        tensors = [each.tensor for each in self._relayouts]
        if tensors and not self._kernels.missing and all(each.elements <= each.span < 2**31 for each in tensors):
            yield Offer(0, (), (), lambda: Plan(max(each.bytes for each in tensors), self._execute))

    def _execute(self, pointers: Pointers, workspace: int, size: int) -> None:
        for pointer, tensor, stored in self._relayouts:
            swap = Swap(pointers[pointer], workspace, *stored, DTYPES[tensor.dtype].bytes)
            self._kernels.launch("swap_axes", tensor.elements, swap)
