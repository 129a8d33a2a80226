"""What is known of a graph that has no JSON: in an old version's log, in a cut one, or where cuDNN refused it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cudnndiag.core.subjects import Subject
from cudnndiag.core.tensor import Shape


class Operand(NamedTuple):
    port: str  # "a" for aDesc
    dtype: str
    shape: Shape
    on_device: bool


class OutlinedNode(NamedTuple):
    operation: str
    name: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Outline(Subject):
    kind: ClassVar[str] = "graph"
    nodes: tuple[OutlinedNode, ...]
    pass_: None = None
