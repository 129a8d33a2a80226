"""cuDNN's attention nodes as steps. Each function takes a node's operands by port, and gives its results by port."""

import math

from cudnndiag.graph.graph import Node
from cudnndiag.ops.graph.reference.norms import Ports, Shapes
from cudnndiag.ops.graph.reference.products import matmul
from cudnndiag.ops.graph.reference.steps import Step, cast, padded, pointwise, reduced, shortened, transposed


def log_sum(scores: Step, sink: Step | None = None) -> Step:
    """The logarithm of each row's sum of exponentials, which cuDNN calls the statistics."""
    rows = padded(scores.shape[:3])
    highest = reduced("MAX", scores, rows)
    total = reduced("ADD", pointwise("EXP", scores - highest), rows)
    return highest + pointwise("LOG", total + pointwise("EXP", sink - highest) if sink else total)


def forward(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    queries, keys = given.get("seqLenQ"), given.get("seqLenKV")
    scores = matmul(given["Q"], transposed(given["K"]), lengths=(queries, None, None)) * given.get("scale", 1)
    scores = shortened(scores, 3, keys, -math.inf)
    stats = log_sum(scores)
    return {"stats": stats, "O": matmul(pointwise("EXP", scores - stats), given["V"], lengths=(None, None, keys))}


def forward_of_backward(given: Ports) -> dict[str, Step]:
    scores = matmul(given["qDesc"], transposed(given["kDesc"])) * given.get("scaleDesc", 1)
    return {
        "statsDesc": log_sum(scores),
        "oDesc": matmul(pointwise("EXP", scores - given["statsDesc"]), given["vDesc"]),
    }


def backward(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    q, k, v, gradient, scale = (
        given["qDesc"],
        given["kDesc"],
        given["vDesc"],
        given["dODesc"],
        given.get("scaleDesc", 1),
    )
    weights = pointwise("EXP", matmul(q, transposed(k)) * scale - given["statsDesc"])
    row_sums = reduced("ADD", gradient * given["oDesc"], padded(q.shape[:3]))
    of_scores = (matmul(gradient, transposed(v)) - row_sums) * weights * scale
    return {
        "dQDesc": matmul(of_scores, k),
        "dKDesc": reduced("ADD", cast(matmul(transposed(of_scores), q), q.dtype), k.shape),
        "dVDesc": reduced("ADD", cast(matmul(transposed(weights), gradient), q.dtype), v.shape),
    }
