"""Writes a `Graph` as C, by the table in `nodes.py`. The calls are those that `device/lowering.py` makes."""

import math
from collections.abc import Iterator, Mapping

from cudnndiag.core.cudnn.engine_names import KNOB_PREFIX, KNOBS, knob_number
from cudnndiag.core.errors import InputError
from cudnndiag.core.resources import data_of
from cudnndiag.core.words import listing
from cudnndiag.graph.elements import bits_of, cudnn_name_of
from cudnndiag.graph.graph import Graph, GraphTensor, Node
from cudnndiag.graph.nodes import RECIPES, Settings, not_lowerable, settings_of

_C_TYPES = {
    "INT64": "int64_t",
    "FLOAT": "float",
    "DOUBLE": "double",
    "BOOLEAN": "char",
    "DATA_TYPE": "cudnnDataType_t",
    "POINTWISE_MODE": "cudnnPointwiseMode_t",
    "REDUCTION_OPERATOR_TYPE": "cudnnReduceTensorOp_t",
    "RNG_DISTRIBUTION": "cudnnRngDistribution_t",
}
_MOST_AXES = 8


def support() -> str:
    """The types and functions that `definition` builds on, and those that plan and run a graph."""
    return (data_of("graph") / "backend.c.in").read_text(encoding="utf-8")


def definition(name: str, graph: Graph, roles: Mapping[str, int], insists: bool = False) -> str:
    """A `Graph` of that name in C. Unless it `insists`, the heuristics stand in for an engine that is not offered."""
    unknown = not_lowerable(graph) or [
        f"the tensor {tensor.uid}"
        for tensor in graph.tensors
        if tensor.ragged_offset is not None or tensor.vector_count != 1 or len(tensor.shape) > _MOST_AXES
    ]
    if unknown:
        raise InputError(f"--repro c cannot write {listing(unknown)}.")
    named = {uid: role for role, uid in roles.items()}
    knobs = "".join(
        f"{{{KNOB_PREFIX + knob if knob in KNOBS else knob_number(knob)}, {value}}}, " for knob, value in graph.knobs
    )
    engine = -1 if graph.engine is None else graph.engine
    lines = [
        f"static Tensor {name}_tensors[] = {{",
        *(f"    {_tensor(tensor, named.get(tensor.uid, ''))}," for tensor in graph.tensors),
        "};",
        "",
        f"static void {name}_nodes(const Graph *g, Descriptor *nodes) {{",
        "    Descriptor d;",
        *(f"    {line}" for place, node in enumerate(graph.nodes) for line in _node(node, place)),
        "}",
        "",
        f"static const Graph {name} = {{{name}_tensors, {len(graph.tensors)}, {name}_nodes, {len(graph.nodes)}, "
        f"{engine}, {int(insists)}, {{{knobs}{{-1, 0}}}}}};",
    ]
    return "\n".join(lines)


def literal(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(literal, value))
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
    if isinstance(value, str) and not value.isidentifier():  # a log's text must not become code
        raise InputError(f"--repro c cannot write the setting {value!r}.")
    return str(int(value) if isinstance(value, bool) else value)


def _tensor(tensor: GraphTensor, role: str) -> str:
    place = "VIRTUAL" if tensor.virtual else "BY_VALUE" if tensor.by_value else "ON_DEVICE"
    return (
        f'{{{tensor.uid}, "{role}", {place}, {cudnn_name_of(tensor.dtype)}, {-(-bits_of(tensor.dtype) // 8)}, '
        f"{len(tensor.shape)}, {{{literal(tensor.shape)}}}, {{{literal(tensor.strides)}}}, {tensor.span}, "
        f"{tensor.alignment}, {tensor.offset}, {literal(tensor.reordering)}, {literal(float(tensor.value or 0))}}}"
    )


def _node(node: Node, place: int) -> Iterator[str]:
    recipe = RECIPES[node.operation]
    prefix, made = f"OPERATION_{recipe.prefix}", f"nodes[{place}]"
    yield f"{made} = d = create(CUDNN_BACKEND_OPERATION_{node.operation}_DESCRIPTOR);"
    yield from _settings(node, prefix, recipe.settings)
    for name, port in node.ports:
        tensors = ", ".join(f"tensor(g, {uid})" for uid in ((port,) if isinstance(port, int) else port))
        yield f"LINK(d, {prefix}_{recipe.ports[name]}, {tensors});"
    if function := recipe.function:
        yield f"d = create(CUDNN_BACKEND_{function.name}_DESCRIPTOR);"
        yield from _settings(node, function.name, function.settings)
        yield f"LINK({made}, {prefix}_{function.attribute}, finalized(d));"
    yield f"finalized({made}); /* {node.name} */"


def _settings(node: Node, prefix: str, table: Settings) -> Iterator[str]:
    scale = "DOUBLE" if node.setting("mathPrec") == "CUDNN_DATA_DOUBLE" else "FLOAT"
    for name, value in settings_of(node).items():
        if name in table:
            attribute, type_ = table[name]
            type_ = scale if type_ == "SCALE" else type_
            if type_ not in _C_TYPES:
                raise InputError(f"--repro c cannot write {name} of the node {node.name}.")
            yield f"SET(d, {prefix}_{attribute}, {type_}, {_C_TYPES[type_]}, {literal(value)});"
