"""Launches the kernels of a piece of the reference."""

import ctypes
from collections.abc import Mapping
from ctypes import c_double, c_int, c_int64, c_uint64
from functools import cache
from pathlib import Path
from typing import Any

from cudnndiag.core.dtypes import ALL_DTYPES, poison_for
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.graph.graph import GraphTensor
from cudnndiag.graph.storage import stored_bytes
from cudnndiag.ops.graph.reference import steps
from cudnndiag.ops.graph.reference.formula import Target
from cudnndiag.ops.graph.reference.pieces import CELL_BYTES, Piece
from cudnndiag.ops.graph.reference.products import TF32
from cudnndiag.ops.graph.reference.steps import AXES, ONE, Box, Step, elements_in, whole
from cudnndiag.worker.device import Kernels
from cudnndiag.worker.verify.arguments import Comparison, TensorArgument, fields

SOURCE = Path(__file__).with_name("kernels.cu")
_TILE = 4
# As kernels.cu numbers them.
_MODES = {
    "pointwise": steps.POINTWISE_MODES,
    "reduce": steps.POINTWISE_MODES,
    "read_tensor": ["", "RAGGED", "PAGED"],
    "convolve": ["FORWARD", "DATA", "FILTER"],
    "resample": ["MAX", "FIRST_MAX", "ONLY_MAX", "AVERAGE", "AVERAGE_INSIDE", "DOUBLED", "BACK_MAX", "BACK_AVERAGE",
                 "BACK_AVERAGE_INSIDE"],
}  # fmt: skip


# These three are as kernels.cu lays them out.
class _Cells(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("constant", c_double), *fields(c_int * AXES, "start", "size", "group"))


class _Rounding(ctypes.Structure):
    _fields_ = (*fields(c_double, "unit", "least_step", "lowest", "highest"), ("saturates", c_int64))


class _Work(ctypes.Structure):
    _fields_ = (
        *fields(_Cells, "result", "a", "b", "c"),
        ("rounding", _Rounding),
        ("tensor", TensorArgument),
        ("parameters", c_double * 3),
        ("drift", c_double),
        *fields(c_int64 * AXES, "strides", "source_strides"),
        *fields(c_int, "mode", "axis", "channels", "filters", "flips", "or_more"),
        *fields(c_int * AXES, "terms", "source_size", "outermost_first"),
        *fields(c_int * 3, *steps.Window._fields),
    )


@cache
def _rounding(name: str) -> _Rounding:
    dtype = ALL_DTYPES["f32" if name == TF32 else name]
    if dtype.integer:
        return _Rounding(0, 1, dtype.lowest, dtype.highest, True)
    # Operands are cut down to TF32, not rounded, so their errors do not cancel.
    unit = 2.0 ** -(9 if name == TF32 else dtype.fraction_bits)
    flushes_to_zero = dtype.exponent_bits >= 8
    return _Rounding(
        unit, dtype.smallest * (1 if flushes_to_zero else unit), dtype.lowest, dtype.highest, dtype.bits <= 8
    )


def argument_for(tensor: GraphTensor, address: int) -> TensorArgument:
    laid_out = Tensor(tensor.shape, tensor.strides, tensor.dtype)
    argument = TensorArgument.of(laid_out, address, poison_for(tensor.dtype), seed=tensor.uid)
    argument.span = stored_bytes(tensor) // argument.bytes
    return argument


def _cells(address: int, box: Box, groups: Shape = ONE) -> _Cells:
    return _Cells(address, 0, tuple(each.start for each in box), tuple(map(len, box)), groups)


class Evaluator:
    """`addresses` are those of the tensors by uid, and `kept` of the steps that are stored whole."""

    def __init__(self, kernels: Kernels, scratch: int, addresses: Mapping[int, int], kept: Mapping[Step, int]) -> None:
        self._kernels, self._scratch, self._addresses, self._kept = kernels, scratch, addresses, kept
        self.slack = 0.0  # is added to the drift of every product

    def compute(self, piece: Piece) -> None:
        for step, (box, _) in piece.places.items():
            operands = [self._cells_of(piece, each, step.groups(each)) for each in step.operands]
            work = _Work(
                self._cells_of(piece, step), *operands, rounding=_rounding(step.rounds_to), **self._settings(step)
            )
            work.mode = _MODES.get(step.kernel, [""]).index(step.mode)
            threads = elements_in(box)
            if isinstance(step, steps.Product):
                rows, columns = map(len, box[step.rows :][:2])
                threads = threads // (rows * columns) * -(-rows // _TILE) * -(-columns // _TILE)
            self._kernels.launch(step.kernel, threads, work)

    def compare(self, target: Target, piece: Piece, comparison: Comparison) -> None:
        self.compute(piece)
        work = _Work(a=self._cells_of(piece, target.step), or_more=target.or_more)
        if target.starts:
            work.mode, work.b = _MODES["read_tensor"].index("RAGGED"), self._cells_of(piece, target.starts)
        self._kernels.launch("compare", elements_in(piece.box), work, comparison)

    def keep(self, step: Step, piece: Piece) -> None:
        """Computes a part of a step that is stored whole."""
        self.compute(piece)
        work = _Work(_cells(self._kept[step], whole(step.shape)), self._cells_of(piece, step))
        self._kernels.launch("keep", elements_in(piece.box), work)

    def _cells_of(self, piece: Piece, step: Step, groups: Shape = ONE) -> _Cells:
        if isinstance(step, steps.Constant):
            return _Cells(constant=step.value)
        if place := piece.places.get(step):
            return _cells(self._scratch + CELL_BYTES * place.start, place.box, groups)
        return _cells(self._kept[step], whole(step.shape), groups)

    def _settings(self, step: Step) -> dict[str, Any]:
        match step:
            case steps.Read():
                return {"tensor": argument_for(step.tensor, self._addresses[step.tensor.uid])}
            case steps.Pointwise():
                return {"parameters": step.parameters, "axis": step.axis}
            case steps.Reduction():
                return {"terms": step.terms, "source_size": step.operands[0].shape}
            case steps.View():
                order = tuple(sorted(range(AXES), key=lambda axis: -step.source_strides[axis]))
                of_source = {"source_strides": step.source_strides, "source_size": step.operands[0].shape}
                return of_source | {"strides": step.strides, "outermost_first": order}
            case steps.Product():
                return {"axis": step.rows, "drift": step.drift + self.slack}
            case steps.Convolution():
                of_a_group = {"channels": step.channels, "filters": step.filters}
                return step.window._asdict() | of_a_group | {"flips": step.flips, "drift": step.drift + self.slack}
            case steps.Resampling():
                return step.window._asdict()
        raise TypeError(step)
