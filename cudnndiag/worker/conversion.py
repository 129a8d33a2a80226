"""Copies tensors to another layout, as a plan, so that the cost of converting can be timed like any engine."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ctypes import byref, c_double, c_float, c_int, c_void_p
from typing import NamedTuple

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.tensor import Tensor
from cudnndiag.worker.constants import Data, constant
from cudnndiag.worker.library import Cudnn, RefusalError
from cudnndiag.worker.plan import Offer, Plan, Pointers


class Relayout(NamedTuple):
    pointer: str
    source: Tensor
    copy: Tensor


class ConversionPlanner:
    """Every copy goes to the workspace."""

    def __init__(self, cudnn: Cudnn, relayouts: Sequence[Relayout], cleanup: ExitStack) -> None:
        self._cudnn, self._relayouts, self._cleanup = cudnn, relayouts, cleanup
        self._descriptors = [(self._describe(each.source), self._describe(each.copy)) for each in relayouts]

    def offers(self, every: bool) -> Iterator[Offer]:
        if self._relayouts:
            yield Offer(0, (), (), lambda: Plan(max(each.copy.bytes for each in self._relayouts), self._execute))

    def _describe(self, tensor: Tensor) -> c_void_p:
        if tensor.span >= 2**31:
            raise RefusalError(None, None, "the tensor is too large for cudnnTransformTensor")
        descriptor, rank = c_void_p(), len(tensor.shape)
        self._cudnn.call("cudnnCreateTensorDescriptor", byref(descriptor))
        self._cleanup.callback(self._cudnn.status_of, "cudnnDestroyTensorDescriptor", descriptor)
        sizes = (c_int * rank)(*tensor.shape), (c_int * rank)(*tensor.strides)
        dtype = constant(Data, DTYPES[tensor.dtype].cudnn)
        self._cudnn.call("cudnnSetTensorNdDescriptor", descriptor, dtype, rank, *sizes)
        return descriptor

    def _execute(self, pointers: Pointers, workspace: int, size: int) -> None:
        for each, (source, copy) in zip(self._relayouts, self._descriptors, strict=True):
            scale = c_double if each.source.dtype == "f64" else c_float
            read = byref(scale(1)), source, c_void_p(pointers[each.pointer])
            written = byref(scale(0)), copy, c_void_p(workspace)
            self._cudnn.call("cudnnTransformTensor", self._cudnn.handle, *read, *written)
