"""Whether a logged graph computes what one of ours does, node for node. Only then can our reference judge it."""

from collections.abc import Iterable

from cudnndiag.graph.graph import Graph, GraphTensor, GraphWithRoles, Node
from cudnndiag.ops.attention.anatomy import makers

# These change the rounding, or what is stored in the padding, and not the result.
_IMMATERIAL = ("mathPrec", "isDeterministic", "paddingValue", "paddingDataType", "bernoulli_dist_probability")
_SCRATCH = ("row_sums",)  # which older frontends leave virtual
Pairs = list[tuple[GraphTensor, GraphTensor]]


def paired(ours: GraphWithRoles, logged: Graph, results: Iterable[tuple[int, int]]) -> Pairs | None:
    """Each of our tensors with its like in the log, found from the uids of the results. None if the graphs differ."""
    own_makers, logged_makers = makers(ours.graph), makers(logged)
    scratch = {ours.roles.get(role) for role in _SCRATCH}
    pairs: dict[tuple[int, int], None] = {}
    waiting = list(results)
    while waiting:
        if (pair := waiting.pop()) in pairs:
            continue
        own, other = ours.graph.by_uid[pair[0]], logged.by_uid[pair[1]]
        node, like = own_makers.get(own.uid), logged_makers.get(other.uid)
        if node and _is_times_one(ours.graph, node) and not (like and _is_scaling(logged, like)):
            waiting.append((dict(_ports(node))["X"], other.uid))  # a graph without a scale has no node for it
            continue
        if not _same_shape(own, other) or not (own.uid in scratch or _stored_alike(own, other)):
            return None
        pairs[pair] = None
        if node and like and _same_work(node, like):
            # An index does not depend on the values of the tensor that it counts along.
            if node.name != "gen index":
                waiting += ((a, b) for (_, a), (_, b) in zip(_ports(node), _ports(like), strict=True))
        elif node or like:
            return None
    if any(not tensor.virtual for tensor in logged.tensors if tensor.uid not in {other for _, other in pairs}):
        return None
    return [(ours.graph.by_uid[own], logged.by_uid[other]) for own, other in pairs]


def _ports(node: Node) -> list[tuple[str, int]]:
    return [(name, port) for name, port in node.ports if isinstance(port, int)]


def _is_scaling(graph: Graph, node: Node) -> bool:
    factor = graph.at(node, "B")
    return node.name == "mul" and factor is not None and factor.by_value


def _is_times_one(graph: Graph, node: Node) -> bool:
    factor = graph.at(node, "B")
    return _is_scaling(graph, node) and factor is not None and factor.value == 1


def _same_shape(own: GraphTensor, other: GraphTensor) -> bool:
    """A scalar, or a list of lengths, may have fewer axes."""
    if own.by_value or own.dtype in ("i32", "i64"):
        return own.shape == other.shape + (1,) * (len(own.shape) - len(other.shape))
    return own.shape == other.shape


def _stored_alike(own: GraphTensor, other: GraphTensor) -> bool:
    if (own.virtual, own.by_value) != (other.virtual, other.by_value):
        return False
    if own.virtual:
        return True
    if own.by_value:
        return other.dtype in ("f32", "i32", "i64")
    return own.dtype == other.dtype or (own.dtype, other.dtype) == ("i64", "i32")


def _same_work(node: Node, like: Node) -> bool:
    if node.operation != like.operation or _material_settings(node) != _material_settings(like):
        return False
    names = [name for name, _ in _ports(node)]
    return names == [name for name, _ in _ports(like)] and len(like.ports) == len(names)


def _material_settings(node: Node) -> dict[str, object]:
    return {name: value for name, value in node.settings if name not in _IMMATERIAL}
