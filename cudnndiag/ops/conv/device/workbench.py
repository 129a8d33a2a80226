"""A convolution's tensors on the device, and the comparison of its result with our own reference."""

import ctypes
import math
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from cudnndiag.core.dtypes import DTYPES, poison_for
from cudnndiag.core.results.evidence import Check, Example, Stray
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.ops.conv import exactness
from cudnndiag.ops.conv.conv import PASSES, RESULTS, Conv
from cudnndiag.ops.conv.device.launches import SOURCE, TILE, Chunk, ConvArgument, Tally, TensorArgument
from cudnndiag.worker.buffers import GUARD, Buffer
from cudnndiag.worker.launches import Device, Scan
from cudnndiag.worker.task import Bench

MOST_SUMS = 1 << 24  # the reference exists one chunk of at most this many int32 at a time
_BUSY_THREADS = 1 << 19
_WARP = 32
_SEEDS = 16
_PLACES = (
    "before the result",
    "after the result",
    "in the gaps of the result",
    "before the workspace",
    "after the workspace",
    "in an input",
)


class Workbench(Bench):
    def __init__(self, device: Device, conv: Conv, cleanup: ExitStack, x_is_ones: bool = False) -> None:
        self._device, self._conv, self._x_is_ones = device, conv, x_is_ones
        self._result_name = RESULTS[conv.pass_]
        self._tensors = exactness.tensors_in_use(conv)
        self._result = self._tensors[self._result_name]
        self._buffers = {
            name: Buffer(
                device,
                cleanup,
                tensor.bytes,
                poison_for(tensor.dtype),
                conv.offset if name == "x" else 0,
            )
            for name, tensor in self._tensors.items()
        }
        self.pointers = {name: buffer.address for name, buffer in self._buffers.items()}
        self.kernels = self._kernels = device.kernels(SOURCE)
        self.unchecked = self._kernels.missing or _unverifiable(conv)
        self._inputs: list[tuple[TensorArgument, Buffer]] = []
        if self.unchecked:
            return
        groups = conv.inferred_groups or 1
        per_group = self._result.shape[0 if conv.pass_ == "wgrad" else 1] // groups
        self._tile = min(TILE, per_group)
        self._items = self._result.elements // per_group * -(-per_group // self._tile)
        self._chunk_items = min(self._items, MOST_SUMS // self._tile)
        self._sums = Buffer(device, cleanup, 4 * self._chunk_items * self._tile)
        self._tally = Buffer(device, cleanup, ctypes.sizeof(Tally))

    @property
    def reference_is_kept(self) -> bool:
        """Whether checking again costs next to nothing."""
        return not self.unchecked and self._chunk_items == self._items

    def prepare(self) -> None:
        if self.unchecked:
            for buffer in self._buffers.values():
                buffer.clear()
            return
        # A result of a few elements can be all zeros by chance; other inputs then help.
        for seed in range(_SEEDS):
            self._describe(seed)
            self._fill_inputs()
            self._tally.clear()
            self._kernels.launch("compare", self._chunk_items, self._problem, self._reference(0, survey=1))
            survey = self._read_tally()
            if exactness.informative(survey.nonzero, self._chunk_items * self._tile) or not self._conv.alpha:
                break
        self._seed, self._peak = seed, survey.peak

    def arm(self, workspace: Buffer) -> None:
        workspace.spoil()
        if self.unchecked:
            return
        self._buffers[self._result_name].spoil()
        if self._conv.beta and not self._conv.activation:
            self._kernels.launch("prime", self._result.elements, self._problem, Chunk(count=self._result.elements))

    def inspect(self, workspace: Buffer, notes: Collection[str]) -> tuple[Check, int]:
        """What the execution left behind, and a checksum of the result."""
        tolerance = exactness.tolerance(self._conv, notes, self._peak)
        result = self._buffers[self._result_name]
        tally = self._compare(result, workspace, tolerance)
        rounds = exactness.looks_rounded(self._conv, tally.wrong, tally.fractional, tally.max_error)
        if rounds and tolerance < (wider := exactness.tolerance(self._conv, [*notes, "WINOGRAD"], self._peak)):
            tolerance = wider
            tally = self._compare(result, workspace, tolerance)
        example = self._example(~tally.first, tolerance) if tally.first else None
        strays = self._strays(tally, workspace) + self._gap_strays(result, workspace)
        rank = len(self._result.shape)
        check = Check(
            elements=self._result.elements,
            seed=self._seed,
            informative=exactness.informative(tally.nonzero, self._result.elements),
            wrong=tally.wrong,
            unwritten=tally.unwritten,
            nan=tally.nan,
            all_zero=not tally.got_nonzero,
            max_error=tally.max_error,
            peak=tally.peak,
            tolerance=tolerance,
            bounds=(_lowered([~low for low in tally.low], rank), _lowered(tally.high, rank)) if example else None,
            example=example,
            strays=strays,
        )
        if check.damaged:  # the next engine must not inherit damaged inputs
            self._fill_inputs()
        return check, tally.checksum

    def _compare(self, result: Buffer, workspace: Buffer, tolerance: float) -> Tally:
        self._tally.clear()
        for first in range(0, self._items, self._chunk_items):
            chunk = self._reference(first, tolerance=tolerance)
            self._kernels.launch("compare", chunk.count, self._problem, chunk)
        self._scan_guards(result, _PLACES.index("before the result"))
        self._scan_guards(workspace, _PLACES.index("before the workspace"))
        for argument, buffer in self._inputs:
            scan = self._scan(buffer, _PLACES.index("in an input"), GUARD, 0)
            self._kernels.launch("scan_input", argument.span, argument, scan)
        return self._read_tally()

    def _describe(self, seed: int) -> None:
        conv = self._conv

        def argument(name: str, role: str) -> TensorArgument:
            pattern = exactness.pattern_of(conv, role, seed, self._x_is_ones)
            return _argument(self._tensors[name], self.pointers[name], *pattern)

        arguments = {name: argument(name, name) for name in self._tensors} | {
            "result": argument(self._result_name, "z")
        }
        self._inputs = [(arguments[name], self._buffers[name]) for name in self._tensors if name != self._result_name]
        arguments.pop("z", None)
        dtype, added = DTYPES[self._result.dtype], 5 - len(conv.x)
        self._problem = ConvArgument(
            **arguments,
            pass_=PASSES.index(conv.pass_),
            groups=conv.inferred_groups,
            pad=(0,) * added + conv.pad,
            stride=(1,) * added + conv.stride,
            dilation=(1,) * added + conv.dilation,
            flip=conv.mode == "convolution",
            relu=conv.activation == "relu",
            poison=self._buffers[self._result_name].poison,
            alpha=conv.alpha,
            beta=conv.beta,
            lowest=dtype.lowest,
            highest=dtype.highest,
            smallest=dtype.smallest,
        )

    def _fill_inputs(self) -> None:
        self._held: tuple[int, int] | None = None
        for argument, buffer in self._inputs:
            buffer.spoil()
            self._kernels.launch("fill", argument.span, argument)

    def _reference(self, first: int, count: int | None = None, **settings: Any) -> Chunk:
        """The chunk that starts at item `first`, with its sums computed."""
        count = count or min(self._chunk_items, self._items - first)
        lanes, slices = self._shares(count)
        chunk = Chunk(self._sums.address, self._tally.address, first, count, self._tile, lanes, slices, **settings)
        if self._held != (first, count):
            self._sums.clear()
            self._kernels.launch("reference", count * lanes * slices, self._problem, chunk)
            self._held = (first, count)
        return chunk

    def _shares(self, count: int) -> tuple[int, int]:
        """Into how many lanes and slices a filter gradient's sums are split to keep the device busy."""
        if self._conv.pass_ != "wgrad":
            return 1, 1
        y = self._tensors["y"]
        columns, rows = y.shape[-1], y.shape[0] * math.prod(y.shape[2:-1])
        wanted = max(1, _BUSY_THREADS // count)
        # Neighbouring threads should read neighbouring memory: columns in NCHW, channels in NHWC.
        lanes = 1 if self._conv.layout == "nhwc" else min(columns, _WARP)
        slices = max(1, min(rows, wanted // lanes))
        return max(lanes, min(columns, wanted // slices)), slices

    def _example(self, place: int, tolerance: float) -> Example:
        item, within = divmod(place, TILE)
        self._tally.clear()
        self._kernels.launch(
            "compare", 1, self._problem, self._reference(item, 1, only=within + 1, tolerance=tolerance)
        )
        tally = self._read_tally()
        # It is the first bad element of its tile, so the tile's lowest bad index is its own.
        position = _lowered([~low for low in tally.low], len(self._result.shape))
        return Example(position, tally.got if math.isfinite(tally.got) else None, tally.expected)

    def _scan(self, buffer: Buffer, slot: int, first: int, count: int) -> Scan:
        return Scan(self._tally.address + Tally.strays.offset, buffer.base, first, count, buffer.poison, slot)

    def _scan_guards(self, buffer: Buffer, slot: int) -> None:
        self._kernels.launch("scan_poison", buffer.front, self._scan(buffer, slot, 0, buffer.front))
        self._kernels.launch("scan_poison", GUARD, self._scan(buffer, slot + 1, buffer.front + buffer.size, GUARD))

    def _gap_strays(self, result: Buffer, workspace: Buffer) -> tuple[Stray, ...]:
        if self._result.span == self._result.elements:
            return ()
        self._tally.clear()
        self._kernels.launch(
            "prime", self._result.elements, self._problem, Chunk(count=self._result.elements, survey=1)
        )
        slot = _PLACES.index("in the gaps of the result")
        self._kernels.launch("scan_poison", result.size, self._scan(result, slot, result.front, result.size))
        return self._strays(self._read_tally(), workspace)

    def _strays(self, tally: Tally, workspace: Buffer) -> tuple[Stray, ...]:
        fronts = {"result": self._buffers[self._result_name].front, "workspace": workspace.front, "input": GUARD}
        return tuple(
            Stray(place, tally.strays.count[slot], ~tally.strays.first[slot] - fronts[place.split()[-1]])
            for slot, place in enumerate(_PLACES)
            if tally.strays.count[slot]
        )

    def _read_tally(self) -> Tally:
        tally = Tally()
        self._device.read(self._tally.address, tally)
        return tally


def _unverifiable(conv: Conv) -> str | None:
    if not conv.well_formed:
        return "cuDNN accepted sizes that define no result"
    if conv.tensor(RESULTS[conv.pass_]).overlaps:
        return "the result's strides make elements share memory, so it has no right values"
    return None


def _argument(tensor: Tensor, address: int, seed: int, density: int) -> TensorArgument:
    shape, strides, dtype = tensor.lifted(5)
    kind = list(DTYPES).index(dtype)
    return TensorArgument(address, shape, strides, tensor.span, kind, DTYPES[dtype].bytes, seed, density)


def _lowered(position: Any, rank: int) -> Shape:
    return (*position[:2], *position[7 - rank :])
