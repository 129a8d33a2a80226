"""The convolutions that `hunt`, `check` and `doctor` run when the user names none."""

from collections.abc import Mapping, Sequence
from itertools import count
from math import prod
from random import Random
from typing import Any, cast

from cudnndiag.core.dtypes import DTYPES, FIRST_WITH_BF16
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.suites import Layer
from cudnndiag.core.tensor import LAYOUTS
from cudnndiag.ops.conv.conv import APIS, PASSES, Conv
from cudnndiag.ops.conv.describe import describe
from cudnndiag.ops.suite_files import read_suite

_SMOKE = {"shape": "2,8,16,16", "filter": "16,8,3,3", "pad": 1, "pass": "fwd"}
# Each variant of a depthwise layer makes cuDNN compile up to three engines.
_DEPTHWISE_LAYOUTS = {"f32": "nchw", "f16": "nhwc", "bf16": "nchw"}
# Round and awkward sizes both come up, since kernels treat them differently.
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


def _has_bf16(environment: Environment) -> bool:
    return (environment.sm or 0) >= FIRST_WITH_BF16


def random_problem(random: Random, fixed: Mapping[str, object], environment: Environment) -> Conv:
    for tries in count():
        conv = random.choice(describe(_options(random, _has_bf16(environment)) | dict(fixed)))
        small = prod(conv.y) * prod(conv.w[1:]) <= _MOST_PRODUCTS and conv.elements <= _MOST_ELEMENTS
        if (conv.well_formed and small) or tries > 1000:
            break
    return conv


def _variant(conv: Conv, dtype: str, layout: str) -> Conv:
    conv = conv.typed(dtype, "f32").laid_out(layout)
    # The legacy API's heuristics take three seconds over this pass, as long as the whole suite without it.
    slow = conv.groups > 1 and dtype == "bf16" and conv.pass_ == "wgrad"
    return conv.but(api="graph") if slow else conv


def built_in_suite(environment: Environment) -> list[Layer]:
    dtypes = ("f32", "f16", "bf16") if _has_bf16(environment) else ("f32", "f16")
    layers = []
    for layer in read_suite(data_of("conv") / "smoke.toml").layers:
        convs = cast(list[Conv], layer.problems)
        layers += [
            Layer(f"{layer.name}-{dtype}-{layout}", [_variant(conv, dtype, layout) for conv in convs])
            for dtype in dtypes
            for layout in LAYOUTS
            if convs[0].groups == 1 or layout == _DEPTHWISE_LAYOUTS[dtype]
        ]
    return layers


def smoke_test(environment: Environment) -> list[Conv]:
    return [conv for api in APIS for conv in describe(_SMOKE | {"api": api})]
