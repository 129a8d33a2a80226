"""The graphs that `hunt` draws: fused products, norms, and paged, ragged and fp8 attention."""

from collections.abc import Mapping
from random import Random
from typing import Any

from cudnndiag.core.dtypes import ALL_DTYPES
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.tensor import Shape, packed_strides
from cudnndiag.graph.builder import GraphBuilder
from cudnndiag.graph.graph import Graph
from cudnndiag.ops.graph.attentions import DrawnAttention, graph_of

_FIRST_WITH_FP8 = 89
_HALVES = ("f16", "bf16")
_ACTIVATIONS = ("RELU", "TANH", "SIGMOID", "ELU", "GELU", "SOFTPLUS", "SWISH", "GELU_APPROX_TANH")
_WITH_SETTINGS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("RELU", {"lowerClipSlope": 0.25}),
    ("RELU", {"upperClip": 1.5}),
    ("ELU", {"alpha": 0.5}),
    ("SWISH", {"beta": 1.75}),
)
# Round and awkward sizes both come up, since kernels treat them differently.
_LENGTHS = (1, 2, 7, 16, 33, 63, 64, 65, 100, 127, 128, 129, 197, 256, 257, 384, 500, 577, 1025)
_WIDTHS = (16, 32, 48, 64, 80, 128, 144, 256, 528, 1024, 2064, 4096)


def _epilogue(random: Random, builder: GraphBuilder, x: int, dtype: str, into: int) -> None:
    shape = builder.tensors[x].shape
    for left in reversed(range(random.randint(1, 3))):
        result, kind = None if left else into, random.choice(("operand", "operand", "activation", "gradient"))
        if kind == "operand":
            part = tuple(random.choice((1, size, size)) for size in shape)
            other = builder.stored(f"operand {left}", random.choice((dtype, "f32")), part)
            x = builder.pointwise(random.choice(("ADD", "ADD", "MUL", "SUB", "MAX")), x, other, into=result)
        elif kind == "activation":
            name, settings = random.choice([*((name, {}) for name in _ACTIVATIONS), *_WITH_SETTINGS])
            x = builder.pointwise(f"{name}_FWD", x, into=result, scales=None, **settings)
        else:
            ports = {
                "X": builder.stored(f"input {left}", dtype, shape),
                "dY": x,
                "dX": result or builder.virtual(shape),
            }
            mode = f"CUDNN_POINTWISE_{random.choice(_ACTIVATIONS)}_BWD"
            builder.node("POINTWISE", ports, pointwiseMode=mode, mathPrec=ALL_DTYPES["f32"].cudnn)
            x = ports["dX"]


def _product(random: Random, dtype: str) -> Graph:
    builder, batch, m = GraphBuilder(), random.choice((1, 1, 2, 5)), random.choice(_LENGTHS)
    n, k, wide = random.choice(_WIDTHS[:-2]), random.choice(_WIDTHS), "bf16" if dtype == "e4m3" else dtype
    by_columns = dtype == "e4m3" or random.random() < 0.5
    a = builder.stored("a", dtype, (batch, m, k))
    b = builder.stored("b", dtype, (random.choice((1, batch)), k, n), (k * n, 1, k) if by_columns else None)
    product = builder.matmul(a, b, builder.virtual((batch, m, n)))
    if dtype == "e4m3":
        product = builder.pointwise("MUL", product, builder.stored("descale", "f32", (1, 1, 1)))
    c = builder.stored("c", random.choice((wide, wide, "f32")), (batch, m, n))
    _epilogue(random, builder, product, wide, c)
    return builder.finished().graph


def _norm(random: Random, dtype: str) -> Graph:
    mode, parameters = random.choice(("LAYER", "LAYER", "RMS", "RMS", "BATCH", "INSTANCE")), "f32"
    if mode in ("LAYER", "RMS"):
        shape: Shape = (random.choice(_LENGTHS), random.choice((*_WIDTHS, *_LENGTHS[2:])), 1, 1)
        of_statistics, parameters = (shape[0], 1, 1, 1), random.choice((dtype, "f32"))
    else:
        shape = (
            random.choice((2, 3, 16)),
            random.choice(_WIDTHS[:6]),
            random.choice((2, 7, 28)),
            random.choice((3, 14)),
        )
        of_statistics = (1 if mode == "BATCH" else shape[0], shape[1], 1, 1)
    builder, of_scale = GraphBuilder(), (1, shape[1], 1, 1)
    phase = random.choice(("TRAINING", "BACKWARD", "BACKWARD", "TRAINING" if mode == "BATCH" else "INFERENCE"))
    whole, per_channel = (
        (("X", "DY", "DX"), ("Scale", "DScale", "DBias")) if phase == "BACKWARD" else (("X", "Y"), ("Scale", "Bias"))
    )
    statistics = () if phase == "INFERENCE" else ("InvVariance",) if mode == "RMS" else ("Mean", "InvVariance")
    ports = {
        port: builder.stored(port, type_, sizes, packed_strides(sizes, "nhwc"))
        for names, type_, sizes in (
            (whole, dtype, shape),
            (per_channel, parameters, of_scale),
            (statistics, "f32", of_statistics),
        )
        for port in names
    }
    if phase == "BACKWARD":
        builder.node("NORM_BACKWARD", ports, mode=f"CUDNN_{mode}_NORM")
    else:
        ports["epsilonDesc"] = builder.scalar(random.choice((2.0**-17, 2.0**-4)))
        builder.node("NORM_FORWARD", ports, mode=f"CUDNN_{mode}_NORM", fmode=f"CUDNN_NORM_FWD_{phase}")
    return builder.finished().graph


def _attention(random: Random, dtype: str) -> Graph:
    kv_heads, queries = random.randint(1, 3), random.choice(_LENGTHS)
    kind = "fp8" if dtype == "e4m3" else random.choice(("paged", "ragged", "paged and ragged"))
    one_node, page = kind != "fp8" and random.random() < 0.3, random.choice((1, 16, 32, 64, 256))
    keys = max(queries, random.choice(_LENGTHS))
    attention = DrawnAttention(
        batch=random.randint(1, 5),
        heads=kv_heads * random.choice((1, 1, 2, 4)),
        kv_heads=kv_heads,
        queries=queries,
        keys=keys + -keys % page if "paged" in kind else keys,
        size=random.choice((32, 64, 64, 80, 128, 128, 256)),
        dtype=dtype,
        causal=not one_node and random.random() < 0.5,
        padded=kind != "fp8" or random.random() < 0.3,
        ragged="ragged" in kind,
        page=page if "paged" in kind else None,
        sink=kind != "fp8" and not one_node and random.random() < 0.25,
        stats=random.random() < 0.5,
        one_node=one_node,
    )
    return graph_of(attention).graph


def random_problem(random: Random, fixed: Mapping[str, object], environment: Environment) -> Graph:
    fp8 = ("e4m3",) if (environment.sm or 0) >= _FIRST_WITH_FP8 else ()
    draw, types = random.choice(
        ((_product, (*_HALVES, "f32", *fp8)), (_norm, (*_HALVES, "f32")), *[(_attention, _HALVES + fp8)] * 2)
    )
    return draw(random, random.choice(types))
