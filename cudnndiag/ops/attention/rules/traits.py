"""What the conditions in data/known_faults.toml can ask of an attention, from flags or from a logged graph."""

from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.core.faults.conditions import Traits
from cudnndiag.graph.graph import Graph, GraphTensor, Node, Setting
from cudnndiag.ops.attention.anatomy import SINGLE_NODES, Anatomy, anatomy_of, makers
from cudnndiag.ops.attention.attention import Attention, BeyondFlags, Sketch

_ROWS_OF_A_TILE = 16
_BLOCK = 128  # of keys
_PRECISIONS = {"f16": "16-bit", "bf16": "16-bit", "e4m3": "fp8", "e5m2": "fp8"}
_OF_A_DIAGONAL = ("cmp ge", "diagonal band mask")  # padding compares with "cmp lt", and a window with "cmp gt"


class _Traits(NamedTuple):
    """None where the input does not show it, which meets no condition."""

    pass_: str | None
    precision: str | None  # "16-bit", "f32", "fp8" or "mxfp8"
    output_dtype: str | None = None
    queries: int | None = None
    keys: int | None = None
    head_dim: int | None = None
    value_dim: int | None = None
    group: int | None = None  # the query heads that share one head of keys
    causal: bool | None = None
    bottom_right: bool | None = None
    window: bool | None = None
    padded: bool | None = None
    masked: bool | None = None  # by a diagonal, a window or lengths; a bias does not count
    item_without_keys: bool | None = None
    bias_rows: int | None = None
    bias_dtype: str | None = None
    dropout: bool | None = None
    stats: bool | None = None
    deterministic: bool | None = None
    # No flag gives these.
    one_node: bool = False
    block_mask: bool = False
    sink: bool = False
    paged: bool = False
    packed_queries: bool = False
    packed_keys: bool = False
    packed_stats: bool = False
    row_maxima: bool = False  # it stores the largest score of each row


def traits_of(subject: Attention | Sketch) -> Traits:
    graph = subject.form if isinstance(subject, BeyondFlags) else None
    if isinstance(subject, Attention):
        traits = _of_flags(subject)
    elif graph and (anatomy := anatomy_of(graph)):
        traits = _of_graph(graph, anatomy)
    else:
        traits = _Traits(subject.pass_, _precision(subject.dtype))
    keys = traits.keys
    return traits._asdict() | {
        "pass": traits.pass_,
        "last_block": None if keys is None else {0: "full", _BLOCK // 2: "half"}.get(keys % _BLOCK, "other"),
        "queries_left_over": None if traits.queries is None else traits.queries % _ROWS_OF_A_TILE,
        "equal_lengths": None if keys is None else keys == traits.queries,
        "equal_head_sizes": None if traits.head_dim is None else traits.head_dim == traits.value_dim,
    }


def _precision(dtype: str | None) -> str | None:
    return dtype and _PRECISIONS.get(dtype, dtype)


def _of_flags(attention: Attention) -> _Traits:
    causal = attention.mask != "none"
    return _Traits(
        attention.pass_,
        _precision(attention.dtype),
        output_dtype=attention.dtype,
        queries=attention.length,
        keys=attention.kv_length,
        head_dim=attention.head_dim,
        value_dim=attention.value_dim,
        group=attention.heads // max(attention.kv_heads, 1),
        causal=causal,
        bottom_right=attention.mask == "causal-bottom-right",
        window=bool(attention.window),
        padded=attention.padded,
        masked=causal or bool(attention.window) or attention.padded,
        item_without_keys=0 in (attention.kv_lengths or ()),
        bias_rows=attention.bias[2] if attention.bias else None,
        bias_dtype=attention.tensor("bias").dtype if attention.bias else None,
        dropout=bool(attention.dropout),
        stats=attention.stats,
        deterministic=attention.deterministic,
    )


def _of_graph(graph: Graph, anatomy: Anatomy) -> _Traits:
    parts, (q, k, v) = anatomy.parts, map(anatomy.shape, "qkv")
    names = {name for node in graph.nodes for name in _names_in(node)}
    dtypes = {tensor.dtype for tensor in graph.tensors}
    causal, padded = not names.isdisjoint(_OF_A_DIAGONAL), "kv_lengths" in parts
    sink_node = _sink_node(graph, q[1])
    # The backward pass does not write the statistics, but takes them from the sink.
    stats = parts.get("stats") or (graph.at(sink_node, "B") if sink_node and anatomy.pass_ == "bwd" else None)
    stats = stats or _at_any(graph, "statsDesc")
    page_table = _at_any(graph, "pageTableK")
    return _Traits(
        anatomy.pass_,
        "mxfp8" if "e8m0" in dtypes else _precision(parts["q"].dtype),
        output_dtype=_output_dtype(graph, anatomy),
        queries=q[2],
        # Beside a table of pages, k is the pool, and its third size is that of one page.
        keys=k[2] * page_table.shape[2] if page_table and len(page_table.shape) == 4 else k[2],
        head_dim=q[3],
        value_dim=v[3],
        group=q[1] // max(k[1], 1),
        causal=causal,
        window="cmp gt" in names,
        padded=padded,
        masked=causal or padded or "binary select" in names,
        bias_rows=anatomy.shape("bias")[2] if "bias" in parts else None,
        bias_dtype=parts["bias"].dtype if "bias" in parts else None,
        dropout="rng" in names or "dropoutSeed" in names,
        stats=stats is not None,
        deterministic=not anatomy.sums_dq,
        one_node=any(node.operation in SINGLE_NODES for node in graph.nodes),
        block_mask="blockMask" in names,
        sink=sink_node is not None or not names.isdisjoint(("sink", "sinkDesc")),
        paged=page_table is not None or "paged cache load" in names,
        packed_queries=_is_packed(parts["q"]),
        packed_keys=_is_packed(parts["k"]),
        packed_stats=_is_packed(stats),
        row_maxima=any(
            each.on_device for node in graph.nodes if node.name == "reduction max" and (each := graph.at(node, "Y"))
        ),
    )


def _names_in(node: Node) -> Iterator[str]:
    """Its own, its ports', and those in what a single node of attention nests: its softmax and its masks."""
    yield node.name
    yield from (name for name, _ in node.ports)
    if node.operation in SINGLE_NODES:
        yield from _nested_names(node.settings)


def _nested_names(setting: Setting) -> Iterator[str]:
    if isinstance(setting, tuple):
        for each in setting:
            yield from _nested_names(each)
    elif isinstance(setting, str):
        # A nested node is named by cuDNN's constants, which `Node.name` shortens in this way.
        bare = setting.removeprefix("CUDNN_POINTWISE_").removeprefix("CUDNN_BACKEND_OPERATION_")
        yield bare.removesuffix("_DESCRIPTOR").lower().replace("_", " ")


def _at_any(graph: Graph, port: str) -> GraphTensor | None:
    return next(filter(None, (graph.at(node, port) for node in graph.nodes)), None)


def _is_packed(tensor: GraphTensor | None) -> bool:
    return tensor is not None and tensor.ragged_offset is not None


def _sink_node(graph: Graph, heads: int) -> Node | None:
    """A sink is one stored score for each head, from which both passes subtract. Alibi's slopes are multiplied."""
    for node in graph.nodes:
        minuend = graph.at(node, "X") if node.name == "sub" else None
        if minuend and minuend.on_device and minuend.shape == (1, heads, 1, 1):
            return node
    return None


def _output_dtype(graph: Graph, anatomy: Anatomy) -> str | None:
    """In fp8 the last product is scaled before it is stored."""
    product = anatomy.parts.get("o")
    if product is None:
        return None
    written = (graph.by_uid[uid] for uid in makers(graph))
    return next((each.dtype for each in written if each.on_device and each.shape == product.shape), None)
