"""The attention in the JSON of a graph of NVIDIA's frontend."""

from typing import Any

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.logs.observed import Described
from cudnndiag.logs.pastes.common import frontend_graphs
from cudnndiag.ops.attention.attention import Sketch, dense_strides
from cudnndiag.ops.attention.pastes.assemble import assembled, shape_of
from cudnndiag.ops.attention.recognise import layout_of

_PLAIN_PORTS = {
    "Q", "K", "V", "O", "dO", "Stats", "Attn_scale", "Bias", "SEQ_LEN_Q", "SEQ_LEN_KV", "Seed", "Offset", "dQ", "dK",
    "dV",
}  # fmt: skip


def graphs_in(text: str) -> dict[int, Described | None]:
    """By where each starts. None for one that is no attention, or is cut off."""
    return {start: _attention_in(graph) for start, graph in frontend_graphs(text).items()}


def _attention_in(graph: dict[str, Any]) -> Described | None:
    try:
        return _described(graph, next(each for each in graph["nodes"] if each["tag"].startswith("SDPA")))
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError, OverflowError):
        return None


def _described(graph: dict[str, Any], node: dict[str, Any]) -> Described:
    names = {port: name for port, name in (dict(node["inputs"]) | dict(node["outputs"])).items() if name is not None}
    tensors = {port: graph["tensors"][str(name)] for port, name in names.items() if str(name) in graph["tensors"]}
    used = {port for port in names if not tensors.get(port, {}).get("is_virtual")}
    q, k, v = (shape_of(tensors[port]["dim"]) for port in "QKV")
    dtype = str(tensors["Q"].get("data_type") or graph["context"]["io_data_type"])
    backward, bias = "BWD" in node["tag"], tensors.get("Bias")
    from_the_end = node.get("causal_mask_bottom_right") or node.get("diagonal_alignment") == "BOTTOM_RIGHT"
    causal = node.get("causal_mask") or node.get("causal_mask_bottom_right") or node.get("right_bound") == 0
    window = node.get("left_bound") or node.get("sliding_window_length")
    plain = (
        len(graph["nodes"]) == 1
        and used <= _PLAIN_PORTS
        and not (node.get("alibi_mask") or node.get("right_bound") or (window and from_the_end and not causal))
        and not any("ragged" in field and value for each in tensors.values() for field, value in each.items())
    )
    paged = any(port.startswith("Page") for port in used)
    bias_shape, bias_strides = (shape_of(bias[field]) if bias else None for field in ("dim", "stride"))
    pass_ = "bwd" if backward else "fwd"
    causal_mask = "causal-bottom-right" if from_the_end else "causal"
    return assembled(
        Sketch(q, None if paged else k, None if paged else v, pass_, dtype_named(dtype) or dtype[:20].lower()),
        plain=plain,
        padded=bool(node.get("padding_mask")),
        scale=_scale(node.get("attn_scale_value"), is_a_tensor="Attn_scale" in names),
        layout=layout_of(q, shape_of(tensors["Q"]["stride"])),
        mask=causal_mask if causal else "none",
        window=int(window) if window else None,
        bias=bias_shape,
        bias_strides=bias_strides if bias_shape and bias_strides != dense_strides(bias_shape) else None,
        dropout=round(float(node.get("dropout_probability") or 0), 6),
        deterministic=backward and bool(node.get("is_deterministic_algorithm")),
        stats=not backward and "Stats" in used,
    )


def _scale(value: object, is_a_tensor: bool) -> float | None:
    """None where there is one whose value is not shown."""
    if isinstance(value, int | float):
        return float(value)
    return None if value or is_a_tensor else 1.0
