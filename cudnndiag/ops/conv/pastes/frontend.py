"""cudnn-frontend: its log, and the JSON of a graph that ONNX Runtime and others print when it fails."""

from collections.abc import Iterator
from typing import Any

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.logs.numbers import numbers
from cudnndiag.logs.observed import Alarm, Described, Execution, Observed
from cudnndiag.logs.pastes.common import (
    GRAPH_START,
    LIST,
    around,
    first_status,
    frontend_graphs,
    knobs_in,
    pattern,
    report_failure,
)
from cudnndiag.logs.reader import Span
from cudnndiag.ops.conv.assemble import GivenTensor, assemble
from cudnndiag.ops.conv.conv import Conv, Fragment
from cudnndiag.ops.conv.names import FRONTEND_OPERATIONS
from cudnndiag.ops.conv.pastes.hints import pass_near

_TYPE = r"\[?\"?(\w{1,30})\"?\]?"
_EVENTS = pattern(
    rf"CUDNN_BACKEND_TENSOR_DESCRIPTOR : Datatype: {_TYPE} Id: (\d{{1,18}})[^\[]{{1,300}}{LIST} Str {LIST}"
    r"(?:[^\[]{1,300}?Alignment: (\d{1,4}))?"
    rf"|CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR : Datatype: {_TYPE} Mode: {_TYPE} Num Dimensions: \d"
    rf" PadLower {LIST} PadUpper {LIST} Dilation {LIST} Stride {LIST}"
    r"|Tag: (Conv\w{1,100})"
    r"|EXECUTION_PLAN_DESCRIPTOR : Conv\w{1,100}?_eng(\d{1,4})((?:_k\d{1,3}=-?\d{1,9}){0,20})"
    r"|(VARIANT_PACK_DESCRIPTOR : has)"
)
_ROLES = {str(ord(role)): role for role in "xwy"}  # the uids that PyTorch and XLA give
_FAILURE = pattern(r"CUDNN_FE failure \d{1,3}: (\w{1,60})|cuDNN Frontend error: ([^\n]{1,200})|cudnn frontend json")
_NODES = {
    "CONV_FPROP": ("fwd", "X", "W", "Y"),
    "CONV_DGRAD": ("dgrad", "DX", "W", "DY"),
    "CONV_WGRAD": ("wgrad", "X", "DW", "DY"),
}
_FARTHEST_GRAPH = 3000


def read(text: str, observed: Observed) -> Iterator[Span]:
    _log(text, observed)
    graphs = {start: _convolution_in(graph) for start, graph in frontend_graphs(text).items()}
    failed, end = set(), 0
    for match in _FAILURE.finditer(text):
        following = GRAPH_START.search(text, match.end(), match.end() + _FARTHEST_GRAPH)
        if match.start() < end:  # the introduction of a graph whose failure was read already
            continue
        graph = graphs.get(following.start()) if following else None
        context = around(text, match.span(), 1500, 600)
        described = graph or Described(Fragment(pass_=pass_near(context)))
        line_end = match.end() + len(text[match.end() : match.end() + 600].partition("\n")[0])
        # The frontend's numbers are its own, not cuDNN's statuses.
        said = match[1] or match[2]
        excerpt = text[match.start() : line_end]
        reason = f"cudnn-frontend reports {said}" if said else None
        report_failure(
            observed, described, first_status(excerpt), excerpt, reason=reason, api="graph", span=match.span()
        )
        if following:
            end = following.start()
            failed.add(end)
        yield match.start(), line_end
    for start, graph in graphs.items():
        if graph:
            observed.entry(graph)
        # Outside the frontend's own log, a graph is printed only when it has failed.
        if start not in failed and "[cudnn_frontend] INFO" not in text:
            observed.alarms["cudnn"] = Alarm("cudnn", text[start : start + 200].partition("\n")[0])


def _log(text: str, observed: Observed) -> None:
    tensors: dict[str, GivenTensor] = {}
    settings: dict[str, Any] = {}
    described: Described | None = None
    execution: Execution | None = None
    for match in _EVENTS.finditer(text) if "_DESCRIPTOR" in text else ():
        dtype, uid, shape, strides, alignment = match.group(1, 2, 3, 4, 5)
        compute, mode, pad, post_pad, dilation, stride = match.group(6, 7, 8, 9, 10, 11)
        tag, engine, choices = match.group(12, 13, 14)
        if uid:
            tensors[_ROLES.get(uid, uid)] = GivenTensor(numbers(shape), _dtype(dtype), numbers(strides))
            if _ROLES.get(uid) == "x":
                settings["alignment"] = int(alignment) if alignment and alignment != "16" else None
        elif compute:
            lists = {"pad": pad, "post_pad": post_pad, "dilation": dilation, "stride": stride}
            settings |= {name: numbers(values) for name, values in lists.items()}
            settings |= {"compute": _dtype(compute), "mode": "convolution" if mode.endswith("CONVOLUTION") else None}
        elif tag:
            pass_ = next((name for name, word in FRONTEND_OPERATIONS.items() if tag.startswith(word)), None)
            fused: dict[str, Any] = {}
            if "Add" in tag and pass_ == "fwd":
                fused = {"activation": "relu" if "Relu" in tag else "identity", "bias": True}
            described = assemble(
                *(tensors.get(role, GivenTensor()) for role in "xwy"), **settings, **fused, pass_=pass_, api="graph"
            )
            observed.entry(described)
            tensors, execution = {}, None
        elif engine and described:
            knobs = knobs_in(choices)
            conv = described.subject
            pinned = conv.through("graph", int(engine), knobs) if isinstance(conv, Conv) else conv
            execution = Execution(pinned, "graph", int(engine), knobs)
        elif execution and described:
            observed.entry(described).executions[execution] += 1


def _dtype(name: object) -> str | None:
    return dtype_named(str(name))


def _convolution_in(graph: dict[str, Any]) -> Described | None:
    """None where the JSON is cut off, or holds no convolution."""
    try:
        node = next(each for each in graph["nodes"] if each["tag"] in _NODES)
        pass_, *roles = _NODES[node["tag"]]
        names = node["inputs"] | node["outputs"]
        x, w, y = (_tensor(graph["tensors"][str(names[role])], graph["context"]) for role in roles)
        return assemble(
            x,
            w,
            y,
            pass_=pass_,
            api="graph",
            pad=numbers(node.get("pre_padding") or node.get("padding")),
            post_pad=numbers(node.get("post_padding")),
            stride=numbers(node["stride"]),
            dilation=numbers(node["dilation"]),
            compute=_dtype(node.get("compute_data_type")),
            mode="convolution" if node.get("math_mode") == "CONVOLUTION" else None,
        )
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError):
        return None


def _tensor(fields: dict[str, Any], context: dict[str, Any]) -> GivenTensor:
    dtype = context.get("io_data_type") if fields.get("is_virtual") else fields["data_type"]
    return GivenTensor(numbers(fields["dim"]), _dtype(dtype), numbers(fields["stride"]))
