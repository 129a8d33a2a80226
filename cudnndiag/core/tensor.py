"""One tensor: its logical sizes, and where its elements lie in memory."""

from math import prod
from typing import NamedTuple

from cudnndiag.core.dtypes import DTYPES

Shape = tuple[int, ...]
LAYOUTS = ("nchw", "nhwc")


def packed_strides(shape: Shape, layout: str) -> Shape:
    slowest_first = [0, *range(2, len(shape)), 1] if layout == "nhwc" else list(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in reversed(slowest_first):
        strides[axis] = step
        step *= max(shape[axis], 1)  # an impossible size must reach cuDNN as the only fault
    return tuple(strides)


def classify_strides(shape: Shape, strides: Shape, prefer: str = "nchw") -> tuple[str, Shape | None]:
    """The layout of these strides, and the strides themselves unless that layout implies them.

    With one channel or one pixel both layouts give the same strides; `prefer` then decides.
    """
    for layout in sorted(LAYOUTS, key=lambda name: name != prefer):
        if strides == packed_strides(shape, layout):
            return layout, None
    channels_last = strides[1] < strides[-1] or (strides[1] == strides[-1] and prefer == "nhwc")
    return ("nhwc" if channels_last else "nchw"), strides


class Tensor(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str

    @property
    def elements(self) -> int:
        return prod(max(size, 0) for size in self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if not self.elements:
            return 0
        return 1 + sum((size - 1) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def bytes(self) -> int:
        return self.span * DTYPES[self.dtype].bytes

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address."""
        reach = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1:
                if stride < reach:
                    return True
                reach += (size - 1) * stride
        return False

    def packed_as(self, layout: str) -> bool:
        wanted = packed_strides(self.shape, layout)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def lifted(self, rank: int) -> "Tensor":
        """The same memory, with leading spatial axes of size 1 up to `rank`."""
        added = rank - len(self.shape)
        outer = self.strides[2] * max(self.shape[2], 1)
        return Tensor(
            self.shape[:2] + (1,) * added + self.shape[2:],
            self.strides[:2] + (outer,) * added + self.strides[2:],
            self.dtype,
        )
