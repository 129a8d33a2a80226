"""Which attentions a row of data/known_faults.toml is about."""

from collections.abc import Callable
from typing import NamedTuple

from cudnndiag.graph.graph import Graph
from cudnndiag.ops.attention.anatomy import anatomy_of
from cudnndiag.ops.attention.attention import Attention, Sketch, Unverifiable

_BLOCK = 128  # of keys


class _Backward(NamedTuple):
    """What the faults depend on. Any backward pass has these, whatever other nodes its graph holds."""

    queries: int
    keys: int
    bias_rows: int | None
    masked: bool
    deterministic: bool


_CONDITIONS: dict[str, Callable[[_Backward], bool]] = {
    "bias-of-one-query": lambda each: each.bias_rows == 1 < each.queries,
    "half-a-block-of-keys": lambda each: (
        not each.masked and each.keys % _BLOCK == _BLOCK // 2 and not each.deterministic
    ),
    "one-query": lambda each: not each.masked and each.queries == 1 and each.keys % _BLOCK == 0,
}


def meets(subject: Attention | Sketch, condition: str) -> bool:
    backward = _backward(subject) if subject.pass_ == "bwd" else None
    return backward is not None and _CONDITIONS[condition](backward)


def _backward(subject: Attention | Sketch) -> _Backward | None:
    if isinstance(subject, Attention):
        masked = subject.mask != "none" or bool(subject.window) or subject.padded
        bias_rows = subject.bias[2] if subject.bias else None
        return _Backward(subject.length, subject.kv_length, bias_rows, masked, subject.deterministic)
    graph = subject.form if isinstance(subject, Unverifiable) else None
    if not isinstance(graph, Graph) or (anatomy := anatomy_of(graph)) is None:
        return None
    masked = "kv_lengths" in anatomy.parts or any(node.name == "binary select" for node in graph.nodes)
    bias_rows = anatomy.shape("bias")[2] if "bias" in anatomy.parts else None
    return _Backward(anatomy.shape("q")[2], anatomy.shape("k")[2], bias_rows, masked, not anatomy.sums_dq)
