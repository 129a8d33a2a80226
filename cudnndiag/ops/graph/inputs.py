"""What a replay puts into a graph's tensors, whose contents no log has. docs/verification.md has the reasons."""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

from cudnndiag.core.dtypes import ALL_DTYPES, LOWEST_F32, bits_of
from cudnndiag.core.words import listing, plural
from cudnndiag.graph.dataflow import written_by
from cudnndiag.graph.graph import Graph, GraphTensor, Node
from cudnndiag.ops.graph.steering import OFFSET, SEED, lengths_in
from cudnndiag.ops.graph.wiring import Wiring

EPSILON = 2.0**-10
_BY_PORT = {
    "epsilonDesc": EPSILON, "epsilonValTensor": EPSILON, "expavgfactorDesc": 0.25, "expAverageFactorValTensor": 0.25,
    "accumCntValTensor": 16, "seedTensor": SEED, "offset": OFFSET,
}  # fmt: skip
# Scales on the device differ from 1 and from each other, so that one that is left out or swapped shows.
_SCALES = (0.75, 1.5, 0.625, 1.75, 0.5, 1.25, 0.875)
# These fill the range of fp8. An attention's weights are at most 1 before dropout makes them grow.
_INTO_VIRTUAL_FP8, _INTO_STORED_FP8 = 128.0, 32.0


class Spread(NamedTuple):
    """Random values, from the middles of 256 equal parts of this range. The usual ones are exact in bf16 and TF32."""

    low: float = -2.0
    high: float = 2.0


_POSITIVE = Spread(0.25, 1.25)
_SLOPES = Spread(0.0, 0.125)  # of ALiBi
_SINKS = Spread(1.0, 5.0)  # about as large as all the other weights together
_STATS = Spread(8.0, 12.0)  # harmless, for the rows that no forward pass is computed for
_SPREADS = {
    **dict.fromkeys((("log", "X"), ("sqrt", "X"), ("rsqrt", "X"), ("reciprocal", "X"), ("tan", "X")), _POSITIVE),
    **dict.fromkeys((("div", "B"), ("pow", "X"), ("mod", "X"), ("mod", "B")), _POSITIVE),
    **dict.fromkeys((("norm forward", "X"), ("norm backward", "X")), Spread(-1.5, 2.5)),  # so that the mean matters
    **dict.fromkeys((("norm forward", "InvVariance"), ("norm forward", "InRunningVar")), _POSITIVE),
    ("bn finalize statistics", "bnPrevRunningVar"): _POSITIVE,
    ("bn finalize statistics", "ySqSum"): Spread(8.0, 24.0),
    ("sdpa bwd", "statsDesc"): _STATS,
}


def _is_unknown_scalar(tensor: GraphTensor) -> bool:
    return tensor.by_value and tensor.value is None


def _terms(graph: Graph, node: Node) -> int:
    """How many products are summed for each element of the node's result."""
    if first := graph.at(node, "matA") or graph.at(node, "Q") or graph.at(node, "qDesc"):
        return math.prod(first.shape[-1:])
    result, gradient, weights = (graph.at(node, port) for port in ("dW", "dY", "W"))
    if result and gradient:
        return math.prod(gradient.shape[:1] + gradient.shape[2:])
    return math.prod(weights.shape[1:]) if weights else 1


def _assumed(wiring: Wiring, node: Node, port: str) -> float:
    """What a caller would sensibly pass. Fused kernels may rely on that, and not read the scalar at all."""
    graph, before = wiring.graph, wiring.maker_at(node, "X")
    probabilities = (each.setting("bernoulli_dist_probability") for each in graph.nodes if each.operation == "RNG")
    kept = float(next(probabilities, 1) or 1)
    scores = wiring.scores and graph.at(wiring.scores, "matC")
    if port in ("scale", "scaleDesc"):
        return 1 / math.sqrt(max(_terms(graph, node), 1))
    if port in _BY_PORT or not (before and wiring.scores and scores):
        return _BY_PORT.get(port, 1)
    if node.name == "binary select":
        return LOWEST_F32
    if node.name == "mul" and before == wiring.scores:
        return 1 / math.sqrt(max(_terms(graph, before), 1))
    if node.name == "mul":
        return kept if before.operation == "REDUCTION" else 1 / kept
    queries, keys = (1, 1, *scores.shape)[-2:]
    if before.name == "gen index" and node.name == "add":
        # A diagonal that starts at the bottom right adds the keys and takes away the queries. All else is a window.
        moves_diagonal = any(each.name == "sub" for each in wiring.readers[node.port("Y")])
        return keys if before.setting("axis") == 2 and moves_diagonal else -(-keys // 2)
    return queries if node.name == "sub" and before.name == "add" else 1


def with_assumed_scalars(graph: Graph) -> Graph:
    wiring = Wiring(graph)
    uses = [(node, port, uid) for node in graph.nodes for port, uid in node.ports if isinstance(uid, int)]
    # The scale of the scores is used again later, where it looks like the growth after dropout.
    uses.sort(key=lambda use: wiring.scores is not None and wiring.maker_at(use[0], "X") == wiring.scores)
    values = {uid: _assumed(wiring, node, port) for node, port, uid in uses if _is_unknown_scalar(graph.by_uid[uid])}
    tensors = (
        each._replace(value=values.get(each.uid, 1)) if _is_unknown_scalar(each) else each for each in graph.tensors
    )
    return graph.but(tensors=tuple(tensors))


def _into_fp8(wiring: Wiring, node: Node) -> GraphTensor | None:
    result = wiring.graph.at(node, "Y")
    return result if result and result.dtype in ("e4m3", "e5m2") else None


def _device_scales(wiring: Wiring) -> dict[int, float]:
    scaled = [(node, factor) for node in wiring.graph.nodes if (factor := wiring.factor_of(node)) and factor.on_device]
    scales = dict(zip(sorted({factor.uid for _, factor in scaled}), cycle(_SCALES)))
    for node, factor in scaled:
        if result := _into_fp8(wiring, node):
            scales[factor.uid] = _INTO_VIRTUAL_FP8 if result.virtual else _INTO_STORED_FP8
            views = [
                result.uid,
                *(each.port("Y") for each in wiring.readers[result.uid] if each.operation == "RESHAPE"),
            ]
            for product in (each for each in wiring.products if each.port("matA") in views):
                for _, undoing in list(wiring.factors_after(product))[:1]:
                    scales[undoing.uid] = 1 / scales[factor.uid]
    return {uid: scale for uid, scale in scales.items() if not ALL_DTYPES[wiring.graph.by_uid[uid].dtype].integer}


def _gains(wiring: Wiring, scales: dict[int, float]) -> Iterator[tuple[int, float]]:
    """An operand of each product of inputs, with the power of two that gives its scaled result a deviation near 1."""
    graph = wiring.graph
    for node in graph.nodes:
        if node in wiring.products and (node == wiring.scores or not wiring.scores or wiring.input_at(node, "matA")):
            factors = [factor for each, factor in wiring.factors_after(node) if not _into_fp8(wiring, each)]
            operand = next(filter(None, (wiring.input_at(node, port) for port in ("matA", "matB", "W", "dY"))), None)
        elif operand := graph.at(node, "Q") or graph.at(node, "qDesc"):
            factors = [each for port in ("scale", "scaleDesc") if (each := graph.at(node, port))]
        else:
            continue
        factor = math.prod(abs(scales.get(each.uid, each.value or 1)) for each in factors)
        deviation = factor * math.sqrt(_terms(graph, node))
        if operand and 0 < deviation < math.inf and not ALL_DTYPES[operand.dtype].integer:
            least = -5 if bits_of(operand.dtype) == 8 else -10
            yield operand.uid, 2.0 ** min(max(round(-math.log2(deviation)), least), 4)


def spreads(wiring: Wiring) -> dict[int, Spread]:
    """By uid, for every tensor on the device that no node writes."""
    graph, scales = wiring.graph, _device_scales(wiring)
    chosen = {uid: Spread(-2 * gain, 2 * gain) for uid, gain in _gains(wiring, scales)}
    for node in graph.nodes:
        chosen |= {uid: _SPREADS[node.name, port] for port, uid in node.ports
                   if (node.name, port) in _SPREADS and isinstance(uid, int)}  # fmt: skip
        distance, slopes = graph.at(node, "X"), graph.at(node, "B")
        if wiring.scores and node.name == "mul" and distance and slopes and distance.dtype == "i32":
            chosen[slopes.uid] = _SLOPES
        for port, uid in node.ports:
            if port in _BY_PORT and isinstance(uid, int):
                chosen[uid] = Spread(_BY_PORT[port], _BY_PORT[port])
        if places := graph.at(node, "Idx"):
            chosen[places.uid] = _places_in_window(node)
    chosen |= {tensor.uid: spread for tensor, spread in ((wiring.sink, _SINKS), (wiring.given_stats, _STATS)) if tensor}
    chosen |= {uid: Spread(scale, scale) for uid, scale in scales.items()}
    written = {uid for node in graph.nodes for uid in written_by(node)}
    return {
        each.uid: chosen.get(each.uid, _usual(each))
        for each in graph.tensors
        if each.on_device and each.uid not in written
    }


def _places_in_window(node: Node) -> Spread:
    return Spread(0, math.prod(above // max(below, 1) for above, below in node.setting("windowDim", ())))


def _usual(tensor: GraphTensor) -> Spread:
    dtype = ALL_DTYPES[tensor.dtype]
    return Spread(max(-4, dtype.lowest), 4) if dtype.integer else Spread()


def assumptions(graph: Graph, has_reference: bool) -> str:
    """As in "random data and lengths that differ"."""
    scalars = sum(map(_is_unknown_scalar, graph.tensors))
    assumed = {
        "random data" if has_reference else "zeros for the data": True,
        "lengths that differ": lengths_in(graph),
        "shuffled pages": any(port.startswith("pageTable") for node in graph.nodes for port, _ in node.ports),
        f"a usual value for {plural(scalars, 'scalar')}": scalars,
    }
    return listing(words for words, applies in assumed.items() if applies)
