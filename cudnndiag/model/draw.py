"""Seeded random valid convolutions. Round and awkward sizes both come up, since kernels treat them differently."""

from collections.abc import Mapping, Sequence
from itertools import count
from math import prod
from random import Random
from typing import Any

from cudnndiag.model import simplify
from cudnndiag.model.conv import PASSES, Conv
from cudnndiag.model.describe import describe
from cudnndiag.model.dtypes import DTYPES
from cudnndiag.model.tensor import LAYOUTS

_BATCHES = (1, 1, 2, 3, 4, 8, 17)
_CHANNELS = (1, 2, 3, 4, 8, 8, 16, 16, 24, 31, 32, 64, 128, 256)
_SIZES = (1, 2, 4, 7, 8, 13, 14, 17, 28, 33, 56, 65, 130)
_KERNELS = (1, 2, 3, 3, 3, 4, 5, 7)
_STRIDES = (1, 1, 1, 2, 2, 3, 4)
_DILATIONS = (1, 1, 1, 1, 2, 3, 6)
_DTYPES = ("f16", "f16", "bf16", "bf16", "f32", "f32", "f32", "f64", "i8")
_MOST_PRODUCTS = 2e9  # small cases find as much as large ones, and many more of them fit in the time
_MOST_ELEMENTS = 2e7
_TRIES_NEAR = 50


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


def _near(random: Random, conv: Conv) -> Conv:
    for _ in range(_TRIES_NEAR):
        changed = conv.unpinned()
        for size in random.sample(simplify.sizes(conv), random.randint(1, 3)):
            value = size.get(changed)
            choices = (value - 1, value + 1, value // 2, value * 2, size.simplest)
            changed = size.set(changed, max(size.simplest, random.choice(choices)))
        if changed.well_formed:
            return changed
    return conv.unpinned()


def draw(seed: int, number: int, near: Sequence[Conv], fixed: Mapping[str, object], has_bf16: bool = True) -> Conv:
    """Each case depends only on the seed and its number, so parallel workers draw the same ones as a single worker.

    `fixed` are options that every case keeps. With `near`, those convolutions come first, and then changes to them.
    """
    random = Random(f"{seed}/{number}")
    if near:
        return near[number].unpinned() if number < len(near) else _near(random, random.choice(near))
    for tries in count():
        conv = random.choice(describe(_options(random, has_bf16) | dict(fixed)))
        small = prod(conv.y) * prod(conv.w[1:]) <= _MOST_PRODUCTS and simplify.elements(conv) <= _MOST_ELEMENTS
        if (conv.well_formed and small) or tries > 1000:
            break
    return conv
