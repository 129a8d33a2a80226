"""An attention's tensors on the device, and the comparison of its results with our own reference."""

import ctypes
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.results.evidence import Check, Example, Stray
from cudnndiag.core.tensor import Shape
from cudnndiag.ops.attention import inputs
from cudnndiag.ops.attention.attention import MASKS, Attention
from cudnndiag.ops.attention.device.launches import (
    INPUTS,
    SLAB,
    SOURCE,
    AttentionArgument,
    Sweep,
    Tally,
    TensorArgument,
)
from cudnndiag.ops.attention.device.memory import GraphMemory
from cudnndiag.ops.attention.graphs import Wired
from cudnndiag.worker.buffers import GUARD, Buffer
from cudnndiag.worker.launches import Device, Scan, Strays
from cudnndiag.worker.task import Bench

_Structure = TypeVar("_Structure", bound=ctypes.Structure)
_NUMBERS = ("query_lengths", "kv_lengths", "seed", "offset")
_PLACES = ("before a result", "after a result", "before the workspace", "after the workspace", "in an input")
_CHEAP_SCORES = 1 << 26
_MASK_DEVIATIONS = 6
# Runs the forward pass on these buffers so that it writes dropout's mask. Gives the mask, or why there is none.
MaskSource = Callable[[Mapping[str, Buffer]], Buffer | str]


class Workbench(Bench):
    def __init__(
        self, gpu: Device, attention: Attention, wiring: Wired, cleanup: ExitStack, mask_source: MaskSource
    ) -> None:
        self._gpu, self._attention, self._cleanup, self._mask_source = gpu, attention, cleanup, mask_source
        self._memory = GraphMemory(gpu, attention, wiring, cleanup)
        self.pointers, self.buffers = self._memory.pointers, self._memory.buffers
        self.kernels = self._kernels = gpu.kernels(SOURCE)
        self.unchecked = self._kernels.missing or _unverifiable(attention)
        self._inputs = [role for role in INPUTS if role in attention.tensors]
        given = {*attention.tensors, *_NUMBERS} - {*attention.results}
        self._written = [buffer for name, buffer in self.buffers.items() if name not in given]
        self.cleared: list[Buffer] = []  # scratch space that cuDNN wants to start at zero
        if not self.unchecked:
            self._tally = Buffer(gpu, cleanup, max(ctypes.sizeof(Tally), ctypes.sizeof(Strays)))
            self._arguments = {role: self._argument(role) for role in attention.tensors}
            self._problem = self._described()

    @property
    def reference_is_kept(self) -> bool:
        return self._attention.deterministic or math.prod(self._attention.scores) <= _CHEAP_SCORES

    def _scratch(self, size: int) -> int:
        return Buffer(self._gpu, self._cleanup, size).address

    def _argument(self, role: str) -> TensorArgument:
        shape, strides, dtype = tensor = self._attention.tensor(role)
        if role == "bias":
            strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        argument = TensorArgument(
            self.buffers[role].address,
            shape,
            strides,
            tensor.span,
            list(DTYPES).index(dtype),
            DTYPES[dtype].bytes,
            inputs.SEEDS.get(role, 0),
        )
        if role in ("q", "k", "v", "do"):
            argument.bits = self._scratch(8 * _words(shape))
        if role in ("q", "k"):
            argument.lead = self._scratch(4 * math.prod(shape[:3]))
        return argument

    def _described(self) -> AttentionArgument:
        attention = self._attention
        return AttentionArgument(
            **{role: self._arguments[role] for role in (*INPUTS, "o", "stats") if role in self._arguments},
            **{role: self.buffers[role].address for role in _NUMBERS[:2] if role in self.buffers},
            **{name: self._scratch(4 * math.prod(attention.q[:3])) for name in ("log_sums", "row_sums")},
            mask=MASKS.index(attention.mask),
            window=attention.window or 0,
            scale=attention.effective_scale,
            gain=inputs.query_gain(attention),
            query_lead=inputs.query_lead(attention),
            growth=1 / (1 - attention.dropout),
            rounding=inputs.rounding(attention),
            underflow=inputs.underflow(attention),
        )

    def prepare(self) -> None:
        for buffer in self.buffers.values():
            buffer.spoil()
            if self.unchecked:
                buffer.clear()
        self._memory.write_numbers()
        if self.unchecked:
            return
        for role in self._inputs:
            self._fill(role, Scan())
            if role != "bias":
                words = _words(self._attention.tensor(role).shape)
                self._kernels.launch("pack", words, self._problem, Sweep(which=INPUTS.index(role), count=words))
        rows = math.prod(self._attention.q[:3])
        self._kernels.launch("sum_weights", rows, self._problem)
        if self._attention.dropout and not self._problem.kept:
            self.unchecked = self._take_mask(rows)
        if self._attention.pass_ == "bwd":
            # It is given the reference's o and statistics, so that a fault of the forward pass cannot reach it.
            self._sweep("o", write=1)
            self._sweep("stats", write=1)
            self._kernels.launch("sum_rows", rows, self._problem)

    def _take_mask(self, rows: int) -> str | None:
        """Gives the reason if dropout's mask cannot be had."""
        mask = self._mask_source(self.buffers)
        if isinstance(mask, str):
            return f"dropout's mask is needed for that, and {mask}"
        self._problem.kept = mask.address
        self._tally.clear()
        self._kernels.launch("survey_kept", rows, self._problem, Sweep(tally=self._tally.address))
        survey, dropout = self._read(Tally()), self._attention.dropout
        # cuDNN may round the probability to a multiple of 1/256.
        allowed = _MASK_DEVIATIONS * math.sqrt(survey.elements * dropout * (1 - dropout)) + survey.elements / 128 + 1
        if survey.wrong or abs(survey.nonzero - survey.elements * (1 - dropout)) > allowed:
            self._problem.kept = 0
            return "the dropout mask that cuDNN wrote does not keep the share that was asked for"
        return None

    def arm(self, workspace: Buffer) -> None:
        workspace.spoil()
        for buffer in self._written:
            buffer.spoil()
        for buffer in self.cleared:
            buffer.clear()

    def inspect(self, workspace: Buffer, notes: Collection[str]) -> tuple[Check, int]:
        tallies = {role: self._sweep(role) for role in self._attention.results}
        damaged = [role for role, tally in tallies.items() if tally.bad]
        # The statistics are large and precise, and would hide the scale of the rest.
        shown = [tally for role, tally in tallies.items() if role != "stats" or damaged == [role]]
        check = Check(
            elements=sum(tally.elements for tally in tallies.values()),
            wrong=sum(tally.wrong for tally in tallies.values()),
            unwritten=sum(tally.unwritten for tally in tallies.values()),
            nan=sum(tally.nan for tally in tallies.values()),
            informative=any(tally.nonzero for tally in shown),
            all_zero=not any(tally.got_nonzero for tally in shown),
            max_error=max(tally.max_error for tally in shown),
            peak=max(tally.peak for tally in shown),
            tolerance=max(tally.most_allowed for tally in shown),
            tolerance_used=max(tally.most_used for tally in tallies.values()),
            strays=self._strays(workspace),
            damaged_tensors=tuple(damaged),
        )
        if damaged:
            first = tallies[damaged[0]]
            index, column = divmod(~first.first, SLAB)
            one = self._sweep(damaged[0], first=index, count=1, only=column + 1)
            example = Example(tuple(one.position), one.got if math.isfinite(one.got) else None, one.expected)
            check = replace(check, example=example, bounds=(tuple(~low for low in first.low), tuple(first.high)))
        if check.strays:  # the next engine must not inherit damaged inputs
            self.prepare()
        return check, sum(tally.checksum * (2 * place + 1) for place, tally in enumerate(tallies.values()))

    def _fill(self, role: str, scan: Scan) -> None:
        tensor = self._attention.tensor(role)
        count = tensor.span if role == "bias" else tensor.elements
        self._kernels.launch("fill", count, self._problem, Sweep(which=INPUTS.index(role), count=count), scan)

    def _sweep(self, role: str, **settings: int) -> Tally:
        shape = self._attention.tensor(role).shape
        settings.setdefault("count", math.prod(shape[:3]) * -(-shape[3] // SLAB))
        self._tally.clear()
        sweep = Sweep(self._arguments[role], self._tally.address, **settings)
        self._kernels.launch(f"compare_{role}", sweep.count, self._problem, sweep)
        return self._read(Tally())

    def _strays(self, workspace: Buffer) -> tuple[Stray, ...]:
        self._tally.clear()
        for buffer in (*self._written, workspace):
            slot = _PLACES.index("before the workspace" if buffer is workspace else "before a result")
            for side, first in enumerate((0, GUARD + buffer.size)):
                scan = Scan(self._tally.address, buffer.address - GUARD, first, GUARD, buffer.poison, slot + side)
                self._kernels.launch("scan_poison", GUARD, scan)
        for role in self._inputs:
            self._fill(role, Scan(self._tally.address, first=GUARD, slot=_PLACES.index("in an input")))
        strays = self._read(Strays())
        return tuple(
            Stray(place, strays.count[slot], ~strays.first[slot] - GUARD)
            for slot, place in enumerate(_PLACES)
            if strays.count[slot]
        )

    def _read(self, into: _Structure) -> _Structure:
        self._gpu.read(self._tally.address, into)
        return into


def _words(shape: Shape) -> int:
    return math.prod(shape[:3]) * -(-shape[3] // 64)


def _unverifiable(attention: Attention) -> str | None:
    if not attention.well_formed:
        return "cuDNN accepted sizes that define no result"
    if any(attention.tensor(role).overlaps for role in ("o", *attention.results)):
        return "a result's strides make elements share memory, so it has no right values"
    return None
