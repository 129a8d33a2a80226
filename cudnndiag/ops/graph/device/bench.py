"""Any graph's inputs and reference, for the shared bench."""

import ctypes
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_double
from dataclasses import replace

from cudnndiag.core.results.evidence import Check
from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import Graph, GraphWithRoles, Node
from cudnndiag.ops.graph import inputs
from cudnndiag.ops.graph.device.evaluator import SOURCE, Evaluator, argument_for
from cudnndiag.ops.graph.reference.formula import Target, formula_of
from cudnndiag.ops.graph.reference.pieces import CELL_BYTES, Limits, Piece, Schedule
from cudnndiag.ops.graph.reference.steps import NoReferenceError, elements_in
from cudnndiag.ops.graph.steering import steering
from cudnndiag.ops.graph.wiring import Wiring
from cudnndiag.worker.device import Device, OutOfMemoryError
from cudnndiag.worker.verify.arguments import Action, Comparison, Scan, Tally, TensorArgument, fields
from cudnndiag.worker.verify.bench import Bench, Buffer, TensorMemory, check_of

# What an engine with such a note may lose in a product, as a share of the terms' size.
_SLACK = {"WINOGRAD": 2.0**-5, "FFT": 2.0**-8, "REDUCED_PRECISION_REDUCTION": 2.0**-7}
# Gives dropout's mask, or why there is none.
MaskSource = Callable[[Graph, Node], Buffer | str]


class _Filling(ctypes.Structure):  # as kernels.cu lays it out
    _fields_ = (("tensor", TensorArgument), *fields(c_double, "low", "high"))


class GraphBench(Bench):
    """Without a reference all is zeros, but for the tensors that steer memory accesses."""

    def __init__(
        self,
        gpu: Device,
        graph: Graph,
        cleanup: ExitStack,
        mask_source: MaskSource,
        limits: Limits | None = None,
    ) -> None:
        wiring = Wiring(inputs.with_assumed_scalars(graph))
        self._numbers, lacking, names = steering(wiring), None, {}
        try:
            self._formula = formula_of(graph)
            self._schedule = Schedule(self._formula, limits or Limits.of(graph, gpu.double_speed))
            names = {name: target.tensor.uid for name, target in self._formula.results.items()}
        except NoReferenceError as error:
            lacking = f"there is no reference for {error}"
        memory = TensorMemory(gpu, cleanup, GraphWithRoles(wiring.graph, names).arguments)
        super().__init__(gpu, cleanup, memory, SOURCE, lacking)
        self.pointers = {str(memory.tensors[name].uid): pointer for name, pointer in memory.pointers.items()}
        for name, buffer in self.buffers.items():
            # Kernels load whole tiles, and multiply what lies beyond a sequence by zero.
            if self.unchecked or memory.tensors[name].uid not in wiring.makers:
                buffer.poison = 0
        if self.unchecked:
            return
        self._spreads = {str(uid): each for uid, each in inputs.spreads(wiring).items() if uid not in self._numbers}
        derived = {str(target.tensor.uid) for target in self._formula.derived}
        self.inputs, self.results = (
            [name for name in self._spreads if name not in derived],
            list(self._schedule.results),
        )
        written = (name for name in self.buffers if memory.tensors[name].uid in wiring.makers)
        self.scratch = [name for name in written if name not in self.results]
        try:
            self._set_up_reference(cleanup, mask_source)
        except OutOfMemoryError:
            self.unchecked = "the GPU has no memory left for the reference"

    def _set_up_reference(self, cleanup: ExitStack, mask_source: MaskSource) -> None:
        addresses = {int(uid): pointer for uid, pointer in self.pointers.items()}
        if dropout := self._formula.dropout:
            mask = mask_source(self._formula.wiring.graph, dropout)
            if isinstance(mask, str):
                self.unchecked = f"dropout's mask is needed for that, and {mask}"
                return
            addresses[dropout.port("Y") or 0] = mask.address

        def cells(count: int) -> int:
            return Buffer(self._gpu, cleanup, CELL_BYTES * count).address

        kept = {step: cells(math.prod(step.shape)) for step in self._schedule.kept}
        self._evaluator = Evaluator(self.kernels, cells(self._schedule.cells), addresses, kept)

    @property
    def reference_is_kept(self) -> bool:
        return not self._schedule.kept and all(len(pieces) == 1 for pieces in self._schedule.results.values())

    def given_numbers(self, name: str) -> Sequence[int] | None:
        tensor = self.memory.tensors[name]
        return self._numbers[tensor.uid].first(tensor.span) if tensor.uid in self._numbers else None

    def prepare(self) -> None:
        super().prepare()
        if self.unchecked:
            return
        for target in self._formula.derived:
            self.fill(str(target.tensor.uid), Scan())
        for target, pieces in self._schedule.derived:
            self._launch(target, pieces, Comparison(self._argument(target), action=Action.STORE))

    def arm(self, workspace: Buffer) -> None:
        super().arm(workspace)
        for name in self.scratch:
            self.buffers[name].clear()  # versions before 9.6 leave that to the caller

    def fill(self, name: str, scan: Scan) -> None:
        tensor = argument_for(self.memory.tensors[name], self.pointers[name])
        self.kernels.launch("fill", tensor.span, _Filling(tensor, *self._spreads[name]), scan)

    def _argument(self, target: Target) -> TensorArgument:
        return argument_for(target.tensor, self.pointers[str(target.tensor.uid)])

    def comparison_of(self, name: str) -> Comparison:
        return Comparison(self._argument(self._formula.results[name]))

    def tally_of(self, name: str, notes: Collection[str]) -> Tally:
        self._evaluator.slack = sum(_SLACK.get(note, 0) for note in notes)
        return self.compare(name)

    def launch_reference(self, name: str, comparison: Comparison) -> None:
        target, pieces = self._formula.results[name], self._schedule.results[name]
        if comparison.example >= 0:
            at = _position(comparison.first, target.step.shape)
            pieces = [piece for piece in pieces if all(each in part for each, part in zip(at, piece.box, strict=True))]
        self._launch(target, pieces, comparison)

    def _launch(self, target: Target, pieces: Sequence[Piece], comparison: Comparison) -> None:
        for step, parts in self._schedule.kept_for(pieces):
            for part in parts:
                self._evaluator.keep(step, part)
        for piece in pieces:
            self._evaluator.compare(target, piece, comparison)

    def summary(self, tallies: Mapping[str, Tally]) -> Check:
        damaged = tuple(name for name, tally in tallies.items() if tally.bad)
        compared = sum(elements_in(piece.box) for pieces in self._schedule.results.values() for piece in pieces)
        total = sum(math.prod(target.step.shape) for target in self._formula.results.values())
        return replace(
            check_of(tallies.values(), [tallies[name] for name in damaged or tallies]),
            damaged_tensors=damaged,
            tolerance_used=max(tally.most_used for tally in tallies.values()),
            sampled=compared / total if self._schedule.is_sampled else None,
            left_out=(*self._schedule.left_out, *(name for name, tally in tallies.items() if not tally.elements)),
        )


def _position(element: int, shape: Shape) -> Shape:
    return tuple(element // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
