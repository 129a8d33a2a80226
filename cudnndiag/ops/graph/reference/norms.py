"""Norms as steps. Each function takes a node's operands by port, and gives its results by port."""

import math
from collections.abc import Mapping

from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import Node
from cudnndiag.ops.graph.inputs import EPSILON
from cudnndiag.ops.graph.reference.steps import ONE, NoReferenceError, Step, mean, padded, pointwise, reduced

Ports = Mapping[str, Step]
Shapes = Mapping[str, Shape]


def _of_statistics(node: Node, shapes: Shapes) -> Shape:
    """Their shape, which says what is normalised together."""
    mode, x = str(node.setting("mode")), shapes["X"]
    if mode == "CUDNN_GROUP_NORM":
        raise NoReferenceError("a group norm")
    if "InvVariance" in shapes:
        return shapes["InvVariance"]
    if mode in ("CUDNN_BATCH_NORM", "CUDNN_INSTANCE_NORM"):
        return padded((1 if mode == "CUDNN_BATCH_NORM" else x[0], x[1]))
    if mode == "CUDNN_ADA_LAYER_NORM":
        return padded(x[:2])
    scale = shapes.get("Scale", ONE)
    if scale == ONE:
        raise NoReferenceError("a norm that does not show its axes")
    return padded(x[: next(axis for axis, size in enumerate(scale) if size > 1)])


def _is_centred(node: Node) -> bool:
    return bool(node.setting("mode") != "CUDNN_RMS_NORM")


def statistics(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    """The variance is a difference of two means, so that its bound holds for kernels that compute it that way."""
    x, shape = given["X"], _of_statistics(node, shapes)
    found = {"Mean": mean(x, shape)} if _is_centred(node) else {}
    squares = mean(x * x, shape)
    found["variance"] = squares - found["Mean"] * found["Mean"] if found else squares
    return found | {"InvVariance": pointwise("RSQRT", found["variance"] + given.get("epsilonDesc", EPSILON))}


def _normalised(x: Step, found: Ports) -> Step:
    """The mean is scaled apart from x, as kernels do that fold it into the bias."""
    scaled = x * found["InvVariance"]
    return scaled - found["Mean"] * found["InvVariance"] if "Mean" in found else scaled


def _running(before: Step, now: Step, factor: Step) -> Step:
    return before - before * factor + now * factor


def forward(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    found = dict(given) if "InvVariance" in given else statistics(node, given, shapes)
    y = _normalised(given["X"], found) * given.get("Scale", 1)
    found["Y"] = y + given["Bias"] if "Bias" in given else y
    if "InRunningMean" in given:
        count, factor = math.prod(shapes["X"]) // math.prod(found["Mean"].shape), given["expavgfactorDesc"]
        found["OutRunningMean"] = _running(given["InRunningMean"], found["Mean"], factor)
        found["OutRunningVar"] = _running(given["InRunningVar"], found["variance"] * count / (count - 1), factor)
    return found


def backward(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    found = given if "InvVariance" in given else statistics(node, given, shapes)
    shape, normalised = found["InvVariance"].shape, _normalised(given["X"], found)
    gradient = given["DY"] * given.get("Scale", 1)
    projected = gradient - normalised * mean(gradient * normalised, shape)
    terms = {"DScale": given["DY"] * normalised, "DBias": given["DY"]}
    results = {port: reduced("ADD", each, shapes[port]) for port, each in terms.items() if port in shapes}
    return results | {
        "DX": (projected - mean(gradient, shape) if _is_centred(node) else projected) * found["InvVariance"]
    }


def sums(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    x = given["X"]
    return {"Sum": reduced("ADD", x, shapes["Sum"]), "SqSum": reduced("ADD", x * x, shapes["SqSum"])}


def from_sums(node: Node, given: Ports, shapes: Shapes) -> dict[str, Step]:
    """A batch norm's scale and bias, with its statistics folded in."""
    found: dict[str, Step] = {}
    if "ySum" in given:
        count = given["accumCntValTensor"]
        centre = given["ySum"] / count
        variance = given["ySqSum"] / count - centre * centre
        if "bnPrevRunningMean" in given:
            factor = given["expAverageFactorValTensor"]
            found["bnUpdatedRunningMean"] = _running(given["bnPrevRunningMean"], centre, factor)
            found["bnUpdatedRunningVar"] = _running(given["bnPrevRunningVar"], variance * count / (count - 1), factor)
    else:
        centre, variance = given["bnPrevRunningMean"], given["bnPrevRunningVar"]
    inverse = pointwise("RSQRT", variance + given["epsilonValTensor"])
    scale = given["bnScale"] * inverse
    return found | {
        "bnSavedMean": centre,
        "bnSavedInvStd": inverse,
        "bnEqScale": scale,
        "bnEqBias": given["bnBias"] - centre * scale,
    }
