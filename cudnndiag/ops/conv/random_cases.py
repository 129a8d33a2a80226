"""Seeded random valid convolutions. Round and awkward sizes both come up, since kernels treat them differently."""

from collections.abc import Mapping, Sequence
from itertools import count
from math import prod
from random import Random
from typing import Any

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.tensor import LAYOUTS
from cudnndiag.ops.conv import simplify
from cudnndiag.ops.conv.conv import PASSES, Conv
from cudnndiag.ops.conv.describe import describe

_BATCHES = (1, 1, 2, 3, 4, 8, 17)
_CHANNELS = (1, 2, 3, 4, 8, 8, 16, 16, 24, 31, 32, 64, 128, 256)
_SIZES = (1, 2, 4, 7, 8, 13, 14, 17, 28, 33, 56, 65, 130)
_KERNELS = (1, 2, 3, 3, 3, 4, 5, 7)
_STRIDES = (1, 1, 1, 2, 2, 3, 4)
_DILATIONS = (1, 1, 1, 1, 2, 3, 6)
_DTYPES = ("f16", "f16", "bf16", "bf16", "f32", "f32", "f32", "f64", "i8")
_MOST_PRODUCTS = 2e9  # small cases find as much as large ones, and many more of them fit in the time
_MOST_ELEMENTS = 2e7


def _options(random: Random, has_bf16: bool) -> dict[str, Any]:
    axes = random.choice((1, 2, 2, 2, 2, 2, 2, 3, 3))

    def each_axis(choices: Sequence[int]) -> list[int]:
        return [random.choice(choices)] * axes if random.random() < 0.6 else random.choices(choices, k=axes)

    groups = random.choice((1, 1, 1, 1, 1, 2, 4, 32))
    dtype = random.choice([name for name in _DTYPES if has_bf16 or name != "bf16"])
    return {
        "shape": [
            random.choice(_BATCHES),
            random.choice(_CHANNELS) * groups,
            *each_axis(_SIZES if axes < 3 else _SIZES[:8]),
        ],
        "out-channels": random.choice(_CHANNELS) * groups,
        "groups": groups,
        "kernel": each_axis(_KERNELS),
        "pad": each_axis((0, 0, 1, 1, 2, 3)),
        "stride": each_axis(_STRIDES),
        "dilation": each_axis(_DILATIONS),
        "dtype": dtype,
        "layout": random.choice(LAYOUTS),
        "pass": "fwd" if DTYPES[dtype].integer else random.choice(PASSES),
        "mode": random.choice(("cross-correlation",) * 6 + ("convolution",)),
        "math": random.choice(("default", "default", "tensor-op")),
    }


def random_conv(random: Random, fixed: Mapping[str, object], has_bf16: bool = True) -> Conv:
    for tries in count():
        conv = random.choice(describe(_options(random, has_bf16) | dict(fixed)))
        small = prod(conv.y) * prod(conv.w[1:]) <= _MOST_PRODUCTS and simplify.elements(conv) <= _MOST_ELEMENTS
        if (conv.well_formed and small) or tries > 1000:
            break
    return conv
