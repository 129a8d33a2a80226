"""The steps that a reference is computed in. Each is one kernel, and says which part of its operands it reads."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import ClassVar, NamedTuple

from cudnndiag.core.tensor import Shape
from cudnndiag.graph.graph import GraphTensor

AXES = 5  # every shape is filled up with trailing axes of size 1
ONE = (1,) * AXES
Box = tuple[range, ...]
_MOST_TERMS = 64  # of one thread of a reduction, along one axis
_PER_ELEMENT = 100  # what a step costs for each element, in the multiply-adds of a matrix product
_numbers = count()
# In the order of kernels.cu.
POINTWISE_MODES = (
    "ADD", "SUB", "MUL", "MIN", "MAX", "ADD_SQUARE", "ABS", "NEG", "CEIL", "FLOOR", "IDENTITY", "RELU_FWD", "RELU_BWD",
    "CMP_GT", "CMP_GE", "CMP_LT", "CMP_LE", "CMP_EQ", "CMP_NEQ", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT",
    "GEN_INDEX", "BINARY_SELECT", "MOD", "DIV", "RECIPROCAL", "SQRT", "RSQRT", "EXP", "POW", "LOG", "SIN", "COS", "TAN",
    "ATAN2", "TANH_FWD", "ERF", "SIGMOID_FWD", "ELU_FWD", "GELU_FWD", "SOFTPLUS_FWD", "SWISH_FWD",
    "GELU_APPROX_TANH_FWD", "TANH_BWD", "SIGMOID_BWD", "ELU_BWD", "GELU_BWD", "SOFTPLUS_BWD", "SWISH_BWD",
    "GELU_APPROX_TANH_BWD",
)  # fmt: skip


class NoReferenceError(Exception):
    """Its message names what has none, as in "the node concat"."""


def padded(numbers: Sequence[int], filler: int = 1) -> Shape:
    return (*numbers, *(filler,) * (AXES - len(numbers)))


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def elements_in(box: Box) -> int:
    return math.prod(map(len, box))


def demand(condition: object) -> None:
    """A kernel must not read outside its operands, whatever cuDNN has accepted."""
    if not condition:
        raise NoReferenceError("sizes that do not fit together")


def _within(start: int, stop: int, size: int) -> range:
    start = min(max(start, 0), size - 1)
    return range(start, max(min(stop, size), start + 1))


@dataclass(frozen=True, eq=False)
class Step:
    kernel: ClassVar[str] = ""
    shape: Shape
    operands: tuple["Step", ...] = ()
    dtype: str = "f32"  # that cuDNN may round the result to
    mode: str = ""
    number: int = field(default_factory=_numbers.__next__, init=False)  # larger than that of any operand

    @property
    def cost(self) -> int:
        """For each element."""
        return _PER_ELEMENT

    @property
    def rounds_to(self) -> str:
        return self.dtype

    def groups(self, operand: "Step") -> Shape:
        """On each axis, how many of its own elements in a row share one of the operand's."""
        return ONE

    def needs(self, box: Box) -> list[Box]:
        """The part of each operand that this part of the result is computed from."""
        return [
            tuple(
                range(own.start // group, own[-1] // group + 1)
                for own, group in zip(box, self.groups(each), strict=True)
            )
            for each in self.operands
        ]

    def __add__(self, other: "Step | float") -> "Step":
        return pointwise("ADD", self, other)

    def __sub__(self, other: "Step | float") -> "Step":
        return pointwise("SUB", self, other)

    def __mul__(self, other: "Step | float") -> "Step":
        return self if other == 1 else pointwise("MUL", self, other)

    def __truediv__(self, other: "Step | float") -> "Step":
        return pointwise("DIV", self, other)


@dataclass(frozen=True, eq=False)
class Constant(Step):
    value: float = math.nan  # which stands for a value that is not defined


@dataclass(frozen=True, eq=False)
class Read(Step):
    """A tensor in memory. Its operand, if it has one, is its page table or where each of its batch items starts."""

    kernel = "read_tensor"
    tensor: GraphTensor = field(kw_only=True)

    def groups(self, operand: Step) -> Shape:
        return (
            (1, self.shape[1], self.tensor.shape[2], *self.shape[3:]) if self.mode == "PAGED" else (1, *self.shape[1:])
        )


@dataclass(frozen=True, eq=False)
class Pointwise(Step):
    """The modes are cuDNN's. A backward one takes the input of its forward pass, and then the gradient."""

    kernel = "pointwise"
    parameters: tuple[float, ...] = ()
    axis: int = 0  # that GEN_INDEX counts along

    @property
    def rounds_to(self) -> str:
        """What is only passed on has been rounded already."""
        passed_on = (each for each in self.operands[:2] if not isinstance(each, Constant))
        only_passes = self.mode in ("IDENTITY", "BINARY_SELECT") and {each.dtype for each in passed_on} == {self.dtype}
        return "f64" if only_passes else self.dtype

    def groups(self, operand: Step) -> Shape:
        return tuple(own // other for own, other in zip(self.shape, operand.shape, strict=True))


@dataclass(frozen=True, eq=False)
class Reduction(Step):
    kernel = "reduce"
    terms: Shape = ONE  # on each axis. The last element can have fewer

    @property
    def cost(self) -> int:
        return _PER_ELEMENT + _PER_ELEMENT * math.prod(self.terms) // 2

    def needs(self, box: Box) -> list[Box]:
        axes = zip(box, self.terms, self.operands[0].shape, strict=True)
        return [tuple(_within(own.start * terms, own.stop * terms, size) for own, terms, size in axes)]


@dataclass(frozen=True, eq=False)
class View(Step):
    """The operand's elements, as if it were stored with `source_strides` and read with `strides`."""

    kernel = "view"
    strides: Shape = ONE
    source_strides: Shape = ONE

    def needs(self, box: Box) -> list[Box]:
        same = dict(zip(zip(self.shape, self.strides, strict=True), box, strict=True))
        axes = zip(self.operands[0].shape, self.source_strides, strict=True)
        return [tuple(same.get((size, stride), range(size)) for size, stride in axes)]


@dataclass(frozen=True, eq=False)
class Product(Step):
    kernel = "product"
    rows: int = 0  # the axis of the result's rows, which its columns follow
    drift: float = 0.0  # what adding up may lose, as a share of the terms' size

    @property
    def cost(self) -> int:
        return _PER_ELEMENT + self.operands[1].shape[self.rows]

    def groups(self, operand: Step) -> Shape:
        return padded([own // other for own, other in zip(self.shape[: self.rows], operand.shape, strict=False)])

    def needs(self, box: Box) -> list[Box]:
        (a, b), rows, inner = super().needs(box), self.rows, range(self.operands[1].shape[self.rows])
        return [(*a[: rows + 1], inner, *a[rows + 2 :]), (*b[:rows], inner, *b[rows + 1 :])]


class Window(NamedTuple):
    """How a filter or a pool moves over the three spatial axes, from the image to the response."""

    image: Shape
    response: Shape
    taps: Shape
    stride: Shape
    pad: Shape
    dilation: Shape = (1, 1, 1)

    def of_image(self, box: Box) -> Box:
        axes = zip(box[2:], self.image, self.taps, self.stride, self.pad, self.dilation, strict=True)
        return tuple(
            _within(own.start * stride - pad, own[-1] * stride - pad + (taps - 1) * dilation + 1, size)
            for own, size, taps, stride, pad, dilation in axes
        )

    def of_response(self, box: Box) -> Box:
        axes = zip(box[2:], self.response, self.taps, self.stride, self.pad, self.dilation, strict=True)
        return tuple(
            _within((own.start + pad - (taps - 1) * dilation) // stride, (own[-1] + pad) // stride + 1, size)
            for own, size, taps, stride, pad, dilation in axes
        )


@dataclass(frozen=True, eq=False)
class Convolution(Step):
    """FORWARD takes x and w, DATA takes dy and w, and FILTER takes x and dy."""

    kernel = "convolve"
    window: Window = field(kw_only=True)
    channels: int = 1  # of one group, as are its filters
    filters: int = 1
    flips: bool = False
    drift: float = 0.0

    @property
    def terms(self) -> int:
        if self.mode == "FILTER":
            return self.operands[0].shape[0] * math.prod(self.window.response)
        return (self.channels if self.mode == "FORWARD" else self.filters) * math.prod(self.window.taps)

    @property
    def cost(self) -> int:
        return _PER_ELEMENT + 8 * self.terms

    def needs(self, box: Box) -> list[Box]:
        first, second = (whole(each.shape) for each in self.operands)
        if self.mode == "DATA":
            filters = range(
                box[1].start // self.channels * self.filters, (box[1][-1] // self.channels + 1) * self.filters
            )
            return [(box[0], filters, *self.window.of_response(box)), (filters, *second[1:])]
        filters = box[1] if self.mode == "FORWARD" else box[0]
        low, high = (each // self.filters * self.channels for each in (filters.start, filters[-1]))
        if self.mode == "FORWARD":
            return [(box[0], range(low, high + self.channels), *self.window.of_image(box)), (filters, *second[1:])]
        return [
            (first[0], range(low + box[1].start, high + box[1].stop), *first[2:]),
            (second[0], filters, *second[2:]),
        ]


@dataclass(frozen=True, eq=False)
class Resampling(Step):
    """A mode that starts with BACK takes the gradient, and BACK_MAX also where each window has its maximum."""

    kernel = "resample"
    window: Window = field(kw_only=True)

    @property
    def cost(self) -> int:
        return _PER_ELEMENT * math.prod(self.window.taps)

    def needs(self, box: Box) -> list[Box]:
        if self.mode == "DOUBLED":
            axes = zip(box[2:], self.window.image, strict=True)
            spatial = tuple(_within(own.start // 2, own[-1] // 2 + 2, size) for own, size in axes)
        else:
            spatial = self.window.of_response(box) if self.mode.startswith("BACK") else self.window.of_image(box)
        return [(*box[:2], *spatial)] * len(self.operands)


def _computed_in(steps: Iterable[Step]) -> str:
    return "f64" if any(each.dtype == "f64" for each in steps) else "f32"


def pointwise(
    mode: str, *given: Step | float, dtype: str | None = None, shape: Shape = ONE, parameters: tuple[float, ...] = ()
) -> Step:
    """It is no larger than its operands and `shape` make it, so that indices and masks stay small."""
    if mode not in POINTWISE_MODES:
        raise NoReferenceError(f"the pointwise mode {mode!r}")
    operands = tuple(each if isinstance(each, Step) else Constant(ONE, value=each) for each in given)
    shape = tuple(map(max, shape, *(each.shape for each in operands)))
    demand(all(size % part == 0 for each in operands for size, part in zip(shape, each.shape, strict=True)))
    return Pointwise(shape, operands, dtype or _computed_in(operands), mode, parameters)


def cast(x: Step, dtype: str) -> Step:
    is_wider = dtype == "f32" and x.dtype in ("f16", "bf16", "e4m3", "e5m2")
    return x if x.dtype == dtype or is_wider else pointwise("IDENTITY", x, dtype=dtype)


def spread_to(x: Step, shape: Shape) -> Step:
    spread = (
        x if x.shape == shape and not isinstance(x, Constant) else pointwise("IDENTITY", x, dtype=x.dtype, shape=shape)
    )
    demand(spread.shape == shape)
    return spread


def index(axis: int, size: int) -> Step:
    demand(0 <= axis < AXES)
    return Pointwise(tuple(size if each == axis else 1 for each in range(AXES)), (), "i32", "GEN_INDEX", axis=axis)


def shortened(x: Step, axis: int, lengths: Step | None, beyond: float = math.nan) -> Step:
    if lengths is None:
        return x
    inside = pointwise("CMP_LT", index(axis, x.shape[axis]), lengths, dtype="bool")
    return pointwise("BINARY_SELECT", x, beyond, inside, dtype=x.dtype)


def reduced(mode: str, x: Step, shape: Shape) -> Step:
    """A long axis takes several steps, so that each has many threads with little to do."""
    if mode not in ("ADD", "MUL", "MIN", "MAX"):
        raise NoReferenceError(f"the reduction {mode!r}")
    demand(all(size % part == 0 for size, part in zip(x.shape, shape, strict=True)))
    for axis in reversed(range(AXES)):
        while x.shape[axis] > shape[axis]:
            size = x.shape[axis]
            terms = min(size, _MOST_TERMS) if shape[axis] == 1 else size // shape[axis]
            smaller = (*x.shape[:axis], -(-size // terms), *x.shape[axis + 1 :])
            x = Reduction(smaller, (x,), _computed_in([x]), mode, padded((*(1,) * axis, terms)))
    return x


def mean(x: Step, shape: Shape) -> Step:
    return reduced("ADD", x, shape) * (math.prod(shape) / math.prod(x.shape))


def transposed(x: Step) -> Step:
    """With the last two of four axes exchanged."""
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(AXES))
    shape, read = ((*each[:2], each[3], each[2], each[4]) for each in (x.shape, strides))
    return View(shape, (x,), x.dtype, "", read, strides)
