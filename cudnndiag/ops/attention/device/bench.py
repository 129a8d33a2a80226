"""An attention's inputs, reference and tolerance, for the shared bench."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_double, c_int64, c_uint64
from dataclasses import replace
from pathlib import Path

from cudnndiag.core.dtypes import NAN_BYTE
from cudnndiag.core.results.evidence import Check
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.ops.attention import inputs
from cudnndiag.ops.attention.attention import MASKS, Attention
from cudnndiag.worker.device import Device
from cudnndiag.worker.verify.arguments import ITEM, Action, Comparison, Scan, Tally, TensorArgument, fields
from cudnndiag.worker.verify.bench import Bench, Buffer, TensorMemory, check_of

SOURCE = Path(__file__).with_name("kernels.cu")
_INPUTS = ("q", "k", "v", "do", "bias")
_CHEAP_SCORES = 1 << 26
_MASK_DEVIATIONS = 6
# Runs the forward pass on these buffers so that it writes dropout's mask. Gives the mask, or why there is none.
MaskSource = Callable[[Mapping[str, Buffer]], Buffer | str]


# These two are as kernels.cu lays them out.
class _Input(ctypes.Structure):
    _fields_ = (("tensor", TensorArgument), ("role", c_int64), *fields(c_uint64, "bits", "lead"))


class _AttentionArgument(ctypes.Structure):
    _fields_ = (
        *fields(_Input, *_INPUTS),
        ("o", TensorArgument),
        *fields(c_uint64, "query_lengths", "kv_lengths", "kept", "log_sums", "row_sums"),
        *fields(c_int64, "mask", "window"),
        *fields(c_double, "scale", "gain", "query_lead", "growth", "rounding", "underflow"),
    )


class AttentionBench(Bench):
    def __init__(
        self,
        gpu: Device,
        attention: Attention,
        graph: GraphWithRoles,
        cleanup: ExitStack,
        mask_source: MaskSource,
        clears_scratch: bool = False,
    ) -> None:
        memory = TensorMemory(gpu, cleanup, graph.arguments, NAN_BYTE)
        super().__init__(gpu, cleanup, memory, SOURCE, _unverifiable(attention))
        self._attention, self._cleanup = attention, cleanup
        self._mask_source, self._clears_scratch = mask_source, clears_scratch
        self._numbers = inputs.given_numbers(attention)
        self.inputs = [role for role in _INPUTS if role in attention.tensors]
        self.results = attention.results
        self.scratch = [name for name in self.buffers if name not in (*attention.tensors, *self._numbers)]
        if not self.unchecked:
            self._problem = self._described()

    @property
    def reference_is_kept(self) -> bool:
        return self._attention.deterministic or math.prod(self._attention.scores) <= _CHEAP_SCORES

    def given_numbers(self, name: str) -> Sequence[int] | None:
        return self._numbers.get(name)

    def prepare(self) -> None:
        super().prepare()
        if self.unchecked:
            return
        for role in self.inputs:
            if role != "bias":
                self.kernels.launch("pack", self._words(role), self._problem, getattr(self._problem, role))
        rows = math.prod(self._attention.q[:3])
        self.kernels.launch("sum_weights", rows, self._problem)
        if self._attention.dropout and not self._problem.kept:
            self.unchecked = self._take_mask()
        if self._attention.pass_ == "bwd":
            # It is given the reference's o and statistics, so that a fault of the forward pass cannot reach it.
            self.compare("o", Action.STORE)
            self.compare("stats", Action.STORE)
            self.kernels.launch("sum_rows", rows, self._problem)

    def arm(self, workspace: Buffer) -> None:
        super().arm(workspace)
        if self._clears_scratch:
            for name in self.scratch:
                self.buffers[name].clear()

    def fill(self, name: str, scan: Scan) -> None:
        threads = self._attention.tensor(name).span
        self.kernels.launch("fill", threads, self._problem, getattr(self._problem, name), scan)

    def comparison_of(self, name: str) -> Comparison:
        if name == "kept":
            return Comparison(count=math.prod(self._attention.q[:3]))
        *rows, columns = self._attention.tensor(name).shape
        return Comparison(self._argument(name), count=math.prod(rows) * -(-columns // ITEM))

    def launch_reference(self, name: str, comparison: Comparison) -> None:
        self.kernels.launch(f"compare_{name}", comparison.count, self._problem, comparison)

    def summary(self, tallies: Mapping[str, Tally]) -> Check:
        damaged = tuple(role for role, tally in tallies.items() if tally.bad)
        # The statistics are large and precise, and would hide the scale of the rest.
        measured = [tally for role, tally in tallies.items() if role != "stats" or damaged == ("stats",)]
        most_used = max(tally.most_used for tally in tallies.values())
        return replace(check_of(tallies.values(), measured), damaged_tensors=damaged, tolerance_used=most_used)

    def _take_mask(self) -> str | None:
        """Gives the reason if dropout's mask cannot be had."""
        mask = self._mask_source(self.buffers)
        if isinstance(mask, str):
            return f"dropout's mask is needed for that, and {mask}"
        self._problem.kept = mask.address
        survey, dropout = self.compare("kept"), self._attention.dropout
        # cuDNN may round the probability to a multiple of 1/256.
        allowed = _MASK_DEVIATIONS * math.sqrt(survey.elements * dropout * (1 - dropout)) + survey.elements / 128 + 1
        if survey.wrong or abs(survey.nonzero - survey.elements * (1 - dropout)) > allowed:
            self._problem.kept = 0
            return "the dropout mask that cuDNN wrote does not keep the share that was asked for"
        return None

    def _allocate(self, size: int) -> int:
        return Buffer(self._gpu, self._cleanup, size).address

    def _words(self, role: str) -> int:
        """How many of 64 bits hold its signs."""
        *rows, columns = self._attention.tensor(role).shape
        return math.prod(rows) * -(-columns // 64)

    def _argument(self, role: str) -> TensorArgument:
        tensor = inputs.as_read(self._attention, role)
        return TensorArgument.of(tensor, self.pointers[role], NAN_BYTE, inputs.SEEDS.get(role, 0))

    def _input(self, role: str) -> _Input:
        described = _Input(self._argument(role), _INPUTS.index(role))
        if role != "bias":
            described.bits = self._allocate(8 * self._words(role))
        if role in ("q", "k"):
            described.lead = self._allocate(4 * math.prod(self._attention.tensor(role).shape[:3]))
        return described

    def _described(self) -> _AttentionArgument:
        attention, rows = self._attention, math.prod(self._attention.q[:3])
        return _AttentionArgument(
            **{role: self._input(role) for role in self.inputs},
            o=self._argument("o"),
            query_lengths=self.pointers.get("query_lengths", 0),
            kv_lengths=self.pointers.get("kv_lengths", 0),
            log_sums=self._allocate(4 * rows),
            row_sums=self._allocate(4 * rows),
            mask=MASKS.index(attention.mask),
            window=attention.window or 0,
            scale=attention.effective_scale,
            gain=inputs.query_gain(attention),
            query_lead=inputs.query_lead(attention),
            growth=1 / (1 - attention.dropout),
            rounding=inputs.rounding(attention),
            underflow=inputs.underflow(attention),
        )


def _unverifiable(attention: Attention) -> str | None:
    if not attention.well_formed:
        return "cuDNN accepted sizes that define no result"
    if any(attention.tensor(role).overlaps for role in ("o", *attention.results)):
        return "a result's strides make elements share memory, so it has no right values"
    return None
