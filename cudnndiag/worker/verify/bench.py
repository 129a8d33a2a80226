"""A problem's tensors on the device, from before an execution to the check of what it left there."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from cudnndiag.core.dtypes import NAN_BYTE, encoded, poison_for
from cudnndiag.core.results.evidence import Check, Example, Stray
from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import GraphTensor
from cudnndiag.graph.storage import stored_bytes
from cudnndiag.worker.device import Device
from cudnndiag.worker.verify.arguments import AXES, ITEM, LAST, Action, Comparison, Scan, StrayPlace, Strays, Tally

GUARD = 1 << 16  # a multiple of every alignment that an allocator gives
_MOST_SCALAR_ELEMENTS = 64
_PLACE_WORDS = {
    StrayPlace.BEFORE_RESULT: "before {result}",
    StrayPlace.AFTER_RESULT: "after {result}",
    StrayPlace.BEFORE_WORKSPACE: "before the workspace",
    StrayPlace.AFTER_WORKSPACE: "after the workspace",
    StrayPlace.INPUT: "in an input",
    StrayPlace.GAPS: "in the gaps of {result}",
}


class Buffer:
    def __init__(self, gpu: Device, cleanup: ExitStack, size: int, poison: int = NAN_BYTE, shift: int = 0) -> None:
        self._gpu = gpu
        self.size, self.poison, self.front = size, poison, GUARD + shift
        self.base = gpu.allocate(self.front + size + GUARD)
        cleanup.callback(gpu.release, self.base)
        self.address = self.base + self.front

    def spoil(self) -> None:
        """Fills it with its poison, guard zones and all."""
        self._gpu.set_bytes(self.base, self.poison, self.front + self.size + GUARD)

    def clear(self) -> None:
        self._gpu.set_bytes(self.address, 0, self.size)


class TensorMemory:
    """What an execution takes pointers to, by name: a buffer for each tensor, and the scalars on the host."""

    def __init__(
        self,
        gpu: Device,
        cleanup: ExitStack,
        tensors: Mapping[str, GraphTensor],
        poison: int | None = None,
        shared: Mapping[str, Buffer] | None = None,
    ) -> None:
        """Without a `poison`, each tensor has that of its type. `shared` are buffers that exist already."""
        self._gpu, self.tensors = gpu, tensors
        self.buffers = dict(shared or {})
        self._scalars: dict[str, ctypes.Array[ctypes.c_char]] = {}
        for name, tensor in tensors.items():
            if tensor.by_value:
                scalar = encoded(tensor.value or 0, tensor.dtype)
                self._scalars[name] = ctypes.create_string_buffer(scalar * _MOST_SCALAR_ELEMENTS)
            elif name not in self.buffers:
                byte = poison_for(tensor.dtype) if poison is None else poison
                self.buffers[name] = Buffer(gpu, cleanup, stored_bytes(tensor), byte, tensor.offset)
        self.pointers = {name: buffer.address for name, buffer in self.buffers.items()}
        self.pointers |= {name: ctypes.addressof(scalar) for name, scalar in self._scalars.items()}

    def write(self, name: str, numbers: Iterable[int]) -> None:
        dtype = self.tensors[name].dtype
        self._gpu.write(self.buffers[name].address, b"".join(encoded(number, dtype) for number in numbers))


class Bench(ABC):
    """Compares each element of each result with a reference value and its bound, and looks for stray writes.

    An operation gives the inputs and the reference, as kernels that call `put_input` and `judge` of `common.cuh`.
    `prepare` comes once, then `arm` before each execution. Where it is `unchecked`, the tensors hold zeros.
    """

    inputs: Sequence[str]  # those that `fill` writes
    results: Sequence[str]
    scratch: Sequence[str] = ()  # written by cuDNN, and not compared
    result_noun = "a result"
    watches_gaps = False  # whether a write between the elements of a strided result is a fault

    def __init__(
        self, gpu: Device, cleanup: ExitStack, memory: TensorMemory, source: Path, unverifiable: str | None
    ) -> None:
        self._gpu, self.memory, self.pointers, self.buffers = gpu, memory, memory.pointers, memory.buffers
        self.kernels = gpu.kernels(source)
        self.unchecked = self.kernels.missing or unverifiable  # why the result cannot be compared
        self._answer = Buffer(gpu, cleanup, max(ctypes.sizeof(Tally), ctypes.sizeof(Strays))).address

    @property
    @abstractmethod
    def reference_is_kept(self) -> bool:
        """Whether checking again costs next to nothing."""

    @abstractmethod
    def fill(self, name: str, scan: Scan) -> None:
        """Launches the kernel that writes this input or, with `scan.strays`, counts its bytes that have changed."""

    @abstractmethod
    def comparison_of(self, name: str) -> Comparison:
        """For the whole of this result: its tensor, and the number of items that its reference is computed in."""

    @abstractmethod
    def launch_reference(self, name: str, comparison: Comparison) -> None:
        """Launches the kernels that hand each element of those items to `judge`."""

    @abstractmethod
    def summary(self, tallies: Mapping[str, Tally]) -> Check:
        """`check_of` the tallies, with the fields that are the operation's own."""

    def given_numbers(self, name: str) -> Sequence[int] | None:
        """The contents of a tensor that steers the execution, such as lengths."""
        return None

    def tally_of(self, name: str, notes: Collection[str]) -> Tally:
        """For an engine with these numerical notes."""
        return self.compare(name)

    def position_of(self, name: str, indices: Sequence[int]) -> Shape:
        """Of the kernels' indices, those of the tensor's own axes."""
        return tuple(indices[: len(self.memory.tensors[name].shape)])

    def prepare(self) -> None:
        for name, buffer in self.buffers.items():
            buffer.spoil()
            if self.unchecked:
                buffer.clear()
            if numbers := self.given_numbers(name):
                self.memory.write(name, numbers)
        if not self.unchecked:
            for name in self.inputs:
                self.fill(name, Scan())

    def arm(self, workspace: Buffer) -> None:
        workspace.spoil()
        if not self.unchecked:
            for name in (*self.results, *self.scratch):
                self.buffers[name].spoil()

    def inspect(self, workspace: Buffer, notes: Collection[str]) -> tuple[Check, int]:
        """What the execution left behind, and a checksum of the results. Not called where it is `unchecked`."""
        tallies = {name: self.tally_of(name, notes) for name in self.results}
        check = self.summary(tallies)
        if damaged := next((name for name, tally in tallies.items() if tally.bad), None):
            tally = tallies[damaged]
            bounds = (self.position_of(damaged, tally.low), self.position_of(damaged, tally.high))
            check = replace(check, bounds=bounds, example=self._example(damaged, tally.first))
        check = replace(check, strays=self._strays(workspace))
        if check.damaged:  # the next engine must not inherit damaged inputs
            self.prepare()
        return check, sum(tally.checksum * (2 * place + 1) for place, tally in enumerate(tallies.values()))

    def compare(self, name: str, action: Action = Action.JUDGE, items: range | None = None, example: int = -1) -> Tally:
        comparison = self.comparison_of(name)
        comparison.tally, comparison.action, comparison.example = self._answer, action, example
        if items is not None:
            comparison.first, comparison.count = items.start, len(items)
        tally = Tally(first=LAST, low=(LAST,) * AXES)
        self._gpu.write(self._answer, bytes(tally))
        self.launch_reference(name, comparison)
        self._gpu.read(self._answer, tally)
        return tally

    def _example(self, name: str, number: int) -> Example:
        item = number // ITEM
        tally = self.compare(name, items=range(item, item + 1), example=number)
        got = tally.got if math.isfinite(tally.got) else None
        return Example(self.position_of(name, tally.position), got, tally.expected)

    def _strays(self, workspace: Buffer) -> tuple[Stray, ...]:
        strays = Strays(first=(LAST,) * len(StrayPlace))
        self._gpu.write(self._answer, bytes(strays))
        for name in (*self.results, *self.scratch):
            self._scan_guards(self.buffers[name], StrayPlace.BEFORE_RESULT, StrayPlace.AFTER_RESULT)
        self._scan_guards(workspace, StrayPlace.BEFORE_WORKSPACE, StrayPlace.AFTER_WORKSPACE)
        for name in self.inputs:
            self.fill(name, Scan(strays=self._answer, place=StrayPlace.INPUT))
        if self.watches_gaps:
            for name in self.results:
                self._scan_gaps(name)
        self._gpu.read(self._answer, strays)
        return tuple(
            Stray(words.format(result=self.result_noun), strays.count[place], strays.first[place])
            for place, words in _PLACE_WORDS.items()
            if strays.count[place]
        )

    def _scan_guards(self, buffer: Buffer, before: StrayPlace, after: StrayPlace) -> None:
        self._scan(buffer, before, -buffer.front, buffer.front)
        self._scan(buffer, after, buffer.size, GUARD)

    def _scan_gaps(self, name: str) -> None:
        """It overwrites the result."""
        result = self.comparison_of(name).result
        elements = math.prod(result.size)
        if result.span != elements:
            self.kernels.launch("poison_elements", elements, result)
            self._scan(self.buffers[name], StrayPlace.GAPS, 0, self.buffers[name].size)

    def _scan(self, buffer: Buffer, place: StrayPlace, first: int, count: int) -> None:
        scan = Scan(self._answer, buffer.address, first, count, buffer.poison, place)
        self.kernels.launch("scan_poison", count, scan)


def check_of(tallies: Collection[Tally], measured: Collection[Tally]) -> Check:
    """Bad elements are counted in all `tallies`. The sizes of values and errors are those of the `measured` ones."""
    return Check(
        elements=sum(tally.elements for tally in tallies),
        wrong=sum(tally.wrong for tally in tallies),
        unwritten=sum(tally.unwritten for tally in tallies),
        nan=sum(tally.nan for tally in tallies),
        informative=any(tally.nonzero for tally in measured),
        all_zero=not any(tally.got_nonzero for tally in measured),
        max_error=max(tally.max_error for tally in measured),
        peak=max(tally.peak for tally in measured),
        tolerance=max(tally.widest_bound for tally in measured),
    )
