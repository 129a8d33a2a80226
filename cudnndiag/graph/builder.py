"""A graph in the making. Each method adds a node, and gives the uid of its result."""

from collections.abc import Mapping
from typing import Any

from cudnndiag.core.tensor import Shape
from cudnndiag.graph.elements import cudnn_name_of
from cudnndiag.graph.graph import Graph, GraphTensor, Node
from cudnndiag.ops.attention.attention import dense_strides

_SCALAR = (1, 1, 1, 1)


def swapped(numbers: Shape) -> Shape:
    """With the last two axes exchanged."""
    return (*numbers[:2], numbers[3], numbers[2])


class Sheet:
    def __init__(self) -> None:
        self.tensors: dict[int, GraphTensor] = {}
        self.roles: dict[str, int] = {}
        self._nodes: list[Node] = []

    @property
    def graph(self) -> Graph:
        return Graph(tuple(self.tensors.values()), tuple(self._nodes))

    def _add(self, dtype: str, shape: Shape, strides: Shape | None = None, **more: Any) -> int:
        uid = len(self.tensors) + 1
        self.tensors[uid] = GraphTensor(uid, dtype, shape, strides or dense_strides(shape), **more)
        return uid

    def stored(self, role: str, dtype: str, shape: Shape, strides: Shape | None = None, offset: int = 0) -> int:
        self.roles[role] = self._add(dtype, shape, strides, offset=offset)
        return self.roles[role]

    def virtual(self, shape: Shape, dtype: str = "f32", strides: Shape | None = None) -> int:
        return self._add(dtype, shape, strides, virtual=True)

    def scalar(self, value: float, dtype: str = "f32") -> int:
        return self._add(dtype, _SCALAR, by_value=True, value=value)

    def node(self, operation: str, ports: Mapping[str, int | None], **settings: Any) -> None:
        self._nodes.append(Node.of(operation, ports, **settings))

    def pointwise(
        self,
        mode: str,
        x: int,
        b: int | None = None,
        *,
        into: int | None = None,
        dtype: str = "f32",
        precision: str | None = None,
        where: int | None = None,
        **settings: int,
    ) -> int:
        """The result has x's shape, and is computed in its own type unless `precision` names another."""
        y = into or self.virtual(self.tensors[x].shape, dtype)
        self.node(
            "POINTWISE",
            {"X": x, "B": b, "T": where, "Y": y},
            pointwiseMode=f"CUDNN_POINTWISE_{mode}",
            mathPrec=cudnn_name_of(precision or dtype),
            alpha1=1.0,
            alpha2=1.0,
            **settings,
        )
        return y

    def matmul(self, a: int, b: int, into: int | None = None, **lengths: int | None) -> int:
        """`lengths` are the tensors that shorten its axes m, n and k."""
        c = into or self.virtual((*self.tensors[a].shape[:3], self.tensors[b].shape[3]))
        overrides = {f"{axis}Override": uid for axis, uid in lengths.items()}
        self.node("MATMUL", {"matA": a, "matB": b, "matC": c, **overrides}, mathPrec=cudnn_name_of("f32"))
        return c

    def reduce(self, how: str, x: int, into: int | None = None) -> int:
        """Over the last axis, unless the shape of `into` says otherwise."""
        y = into or self.virtual((*self.tensors[x].shape[:3], 1))
        settings = {"reductionOp": f"CUDNN_REDUCE_TENSOR_{how}", "mathPrec": cudnn_name_of("f32")}
        self.node("REDUCTION", {"X": x, "Y": y}, **settings, isDeterministic=False)
        return y

    def transposed(self, x: int, dtype: str) -> int:
        source = self.tensors[x]
        y = self.virtual(swapped(source.shape), dtype, swapped(source.strides))
        self.node("RESHAPE", {"X": x, "Y": y})
        return y
