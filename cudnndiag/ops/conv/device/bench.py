"""A convolution's inputs, reference and tolerance, for the shared bench."""

import ctypes
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_double, c_int64, c_uint64
from dataclasses import replace
from pathlib import Path

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.results.evidence import Check
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.ops.conv import exactness
from cudnndiag.ops.conv.conv import PASSES, RESULTS, Conv
from cudnndiag.ops.conv.graphs import stored_tensors
from cudnndiag.worker.device import Device
from cudnndiag.worker.verify.arguments import AXES, Action, Comparison, Scan, Tally, TensorArgument, fields
from cudnndiag.worker.verify.bench import Bench, Buffer, TensorMemory, check_of

SOURCE = Path(__file__).with_name("kernels.cu")
MOST_SUMS = 1 << 24  # the reference exists one chunk of at most this many int32 at a time
_TILE = 8
_BUSY_THREADS = 1 << 19
_WARP = 32
_SEEDS = 16


# These three are as kernels.cu lays them out.
class _Pattern(ctypes.Structure):
    _fields_ = (("tensor", TensorArgument), ("density", c_uint64))


class _ConvArgument(ctypes.Structure):
    _fields_ = (
        *fields(_Pattern, "x", "w", "y", "result", "bias"),
        *fields(c_int64, "pass_", "groups", "tile"),
        *fields(c_int64 * 3, "pad", "stride", "dilation"),
        *fields(c_int64, "flip", "relu"),
        *fields(c_double, "alpha", "beta", "tolerance"),
    )


class _Chunk(ctypes.Structure):
    _fields_ = (("sums", c_uint64), *fields(c_int64, "first", "count", "lanes", "slices"))


class ConvBench(Bench):
    result_noun = "the result"
    watches_gaps = True

    def __init__(self, gpu: Device, conv: Conv, cleanup: ExitStack, x_is_ones: bool = False) -> None:
        super().__init__(gpu, cleanup, TensorMemory(gpu, cleanup, stored_tensors(conv)), SOURCE, _unverifiable(conv))
        self._conv, self._x_is_ones = conv, x_is_ones
        self._result_name = RESULTS[conv.pass_]
        self._result = conv.tensor(self._result_name)
        self.results = [self._result_name]
        self.inputs = [name for name in self.buffers if name != self._result_name]
        if self.unchecked:
            return
        per_group = self._result.shape[0 if conv.pass_ == "wgrad" else 1] // (conv.inferred_groups or 1)
        self._tile = min(_TILE, per_group)
        self._items = self._result.elements // per_group * -(-per_group // self._tile)
        self._chunk_items = min(self._items, MOST_SUMS // self._tile)
        self._sums = Buffer(gpu, cleanup, 4 * self._chunk_items * self._tile)
        self._held: range | None = None  # the items whose sums are there

    @property
    def reference_is_kept(self) -> bool:
        return not self.unchecked and self._chunk_items == self._items

    def prepare(self) -> None:
        if self.unchecked:
            super().prepare()
            return
        # A result of a few elements can be all zeros by chance; other inputs then help.
        for seed in range(_SEEDS):
            self._seed, self._held = seed, None
            self._problem = self._described()
            super().prepare()
            survey = self.compare(self._result_name, Action.SURVEY, range(self._chunk_items))
            if exactness.informative(survey.nonzero, self._chunk_items * self._tile) or not self._conv.alpha:
                break
        self._peak = survey.peak

    def arm(self, workspace: Buffer) -> None:
        super().arm(workspace)
        if not self.unchecked and self._conv.beta and not self._conv.activation:
            self.kernels.launch("prime", self._result.elements, self._problem.result)

    def fill(self, name: str, scan: Scan) -> None:
        pattern = self._pattern(name, name)
        self.kernels.launch("fill", pattern.tensor.span, pattern, scan)

    def comparison_of(self, name: str) -> Comparison:
        smallest = DTYPES[self._result.dtype].smallest
        # A term that is lost or misplaced moves a result by a whole number of alphas, and rounding does not.
        step = abs(self._conv.alpha)
        return Comparison(self._problem.result.tensor, count=self._items, negligible=smallest, step=step)

    def launch_reference(self, name: str, comparison: Comparison) -> None:
        for start in range(0, comparison.count, self._chunk_items):
            count = min(self._chunk_items, comparison.count - start)
            chunk = _Chunk(self._sums.address, comparison.first + start, count, *self._shares(count))
            items = range(chunk.first, chunk.first + count)
            if self._held != items:
                self._sums.clear()
                self.kernels.launch("sum_products", count * chunk.lanes * chunk.slices, self._problem, chunk)
                self._held = items
            self.kernels.launch("compare", count, self._problem, chunk, comparison)

    def tally_of(self, name: str, notes: Collection[str]) -> Tally:
        self._problem.tolerance = exactness.tolerance(self._conv, notes, self._peak)
        tally = self.compare(name)
        if exactness.looks_rounded(self._conv, tally.wrong, tally.fractional, tally.max_error):
            wider = exactness.tolerance(self._conv, [*notes, "WINOGRAD"], self._peak)
            if wider > self._problem.tolerance:
                self._problem.tolerance = wider
                return self.compare(name)
        return tally

    def summary(self, tallies: Mapping[str, Tally]) -> Check:
        tally = tallies[self._result_name]
        informative = exactness.informative(tally.nonzero, tally.elements)
        return replace(check_of([tally], [tally]), seed=self._seed, informative=informative)

    def position_of(self, name: str, indices: Sequence[int]) -> Shape:
        added = AXES - len(self._result.shape)
        return (*indices[:2], *indices[2 + added :])

    def _pattern(self, name: str, role: str) -> _Pattern:
        stored, buffer = self.memory.tensors[name], self.buffers[name]
        seed, density = exactness.pattern_of(self._conv, role, self._seed, self._x_is_ones)
        tensor = Tensor(stored.shape, stored.strides, stored.dtype).lifted(AXES)
        return _Pattern(TensorArgument.of(tensor, buffer.address, buffer.poison, seed), density)

    def _described(self) -> _ConvArgument:
        conv, added = self._conv, AXES - len(self._conv.x)
        return _ConvArgument(
            **{name: self._pattern(name, name) for name in self.buffers if name != "z"},
            result=self._pattern(self._result_name, "z"),
            pass_=PASSES.index(conv.pass_),
            groups=conv.inferred_groups,
            tile=self._tile,
            pad=(0,) * added + conv.pad,
            stride=(1,) * added + conv.stride,
            dilation=(1,) * added + conv.dilation,
            flip=conv.mode == "convolution",
            relu=conv.activation == "relu",
            alpha=conv.alpha,
            beta=conv.beta,
        )

    def _shares(self, count: int) -> tuple[int, int]:
        """Into how many lanes and slices a filter gradient's sums are split to keep the device busy."""
        if self._conv.pass_ != "wgrad":
            return 1, 1
        y = self._conv.y
        columns, rows = y[-1], y[0] * math.prod(y[2:-1])
        wanted = max(1, _BUSY_THREADS // count)
        # Neighbouring threads should read neighbouring memory: columns in NCHW, channels in NHWC.
        lanes = 1 if self._conv.layout == "nhwc" else min(columns, _WARP)
        slices = max(1, min(rows, wanted // lanes))
        return max(lanes, min(columns, wanted // slices)), slices


def _unverifiable(conv: Conv) -> str | None:
    if not conv.well_formed:
        return "cuDNN accepted sizes that define no result"
    if conv.tensor(RESULTS[conv.pass_]).overlaps:
        return "the result's strides make elements share memory, so it has no right values"
    return None
