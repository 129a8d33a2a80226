"""The graphs that NVIDIA's frontend 1.18 gives to cuDNN 9 for an attention. cuDNN recognises them by their pattern."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.graph.builder import Sheet, swapped
from cudnndiag.graph.graph import Graph
from cudnndiag.ops.attention.attention import Attention

_FIRST_WITH_INFINITY = 91000
_FIRST_WITH_ONE_NODE = 91301
_FIRST_WITH_PADDING_IN_ONE_NODE = 91500
_LAST_WITH_RAGGED_TILE_FAULT = 91500
_TILE = 128
_LOWEST_F32 = -3.4028234663852886e38


class Wired(NamedTuple):
    graph: Graph
    roles: dict[str, int]  # tensors on the device that have none are scratch space


def wired(attention: Attention, version: int, dump_mask: bool = False) -> Wired:
    """With `dump_mask`, the forward graph also writes dropout's mask, under the role "kept"."""
    if attention.graph and not dump_mask:
        graph, roles = attention.graph, dict(attention.roles)
    else:
        builder = _Builder(attention, version)
        if attention.pass_ == "bwd":
            builder.backward()
        elif builder.fits_one_node:
            builder.one_node()
        else:
            builder.forward(dump_mask)
        graph, roles = builder.sheet.graph, builder.sheet.roles
    return Wired(graph.but(engine=attention.engine, knobs=attention.knobs), roles)


def _as_f32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


class _Builder:
    def __init__(self, attention: Attention, version: int) -> None:
        self._attention, self._version, self.sheet = attention, version, Sheet()
        self._queries: int | None = None
        self._keys: int | None = None
        # Older backward kernels read past the last key, so the frontend always gives them lengths.
        ragged_tile = attention.kv_length % _TILE and version <= _LAST_WITH_RAGGED_TILE_FAULT
        if attention.padded or (attention.pass_ == "bwd" and ragged_tile):
            self._queries, self._keys = (
                self.sheet.stored(role, "i32", (attention.batch, 1, 1, 1)) for role in ("query_lengths", "kv_lengths")
            )
        self._scale = self.sheet.scalar(attention.effective_scale)

    @property
    def fits_one_node(self) -> bool:
        attention = self._attention
        plain = attention.mask == "none" and not (attention.window or attention.bias or attention.dropout)
        return plain and self._version >= (
            _FIRST_WITH_PADDING_IN_ONE_NODE if attention.padded else _FIRST_WITH_ONE_NODE
        )

    def _stored(self, role: str, transposed: bool = False) -> int:
        shape, strides, dtype = self._attention.tensor(role)
        if transposed:
            shape, strides = swapped(shape), swapped(strides)
        return self.sheet.stored(role, dtype, shape, strides, self._attention.bias_offset if role == "bias" else 0)

    def one_node(self) -> None:
        ports: dict[str, int | None] = {role.upper(): self._stored(role) for role in "qkvo"}
        ports["stats"] = self._stored("stats") if self._attention.stats else None
        self.sheet.node("SDPA_FWD", ports | {"scale": self._scale, "seqLenQ": self._queries, "seqLenKV": self._keys})

    def forward(self, dump_mask: bool) -> None:
        sheet, attention = self.sheet, self._attention
        scores = self._banded(self._scores(self._stored("q"), self._stored("k", transposed=True)))
        highest = sheet.reduce("MAX", scores)
        weights = sheet.pointwise("EXP", sheet.pointwise("SUB", scores, highest))
        total = sheet.reduce("ADD", weights)
        stats = self._stored("stats") if attention.stats else None
        sheet.pointwise("ADD", highest, sheet.pointwise("LOG", total), into=stats)
        narrow = sheet.virtual(attention.scores, attention.dtype)
        if attention.dropout:
            kept = sheet.pointwise("MUL", sheet.pointwise("DIV", weights, total), self._kept(dump_mask))
            sheet.pointwise("MUL", kept, sheet.scalar(1 / (1 - attention.dropout)), into=narrow)
        else:
            sheet.pointwise("DIV", weights, total, into=narrow)
        sheet.matmul(narrow, self._stored("v"), self._stored("o"), m=self._queries, k=self._keys)

    def backward(self) -> None:
        sheet, attention = self.sheet, self._attention
        q, k, do = self._stored("q"), self._stored("k", transposed=True), self._stored("do")
        shifted = sheet.pointwise("SUB", self._scores(q, k), self._stored("stats"))
        used = weights = sheet.pointwise("EXP", self._banded(shifted))
        of_weights = sheet.matmul(do, self._stored("v", transposed=True), m=self._queries, n=self._keys)
        growth = None
        if attention.dropout:
            kept, growth = self._kept(), sheet.scalar(1 / (1 - attention.dropout))
            used = sheet.pointwise("MUL", sheet.pointwise("MUL", weights, kept), growth)
            of_weights = sheet.pointwise("MUL", of_weights, kept)
        self._over_queries(used, do, "dv")
        of_scores = sheet.pointwise("MUL", sheet.pointwise("SUB", of_weights, self._row_sums(do)), weights)
        if growth:
            of_scores = sheet.pointwise("MUL", of_scores, growth)
        of_scores = sheet.pointwise("MUL", of_scores, self._scale)
        self._over_queries(of_scores, q, "dk")
        # With an f32 tensor to add into, cuDNN sums dq with atomics, whose order varies.
        dq = self._stored("dq")
        sums = dq if attention.deterministic else sheet.stored("dq_sums", "f32", attention.q)
        sheet.matmul(of_scores, sheet.transposed(k, "f32"), sums, m=self._queries, k=self._keys)
        if sums != dq:
            sheet.pointwise("IDENTITY", sums, into=dq)

    def _row_sums(self, do: int) -> int:
        sheet, attention = self.sheet, self._attention
        _, heads, length, size = shape = sheet.tensors[do].shape
        # These strides fit no layout, but they are the ones that cuDNN is always given.
        products = sheet.virtual(shape, strides=(heads * length * size, length * size, heads * size, 1))
        sums = sheet.reduce("ADD", sheet.pointwise("MUL", do, self._stored("o"), into=products))
        stored = sheet.stored("row_sums", "f32", (*shape[:3], 1))
        return sheet.pointwise("MUL", sums, sheet.scalar(1 - attention.dropout), into=stored)

    def _over_queries(self, scores: int, other: int, role: str) -> None:
        """dk or dv: a sum over the queries, and then over the heads of a group."""
        sheet, attention, result = self.sheet, self._attention, self._stored(role)
        each_head = result
        if attention.heads != attention.kv_heads:
            shape = (attention.batch, attention.heads, *sheet.tensors[result].shape[2:])
            each_head = sheet.virtual(shape, attention.dtype)
        sheet.matmul(sheet.transposed(scores, attention.dtype), other, each_head, m=self._keys, k=self._queries)
        if each_head != result:
            sheet.reduce("ADD", each_head, result)

    def _scores(self, q: int, k: int) -> int:
        sheet = self.sheet
        scores = sheet.pointwise("MUL", sheet.matmul(q, k, m=self._queries, n=self._keys), self._scale)
        if self._attention.bias:
            scores = sheet.pointwise("ADD", scores, self._stored("bias"))
        if self._queries is None:
            return scores
        rows, columns = (
            sheet.pointwise("CMP_LT", sheet.pointwise("GEN_INDEX", scores, dtype="i32", axis=axis), most, dtype="bool")
            for axis, most in ((2, self._queries), (3, self._keys))
        )
        return self._only(scores, sheet.pointwise("LOGICAL_AND", rows, columns, dtype="bool"))

    def _only(self, scores: int, visible: int) -> int:
        hidden = self.sheet.scalar(-math.inf if self._version >= _FIRST_WITH_INFINITY else _LOWEST_F32)
        return self.sheet.pointwise("BINARY_SELECT", scores, hidden, where=visible)

    def _indices(self, scores: int, dtype: str) -> Iterator[int]:
        return (self.sheet.pointwise("GEN_INDEX", scores, dtype=dtype, precision="f32", axis=axis) for axis in (2, 3))

    def _banded(self, scores: int) -> int:
        sheet, attention = self.sheet, self._attention
        from_the_end = attention.mask == "causal-bottom-right"
        if attention.mask != "none":
            row, column = self._indices(scores, "i32")
            if from_the_end:
                row = sheet.pointwise("ADD", row, self._keys or sheet.scalar(attention.kv_length, "i32"), dtype="i32")
                row = sheet.pointwise("SUB", row, self._queries or sheet.scalar(attention.length, "i32"), dtype="i32")
            scores = self._only(scores, sheet.pointwise("CMP_GE", row, column, dtype="bool"))
        if attention.window is None:
            return scores
        if from_the_end and self._keys:
            row, column = self._indices(scores, "i32")
            for mode, term in (
                ("ADD", sheet.scalar(attention.window, "i32")),
                ("SUB", self._keys),
                ("ADD", self._queries),
            ):
                column = sheet.pointwise(mode, column, term, dtype="i32")
        else:
            row, column = self._indices(scores, "f32")
            shift = attention.kv_length - attention.length if from_the_end else 0
            column = sheet.pointwise("ADD", column, sheet.scalar(attention.window - shift))
        return self._only(scores, sheet.pointwise("CMP_GT", column, row, dtype="bool"))

    def _kept(self, stored: bool = False) -> int:
        sheet, attention = self.sheet, self._attention
        kept = sheet.stored("kept", "f32", attention.scores) if stored else sheet.virtual(attention.scores)
        seed, offset = (sheet.stored(role, "i64", (1, 1, 1, 1)) for role in ("seed", "offset"))
        probability = 1 - _as_f32(attention.dropout)
        sheet.node(
            "RNG",
            {"Y": kept, "seedTensor": seed, "offset": offset},
            distribution="CUDNN_RNG_DISTRIBUTION_BERNOULLI",
            bernoulli_dist_probability=_as_f32(probability) if attention.pass_ == "bwd" else probability,
        )
        return kept
