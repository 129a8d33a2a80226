"""Finds the parts of an attention in a logged graph, whatever else the graph holds."""

from collections.abc import Iterable
from typing import NamedTuple

from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import Graph, GraphTensor, Node, swapped

RESULT_PORTS = ("Y", "matC", "O", "stats", "dQDesc", "dKDesc", "dVDesc")
SINGLE_NODES = {
    "SDPA_FWD": ("fwd", {"q": "Q", "k": "K", "v": "V", "o": "O", "stats": "stats", "kv_lengths": "seqLenKV"}),
    "SDPA_BWD": ("bwd", {"q": "qDesc", "k": "kDesc", "v": "vDesc", "dq": "dQDesc", "dk": "dKDesc", "dv": "dVDesc"}),
}
_MOST_NODES = 250  # the most that cuDNN takes
_MATMULS = {2: "fwd", 5: "bwd"}


class Anatomy(NamedTuple):
    pass_: str
    parts: dict[str, GraphTensor]  # by role
    transposed: tuple[str, ...] = ()  # the roles that the graph holds with their last two axes exchanged
    sums_dq: bool = False  # dq goes through a tensor of sums, so the pass is not deterministic

    def shape(self, role: str) -> Shape:
        return self.logical(role, self.parts[role].shape)

    def logical(self, role: str, numbers: Shape) -> Shape:
        return swapped(numbers) if role in self.transposed else numbers


def makers(graph: Graph) -> dict[int, Node]:
    """The node that writes each tensor."""
    return {uid: node for node in graph.nodes for port in RESULT_PORTS if (uid := node.port(port)) is not None}


def anatomy_of(graph: Graph) -> Anatomy | None:
    """None where the graph is no attention."""
    if len(graph.nodes) > _MOST_NODES:
        return None
    found = _single(graph) or _Composite(graph).anatomy()
    if found is None or any(role not in found.parts for role in "qkv"):
        return None
    if any(len(each.shape) != 4 for role, each in found.parts.items() if role != "kv_lengths"):
        return None
    return found


def _present(parts: Iterable[tuple[str, GraphTensor | None]]) -> dict[str, GraphTensor]:
    return {role: tensor for role, tensor in parts if tensor is not None}


def _single(graph: Graph) -> Anatomy | None:
    for node in graph.nodes:
        if node.operation in SINGLE_NODES:
            pass_, ports = SINGLE_NODES[node.operation]
            return Anatomy(pass_, _present((role, graph.at(node, port)) for role, port in ports.items()), sums_dq=True)
    return None


class _Composite:
    """A product of q and k, a softmax, and the products that use its weights."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, makers(graph)
        self._matmuls = [node for node in graph.nodes if node.operation == "MATMUL"]

    def anatomy(self) -> Anatomy | None:
        pass_ = _MATMULS.get(len(self._matmuls))
        if pass_ is None:
            return None
        for softmax in self._graph.nodes:
            if softmax.name not in ("exp", "softmax"):
                continue
            before = self._before(softmax)
            first = [node for node in self._matmuls if node in before]
            if len(first) != 1:
                continue
            after = [node for node in self._matmuls if softmax in self._before(node)]
            if after:
                ports = {"q": "matA", "k": "matB", "kv_lengths": "nOverride"}
                parts = _present((role, self._graph.at(first[0], port)) for role, port in ports.items())
                parts |= self._bias(before)
                return self._forward(parts, after[0]) if pass_ == "fwd" else self._backward(parts, first[0], after)
        return None

    def _before(self, node: Node) -> set[Node]:
        found, waiting = set[Node](), [node]
        while waiting:
            new = {self._makers[uid] for uid in waiting.pop().uids if uid in self._makers} - found - {node}
            found |= new
            waiting += new
        return found

    def _bias(self, nodes: set[Node]) -> dict[str, GraphTensor]:
        terms = (self._graph.at(node, "B") for node in self._graph.nodes if node.name == "add" and node in nodes)
        biases = [term for term in terms if term and term.on_device and term.dtype != "i32"]
        # Of several, the one with the fewest rows, since a single row is what cuDNN gets wrong.
        return _present([("bias", min(biases, key=lambda term: term.shape[2:3], default=None))])

    def _forward(self, parts: dict[str, GraphTensor], last: Node) -> Anatomy | None:
        graph = self._graph
        if not any(node.name in ("reduction add", "softmax") for node in self._before(last)):
            return None
        sums = (graph.at(node, "Y") for node in graph.nodes if node.name == "add")
        parts |= _present(("stats", each) for each in sums if each and each.on_device)
        parts |= _present((("v", graph.at(last, "matB")), ("o", graph.at(last, "matC"))))
        return Anatomy("fwd", parts, ("k",))

    def _backward(self, parts: dict[str, GraphTensor], first: Node, after: list[Node]) -> Anatomy | None:
        of_weights = next((node for node in self._matmuls if node != first and node not in after), None)
        if of_weights is None:
            return None
        parts |= _present([("v", self._graph.at(of_weights, "matB"))])
        roles = {of_weights.port("matA"): "dv", first.port("matA"): "dk"}
        sums_dq = False
        for node in after:
            role, product = roles.get(node.port("matB"), "dq"), node.port("matC")
            # The product is the gradient itself, or is cast or summed over a group of heads.
            last = next((each for each in self._graph.nodes if each.port("X") == product), None)
            parts |= _present([(role, self._graph.at(last, "Y") if last else self._graph.at(node, "matC"))])
            sums_dq |= role == "dq" and last is not None
        return Anatomy("bwd", parts, ("k", "v"), sums_dq)
