"""Forward attentions of the kinds that only a whole graph describes, in the pattern that cuDNN recognises."""

import math
from typing import NamedTuple

from cudnndiag.core.dtypes import LOWEST_F32
from cudnndiag.core.tensor import Shape
from cudnndiag.graph.builder import GraphBuilder
from cudnndiag.graph.graph import Graph, GraphWithRoles, Node, swapped
from cudnndiag.ops.graph.steering import OFFSET, SEED

_SCALAR = (1, 1, 1, 1)


class DrawnAttention(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    dtype: str = "bf16"
    causal: bool = False
    padded: bool = False
    ragged: bool = False  # this and pages need padding
    page: int | None = None  # its length
    sink: bool = False
    stats: bool = False
    one_node: bool = False  # cuDNN's own attention node, which has no mask, sink, dropout or fp8
    kept: float | None = None  # by dropout
    writes_mask: bool = False


def graph_of(attention: DrawnAttention) -> GraphWithRoles:
    forward = _Forward(attention)
    if attention.one_node:
        forward.one_node()
    else:
        forward.node_by_node()
    return forward.builder.finished()


def mask_source_of(graph: Graph, dropout: Node) -> tuple[GraphWithRoles, dict[str, list[int]]]:
    """A graph that writes the mask of this node, and by role the numbers that it takes.

    cuDNN draws a mask from the seed, the offset and each score's place alone, so the plainest attention will do.
    """
    batch, heads, queries, keys = graph.by_uid[dropout.port("Y") or 0].shape
    kept = dropout.setting("bernoulli_dist_probability")
    numbers = {}
    for role, port, usual in (("seed", "seedTensor", SEED), ("offset", "offset", OFFSET)):
        given = graph.at(dropout, port)
        numbers[role] = [int((given.value or 0 if given.by_value else usual) if given else dropout.setting(role, 0))]
    return graph_of(DrawnAttention(batch, heads, heads, queries, keys, size=64, kept=kept, writes_mask=True)), numbers


class _Forward:
    def __init__(self, attention: DrawnAttention) -> None:
        self._attention, self.builder = attention, GraphBuilder()
        self._is_fp8 = attention.dtype in ("e4m3", "e5m2")
        self._scores = (attention.batch, attention.heads, attention.queries, attention.keys)
        self._queries, self._keys = (
            self.builder.stored(role, "i32", (attention.batch, 1, 1, 1)) if attention.padded else None
            for role in ("query_lengths", "kv_lengths")
        )
        self._scale = self.builder.scalar(attention.size**-0.5)

    def _rows(self, role: str, shape: Shape, transposed: bool = False, dtype: str | None = None) -> int:
        """Stored as batch, position, head and column."""
        builder, (batch, heads, length, size) = self.builder, shape
        strides: Shape = (length * heads * size, size, heads * size, 1)
        if transposed:
            shape, strides = swapped(shape), swapped(strides)
        uid = builder.stored(role, dtype or self._attention.dtype, shape, strides)
        if self._attention.ragged and not (self._attention.page and role in "kv"):
            offsets = builder.stored(f"{role}_offsets", "i32", (batch + 1, 1, 1, 1))
            builder.add(builder.tensors[uid]._replace(ragged_offset=offsets))
        return uid

    def _of_queries(self, role: str) -> int:
        return self._rows(role, (*self._scores[:3], self._attention.size))

    def _stats(self) -> int | None:
        return self._rows("stats", (*self._scores[:3], 1), dtype="f32") if self._attention.stats else None

    def _stored_cache(self, role: str, transposed: bool = False) -> tuple[int, int | None]:
        """Its tensor, and its page table."""
        attention, page = self._attention, self._attention.page
        if page is None:
            return self._rows(
                role, (attention.batch, attention.kv_heads, attention.keys, attention.size), transposed
            ), None
        pages = -(-attention.keys // page)
        container = self._rows(role, (attention.batch * pages + 3, attention.kv_heads, page, attention.size))
        return container, self.builder.stored(f"{role}_pages", "i32", (attention.batch, 1, pages, 1))

    def _cache(self, role: str, transposed: bool = False) -> int:
        attention, (stored, table) = self._attention, self._stored_cache(role, transposed)
        if table is None:
            return stored
        shape: Shape = (attention.batch, attention.kv_heads, attention.keys, attention.size)
        strides: Shape = (math.prod(shape[1:]), math.prod(shape[2:]), attention.size, 1)
        if transposed:
            shape, strides = swapped(shape), swapped(strides)
        loaded = self.builder.virtual(shape, attention.dtype, strides)
        ports = {"container": stored, "sequence": self._keys, "pageTable": table, "Y": loaded}
        self.builder.node("PAGED_CACHE_LOAD", ports)
        return loaded

    def one_node(self) -> None:
        (k, k_table), (v, v_table) = map(self._stored_cache, "kv")
        ports = {"Q": self._of_queries("q"), "K": k, "V": v, "O": self._of_queries("o"), "stats": self._stats()}
        ports |= {"pageTableK": k_table, "pageTableV": v_table, "seqLenQ": self._queries, "seqLenKV": self._keys}
        self.builder.node("SDPA_FWD", ports | {"scale": self._scale})

    def _scaled(self, x: int, *roles: str, into: int | None = None) -> int:
        for role in roles if self._is_fp8 else ():
            x = self.builder.pointwise("MUL", x, self.builder.stored(role, "f32", _SCALAR), into=into)
        return x

    def _masked(self, scores: int) -> int:
        builder = self.builder

        def only(visible: int) -> int:
            return builder.pointwise("BINARY_SELECT", scores, builder.scalar(LOWEST_F32), where=visible)

        if self._attention.padded:
            indices = [builder.pointwise("GEN_INDEX", scores, dtype="i32", axis=axis) for axis in (2, 3)]
            lengths = zip(indices, (self._queries, self._keys), strict=True)
            rows, columns = (builder.pointwise("CMP_LT", *each, dtype="bool") for each in lengths)
            scores = only(builder.pointwise("LOGICAL_AND", rows, columns, dtype="bool"))
        if self._attention.causal:
            row, column = (
                builder.pointwise("GEN_INDEX", scores, dtype="i32", precision="f32", axis=axis) for axis in (2, 3)
            )
            scores = only(builder.pointwise("CMP_GE", row, column, dtype="bool"))
        return scores

    def _softmax(self, scores: int, into: int | None) -> int:
        builder = self.builder
        sink = builder.stored("sink", "f32", (1, self._attention.heads, 1, 1)) if self._attention.sink else None
        highest = builder.reduce("MAX", scores)
        highest = builder.pointwise("MAX", highest, sink) if sink else highest
        weights = builder.pointwise("EXP", builder.pointwise("SUB", scores, highest))
        total = builder.reduce("ADD", weights)
        if sink:
            shifted = builder.pointwise("SUB", sink, highest, into=builder.virtual((*self._scores[:3], 1)))
            total = builder.pointwise("ADD", total, builder.pointwise("EXP", shifted))
        builder.pointwise("ADD", highest, builder.pointwise("LOG", total), into=self._stats())
        return builder.pointwise("DIV", weights, total, into=into)

    def _dropped(self, weights: int, kept: float, into: int) -> int:
        builder = self.builder
        mask = (
            builder.stored("kept", "f32", self._scores)
            if self._attention.writes_mask
            else builder.virtual(self._scores)
        )
        seed, offset = (builder.stored(role, "i64", _SCALAR) for role in ("seed", "offset"))
        settings = {"distribution": "CUDNN_RNG_DISTRIBUTION_BERNOULLI", "bernoulli_dist_probability": kept}
        builder.node("RNG", {"Y": mask, "seedTensor": seed, "offset": offset}, **settings)
        return builder.pointwise("MUL", builder.pointwise("MUL", weights, mask), builder.scalar(1 / kept), into=into)

    def node_by_node(self) -> None:
        builder, attention = self.builder, self._attention
        scores = builder.matmul(self._of_queries("q"), self._cache("k", transposed=True), m=self._queries, n=self._keys)
        scores = self._masked(self._scaled(builder.pointwise("MUL", scores, self._scale), "descale_q", "descale_k"))
        narrow = builder.virtual(self._scores, attention.dtype)
        weights = self._softmax(scores, None if self._is_fp8 or attention.kept else narrow)
        if attention.kept:
            self._dropped(weights, attention.kept, narrow)
        self._scaled(weights, "scale_s", into=narrow)
        o = self._of_queries("o")
        product = builder.matmul(narrow, self._cache("v"), None if self._is_fp8 else o, m=self._queries, k=self._keys)
        if self._is_fp8:
            unscaled = self._scaled(product, "descale_s", "descale_v")
            self._scaled(unscaled, "scale_o", into=o)
            builder.reduce("AMAX", weights, builder.stored("amax_s", "f32", _SCALAR))
            builder.reduce("AMAX", unscaled, builder.stored("amax_o", "f32", _SCALAR))
