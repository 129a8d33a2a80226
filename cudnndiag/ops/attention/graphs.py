"""The graphs that NVIDIA's frontend 1.18 gives to cuDNN 9 for an attention. cuDNN recognises them by their pattern."""

import math
import struct
from collections.abc import Iterator

from cudnndiag.core.dtypes import LOWEST_F32
from cudnndiag.graph.builder import GraphBuilder
from cudnndiag.graph.graph import GraphWithRoles, swapped
from cudnndiag.ops.attention.attention import Attention

_FIRST_WITH_INFINITY = 91000
_FIRST_WITH_ONE_NODE = 91301
_FIRST_WITH_PADDING_IN_ONE_NODE = 91500
_LAST_WITH_RAGGED_TILE_FAULT = 91500
_TILE = 128


def graph_of(attention: Attention, version: int, dump_mask: bool = False) -> GraphWithRoles:
    """With `dump_mask`, the forward graph also writes dropout's mask, under the role "kept".

    Tensors on the device that have no role are scratch space.
    """
    if attention.graph and not dump_mask:
        return GraphWithRoles(attention.graph, dict(attention.roles)).pinned(attention.engine, attention.knobs)
    frontend = _Frontend(attention, version)
    if attention.pass_ == "bwd":
        frontend.backward()
    elif frontend.fits_one_node:
        frontend.one_node()
    else:
        frontend.forward(dump_mask)
    return frontend.builder.finished().pinned(attention.engine, attention.knobs)


def mask_graph_of(attention: Attention, version: int) -> GraphWithRoles:
    """A forward pass that writes dropout's mask. cuDNN draws the same mask in both passes, from the seed and offset."""
    return graph_of(attention.but(pass_="fwd", stats=False, bias=None).unpinned(), version, dump_mask=True)


def _as_f32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


class _Frontend:
    def __init__(self, attention: Attention, version: int) -> None:
        self._attention, self._version, self.builder = attention, version, GraphBuilder()
        self._queries: int | None = None
        self._keys: int | None = None
        # Older backward kernels read past the last key, so the frontend always gives them lengths.
        ragged_tile = attention.kv_length % _TILE and version <= _LAST_WITH_RAGGED_TILE_FAULT
        if attention.padded or (attention.pass_ == "bwd" and ragged_tile):
            self._queries, self._keys = (
                self.builder.stored(role, "i32", (attention.batch, 1, 1, 1)) for role in ("query_lengths", "kv_lengths")
            )
        self._scale = self.builder.scalar(attention.effective_scale)

    @property
    def fits_one_node(self) -> bool:
        attention = self._attention
        plain = attention.mask == "none" and not (attention.window or attention.bias or attention.dropout)
        first = _FIRST_WITH_PADDING_IN_ONE_NODE if attention.padded else _FIRST_WITH_ONE_NODE
        return plain and self._version >= first

    def _stored(self, role: str, transposed: bool = False) -> int:
        shape, strides, dtype = self._attention.tensor(role)
        if transposed:
            shape, strides = swapped(shape), swapped(strides)
        return self.builder.stored(role, dtype, shape, strides, self._attention.bias_offset if role == "bias" else 0)

    def one_node(self) -> None:
        ports: dict[str, int | None] = {role.upper(): self._stored(role) for role in "qkvo"}
        ports["stats"] = self._stored("stats") if self._attention.stats else None
        self.builder.node("SDPA_FWD", ports | {"scale": self._scale, "seqLenQ": self._queries, "seqLenKV": self._keys})

    def forward(self, dump_mask: bool) -> None:
        builder, attention = self.builder, self._attention
        scores = self._banded(self._scores(self._stored("q"), self._stored("k", transposed=True)))
        highest = builder.reduce("MAX", scores)
        weights = builder.pointwise("EXP", builder.pointwise("SUB", scores, highest))
        total = builder.reduce("ADD", weights)
        stats = self._stored("stats") if attention.stats else None
        builder.pointwise("ADD", highest, builder.pointwise("LOG", total), into=stats)
        narrow = builder.virtual(attention.scores, attention.dtype)
        if attention.dropout:
            kept = builder.pointwise("MUL", builder.pointwise("DIV", weights, total), self._kept(dump_mask))
            builder.pointwise("MUL", kept, builder.scalar(1 / (1 - attention.dropout)), into=narrow)
        else:
            builder.pointwise("DIV", weights, total, into=narrow)
        builder.matmul(narrow, self._stored("v"), self._stored("o"), m=self._queries, k=self._keys)

    def backward(self) -> None:
        builder, attention = self.builder, self._attention
        q, k, do = self._stored("q"), self._stored("k", transposed=True), self._stored("do")
        shifted = builder.pointwise("SUB", self._scores(q, k), self._stored("stats"))
        used = weights = builder.pointwise("EXP", self._banded(shifted))
        of_weights = builder.matmul(do, self._stored("v", transposed=True), m=self._queries, n=self._keys)
        growth = None
        if attention.dropout:
            kept, growth = self._kept(), builder.scalar(1 / (1 - attention.dropout))
            used = builder.pointwise("MUL", builder.pointwise("MUL", weights, kept), growth)
            of_weights = builder.pointwise("MUL", of_weights, kept)
        self._over_queries(used, do, "dv")
        of_scores = builder.pointwise("MUL", builder.pointwise("SUB", of_weights, self._row_sums(do)), weights)
        if growth:
            of_scores = builder.pointwise("MUL", of_scores, growth)
        of_scores = builder.pointwise("MUL", of_scores, self._scale)
        self._over_queries(of_scores, q, "dk")
        # With an f32 tensor to add into, cuDNN sums dq with atomics, whose order varies.
        dq = self._stored("dq")
        sums = dq if attention.deterministic else builder.stored("dq_sums", "f32", attention.q)
        builder.matmul(of_scores, builder.transposed(k, "f32"), sums, m=self._queries, k=self._keys)
        if sums != dq:
            builder.pointwise("IDENTITY", sums, into=dq)

    def _row_sums(self, do: int) -> int:
        builder, attention = self.builder, self._attention
        _, heads, length, size = shape = builder.tensors[do].shape
        # These strides fit no layout, but they are the ones that cuDNN is always given.
        products = builder.virtual(shape, strides=(heads * length * size, length * size, heads * size, 1))
        sums = builder.reduce("ADD", builder.pointwise("MUL", do, self._stored("o"), into=products))
        stored = builder.stored("row_sums", "f32", (*shape[:3], 1))
        return builder.pointwise("MUL", sums, builder.scalar(1 - attention.dropout), into=stored)

    def _over_queries(self, scores: int, other: int, role: str) -> None:
        """dk or dv: a sum over the queries, and then over the heads of a group."""
        builder, attention, result = self.builder, self._attention, self._stored(role)
        each_head = result
        if attention.heads != attention.kv_heads:
            shape = (attention.batch, attention.heads, *builder.tensors[result].shape[2:])
            each_head = builder.virtual(shape, attention.dtype)
        builder.matmul(builder.transposed(scores, attention.dtype), other, each_head, m=self._keys, k=self._queries)
        if each_head != result:
            builder.reduce("ADD", each_head, result)

    def _scores(self, q: int, k: int) -> int:
        builder = self.builder
        scores = builder.pointwise("MUL", builder.matmul(q, k, m=self._queries, n=self._keys), self._scale)
        if self._attention.bias:
            scores = builder.pointwise("ADD", scores, self._stored("bias"))
        if self._queries is None:
            return scores
        row = builder.pointwise("GEN_INDEX", scores, dtype="i32", axis=2)
        rows = builder.pointwise("CMP_LT", row, self._queries, dtype="bool")
        column = builder.pointwise("GEN_INDEX", scores, dtype="i32", axis=3)
        columns = builder.pointwise("CMP_LT", column, self._keys, dtype="bool")
        return self._only(scores, builder.pointwise("LOGICAL_AND", rows, columns, dtype="bool"))

    def _only(self, scores: int, visible: int) -> int:
        hidden = self.builder.scalar(-math.inf if self._version >= _FIRST_WITH_INFINITY else LOWEST_F32)
        return self.builder.pointwise("BINARY_SELECT", scores, hidden, where=visible)

    def _indices(self, scores: int, dtype: str) -> Iterator[int]:
        return (self.builder.pointwise("GEN_INDEX", scores, dtype=dtype, precision="f32", axis=axis) for axis in (2, 3))

    def _banded(self, scores: int) -> int:
        builder, attention = self.builder, self._attention
        from_the_end = attention.mask == "causal-bottom-right"
        if attention.mask != "none":
            row, column = self._indices(scores, "i32")
            if from_the_end:
                keys = self._keys or builder.scalar(attention.kv_length, "i32")
                row = builder.pointwise("ADD", row, keys, dtype="i32")
                queries = self._queries or builder.scalar(attention.length, "i32")
                row = builder.pointwise("SUB", row, queries, dtype="i32")
            scores = self._only(scores, builder.pointwise("CMP_GE", row, column, dtype="bool"))
        if attention.window is None:
            return scores
        if from_the_end and self._keys:
            row, column = self._indices(scores, "i32")
            window = builder.scalar(attention.window, "i32")
            for mode, term in (("ADD", window), ("SUB", self._keys), ("ADD", self._queries)):
                column = builder.pointwise(mode, column, term, dtype="i32")
        else:
            row, column = self._indices(scores, "f32")
            shift = attention.kv_length - attention.length if from_the_end else 0
            column = builder.pointwise("ADD", column, builder.scalar(attention.window - shift))
        return self._only(scores, builder.pointwise("CMP_GT", column, row, dtype="bool"))

    def _kept(self, stored: bool = False) -> int:
        builder, attention = self.builder, self._attention
        kept = builder.stored("kept", "f32", attention.scores) if stored else builder.virtual(attention.scores)
        seed, offset = (builder.stored(role, "i64", (1, 1, 1, 1)) for role in ("seed", "offset"))
        probability = 1 - _as_f32(attention.dropout)
        builder.node(
            "RNG",
            {"Y": kept, "seedTensor": seed, "offset": offset},
            distribution="CUDNN_RNG_DISTRIBUTION_BERNOULLI",
            bernoulli_dist_probability=_as_f32(probability) if attention.pass_ == "bwd" else probability,
        )
        return kept
