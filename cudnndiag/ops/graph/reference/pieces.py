"""Cuts a reference into pieces that fit into the memory that it may take, and samples them where there are too many."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import Graph
from cudnndiag.ops.graph.reference.formula import Formula, Target
from cudnndiag.ops.graph.reference.steps import (
    ONE,
    Box,
    Constant,
    NoReferenceError,
    Read,
    Reduction,
    Step,
    elements_in,
    whole,
)

CELL_BYTES = 16  # a value and its bound
# Work is counted in the multiply-adds of a matrix product. An H100 does this much in about a second.
_USUAL_WORK = 2 * 10**12
_OF_A_LAUNCH = 2 * 10**8
_PATIENCE = 12  # times the usual work, for what sampling cannot spare. More would pass for a hang
_LEAST_ROOM = 256 << 20
_FEWEST_SAMPLES = 3
_MOST_CELLS = 2**31 - 1  # the kernels count them in an int


class Limits(NamedTuple):
    room: int  # in bytes
    work: int = _USUAL_WORK  # beyond which results are sampled
    most_work: int = _PATIENCE * _USUAL_WORK

    @classmethod
    def of(cls, graph: Graph, speed: float = 1) -> "Limits":
        """`speed` is the GPU's in double precision, as a share of an H100's."""
        work = int(_USUAL_WORK * min(2 * speed, 1))
        return cls(max(graph.bytes * 7 // 8, _LEAST_ROOM), work, _PATIENCE * work)


class Place(NamedTuple):
    box: Box
    start: int  # in cells from the start of the scratch memory


class Piece(NamedTuple):
    """How one part of a step is computed."""

    box: Box
    places: dict[Step, Place]  # in the order of computing
    cells: int
    work: int


def _hull(first: Box, second: Box) -> Box:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def _first_gap(taken: Collection[range], size: int) -> int:
    start = 0
    for each in sorted(taken, key=lambda each: each.start):
        if each.start - start >= size:
            break
        start = each.stop
    return start


def piece_of(step: Step, box: Box, kept: Collection[Step] = (), starts: Step | None = None) -> Piece:
    """`kept` are steps that were computed before. A step's memory is used again once its last reader is done."""
    wanted = {step: box} | ({starts: (box[0], *whole(ONE)[1:])} if starts else {})
    boxes: dict[Step, Box] = {}
    last_readers: dict[Step, Step] = {}
    while wanted:
        reader = max(wanted, key=lambda each: each.number)
        boxes[reader] = wanted.pop(reader)
        for operand, part in zip(reader.operands, reader.needs(boxes[reader]), strict=True):
            if operand not in kept and not isinstance(operand, Constant):
                wanted[operand] = _hull(wanted.get(operand, part), part)
                last_readers.setdefault(operand, reader)
    places: dict[Step, Place] = {}
    taken: dict[Step, range] = {}
    cells = work = 0
    for each, part in reversed(boxes.items()):
        size = elements_in(part)
        start = _first_gap(taken.values(), size)
        places[each], taken[each] = Place(part, start), range(start, start + size)
        cells, work = max(cells, start + size), work + _OF_A_LAUNCH + size * each.cost
        for operand in each.operands:
            if last_readers.get(operand) is each:
                taken.pop(operand, None)
    return Piece(box, places, cells, work)


class _Grid(NamedTuple):
    """A box, cut into parts of one shape."""

    box: Box
    part: Shape

    @property
    def parts(self) -> int:
        return math.prod(-(-len(each) // size) for each, size in zip(self.box, self.part, strict=True))

    def at(self, number: int) -> Box:
        box = []
        for each, size in zip(self.box[::-1], self.part[::-1], strict=True):
            number, place = divmod(number, -(-len(each) // size))
            box.append(each[place * size :][:size])
        return tuple(box[::-1])


class Schedule:
    """All pieces of a formula. Raises `NoReferenceError` where not even a few of them stay within the limits."""

    def __init__(self, formula: Formula, limits: Limits) -> None:
        self._spare_work = limits.most_work // 2  # for all that is kept
        self._most_cells, self._derived = min(limits.room // CELL_BYTES, _MOST_CELLS), formula.derived
        self.kept: dict[Step, list[Piece]] = {}  # reductions that are computed whole, before what reads them
        self.results: dict[str, list[Piece]] = {}
        self.left_out: list[str] = []
        self.is_sampled = False
        for name, target in formula.results.items():
            if self._keeps_what_it_needs(target.step):
                self.results[name] = self._sampled(target, limits.work // len(formula.results))
            else:
                self.left_out.append(name)
        if not self.results:
            raise NoReferenceError("a reduction of so many elements")
        self.derived: list[tuple[Target, list[Piece]]] = []
        for target in reversed(formula.derived):
            if self._keeps_what_it_needs(target.step):
                self.derived.insert(0, (target, self._wanted_of(target)))
        if sum(piece.work for piece in self._all_pieces()) > limits.most_work:
            raise NoReferenceError("so large a graph on this GPU")
        self.cells = max(piece.cells for piece in self._all_pieces())

    def _all_pieces(self) -> Iterator[Piece]:
        for pieces in (*self.kept.values(), *self.results.values(), *(pieces for _, pieces in self.derived)):
            yield from pieces

    def kept_for(self, pieces: Sequence[Piece]) -> list[tuple[Step, list[Piece]]]:
        """What must have been computed before these pieces, in that order."""
        needed: list[tuple[Step, list[Piece]]] = []
        for step, parts in reversed(self.kept.items()):
            readers = (*pieces[:1], *(each[0] for _, each in needed))
            if any(
                step in reader.operands and step not in piece.places for piece in readers for reader in piece.places
            ):
                needed.append((step, parts))
        return needed[::-1]

    def piece(self, target: Target, box: Box) -> Piece:
        return piece_of(target.step, box, self.kept, target.starts)

    def _fits(self, step: Step) -> bool:
        # A piece in the middle can need somewhat more than the first one.
        return piece_of(step, whole(ONE), self.kept).cells <= self._most_cells // 2

    def _keeps_what_it_needs(self, step: Step) -> bool:
        """Whether one element can be computed, if need be from partial results of its reductions."""
        while not self._fits(step):
            earlier = reversed(piece_of(step, whole(ONE), self.kept).places)
            small = (each for each in earlier if math.prod(each.shape) <= self._most_cells // 16)
            partial = next((each for each in small if isinstance(each, Reduction) and self._fits(each)), None)
            if partial is None:
                raise NoReferenceError("a graph of which one element needs more memory than all of its tensors")
            grid = self._grid(partial, whole(partial.shape))
            if (work := grid.parts * piece_of(partial, grid.at(0), self.kept).work) > self._spare_work:
                return False
            self._spare_work -= work
            self.kept[partial] = [piece_of(partial, grid.at(number), self.kept) for number in range(grid.parts)]
        return True

    def _grid(self, step: Step, box: Box) -> _Grid:
        """Each time it halves the axis that repeats the least work."""
        part = tuple(map(len, box))
        while part != ONE and piece_of(step, _Grid(box, part).at(0), self.kept).cells > self._most_cells * 7 // 8:
            halves = [(*part[:axis], -(-size // 2), *part[axis + 1 :]) for axis, size in enumerate(part) if size > 1]
            part = min(halves, key=lambda half: piece_of(step, whole(half), self.kept).work / math.prod(half))
        return _Grid(box, part)

    def _sampled(self, target: Target, work: int) -> list[Piece]:
        grid = self._grid(target.step, whole(target.step.shape))
        first, count = self.piece(target, grid.at(0)), grid.parts
        if count * first.work > work:
            count = min(count, max(work // self._with_its_inputs(first), _FEWEST_SAMPLES))
        self.is_sampled |= count < grid.parts
        # The first and the last are among them, since kernels go wrong at the edges.
        numbers = (sample * (grid.parts - 1) // max(count - 1, 1) for sample in range(count))
        return [self.piece(target, grid.at(number)) for number in numbers]

    def _with_its_inputs(self, piece: Piece) -> int:
        inputs = (self.piece(each, box) for each in self._derived for box in _read_of(each, [piece]))
        return piece.work + sum(each.work for each in inputs)

    def _wanted_of(self, target: Target) -> list[Piece]:
        """Of a derived input: all of it, or the parts that the samples read."""
        boxes = [whole(target.step.shape)]
        if self.is_sampled:
            read = _read_of(target, list(self._all_pieces()))
            boxes = [box for box in read if not any(other != box and _hull(other, box) == other for other in read)]
        grids = [self._grid(target.step, box) for box in boxes]
        return [self.piece(target, grid.at(number)) for grid in grids for number in range(grid.parts)]


def _read_of(target: Target, pieces: Sequence[Piece]) -> list[Box]:
    reads = ((step, place) for piece in pieces for step, place in piece.places.items() if isinstance(step, Read))
    return list(dict.fromkeys(place.box for step, place in reads if step.tensor.uid == target.tensor.uid))
