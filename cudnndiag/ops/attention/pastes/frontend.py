"""The JSON of a graph, which NVIDIA's frontend prints in its log and which programs print when it fails."""

import json
import re
from itertools import pairwise
from typing import Any

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.logs.observed import Described
from cudnndiag.ops.attention.attention import Sketch, dense_strides
from cudnndiag.ops.attention.pastes.assemble import assembled, shape_of
from cudnndiag.ops.attention.recognise import layout_of

_GRAPH = re.compile(r'\{\s{0,80}"context"\s{0,80}:')
_LONGEST = 200_000
_PLAIN_PORTS = {
    "Q", "K", "V", "O", "dO", "Stats", "Attn_scale", "Bias", "SEQ_LEN_Q", "SEQ_LEN_KV", "Seed", "Offset", "dQ", "dK",
    "dV",
}  # fmt: skip


def graphs_in(text: str) -> dict[int, Described | None]:
    """By where each starts. None for one that is no attention, or is cut off."""
    starts = [match.start() for match in _GRAPH.finditer(text)]
    return {start: _graph(text[start : min(end, start + _LONGEST)]) for start, end in pairwise([*starts, len(text)])}


def _graph(piece: str) -> Described | None:
    if "SDPA" not in piece:
        return None
    try:
        # A wrap or a copy from a terminal may have broken its lines anywhere.
        graph, _ = json.JSONDecoder().raw_decode(piece.replace("\n", ""))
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
    scale, pass_ = node.get("attn_scale_value"), "bwd" if backward else "fwd"
    return assembled(
        Sketch(q, None if paged else k, None if paged else v, pass_, dtype_named(dtype) or dtype[:20].lower()),
        plain=plain,
        padded=bool(node.get("padding_mask")),
        scale=float(scale) if isinstance(scale, int | float) else None if scale or "Attn_scale" in names else 1.0,
        layout=layout_of(q, shape_of(tensors["Q"]["stride"])),
        mask="none" if not causal else "causal-bottom-right" if from_the_end else "causal",
        window=int(window) if window else None,
        bias=bias_shape,
        bias_strides=bias_strides if bias_shape and bias_strides != dense_strides(bias_shape) else None,
        dropout=round(float(node.get("dropout_probability") or 0), 6),
        deterministic=backward and bool(node.get("is_deterministic_algorithm")),
        stats=not backward and "Stats" in used,
    )
