"""One call to cuDNN, with the arguments that its log gave. data/calls.toml says what is known of each operation."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, ClassVar, NamedTuple

from cudnndiag.core.resources import table
from cudnndiag.core.subjects import Subject
from cudnndiag.core.tensor import Shape

# A number, a list of them, a type in our spelling, or an enum in cuDNN's.
Value = int | float | str | Shape
# One number for each sample of a batch. Only the least and the greatest are kept, which are what breaks a rule.
LENGTHS = ("seqLengthArray", "labelLengths", "inputLengths")
# These follow a batch's contents, and would give every step of a training run an entry of its own.
_PER_BATCH = (*LENGTHS, "maxLabelLength", "maxInputLength")


class Operand(NamedTuple):
    name: str  # cuDNN's, less "Desc"
    shape: Shape
    dtype: str | None = None
    strides: Shape | None = None


@dataclass(frozen=True)
class Call(Subject):
    kind: ClassVar[str] = "calls"
    has_alternatives: ClassVar[bool] = False
    function: str | None = None
    operation: str | None = None
    tensors: tuple[Operand, ...] = ()
    settings: tuple[tuple[str, Value], ...] = ()
    nulls: tuple[str, ...] = ()  # arguments that were null, as many may be
    pass_: None = None

    @property
    def has_sizes(self) -> bool:
        return bool(self.tensors or self.settings)

    @property
    def facts(self) -> dict[str, Any]:
        return dict(operations().get(self.operation or "", {}))

    @property
    def noun(self) -> str:
        return str(self.facts.get("noun", "the call"))

    @property
    def layer(self) -> Hashable:
        """Only batch norms are told apart by their sizes, which PyTorch fills up with axes of size 1."""
        x = self.tensor("x") if self.operation == "batch-norm" else None
        return self.operation, x and (*x.shape[:2], prod(x.shape[2:]))

    def identity(self) -> "Call":
        settings = tuple(each for each in self.settings if each[0] not in _PER_BATCH and "SpaceSize" not in each[0])
        return replace(self, settings=settings, nulls=())

    def includes(self, part: Subject) -> bool:
        return isinstance(part, Call) and part.operation == self.operation and part.function in (None, self.function)

    def tensor(self, name: str) -> Operand | None:
        return next((each for each in self.tensors if each.name.lower() == name.lower()), None)

    def setting(self, name: str) -> Value | None:
        return dict(self.settings).get(name)


def operations() -> dict[str, dict[str, Any]]:
    return dict(table("calls")["operations"])


def tensor_name(descriptor: str) -> str:
    """cuDNN's reasons spell one descriptor as xDesc, xdesc and xDescInternal."""
    return re.sub(r"(?:Tensor)?[Dd]esc(?:Internal)?(?:\[0\])?$", "", descriptor) or descriptor


@lru_cache(maxsize=1024)
def call_named(function: str) -> Call | None:
    """None for convolutions, the graph API, and what serves every operation alike, such as a tensor's descriptor."""
    if re.search("Convolution|Backend", function):
        return None
    operation = next((name for name, facts in operations().items() if re.search(facts["functions"], function)), None)
    if operation is None and not re.search(table("calls")["other_functions"], function):
        return None
    return Call(function.removesuffix("Internal"), operation)
