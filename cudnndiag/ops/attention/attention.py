"""One pass of one attention. Flags, suites, logs and pastes all become this."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from cudnndiag.core.subjects import Knobs, LayerPass, Problem, Subject
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.graph.graph import Graph

PASSES = ("fwd", "bwd")
PASS_NAMES = {"fwd": "forward pass", "bwd": "backward pass"}
LAYOUTS = ("bhsd", "bshd")
MASKS = ("none", "causal", "causal-bottom-right")
TYPES = ("f16", "bf16", "f32")
SIZES = ("batch", "heads", "length", "head_dim", "kv_heads", "kv_length", "value_dim")
# Each gradient has the sizes of the tensor that it belongs to.
_SIZED_AS = {"do": "o", "dq": "q", "dk": "k", "dv": "v"}


def dense_strides(shape: Shape, layout: str = "bhsd") -> Shape:
    _, heads, length, size = shape
    return (heads * length * size, *((size, heads * size) if layout == "bshd" else (length * size, size)), 1)


@dataclass(frozen=True)
class Attention(LayerPass):
    """Sizes are in logical order: batch, heads, length, head size. cuDNN need not support it."""

    kind: ClassVar[str] = "attention"
    needs_nvrtc: ClassVar[bool] = True
    q: Shape
    k: Shape
    v: Shape
    pass_: str = "fwd"
    dtype: str = "bf16"
    layout: str = "bshd"
    mask: str = "none"
    window: int | None = None
    bias: Shape | None = None
    bias_strides: Shape | None = None  # None: packed
    bias_offset: int = 0
    query_lengths: Shape | None = None  # both or neither
    kv_lengths: Shape | None = None
    scale: float | None = None  # None: the head size to the power of -0.5
    dropout: float = 0.0
    deterministic: bool = False
    stats: bool = False  # the forward pass keeps the softmax's statistics, for training
    engine: int | None = None
    knobs: Knobs = ()
    workspace_limit: int | None = None
    # What only a log gives. No flag sets these.
    strides: tuple[tuple[str, Shape], ...] = ()  # by role and in logical order, where the layout does not imply them
    bias_dtype: str | None = None
    graph: Graph | None = None  # run in place of the one that we would build; every scalar has its value
    roles: tuple[tuple[str, int], ...] = ()  # the uid in that graph of each of `tensors`, the lengths, seed and offset
    guessed: tuple[str, ...] = ()  # the fields whose values the log lacks

    @property
    def batch(self) -> int:
        return self.q[0]

    @property
    def heads(self) -> int:
        return self.q[1]

    @property
    def length(self) -> int:
        return self.q[2]

    @property
    def head_dim(self) -> int:
        return self.q[3]

    @property
    def kv_heads(self) -> int:
        return self.k[1]

    @property
    def kv_length(self) -> int:
        return self.k[2]

    @property
    def value_dim(self) -> int:
        return self.v[3]

    @property
    def scores(self) -> Shape:
        return (*self.q[:3], self.kv_length)

    @property
    def padded(self) -> bool:
        return self.kv_lengths is not None

    @property
    def trains(self) -> bool:
        return self.pass_ == "bwd" or self.stats

    @property
    def effective_scale(self) -> float:
        return self.scale if self.scale is not None else float(self.head_dim**-0.5)

    @property
    def bias_fits(self) -> bool:
        return all(size in (1, full) for size, full in zip(self.bias or (), self.scores, strict=False))

    @property
    def well_formed(self) -> bool:
        lengths = zip((self.query_lengths, self.kv_lengths), (self.length, self.kv_length), strict=True)
        return (
            min(self.q + self.k + self.v) > 0
            and self.heads % self.kv_heads == 0
            and self.bias_fits
            and all(len(each) == self.batch and 0 <= min(each) <= max(each) <= most for each, most in lengths if each)
        )

    @property
    def results(self) -> tuple[str, ...]:
        if self.pass_ == "bwd":
            return ("dq", "dk", "dv")
        return ("o", "stats") if self.stats else ("o",)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that this pass reads or writes, by role."""
        given = ("o", "do", "stats") if self.pass_ == "bwd" else ()
        roles = ("q", "k", "v", *(("bias",) if self.bias else ()), *given, *self.results)
        return {role: self.tensor(role) for role in roles}

    def tensor(self, role: str) -> Tensor:
        if role == "bias":
            assert self.bias
            return Tensor(self.bias, self.bias_strides or dense_strides(self.bias), self.bias_dtype or self.dtype)
        shapes = {"q": self.q, "k": self.k, "v": self.v, "o": (*self.q[:3], self.value_dim), "stats": (*self.q[:3], 1)}
        shape = shapes[_SIZED_AS.get(role, role)]
        usual = dense_strides(shape, "bhsd" if role == "stats" else self.layout)
        return Tensor(shape, dict(self.strides).get(role, usual), "f32" if role == "stats" else self.dtype)

    @property
    def bytes(self) -> int:
        # The backward pass sums dq in f32, in a tensor that the caller provides.
        sums = 4 * prod(self.q) if self.pass_ == "bwd" and not self.deterministic else 0
        return sum(tensor.bytes for tensor in self.tensors.values()) + sums

    @property
    def why_all_zeros(self) -> str:
        return "no query sees a key"

    @property
    def layer(self) -> Hashable:
        return self.q, self.k, self.v, self.dtype, self.mask, bool(self.bias), bool(self.dropout)

    def identity(self) -> "Attention":
        # Only an execution logs the scalars and the pointers, and it must share the entry of its plan.
        return self.rebuilt(scale=None, window=self.window and 1, bias_offset=0).unpinned()

    def passes(self, assumed: Collection[str] = ()) -> list[Problem]:
        return [self.but(pass_=name, stats=name == "fwd") for name in PASSES] if "pass_" in assumed else [self]

    def without_pass(self) -> "Attention":
        return self.rebuilt(pass_="fwd", stats=False)

    def rebuilt(self, **changes: Any) -> "Attention":
        """With changes, and so as we would build it and not as a log had it."""
        return self.but(graph=None, roles=(), strides=(), bias_dtype=None, guessed=()).but(**changes)

    def resized(self, **sizes: int) -> "Attention":
        """With other sizes, named as the properties are. The bias and the lengths follow them."""
        batch, heads, length, head_dim, kv_heads, kv_length, value_dim = (
            sizes.get(name, getattr(self, name)) for name in SIZES
        )
        changes: dict[str, Any] = {}
        if self.bias:
            axes = zip(self.bias, self.scores, (batch, heads, length, kv_length), strict=True)
            bias = changes["bias"] = tuple(
                new if size == old and (size > 1 or axis == 3) else size for axis, (size, old, new) in enumerate(axes)
            )
            if self.bias_strides and bias != self.bias:
                stored = tuple(size if stride else 1 for size, stride in zip(bias, self.bias_strides, strict=True))
                changes["bias_strides"] = broadcast_strides(stored, bias)
        for name, most in (("query_lengths", length), ("kv_lengths", kv_length)):
            if lengths := getattr(self, name):
                changes[name] = tuple(min(lengths[item % len(lengths)], most) for item in range(batch))
        q, k = (batch, heads, length, head_dim), (batch, kv_heads, kv_length, head_dim)
        return self.rebuilt(q=q, k=k, v=(*k[:3], value_dim), **changes)

    def to_message(self) -> dict[str, Any]:
        return super().to_message() | ({"graph": self.graph.to_message()} if self.graph else {})

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Attention":
        graph = Graph.from_message(message["graph"]) if message.get("graph") else None
        return super().from_message(message | {"graph": graph})


def broadcast_strides(stored: Shape, shape: Shape) -> Shape | None:
    """The strides of a packed tensor that is expanded to `shape` without a copy. None if it has that shape."""
    axes = zip(dense_strides(stored), stored, shape, strict=True)
    return None if stored == shape else tuple(stride if size == full else 0 for stride, size, full in axes)


@dataclass(frozen=True)
class Sketch(Subject):
    """What a text says of an attention, where that is too little for an `Attention`."""

    kind: ClassVar[str] = "attention"
    q: Shape | None = None
    k: Shape | None = None
    v: Shape | None = None
    pass_: str | None = None
    dtype: str | None = None

    @property
    def has_sizes(self) -> bool:
        return self.q is not None


@dataclass(frozen=True)
class BeyondFlags(Sketch):
    """An attention with more in it than flags describe, such as fp8, pages or alibi."""

    form: Graph | None = None  # its graph, without what only an execution gives
