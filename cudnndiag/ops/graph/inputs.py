"""What a replay puts into a graph's tensors. The log has none of their contents, so most are zeros.

Lengths, page tables and ragged offsets steer memory accesses, so they get the fullest values that stay in range.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudnndiag.core.dtypes import bits_of
from cudnndiag.core.words import listing, plural
from cudnndiag.graph.graph import Graph, GraphTensor, Node

ASSUMED_SCALAR = 1
# The port that holds a length, and the operand and axis whose size it may not pass.
_LENGTHS = {
    "mOverride": ("matA", -2), "nOverride": ("matB", -1), "kOverride": ("matA", -1), "seqLenQ": ("Q", -2),
    "seqLenKV": ("K", -2),
}  # fmt: skip
_PAGE_TABLES = {"pageTable": "container", "pageTableK": "K", "pageTableV": "V"}


class Steering(NamedTuple):
    """By uid."""

    lengths: dict[int, int]
    pages: dict[int, int]  # how many a table can choose from
    steps: dict[int, int]  # between two ragged offsets

    def values(self, tensor: GraphTensor) -> Sequence[int] | None:
        """For every element that the tensor spans. None where it is all zeros."""
        uid, count = tensor.uid, tensor.span
        if uid in self.lengths:
            return [self.lengths[uid]] * count
        if uid in self.pages:
            return [index % max(self.pages[uid], 1) for index in range(count)]
        if uid not in self.steps:
            return None
        apart = max(_size(tensor.strides, 0), 1)
        offsets = [index // apart * self.steps[uid] for index in range(count)]
        # Where they would overflow, all batch items share the first one's memory.
        return offsets if offsets[-1] < 2 ** (bits_of(tensor.dtype) - 1) else None


def _size(sizes: Sequence[int], axis: int) -> int:
    return sizes[axis] if -len(sizes) <= axis < len(sizes) else 1


def _least(pairs: Iterator[tuple[int, int]]) -> dict[int, int]:
    return dict(sorted(pairs, reverse=True))


def _lengths(graph: Graph, node: Node) -> Iterator[tuple[int, int]]:
    paged = [
        _size(table.shape, 2) * _size(container.shape, 2)
        for port, of in _PAGE_TABLES.items()
        if (table := graph.at(node, port)) and (container := graph.at(node, of))
    ]
    if (uid := node.port("sequence")) is not None:
        yield from ((uid, length) for length in paged)
    for port, (of, axis) in _LENGTHS.items():
        if (uid := node.port(port)) is None:
            continue
        if port == "seqLenKV":
            plain = (graph.at(node, name) for name in "KV" if node.port(f"pageTable{name}") is None)
            yield from ((uid, length) for length in (*paged, *(_size(each.shape, axis) for each in plain if each)))
        elif operand := graph.at(node, of):
            yield uid, _size(operand.shape, axis)


def steering(graph: Graph) -> Steering:
    pages = (
        (uid, _size(container.shape, 0))
        for node in graph.nodes
        for port, of in _PAGE_TABLES.items()
        if (uid := node.port(port)) is not None and (container := graph.at(node, of))
    )
    steps = ((each.ragged_offset, _size(each.strides, 0)) for each in graph.tensors if each.ragged_offset is not None)
    lengths = (pair for node in graph.nodes for pair in _lengths(graph, node))
    return Steering(_least(lengths), _least(pages), _least(steps))


def with_assumed_scalars(graph: Graph) -> Graph:
    tensors = (each._replace(value=ASSUMED_SCALAR) if _is_unknown_scalar(each) else each for each in graph.tensors)
    return graph.but(tensors=tuple(tensors))


def _is_unknown_scalar(tensor: GraphTensor) -> bool:
    return tensor.by_value and tensor.value is None


def assumptions(graph: Graph) -> str:
    """As in "zeros for the data and full sequence lengths"."""
    steered = steering(graph)
    scalars = sum(map(_is_unknown_scalar, graph.tensors))
    assumed = {
        "zeros for the data": True,
        "full sequence lengths": steered.lengths,
        "pages in order": steered.pages,
        "evenly spaced ragged offsets": steered.steps,
        f"{ASSUMED_SCALAR} for {plural(scalars, 'scalar')}": scalars,
    }
    return listing(words for words, applies in assumed.items() if applies)
