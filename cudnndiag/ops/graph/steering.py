"""The lengths, page tables and ragged offsets that a replay gives a graph. They steer memory accesses."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from cudnndiag.core.dtypes import bits_of
from cudnndiag.graph.graph import Graph, GraphTensor, Node
from cudnndiag.ops.graph.wiring import Wiring

# Shares of the full size, which repeat along the batch. No item has more queries than keys, as some masks demand.
_OF_KEYS, _OF_QUERIES = (0.83, 1.0, 0.4, 0.61, 0.17), (0.7, 1.0, 0.3, 0.55, 0.1)
_GOLDEN_SECTION = 0.618
SEED, OFFSET = 20240229, 8  # of random numbers
# The port that holds a length, and the ports and axes that it shortens.
_SHORTENED = {
    "mOverride": (("matA", -2), ("matC", -2)),
    "nOverride": (("matB", -1), ("matC", -1)),
    "kOverride": (("matA", -1), ("matB", -2)),
    "seqLenQ": (("Q", -2), ("O", -2), ("stats", -2)),
    "seqLenKV": (("K", -2), ("V", -2)),
}
_PAGE_TABLES = {"pageTable": "container", "pageTableK": "K", "pageTableV": "V"}
Lengths = dict[int, dict[int, int]]  # by a tensor's uid and one of its axes, the uid of that axis's lengths


class Numbers(NamedTuple):
    """The contents of a tensor as a formula, which stays short for any size."""

    pattern: tuple[int, ...]
    step: int = 0  # is added each time that the pattern repeats
    modulus: int = 2**63 - 1
    apart: int = 1  # elements, from one number to the next

    def first(self, count: int) -> list[int]:
        places = (divmod(index // self.apart, len(self.pattern)) for index in range(count))
        return [(self.pattern[place] + turn * self.step) % self.modulus for turn, place in places]


def _paged(graph: Graph, node: Node) -> Iterator[tuple[str, GraphTensor, GraphTensor]]:
    """The port of each cache, with its table and its container."""
    for port, of in _PAGE_TABLES.items():
        table, container = graph.at(node, port), graph.at(node, of)
        if table and container and len(table.shape) == len(container.shape) == 4:
            yield of, table, container


def _stated_lengths(graph: Graph) -> Iterator[tuple[int, GraphTensor, int]]:
    """The uid of some lengths, and a tensor and its axis that a node shortens by them."""
    for node in graph.nodes:
        containers = [port for port, _, _ in _paged(graph, node)]
        for port, shortened in _SHORTENED.items():
            for of, axis in shortened if (uid := node.port(port)) is not None else ():
                if uid is not None and of not in containers and (tensor := graph.at(node, of)) and tensor.shape[1:]:
                    yield uid, tensor, axis % len(tensor.shape)


def lengths_in(graph: Graph) -> Lengths:
    """What nodes state, and what follows for the other tensors of pointwise nodes and reductions."""
    lengths: Lengths = {}
    waiting = list(_stated_lengths(graph))
    alike = [node for node in graph.nodes if node.operation in ("POINTWISE", "REDUCTION")]
    while waiting:
        uid, tensor, axis = waiting.pop()
        if axis in lengths.setdefault(tensor.uid, {}):
            continue
        lengths[tensor.uid][axis] = uid
        others = (graph.by_uid[each] for node in alike if tensor.uid in node.uids for each in node.uids)
        sizes = tensor.shape[:1], tensor.shape[axis : axis + 1]
        waiting += ((uid, each, axis) for each in others if (each.shape[:1], each.shape[axis : axis + 1]) == sizes)
    return lengths


def _limits(wiring: Wiring) -> Iterator[tuple[int, int]]:
    """The uid of some lengths, and a size that they may not pass."""
    graph = wiring.graph
    yield from ((uid, tensor.shape[axis]) for uid, tensor, axis in _stated_lengths(graph))
    for node in graph.nodes:
        for uid in (node.port("sequence"), node.port("seqLenKV")):
            if uid is not None:
                yield from ((uid, table.shape[2] * cache.shape[2]) for _, table, cache in _paged(graph, node))
        index, given = wiring.maker_at(node, "X"), wiring.input_at(node, "B")
        if node.name == "cmp lt" and index and index.name == "gen index" and given and given.on_device:
            counted, axis = graph.at(index, "Y"), index.setting("axis")
            if counted and given.dtype == "i32" and isinstance(axis, int):
                yield from ((given.uid, size) for size in counted.shape[axis:][:1])


def _apart(tensor: GraphTensor) -> int:
    return max((*tensor.strides[:1], 1))


def _drawn_lengths(wiring: Wiring, lengths: Lengths) -> dict[int, Numbers]:
    graph = wiring.graph
    of_queries = {node.port("seqLenQ") for node in graph.nodes} | {wiring.scores and wiring.scores.port("mOverride")}
    ragged = [each for each in graph.tensors if each.ragged_offset is not None]
    pairs = {(each.ragged_offset, uid) for each in ragged for uid in lengths.get(each.uid, {}).values()}
    if len(pairs) > len(dict(pairs)):  # queries and keys share their offsets, so their lengths must agree
        of_queries = set()
    drawn = {}
    for uid, size in sorted(_limits(wiring), reverse=True):  # the least size comes last
        shares = _OF_QUERIES if uid in of_queries else _OF_KEYS
        drawn[uid] = Numbers(tuple(math.ceil(share * size) for share in shares), apart=_apart(graph.by_uid[uid]))
    return drawn


def _shuffled(table: GraphTensor, pages: int) -> Numbers:
    step = max(round(_GOLDEN_SECTION * pages), 1)
    while math.gcd(step, pages) > 1:
        step += 1
    return Numbers((table.uid % pages,), step, pages)


def _offsets(graph: Graph, tensor: GraphTensor, lengths: Lengths, drawn: dict[int, Numbers]) -> Numbers:
    """Each batch item starts where the one before it ends."""
    sizes = [max((size * stride for size, stride in zip(tensor.shape[1:], tensor.strides[1:], strict=True)), default=1)]
    for axis, uid in lengths.get(tensor.uid, {}).items():
        if tensor.shape[axis] > 1 and tensor.shape[axis] * tensor.strides[axis] == sizes[0]:
            sizes = [length * tensor.strides[axis] for length in drawn[uid].pattern]
            break
    *starts, step = accumulate(sizes, initial=0)
    return Numbers(tuple(starts), step, apart=_apart(graph.by_uid[tensor.ragged_offset or 0]))


def steering(wiring: Wiring) -> dict[int, Numbers]:
    """By uid."""
    graph, lengths = wiring.graph, lengths_in(wiring.graph)
    numbers = _drawn_lengths(wiring, lengths)
    for node in graph.nodes:
        for _, table, container in _paged(graph, node):
            pages = min(max(container.shape[0], 1), numbers.get(table.uid, Numbers(())).modulus)
            numbers[table.uid] = _shuffled(table, pages)
        for port, number in (("seedTensor", SEED), ("offset", OFFSET)):
            if (uid := node.port(port)) is not None:
                numbers[uid] = Numbers((number,))
    ragged = [(each.ragged_offset, _offsets(graph, each, lengths, numbers)) for each in graph.tensors
              if each.ragged_offset is not None]  # fmt: skip
    # Scratch space with more heads shares the offsets of its result, and cuDNN multiplies them.
    numbers |= sorted(ragged, key=lambda each: -each[1].step)
    return {
        uid: each if _fits(each, graph.by_uid[uid]) else Numbers((0,))
        for uid, each in numbers.items()
        if graph.by_uid[uid].on_device
    }


def _fits(numbers: Numbers, tensor: GraphTensor) -> bool:
    turns, place = divmod((tensor.span - 1) // numbers.apart, len(numbers.pattern))
    return min(numbers.pattern[place] + turns * numbers.step, numbers.modulus) < 1 << (bits_of(tensor.dtype) - 1)
