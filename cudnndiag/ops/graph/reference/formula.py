"""What the reference computes for a graph: its results, and the inputs that a forward pass would have given it."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cudnndiag.core.dtypes import ALL_DTYPES
from cudnndiag.core.tensor import Tensor
from cudnndiag.graph.dataflow import cycle_in
from cudnndiag.graph.graph import NOT_REORDERED, Graph, GraphTensor, Node
from cudnndiag.ops.graph.inputs import with_assumed_scalars
from cudnndiag.ops.graph.reference import attention, norms, products
from cudnndiag.ops.graph.reference.steps import (
    AXES,
    ONE,
    Constant,
    NoReferenceError,
    Step,
    padded,
    spread_to,
    transposed,
)
from cudnndiag.ops.graph.reference.translation import Translation
from cudnndiag.ops.graph.steering import Numbers, lengths_in, steering
from cudnndiag.ops.graph.wiring import Wiring

_UNREADABLE = ("i4", "u4", "bool", "e8m0", "e2m1", "fast-f32")  # in memory, where cuDNN packs a bool into one bit
_MOST_SIZE = 2**31 - 1


class Target(NamedTuple):
    """A tensor in memory, and what it should hold."""

    tensor: GraphTensor
    step: Step
    starts: Step | None  # of its batch items, if it is ragged
    or_more: bool = False  # as the largest value of a padded tensor, in which cuDNN may count the padding


class Formula(NamedTuple):
    wiring: Wiring  # of the graph, with a value for each scalar
    results: dict[str, Target]  # by the names that a report gives them
    derived: list[Target]  # inputs, each after those that it is computed from
    dropout: Node | None


def formula_of(graph: Graph) -> Formula:
    """Raises `NoReferenceError`."""
    wiring = Wiring(with_assumed_scalars(graph))
    graph = wiring.graph
    if lacking := next(_beyond_the_kernels(wiring), None):
        raise NoReferenceError(lacking)
    translation = Translation(wiring)

    def target(tensor: GraphTensor, step: Step) -> Target:
        maker = wiring.makers.get(tensor.uid)
        or_more = bool(maker and maker.name == "reduction amax" and maker.port("X") in lengths_in(graph))
        return Target(tensor, translation.within_lengths(step, tensor), translation.starts_of(tensor), or_more)

    results: dict[str, Target] = {}
    for tensor in graph.tensors:
        if tensor.on_device and tensor.uid in wiring.makers and not _is_scratch(wiring, tensor):
            name = _name_of(wiring, tensor)
            name = name if name and name not in results else f"tensor {tensor.uid}"
            results[name] = target(tensor, translation.step_of(tensor.uid))
    if not results:
        raise NoReferenceError("a graph that stores no result")
    derived = [target(*each) for each in _of_forward_passes(wiring, translation) if each[0].uid not in wiring.makers]
    return Formula(wiring, results, derived, next((node for node in graph.nodes if node.operation == "RNG"), None))


@lru_cache(maxsize=64)
def lacking_in(graph: Graph) -> str | None:
    """Why its values cannot be checked, as in "there is no reference for the node concat"."""
    try:
        formula_of(graph)
    except NoReferenceError as error:
        return f"there is no reference for {error}"
    return None


def _beyond_the_kernels(wiring: Wiring) -> Iterator[str]:
    graph = wiring.graph
    for tensor in graph.tensors:
        if tensor.dtype not in ALL_DTYPES or (tensor.dtype in _UNREADABLE and not tensor.virtual):
            yield f"a stored tensor of the type {tensor.dtype}"
        if tensor.by_value and tensor.dtype in ("e4m3", "e5m2"):
            yield "a scalar of 8 bits"
        if len(tensor.shape) > AXES or not all(0 < size <= _MOST_SIZE for size in tensor.shape):
            yield f"a tensor of the shape {list(tensor.shape)}"
        if tensor.on_device and (tensor.reordering != NOT_REORDERED or tensor.vector_count > 1):
            yield "a tensor that is reordered or has vectors for elements"
        if min(tensor.strides, default=0) < 0:
            yield "negative strides"
        if tensor.on_device and tensor.uid in wiring.makers and Tensor(tensor.shape, tensor.strides, "f32").overlaps:
            yield "a result whose elements share memory"
    if cycle_in(graph):
        yield "nodes that form a cycle"
    if sum(node.operation == "RNG" for node in graph.nodes) > 1:
        yield "several nodes of random numbers"
    numbers = steering(wiring)
    if any(
        numbers.get(each.ragged_offset) == Numbers((0,)) for each in graph.tensors if each.ragged_offset is not None
    ):
        yield "ragged offsets that their type cannot hold"


def _is_scratch(wiring: Wiring, tensor: GraphTensor) -> bool:
    """An attention's backward pass keeps partial sums in an order of its own."""
    return wiring.makers[tensor.uid].operation == "RNG" or bool(wiring.given_stats and wiring.readers[tensor.uid])


def _name_of(wiring: Wiring, tensor: GraphTensor) -> str | None:
    node, scores = wiring.makers[tensor.uid], wiring.scores
    if node.name == "reduction amax":
        return f"amax {tensor.uid}"
    if scores is None:
        port = next(port for port, uid in node.ports if uid == tensor.uid)
        return None if node.operation == "REDUCTION" else port.removesuffix("Desc").removeprefix("mat").lower()
    product = next((each for each in wiring.products if node == each or node in wiring.after(each)), None)
    if wiring.given_stats is None:
        names = {"add": "stats", "reduction max": "row maxima", "reduction add": "row sums"}
        return "o" if product and product != scores else names.get(node.name)
    if product is None or product == scores or wiring.input_at(product, "matA"):
        is_sum = node.name == "reduction add"
        return None if not is_sum else "dsink" if wiring.sink and tensor.shape == wiring.sink.shape else "dbias"
    other = product.port("matB")
    return "dk" if other == scores.port("matA") else "dq" if other in wiring.makers else "dv"


def _of_forward_passes(wiring: Wiring, translation: Translation) -> Iterator[tuple[GraphTensor, Step]]:
    for node in wiring.graph.nodes:
        given, shapes = translation.operands_of(node), translation.shapes_of(node)
        found: dict[str, Step] = {}
        if node.operation == "NORM_BACKWARD":
            found = norms.statistics(node, given, shapes)
        elif node.operation == "SDPA_BWD":
            found = attention.forward_of_backward(given)
        elif node.operation == "RESAMPLE_BWD" and "X" in given:
            modes = {"Y": None, "Idx": "FIRST_MAX"}
            found = {port: products.pooled(node, given["X"], shapes["dY"], mode) for port, mode in modes.items()}
        for port, step in found.items():
            if (tensor := wiring.graph.at(node, port)) and tensor.on_device:
                yield tensor, step
    yield from _of_attention(wiring, translation)


def _of_attention(wiring: Wiring, translation: Translation) -> Iterator[tuple[GraphTensor, Step]]:
    """The statistics and the output that go with the inputs of a backward pass, from that graph's own nodes."""
    graph, scores, stats, sink = wiring.graph, wiring.scores, wiring.given_stats, wiring.sink
    if not (scores and stats and len(stats.shape) == 4):
        return
    exp = next(node for node in wiring.after(scores) if node.name == "exp")
    masked, weights = graph.at(exp, "X"), graph.at(exp, "Y")
    if not (masked and weights):
        return
    unshifted = Translation(wiring, {stats.uid: Constant(ONE, value=0.0)})
    rows = unshifted.within_lengths(unshifted.step_of(masked.uid), masked, -math.inf)
    yield stats, attention.log_sum(rows, sink and unshifted.step_of(sink.uid))

    of_weights = next((each for each in wiring.products if each != scores and wiring.input_at(each, "matA")), None)
    gradient = of_weights and of_weights.port("matA")
    with_output = next((node for node in wiring.readers[gradient] if node.name == "mul"), None)
    output = with_output and wiring.input_at(with_output, "B" if with_output.port("X") == gradient else "X")
    if not (of_weights and with_output and output):
        return
    used = translation.within_lengths(translation.step_of(weights.uid), weights, 0.0)
    for node in graph.nodes:
        if node.operation == "RNG":
            used *= translation.step_of(node.port("Y") or 0)
    o = products.matmul(used, transposed(translation.operands_of(of_weights)["matB"]))
    # The graph multiplies do by v and by o, and must get the same scale both ways.
    for _, factor in wiring.factors_after(of_weights):
        o *= translation.step_of(factor.uid)
    for _, factor in wiring.factors_after(with_output):
        o /= translation.step_of(factor.uid)
    yield output, spread_to(o, padded(output.shape))
