"""Which tensors each node writes, and whether a graph's nodes can be put in an order."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from cudnndiag.graph.graph import Graph, Node

_WRITTEN_PORTS = {
    "CONVOLUTION_BACKWARD_DATA": ("dX",),
    "CONVOLUTION_BACKWARD_FILTER": ("dW",),
    "POINTWISE": ("Y", "dX"),
    "MATMUL": ("matC",),
    "SDPA_FWD": ("O", "stats"),
    "SDPA_BWD": ("dQDesc", "dKDesc", "dVDesc"),
    "NORM_FORWARD": ("Y", "Mean", "InvVariance", "OutRunningMean", "OutRunningVar"),
    "NORM_BACKWARD": ("DX", "DScale", "DBias"),
    "GEN_STATS": ("Sum", "SqSum"),
    "BN_FINALIZE_STATISTICS": (
        "bnEqScale", "bnEqBias", "bnUpdatedRunningMean", "bnUpdatedRunningVar", "bnSavedMean", "bnSavedInvStd",
    ),
    "RESAMPLE_FWD": ("Y", "Idx"),
    "RESAMPLE_BWD": ("dX",),
    "CONCAT": ("outputDesc",),
    "BLOCK_SCALE_QUANTIZE": ("Y", "scale"),
    "MOE_GROUPED_MATMUL": ("output",),
}  # fmt: skip


def _uids(node: Node, written: bool) -> Iterator[int]:
    is_inference = node.setting("fmode") == "CUDNN_NORM_FWD_INFERENCE"  # it reads its mean and variance
    results = ("Y",) if is_inference else _WRITTEN_PORTS.get(node.operation, ("Y",))
    return node._replace(ports=tuple(port for port in node.ports if (port[0] in results) == written)).uids


def read_by(node: Node) -> Iterator[int]:
    return _uids(node, written=False)


def written_by(node: Node) -> Iterator[int]:
    return _uids(node, written=True)


def in_order(graph: Graph) -> list[Node]:
    """Each node after those whose results it reads. The graph must have no cycle."""
    makers = {uid: node for node in graph.nodes for uid in written_by(node)}
    sources = {node: [makers[uid] for uid in read_by(node) if makers.get(uid, node) != node] for node in graph.nodes}
    return list(TopologicalSorter(sources).static_order())


def cycle_in(graph: Graph) -> list[int]:
    """The uids of tensors that are each computed from the one before, and the first again. Empty if there are none."""
    sources: dict[int, set[int]] = {}
    for node in graph.nodes:
        read = set(read_by(node))
        for uid in written_by(node):
            in_place = {uid} if graph.by_uid[uid].on_device else set()  # cuDNN lets one node overwrite its input
            sources.setdefault(uid, set()).update(read - in_place)
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
